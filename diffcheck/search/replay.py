"""Runs a stored case again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from diffcheck.core.case import Case
from diffcheck.core.protocols import Oracle
from diffcheck.core.verdict import JUDGED, Status, Verdict
from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.findings.deviation import Deviation, StepDeviation, deviations_for
from diffcheck.findings.finding import Finding
from diffcheck.ops import find_op
from diffcheck.optim import OPTIMIZERS, is_optimizer
from diffcheck.running.gpu_errors import ContextLost
from diffcheck.running.registry import find_backend, own_step_subject, own_subject, require_available
from diffcheck.search.calls.oracle import CallOracle
from diffcheck.search.calls.source import CallSource
from diffcheck.search.trajectories.oracle import StepOracle
from diffcheck.search.trajectories.source import TrajectorySource, space_of

from .explore import Search, lost_context_finding
from .triage import quietly


@dataclass(frozen=True)
class Replayed:
    status: Status
    finding: Finding | None  # the error, or else a warning
    verdict: Verdict | None = None

    def why_no_verdict(self, stored: fixture.Fixture) -> str:
        """Why the case, although it didn't fail, doesn't show that its fault is gone."""
        if self.verdict is None or self.status in JUDGED:
            return ""
        if self.status is Status.UNSUPPORTED:
            return f"it can't be run: {self.verdict.reason}"
        if self.verdict.has_doubts:
            return "a result is outside its allowance, though not by enough to fail"
        return "none of its values can be judged" if stored.is_of_values and not self.verdict.has_evidence else ""


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Round a source's look at a stored case."""
    try:
        with quietly():
            yield
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise fixture.damaged(path, error) from None


def replay_case(oracle: Oracle, case: Case) -> Replayed:
    with quietly():
        try:
            assessment = oracle.assess(case)
        except ContextLost as lost:
            return Replayed(Status.FAILED, lost_context_finding(oracle, lost))
        if assessment.errors or assessment.excused:
            excuse = None if assessment.errors else assessment.excused[0][0]
            return Replayed(assessment.verdict.status, oracle.write_up(assessment, excuse), assessment.verdict)
    return Replayed(assessment.verdict.status, None, assessment.verdict)


def own_search(
    name: str,
    backend: str,
    device: str = "cpu",
    *,
    path: str | None = None,
    strict: bool = False,
    require: tuple[str, ...] = (),
) -> Search:
    """For a backend's own version of an op, or of an optimizer, which is held to that backend's convention."""
    if is_optimizer(name):
        optimizer = OPTIMIZERS[name]
        if (stepped := own_step_subject(optimizer, backend, device)) is not None:
            own = optimizer.conventions.get(backend)
            source = TrajectorySource(
                optimizer, space_of(optimizer, stepped), stepped.compiles, (own.name,) if own else ()
            )
            known = deviations_for(StepDeviation, name, backend)
            return Search(
                source,
                StepOracle(optimizer, stepped, strict=strict, deviations=known, ranks=optimizer.ranks, require=require),
            )
    elif (subject := own_subject(op := find_op(name), backend, device, path)) is not None:
        if sizes := dict(subject.route.sizes):
            op = replace(op, domain=replace(op.domain, sizes={**op.domain.sizes, **sizes}))
        oracle = CallOracle(
            op, subject, strict=strict, deviations=deviations_for(Deviation, name, backend), require=require
        )
        return Search(CallSource(op, subject, find_backend(backend).has_gradients), oracle)
    raise UsageError(f"{name} has no {backend} binding. Choose another backend.")


def require_runnable(stored: fixture.Fixture, path: Path) -> None:
    try:
        require_available(stored.backend, stored.device, stored.path)
        if not is_optimizer(stored.case.op):
            find_op(stored.case.op)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def replay_own(stored: fixture.Fixture, path: Path, *, strict: bool = False) -> Replayed:
    """Replays a fixture on the backend's own op or optimizer."""
    require_runnable(stored, path)
    source, oracle = own_search(
        stored.case.op, stored.backend, stored.device, path=stored.path, strict=strict, require=stored.require
    )
    with blaming(path):
        case = source.validated(stored.case)
    return replay_case(oracle, case)

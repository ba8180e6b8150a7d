"""Judges a case, and tells new failures from known deviations and from those that the framework shares."""

import gc
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from diffcheck.case import Case, Outcome, Unsupported
from diffcheck.findings.deviation import Deviation
from diffcheck.findings.finding import SHARED
from diffcheck.frameworks.backends import why_unavailable
from diffcheck.frameworks.gpu_errors import context
from diffcheck.frameworks.paths import TANGENT_PATHS
from diffcheck.frameworks.subject import Subject
from diffcheck.native.precision import STRICT, Precision
from diffcheck.native.processors import HOST, Gpu, Processor
from diffcheck.ops.declaration import CATALOGUE, Op
from diffcheck.oracle.allowance import FULL_SAMPLES, GLANCE_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.blocks import Blocks, is_large
from diffcheck.oracle.blockwise import Blockwise
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.judge import Repeats, Trial
from diffcheck.oracle.slopes import AnchoredExpectation, Consistency, ForwardExpectation
from diffcheck.oracle.tangents import TangentExpectation
from diffcheck.oracle.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.strategies.formats import FORMATS

Referenced: TypeAlias = Expectation | Blockwise

SHARED_AT = 0.25  # of the allowance: the framework's own op is this far off too


@contextmanager
def quietly() -> Iterator[None]:
    """Overflow is the point of many cases, and a user's warning filters must not turn it into a crash."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


@dataclass
class Assessment:
    case: Case
    verdict: Verdict
    errors: list[Mismatch] = field(default_factory=list)
    excused: list[tuple[str, Mismatch]] = field(default_factory=list)  # by a deviation's name, or SHARED

    def mismatches_of(self, excuse: str | None) -> tuple[Mismatch, ...]:
        """Those that this excuses, or without one the errors."""
        return tuple(each for name, each in self.excused if name == excuse) if excuse else tuple(self.errors)


@dataclass(frozen=True)
class Triage:
    op: Op
    subject: Subject
    precision: Precision = STRICT
    deviations: Sequence[Deviation] = ()
    baseline: Subject | None = None  # the framework's own op, beside a user's
    strict: bool = False
    dtypes: Sequence[str] = tuple(FORMATS)  # that the subject takes

    @cached_property
    def _repeats(self) -> Repeats:
        return Repeats(is_always=self.subject.device != "cpu")

    def _processor(self, op: Op) -> Processor:
        """For a large case. The catalogue's references are those known to run on CuPy."""
        is_portable = op.name in CATALOGUE and op.reference is CATALOGUE[op.name].reference
        has_gpu = self.subject.device == "cuda" and not context.is_lost and why_unavailable("cupy", "cuda") is None
        return Gpu() if is_portable and has_gpu else HOST

    def expectation_of(self, op: Op, precision: Precision, case: Case) -> Referenced:
        """What this op, soundly implemented, gives on the subject's path."""
        if self.subject.path in TANGENT_PATHS:
            return TangentExpectation(op, case, precision, QUICK_SAMPLES)
        if not is_large(op, case):
            return Expectation(op, case, precision, QUICK_SAMPLES)
        gc.collect()  # the last case's arrays are few objects, so nothing else would prompt it
        processor = self._processor(op)
        kind = Blockwise if op.rows and len(Blocks(op, case, processor)) > 1 else Expectation
        return kind(op, case, precision, QUICK_SAMPLES, processor)

    def _expectation(self, case: Case) -> Referenced | Consistency:
        subject = self.subject
        if self.op.knows != "gradients":
            kind = ForwardExpectation if self.op.knows == "outputs" else Consistency
            return kind(self.op, case, subject, self.precision)
        is_the_reference = subject.backend == "numpy" and subject.callee.origin is None and case.dtype == "float64"
        if is_the_reference:
            return AnchoredExpectation(self.op, case, self.precision, QUICK_SAMPLES)
        return self.expectation_of(self.op, self.precision, case)

    def assess(self, case: Case, *, quick: bool = False, reported: Collection[tuple[Kind, str]] = ()) -> Assessment:
        """A failure rests on every sample, unless it is of a kind `reported` already, or `quick` is enough."""
        if not self.strict and (fatal := [each for each in self.deviations if each.could_kill(self.subject, case)]):
            return Assessment(case, Verdict(Status.UNSUPPORTED, reason=f"{fatal[0].name} could kill the process"))
        expectation, trial = self._expectation(case), Trial(self.subject, case, self._repeats)
        excuses = _Excuses(self, case, expectation, trial.first)
        assessment = excuses.sort(trial.judge(expectation.compare), GLANCE_SAMPLES)
        is_new = assessment.errors and not any(each.key in reported for each in assessment.errors)
        in_doubt = is_new or (assessment.verdict.closeness > 1 and not assessment.verdict.mismatches)
        if in_doubt and not quick and isinstance(expectation, Referenced):
            expectation.samples = FULL_SAMPLES
            assessment = excuses.sort(trial.judge(expectation.compare), FULL_SAMPLES)
        return assessment


class _Excuses:
    """What may excuse the failures of one case. Each is worked out once, and only when needed."""

    def __init__(
        self, triage: Triage, case: Case, expectation: Referenced | Consistency, ours: Outcome | Exception
    ) -> None:
        self._triage, self._case, self._expectation, self._ours = triage, case, expectation, ours
        self._models: dict[tuple[str, str], Referenced] = {}

    @cached_property
    def _theirs(self) -> Outcome | Exception | None:
        baseline = self._triage.baseline
        if baseline is None or any(each.could_kill(baseline, self._case) for each in self._triage.deviations):
            return None
        return Trial(baseline, self._case).first

    def sort(self, verdict: Verdict, samples: int) -> Assessment:
        assessment = Assessment(self._case, verdict)
        if isinstance(self._ours, Exception) and isinstance(self._theirs, Unsupported):
            return Assessment(self._case, Verdict(Status.UNSUPPORTED, reason=str(self._theirs)))
        if self._rightly_calls_it_singular():
            return Assessment(self._case, Verdict(Status.UNDECIDED))
        for mismatch in verdict.mismatches:
            if not self._triage.strict and (excuse := self._excuse(mismatch, samples)):
                assessment.excused.append((excuse, mismatch))
            else:
                assessment.errors.append(mismatch)
        if verdict.mismatches:
            verdict.status = Status.FAILED if assessment.errors else Status.KNOWN
        return assessment

    def _rightly_calls_it_singular(self) -> bool:
        if "LinAlgError" not in type(self._ours).__name__ or not isinstance(self._expectation, Expectation):
            return False
        if not (allowance := self._expectation.allowance).truth:  # tangents have none at extreme scales
            return True
        allowance.complete()
        return not all(np.isfinite(bounds + allowance.truth[slot]).all() for slot, bounds in allowance.bounds.items())

    def _excuse(self, mismatch: Mismatch, samples: int) -> str | None:
        op, unexplained, path = self._triage.op, mismatch.failing, self._triage.subject.path
        covering = [
            d for d in self._triage.deviations if path in d.paths and d.covers_mismatch(op, self._case, mismatch)
        ]
        if unmodelled := next((each for each in covering if each.excuses and each.excuses(mismatch)), None):
            return unmodelled.name
        if isinstance(self._ours, Exception):
            return SHARED if type(self._theirs) is type(self._ours) else None
        if mismatch.kind not in (Kind.VALUE, Kind.INVARIANT) or not isinstance(self._expectation, Referenced):
            return None
        modelled = [each for each in covering if each.has_model(op)]
        # Two causes can meet in one element: a faulty algorithm, run in another deviation's arithmetic.
        pairs = [(a, b) for a in modelled for b in modelled if a.ops[op.name] and b.arithmetic and not a.arithmetic]
        for deviation, beside in [*((each, each) for each in modelled), *pairs]:
            if (key := (deviation.name, beside.name)) not in self._models:
                model = deviation.model(op, beside.model(op, self._triage.precision)[1])
                self._models[key] = self._triage.expectation_of(*model, self._case)
            self._models[key].samples = samples
            # Only elements that are wrong even by the standard of the faulty algorithm remain.
            left = self._models[key].compare(self._ours.results, only={mismatch.slot}).mismatches
            if not left or not (unexplained := unexplained & left[0].failing).any():
                return deviation.name
        is_shared = (
            isinstance(self._theirs, Outcome)
            and self._expectation.closeness(mismatch, self._theirs.results) > SHARED_AT
        )
        return SHARED if is_shared else None

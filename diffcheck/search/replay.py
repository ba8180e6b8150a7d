"""Runs a stored case again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffcheck.case import Case
from diffcheck.errors import UsageError, require_known
from diffcheck.findings import fixture
from diffcheck.findings.finding import Finding
from diffcheck.findings.known_deviations import deviations_for
from diffcheck.frameworks.backends import own_subject, require_available
from diffcheck.frameworks.gpu_errors import ContextLost
from diffcheck.ops import find_op
from diffcheck.ops.declaration import Op
from diffcheck.optim import OPTIMIZERS, is_optimizer
from diffcheck.oracle.verdict import JUDGED, Status, Verdict
from diffcheck.strategies.domain import Axis, FromShape, SizeOf, option_value
from diffcheck.strategies.formats import is_float

from .explore import Search, as_search, lost_context_finding
from .generate import output_shapes
from .slicing import dimension_sizes
from .steps import own_step_search
from .triage import Triage, quietly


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


def own_triage(op: Op, backend: str, device: str, *, path: str | None = None, strict: bool = False) -> Triage:
    """For a backend's own version of an op."""
    if (subject := own_subject(op, backend, device, path)) is None:
        raise UsageError(f"{op.name} has no {backend} binding. Choose another backend.")
    return Triage(op, subject, deviations=deviations_for(op.name, backend), strict=strict)


def _options(op: Op, case: Case) -> Mapping[str, Any]:
    """The stored options, with defaults for those that the op has gained since."""
    for name in case.options:
        require_known("option", name, op.domain.options)
    options = dict(case.options)
    for name, option in op.domain.options.items():
        if isinstance(option, Axis | SizeOf):
            choices: Any = [-1 if isinstance(option, Axis) else 1]
        else:
            choices = option.choices(case.args[0].shape) if isinstance(option, FromShape) else option
        values = [option_value(choice, case.format) for choice in choices]
        value = options.setdefault(name, values[0])
        same_type = {type(each) for each in values} | ({int} if any(type(v) is float for v in values) else set())
        if type(value) not in same_type or (isinstance(value, str) and value not in values):
            raise ValueError(f"{value!r} is no valid {name}")
    return options


def validated(op: Op, case: Case, path: Path) -> Case:
    """The case, if it is a valid call of the op."""
    try:
        if list(case.inputs) != (names := [each.name for each in op.domain.inputs]):
            raise ValueError(f"{op.name} takes {', '.join(names)}")
        case = replace(case, options=_options(op, case), fixed=op.domain.fixed)
        sizes = dimension_sizes(op.domain, case)
        if not op.domain.accepts(sizes, case.options):
            raise ValueError(f"its {', '.join(op.domain.constrained)} don't go together")
        for each in op.domain.inputs:
            array = case.inputs[each.name]
            if array.dtype.name != (case.dtype if each.is_float else "bool" if each.kind == "mask" else "int64"):
                raise ValueError(f"{each.name} can't have dtype {array.dtype.name}")
            if each.bound:
                ids = array[array != case.options[each.ignored]] if each.ignored else array
                if ((ids < 0) | (ids >= sizes[each.bound])).any():
                    raise ValueError(f"{each.name} is out of range")
        with quietly():
            shapes = output_shapes(op, case.inputs, case.options)
        wrong_type = any(not is_float(array) or array.dtype.name != case.dtype for array in case.upstream)
        if case.upstream and (wrong_type or (op.knows != "shapes" and shapes != [g.shape for g in case.upstream])):
            raise ValueError(f"the upstream gradients must be {case.dtype}, of shapes {shapes}")
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise fixture.damaged(path, error) from None
    return case


def replay_case(searched: Triage | Search, case: Case) -> Replayed:
    search = as_search(searched)
    with quietly():
        try:
            assessment = search.assess(case)
        except ContextLost as lost:
            return Replayed(Status.FAILED, lost_context_finding(search, lost))
        if assessment.errors or assessment.excused:
            excuse = None if assessment.errors else assessment.excused[0][0]
            return Replayed(assessment.verdict.status, search.write_up(assessment, excuse), assessment.verdict)
    return Replayed(assessment.verdict.status, None, assessment.verdict)


def own_search(name: str, backend: str, device: str, *, path: str | None = None, strict: bool = False) -> Search:
    """For a backend's own version of an op or an optimizer."""
    if is_optimizer(name):
        return own_step_search(OPTIMIZERS[name], backend, device, strict=strict)
    return as_search(own_triage(find_op(name), backend, device, path=path, strict=strict))


def stored_op(stored: fixture.Fixture, path: Path) -> Op:
    try:
        require_available(stored.backend, stored.device, stored.path)
        return find_op(stored.case.op)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def replay_own(stored: fixture.Fixture, path: Path, *, strict: bool = False) -> Replayed:
    """Replays a fixture on the backend's own op or optimizer."""
    if is_optimizer(stored.case.op):
        require_available(stored.backend, stored.device)
        search = own_step_search(OPTIMIZERS[stored.case.op], stored.backend, stored.device, strict=strict)
        return replay_case(search, search.validated(stored.case, path))
    op = stored_op(stored, path)
    triage = own_triage(op, stored.backend, stored.device, path=stored.path, strict=strict)
    return replay_case(triage, validated(op, stored.case, path))

"""Which cases are rare, and how a sound kernel may refuse them."""

from dataclasses import replace

from diffcheck.core.case import Case, Value
from diffcheck.core.pattern import USUAL, Calling
from diffcheck.core.slot import Slot
from diffcheck.running.blame import is_deliberate
from diffcheck.running.gpu_errors import is_failed_launch
from diffcheck.running.isolation import Hang, ProcessDied
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.layouts import FAR_APART
from diffcheck.strategies.triggers import LONG

OTHER_IDS = {"int64": "int32", "int32": "int64"}


def with_usual_ids(domain: Domain, case: Case) -> Case:
    """The case itself, if its integers have the types that the domain gives them."""
    usual = {each.name: each.dtype or "int64" for each in domain.inputs if each.kind in ("ids", "whole")}
    changed = {
        Slot.input(name): Value.of(case.inputs[name].astype(dtype), case.input(name).layout)
        for name, dtype in usual.items()
        if case.inputs[name].dtype.name == OTHER_IDS.get(dtype)
    }
    return replace(case, values={**case.values, **changed}) if changed else case


def is_rare(domain: Domain, case: Case) -> bool:
    """Whether a sound kernel may well refuse it, although the domain has it."""
    is_long = any(size > LONG for array in case.args for size in array.shape)
    return is_long or case.pattern != USUAL or FAR_APART in case.layouts.values() or _is_of_another_type(domain, case)


def has_rare_options(domain: Domain, case: Case) -> bool:
    return any(case.options[name] in values for name, values in domain.rare.items())


def _is_of_another_type(domain: Domain, case: Case) -> bool:
    """Whether a sound kernel may fail on it in any way that raises, as one does that takes a tuple for a number."""
    is_inference = case.pattern.calling is Calling.INFERENCE
    is_empty = any(
        x.dims[:1] and x.dims[0][-1] in domain.may_be_empty and not len(case.inputs[x.name]) for x in domain.inputs
    )
    return is_inference or is_empty or has_rare_options(domain, case) or with_usual_ids(domain, case) is not case


def is_refusal(domain: Domain, case: Case, error: Exception, *, is_users: bool) -> bool:
    """A user's kernel may refuse a rare case, but not die of it. A framework's may refuse an integer type."""
    if isinstance(error, ProcessDied | Hang) or is_failed_launch(str(error)):
        return False
    if not is_users:
        return with_usual_ids(domain, case) is not case
    return _is_of_another_type(domain, case) or (is_deliberate(error) and is_rare(domain, case))

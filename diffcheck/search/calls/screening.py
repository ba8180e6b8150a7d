"""The cheaper standards by which a rarer case passes without the reference's simulation."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from diffcheck.core.case import Case, Outcome
from diffcheck.core.pattern import USUAL, Calling
from diffcheck.native.processors import Processor
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.blocks import is_huge
from diffcheck.oracle.expectation import wrong_form
from diffcheck.oracle.glance import agree
from diffcheck.oracle.judge import Returned, Trial, fingerprints

from .costly import is_costly
from .excuses import Excuses, Grounds

_SCREENED_FROM = 100  # elements
# Not the call in the same memory: a cache that is keyed on an address could be as stale in the usual call.
_AS_USUAL = (Calling.FROZEN, Calling.NO_GRAD, Calling.INFERENCE, Calling.TWICE, Calling.UNUSED)


def _agrees_with_the_usual_call(grounds: Grounds, case: Case) -> bool:
    """Bit for bit."""
    ours, usual = (fingerprints(grounds.subject, each) for each in (case, replace(case, pattern=USUAL)))
    due = {slot: each for slot, each in usual.items() if not slot.is_gradient or slot.name in case.asked}
    return bool(ours) and ours == due


def _agrees_with_a_standard(grounds: Grounds, case: Case, on: Processor, *, strict: bool) -> bool:
    """With the baseline or with the truth. A user's reference could be too slow in float64."""
    op, truth = grounds.op, cache(partial(evaluate, grounds.op, case))
    if grounds.baseline is None or not isinstance(ours := Trial(grounds.subject, case).first, Outcome):
        return False
    if not grounds.is_reference and (strict or grounds.baseline.compiles):
        pairs = ((slot, ours.results.get(slot), x) for slot, x in truth().items())
        is_formed = all(
            got is not None and not wrong_form(slot, got, x, op.format_of(case, slot)) for slot, got, x in pairs
        )
        return is_formed and len(ours.results) == len(truth()) and agree(case, ours, [truth], on)
    if not isinstance(theirs := Excuses(grounds, case).theirs, Outcome):
        return False
    forms = [{slot: None if x is None else x.dtype.name for slot, x in each.results.items()} for each in (ours, theirs)]
    standards: list[Callable[[], Returned]] = [lambda: theirs.results]
    return forms[0] == forms[1] and agree(case, ours, standards if grounds.is_reference else [*standards, truth], on)


def passes_at_once(grounds: Grounds, case: Case, on: Processor, *, strict: bool) -> bool:
    if case.size <= _SCREENED_FROM or grounds.subject.route.has_tangents:
        return False
    if case.pattern == USUAL:
        return not is_huge(grounds.op, case) and _agrees_with_a_standard(grounds, case, on, strict=strict)
    return (
        case.pattern.calling in _AS_USUAL and is_costly(grounds.op, case) and _agrees_with_the_usual_call(grounds, case)
    )

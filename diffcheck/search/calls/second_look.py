"""Holds a failure that rests on reruns of a user's reference to the shadow, as far as that can be afforded.

Reruns don't round a step that the reference takes in a wider dtype, and they know of no excuse.
"""

from collections.abc import Set
from dataclasses import replace

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Status, Verdict
from diffcheck.errors import Refused
from diffcheck.oracle.allowance import FULL_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.excerpts import Excerpt, excerpts_at
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.judge import Returned
from diffcheck.oracle.neighbours import Neighbours

from .costly import is_within_reach
from .excuses import Excuses, Grounds
from .user_reference import in_expected_dtype

_CHEAP = 2**20  # elements of a case that can have every sample


def _in_shadow(
    grounds: Grounds, case: Case, results: Returned, only: Set[Slot] | None, *, strict: bool
) -> Verdict | None:
    """None if the reference can't be run so."""
    op, excuses = grounds.op, Excuses(grounds, case)
    results = in_expected_dtype(op, results, case, lambda: excuses.theirs)
    try:
        expectation = Expectation(op, case, grounds.precision, QUICK_SAMPLES)
        expectation.neighbours, expectation.excuser = Neighbours(), excuses.excuser(case, strict=strict)
        verdict = expectation.compare(results, only)
        if verdict.mismatches and not any(each.is_settled for each in verdict.mismatches) and case.size <= _CHEAP:
            expectation.samples = excuses.samples = FULL_SAMPLES
            verdict = expectation.compare(results, only)
    except Refused:
        return None
    return verdict


def _passes(grounds: Grounds, excerpt: Excerpt, slot: Slot, *, strict: bool) -> bool:
    verdict = _in_shadow(replace(grounds, op=excerpt.op), excerpt.case, excerpt.results, {slot}, strict=strict)
    return verdict is not None and not verdict.mismatches


def after_a_second_look(
    grounds: Grounds, case: Case, failed: Verdict, ours: Returned, theirs: Returned, *, strict: bool
) -> Verdict:
    """At the row of each worst element or, where no row can be cut out, at the whole case."""
    has_cleared = False
    for wrong in failed.mismatches:
        # One that passes is enough: the reference may agree with itself by chance on one that is cut too fine.
        excerpts = excerpts_at(grounds.op, case, wrong, ours, theirs, grounds.run_baseline)
        passes = (_passes(grounds, each, wrong.slot, strict=strict) for each in excerpts)
        if (first := next(passes, None)) is None:
            continue
        if not first and not any(passes):
            return replace(failed, mismatches=sorted(failed.mismatches, key=lambda each: each is not wrong))
        has_cleared = True
    if has_cleared:  # the other rows may be as sound, or not
        return Verdict(Status.UNDECIDED, compared=failed.compared)
    whole = _in_shadow(grounds, case, ours, None, strict=strict) if is_within_reach(grounds.op, case, "cpu") else None
    return failed if whole is None or whole.mismatches else whole

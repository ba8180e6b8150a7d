"""Holds a failure that rests on reruns of a user's reference to the shadow, as far as that can be afforded.

Reruns don't round a step that the reference takes in a wider dtype, and they know of no excuse.
"""

from dataclasses import replace

from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Status, Verdict
from diffcheck.errors import Refused
from diffcheck.oracle.allowance import FULL_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.excerpts import Excerpt, excerpt_at
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.judge import Returned
from diffcheck.oracle.neighbours import Neighbours

from .costly import is_within_reach
from .excuses import Excuses, Grounds
from .user_reference import in_expected_dtype

_OF_A_WHOLE = 2  # samples


def _holds(grounds: Grounds, excerpt: Excerpt, slot: Slot, *, strict: bool) -> bool:
    op, case = excerpt.op, excerpt.case
    excuses = Excuses(replace(grounds, op=op), case)
    results = in_expected_dtype(op, excerpt.results, case, lambda: excuses.theirs)
    try:
        expectation = Expectation(op, case, grounds.precision, QUICK_SAMPLES)
        expectation.neighbours, expectation.excuser = Neighbours(), excuses.excuser(case, strict=strict)
        wrong = expectation.compare(results, {slot}).mismatches
        if wrong and not wrong[0].is_settled:
            expectation.samples = excuses.samples = FULL_SAMPLES
            wrong = expectation.compare(results, {slot}).mismatches
    except Refused:
        return True
    return bool(wrong)


def _in_shadow(grounds: Grounds, case: Case, ours: Returned, theirs: Returned) -> Verdict | None:
    if not is_within_reach(grounds.op, case, "cpu"):
        return None
    try:
        expectation = Expectation(grounds.op, case, grounds.precision, _OF_A_WHOLE)
        expectation.neighbours = Neighbours()
        return expectation.compare(in_expected_dtype(grounds.op, ours, case, lambda: Outcome(theirs)))
    except Refused:
        return None


def after_a_second_look(
    grounds: Grounds, case: Case, failed: Verdict, ours: Returned, theirs: Returned, *, strict: bool
) -> Verdict:
    """At the row of each worst element or, where no row can be cut out, at the whole case."""
    has_cleared = False
    for wrong in failed.mismatches:
        if excerpt := excerpt_at(grounds.op, case, wrong, ours, theirs, grounds.run_baseline):
            if _holds(grounds, excerpt, wrong.slot, strict=strict):
                return replace(failed, mismatches=sorted(failed.mismatches, key=lambda each: each is not wrong))
            has_cleared = True
    if has_cleared:  # the other rows may be as sound, or not
        return Verdict(Status.UNDECIDED, compared=failed.compared)
    whole = _in_shadow(grounds, case, ours, theirs)
    return failed if whole is None or whole.mismatches else whole

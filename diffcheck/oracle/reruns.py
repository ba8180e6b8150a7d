"""Judges a case that is too large to simulate. The reference runs as it is, on inputs that are shaken by a rounding."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Mismatch, Status, Verdict
from diffcheck.native.precision import Precision
from diffcheck.native.rounding import error_growth
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import Array, Shape

from .allowance import FAILS_AT
from .expectation import missing, wrong_count, wrong_form
from .gaps import Gaps
from .glance import CROSSING, arithmetic_of, longest_sum
from .judge import Returned, Run
from .variants import in_a_wider_dtype, shaken, with_values_moved

SHAKES, QUICK_SHAKES = 6, 3


class _Comparison:
    """The gaps of one case's results."""

    def __init__(self, judge: "Reruns", case: Case, ours: Returned, theirs: Returned) -> None:
        self._op, self._case, self._arithmetic = judge.op, case, arithmetic_of(case, judge.precision)
        self.gaps = {slot: self._gaps(slot, ours.get(slot), like) for slot, like in theirs.items()}
        self.outputs = [each for slot, each in self.gaps.items() if not slot.is_gradient]
        self._reruns = _reruns(judge.op, case, self._arithmetic.roundoff, judge.shakes, judge.reference)

    def _gaps(self, slot: Slot, got: Array | None, like: Array | None) -> Gaps:
        case, fmt = self._case, self._op.format_of(self._case, slot)
        ours, theirs = (np.zeros(case.inputs[slot.name].shape, fmt.dtype) if x is None else x for x in (got, like))
        arithmetic = replace(self._arithmetic, max=fmt.max, subnormal=fmt.subnormal)
        # Terms may be added one by one along an axis. No sound kernel adds all elements of a large array so.
        longest_axis = max(max(x.shape, default=1) for x in case.args)
        growth = max(error_growth(np, longest_axis), longest_sum(case, theirs) ** 0.5 / 2)
        return Gaps(ours, theirs, arithmetic, growth, self._op.exempt(case, slot, theirs.shape))

    def refine(self) -> bool:
        """False if there is no further run."""
        if (rerun := next(self._reruns, None)) is None:
            return False
        for slot, gaps in self.gaps.items():
            gaps.narrow(rerun.get(slot))
        return True


def _reruns(op: Op, case: Case, roundoff: float, shakes: int, reference: Run) -> Iterator[Returned]:
    """Last in a wider dtype, which shows where the reference itself is off, as after an overflow."""
    for number in range(shakes):
        yield reference(shaken(op, case, roundoff, number))
    yield in_a_wider_dtype(case, reference)


def _passes(gaps: Gaps) -> bool:
    """Of a million elements, some stray further than a few runs show."""
    return gaps.worst <= FAILS_AT and gaps.share(1) <= CROSSING


@dataclass
class Reruns:
    """Stands in for an `Expectation`. What the reference gave in the case's own dtype counts as right."""

    op: Op
    case: Case
    precision: Precision
    theirs: Returned
    subject: Run
    reference: Run
    shakes: int = SHAKES

    def _wrong_forms(self, ours: Returned) -> list[Mismatch]:
        if count := wrong_count(ours, self.theirs):
            return [count]
        forms = (
            wrong_form(slot, got, like, self.op.format_of(self.case, slot))
            for slot, like in self.theirs.items()
            if (got := ours.get(slot)) is not None and like is not None
        )
        return [each for each in forms if each is not None]

    @cached_property
    def _moved(self) -> _Comparison | None:
        """Errors of rounding follow the values to their new places, while a wrong index stays."""
        if (case := with_values_moved(self.op, self.case)) is None:
            return None
        ours, theirs = self.subject(case), self.reference(case)
        is_alike = _shapes(ours) == _shapes(theirs) == _shapes(self.theirs)
        return _Comparison(self, case, ours, theirs) if is_alike else None

    def _judged(self, own: _Comparison, slot: Slot) -> Verdict:
        gaps, fails_at = own.gaps[slot], 1.0 if self.case.tight else FAILS_AT
        if _passes(gaps):  # a gradient may rightly cancel to nothing, but then an output says too little
            return Verdict(Status.UNDECIDED if gaps.is_swamped and not slot.is_gradient else Status.PASSED)
        # Backward rules start from the output, so they are out of range with it.
        if slot.is_gradient and any(each.is_out_of_range for each in own.outputs):
            return Verdict(Status.OUT_OF_RANGE)
        if gaps.has_lost_numbers:
            is_beyond = slot.is_gradient and gaps.is_out_of_range  # an output's row can have a second look
            return Verdict(Status.OUT_OF_RANGE) if is_beyond else _failed(gaps.mismatch(slot, fails_at))
        if any(each.is_swamped for each in (gaps, *own.outputs)):
            return Verdict(Status.UNDECIDED)
        may_jump = slot.is_gradient or self.op.jumps
        if gaps.share(fails_at) > CROSSING or (gaps.worst > FAILS_AT and not may_jump):
            return _failed(gaps.mismatch(slot, fails_at))
        if gaps.worst > FAILS_AT:
            if (moved := self._moved) is None:
                return Verdict(Status.UNDECIDED)
            if _recurs(slot, gaps, moved):
                return _failed(gaps.mismatch(slot, FAILS_AT, also_in=moved.gaps[slot]))
        return Verdict(Status.UNDECIDED, has_doubts=True) if gaps.share(1) > CROSSING else Verdict(Status.PASSED)

    def compare(self, results: Returned) -> Verdict:
        if wrong := self._wrong_forms(results):
            return Verdict(Status.FAILED, wrong, compared=set(self.theirs))
        own = _Comparison(self, self.case, results, self.theirs)
        verdict = Verdict(Status.PASSED, compared=set(own.gaps))
        while not all(map(_passes, own.gaps.values())) and own.refine():
            verdict.samples += 1
        for slot, gaps in own.gaps.items():
            verdict.absorb(part := self._judged(own, slot))
            verdict.mismatches += [missing(slot) if results.get(slot) is None else each for each in part.mismatches]
            verdict.has_evidence |= gaps.has_evidence
            if part.status is Status.PASSED and gaps.is_exercised and not gaps.is_swamped:
                verdict.exercised.add(slot)
        if verdict.status is Status.PASSED and not any(each.has_evidence for each in own.outputs):
            verdict.status = Status.UNDECIDED
        return verdict


def _shapes(results: Returned) -> dict[Slot, Shape]:
    return {slot: x.shape for slot, x in results.items() if x is not None}


def _failed(mismatch: Mismatch) -> Verdict:
    return Verdict(Status.FAILED, [mismatch])


def _recurs(slot: Slot, gaps: Gaps, moved: _Comparison) -> bool:
    """Whether most of a few wrong elements are wrong again. If not, they have crossed a kink or broken a tie."""
    while 2 * gaps.count(FAILS_AT, also_in=moved.gaps[slot]) > gaps.count(FAILS_AT):
        if not moved.refine():
            return True
    return False

"""A cheap look at a costly case: the subject beside a standard that ran in the same dtype, with no shadow."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Slot
from diffcheck.native.namespace import Namespace
from diffcheck.native.precision import Precision
from diffcheck.native.processors import HOST, Processor
from diffcheck.native.rounding import JITTER, error_growth
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import FORMATS, Array, Format, is_float

from .allowance import CONSTANT, FAILS_AT, Results, own_roundoff, widen
from .expectation import Expectation
from .judge import Returned
from .places import Gross, recurring
from .sieve import strays

_CROSSING = 0.01  # of the elements: so many may lie on the other side of a kink or a boundary
_OF_A_SUM = 0.0025  # of a gradient's largest element: what a few such terms may add to one that sums them
_IN_A_WRONG_SLICE = 1 / 16  # of an element's size: its allowance there
_SAMPLED, _FEW_SAMPLED = 2**16, 500

Again = Callable[[], tuple[Returned, Returned]]


def _is_close(ours: Array, theirs: Array, fmt: Format, terms: int, on: Processor) -> bool:
    """Within the roundoff of each element and of a typical one. A few, being ill conditioned, may lose half their
    digits."""
    if not is_float(theirs) or not theirs.size:
        return bool(np.array_equal(ours, theirs))
    dtype = fmt.accumulator.dtype
    typical = float(np.abs(theirs.flat[:: theirs.size // _FEW_SAMPLED | 1].astype(dtype)).mean()) + fmt.tiny
    tight = CONSTANT * JITTER * (fmt.roundoff + fmt.accumulator.roundoff * math.sqrt(terms) * 2)
    worst, number = strays(ours, theirs, typical, tight, dtype, on)
    return worst <= max(CONSTANT * math.sqrt(fmt.roundoff), tight) and number <= _CROSSING * theirs.size


def agree(case: Case, ours: Outcome, standards: Sequence[Callable[[], Returned]], on: Processor = HOST) -> bool:
    """Whether each result is that of some standard, but for rounding."""
    largest, longest = max(x.size for x in case.args), max(max(x.shape, default=1) for x in case.args)

    def is_like(slot: Slot, got: Array, theirs: Returned) -> bool:
        if (like := theirs.get(slot)) is None or got.shape != like.shape:
            return False
        return _is_close(got, like, case.arithmetic, max(largest // max(like.size, 1), longest), on)

    given = {slot: got for slot, got in ours.results.items() if got is not None}
    is_plain = not ours.side_effects and not ours.shared
    return is_plain and all(any(is_like(*each, theirs()) for theirs in standards) for each in given.items())


def _sampled_sizes(values: Array) -> Array:
    return np.abs(widen(values.flat[:: values.size // _SAMPLED + 1]))


def _floor(case: Case, precision: Precision, slot: Slot, values: Array, *, is_final: bool) -> float:
    """What each element of a result is allowed beside its own roundoff."""
    sizes = np.abs(values) if is_final else _sampled_sizes(values)
    sizes = sizes[np.isfinite(sizes)]
    scale = np.asarray(sizes.max(initial=0) if is_final or not sizes.size else np.quantile(sizes, 0.75))
    stated = FORMATS["float16" if precision.names else "float64"]
    arithmetic = max(case.arithmetic, stated, key=lambda each: each.roundoff)
    # A gradient, or a result that is reduced, may be a sum over all of an input.
    longest = max(max(x.size // values.size, *x.shape, 1) for x in case.args)
    growth = error_growth(np, longest) if is_final else longest**0.5 / 2
    crossing = _OF_A_SUM * scale if is_final and slot.is_gradient else 0
    return float(crossing + own_roundoff(scale, arithmetic) + own_roundoff(scale * growth, arithmetic.accumulator))


def passes_in_parts(op: Op, case: Case, precision: Precision, ours: Outcome, theirs: Returned, on: Processor) -> bool:
    """Whether any `Glance` would pass, and tell each result from zeros. It makes no float64 copy of a whole result."""

    def is_close(slot: Slot, got: Array | None, like: Array | None) -> bool:
        if got is None or like is None or (got.dtype, got.shape) != (like.dtype, like.shape) or not like.size:
            return False
        if (fmt := op.format_of(case, slot)).dtype != like.dtype or not fmt.is_computed:
            return False
        floor, relative = _floor(case, precision, slot, like, is_final=False), CONSTANT * JITTER * fmt.roundoff
        largest = _sampled_sizes(like).max()
        if not largest > FAILS_AT * (relative * largest + floor):
            return False
        return strays(got, like, floor / relative, relative, fmt.accumulator.dtype, on).worst <= relative

    is_plain = not ours.side_effects and ours.results.keys() == theirs.keys() and not op.invariants
    return is_plain and all(is_close(slot, got, theirs[slot]) for slot, got in ours.results.items())


class Glance(Expectation):
    """Errors count against a result's typical size. If this is the last word, they count against its largest.

    `again` gives the subject's and the standard's results with the values in other places. An error that stays in its
    place gets none of the last word's leniency.
    """

    def __init__(
        self, op: Op, case: Case, precision: Precision, theirs: Returned, again: Again, *, is_final: bool
    ) -> None:
        self._theirs, self._again, self._is_final, self._has_jumps = theirs, cache(again), is_final, bool(op.jumps)
        super().__init__(op, case, precision, samples=0)

    def _evaluate(self, xp: Namespace) -> Results:
        absent = {Slot.gradient(name): self.case.inputs[name].shape for name in self.case.differentiable}
        return {slot: np.zeros(absent[slot]) if x is None else widen(x) for slot, x in self._theirs.items()}

    def _storing(self, slot: Slot, values: Array) -> Array:
        least = super()._storing(slot, values)
        if not is_float(values) or not values.size:
            return least
        return np.asarray(least + _floor(self.case, self._precision, slot, values, is_final=self._is_final))

    def _distance(self, slot: Slot, got: Array, expected: Array, ignored: Array | np.bool_) -> Array:
        """Nothing tells here which elements stand at a kink. So in a last word, a few may differ."""
        error = super()._distance(slot, got, expected, ignored)
        if not self._is_final:
            return error
        may_jump = slot.is_gradient or self._has_jumps
        is_rare = may_jump and (error > self._least[slot]).sum() <= _CROSSING * error.size
        may_differ = is_rare & np.isfinite(got)
        if is_float(expected) and expected.ndim and expected.size:
            may_differ &= ~self._staying(slot, error, expected, is_rare=is_rare)
        return np.where(may_differ | ~np.isfinite(expected), 0, error)

    def _staying(self, slot: Slot, error: Array, expected: Array, *, is_rare: bool) -> Array:
        """The elements that are wrong whatever their values. In a wrong slice, their allowance is narrowed."""
        failing = is_rare & (error > FAILS_AT * self._least[slot])
        gross = Gross.among(error, expected, self.case.arithmetic)
        if not failing.any() and not any(each.any() for each in gross.slices):
            return np.asarray(False)
        ours, theirs = (each.get(slot) for each in self._again())
        if ours is None or theirs is None or not ours.shape == theirs.shape == expected.shape:
            return np.asarray(False)
        theirs = widen(theirs)
        other_error = np.abs(ours - theirs)
        in_slices = gross.also_in(Gross.among(other_error, theirs, self.case.arithmetic))
        staying = in_slices | recurring(failing, other_error > FAILS_AT * self._storing(slot, theirs))
        self.allowance.bounds[slot] = np.where(in_slices, np.abs(expected) * _IN_A_WRONG_SLICE, self._least[slot])
        return np.asarray(staying)

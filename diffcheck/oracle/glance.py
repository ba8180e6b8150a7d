"""A cheap look at a costly case: the subject beside a standard that ran in the same dtype, with no shadow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Slot
from diffcheck.native.namespace import Namespace
from diffcheck.native.precision import Precision
from diffcheck.native.processors import HOST, Processor
from diffcheck.native.rounding import JITTER
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import FORMATS, Array, Format, is_float

from .allowance import CONSTANT, FAILS_AT, Results, own_roundoff, widen
from .expectation import Expectation
from .judge import Returned
from .sieve import strays

CROSSING = 0.01  # of the elements: so many may lie on the other side of a kink or a boundary
_SAMPLED, _FEW_SAMPLED = 2**16, 500


def _is_close(ours: Array, theirs: Array, fmt: Format, terms: int, on: Processor) -> bool:
    """Within the roundoff of each element and of a typical one. A few, being ill conditioned, may lose half their
    digits."""
    if not is_float(theirs) or not theirs.size:
        return bool(np.array_equal(ours, theirs))
    dtype = fmt.accumulator.dtype
    typical = float(np.abs(theirs.flat[:: theirs.size // _FEW_SAMPLED | 1].astype(dtype)).mean()) + fmt.tiny
    tight = CONSTANT * JITTER * (fmt.roundoff + fmt.accumulator.roundoff * math.sqrt(terms) * 2)
    worst, number = strays(ours, theirs, typical, tight, dtype, on)
    return worst <= max(CONSTANT * math.sqrt(fmt.roundoff), tight) and number <= CROSSING * theirs.size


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


def arithmetic_of(case: Case, precision: Precision) -> Format:
    """TF32 and fast math are no coarser than float16."""
    stated = FORMATS["float16" if precision.names else "float64"]
    return replace(case.arithmetic, roundoff=max(case.arithmetic.roundoff, stated.roundoff))


def longest_sum(case: Case, result: Array) -> int:
    """A gradient, or a result that is reduced, may be a sum over all of an input."""
    return max(max(x.size // max(result.size, 1), *x.shape, 1) for x in case.args)


def _floor(case: Case, precision: Precision, values: Array) -> float:
    """What each element of a result is allowed beside its own roundoff."""
    sizes, arithmetic = _sampled_sizes(values), arithmetic_of(case, precision)
    sizes = sizes[np.isfinite(sizes)]
    scale, growth = np.asarray(np.quantile(sizes, 0.75) if sizes.size else 0.0), longest_sum(case, values) ** 0.5 / 2
    return float(own_roundoff(scale, arithmetic) + own_roundoff(scale * growth, arithmetic.accumulator))


def passes_in_parts(op: Op, case: Case, precision: Precision, ours: Outcome, theirs: Returned, on: Processor) -> bool:
    """Whether any `Glance` would pass, and tell each result from zeros. It makes no float64 copy of a whole result."""

    def is_close(slot: Slot, got: Array | None, like: Array | None) -> bool:
        if got is None or like is None or (got.dtype, got.shape) != (like.dtype, like.shape) or not like.size:
            return False
        if (fmt := op.format_of(case, slot)).dtype != like.dtype or not fmt.is_computed:
            return False
        floor, relative = _floor(case, precision, like), CONSTANT * JITTER * fmt.roundoff
        largest = _sampled_sizes(like).max()
        if not largest > FAILS_AT * (relative * largest + floor):
            return False
        return strays(got, like, floor / relative, relative, fmt.accumulator.dtype, on).worst <= relative

    is_plain = not ours.side_effects and ours.results.keys() == theirs.keys() and not op.invariants
    return is_plain and all(is_close(slot, got, theirs[slot]) for slot, got in ours.results.items())


class Glance(Expectation):
    """Errors count against a result's typical size. What fails here needs a closer look."""

    def __init__(self, op: Op, case: Case, precision: Precision, theirs: Returned) -> None:
        self._theirs = theirs
        super().__init__(op, case, precision, samples=0)

    def _evaluate(self, xp: Namespace) -> Results:
        absent = {Slot.gradient(name): self.case.inputs[name].shape for name in self.case.differentiable}
        return {slot: np.zeros(absent[slot]) if x is None else widen(x) for slot, x in self._theirs.items()}

    def _storing(self, slot: Slot, values: Array) -> Array:
        least = super()._storing(slot, values)
        if not is_float(values) or not values.size:
            return least
        return np.asarray(least + _floor(self.case, self._precision, values))

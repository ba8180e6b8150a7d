"""A cheap look at a costly case: the subject beside a standard that ran in the same dtype, with no shadow."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Slot
from diffcheck.native.namespace import Namespace
from diffcheck.native.precision import Precision
from diffcheck.native.rounding import JITTER, error_growth
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import FORMATS, Array, Format, is_float

from .allowance import CONSTANT, Results, own_roundoff, widen
from .expectation import Expectation
from .judge import Returned

_CROSSING = 0.01  # of the elements: so many may lie on the other side of a kink or a boundary
_OF_A_SUM = 0.0025  # of a gradient's largest element: what a few such terms may add to one that sums them
_SAMPLED, _FEW_SAMPLED = 2**16, 500


def _is_close(ours: Array, theirs: Array, fmt: Format, terms: int) -> bool:
    """Within the roundoff of each element and of a typical one. A few, being ill conditioned, may lose half their
    digits. It takes a few passes, in no wider type than needed."""
    if not is_float(theirs) or not theirs.size:
        return bool(np.array_equal(ours, theirs))
    ours, theirs = (each.astype(fmt.accumulator.dtype, copy=False).ravel() for each in (ours, theirs))
    sizes = np.abs(theirs)
    typical = float(sizes[:: sizes.size // _FEW_SAMPLED | 1].mean()) + fmt.tiny
    errors = np.abs(ours - theirs) / (sizes + typical)
    tight = CONSTANT * JITTER * (fmt.roundoff + fmt.accumulator.roundoff * math.sqrt(terms) * 2)
    loose, worst = max(CONSTANT * math.sqrt(fmt.roundoff), tight), errors.max()
    return bool(worst <= tight or (worst <= loose and (errors > tight).mean() <= _CROSSING))


def agree(case: Case, ours: Outcome, standards: Sequence[Callable[[], Returned]]) -> bool:
    """Whether each result is that of some standard, but for rounding."""
    largest, longest = max(x.size for x in case.args), max(max(x.shape, default=1) for x in case.args)

    def is_like(slot: Slot, got: Array, theirs: Returned) -> bool:
        if (like := theirs.get(slot)) is None or got.shape != like.shape:
            return False
        return _is_close(got, like, case.arithmetic, max(largest // max(like.size, 1), longest))

    given = {slot: got for slot, got in ours.results.items() if got is not None}
    is_plain = not ours.side_effects and not ours.shared
    return is_plain and all(any(is_like(*each, theirs()) for theirs in standards) for each in given.items())


class Glance(Expectation):
    """Errors count against a result's typical size. If this is the last word, they count against its largest."""

    def __init__(self, op: Op, case: Case, precision: Precision, theirs: Returned, *, is_final: bool) -> None:
        self._theirs, self._is_final, self._has_jumps = theirs, is_final, bool(op.jumps)
        super().__init__(op, case, precision, samples=0)

    def _evaluate(self, xp: Namespace) -> Results:
        absent = {Slot.gradient(name): self.case.inputs[name].shape for name in self.case.differentiable}
        return {slot: np.zeros(absent[slot]) if x is None else widen(x) for slot, x in self._theirs.items()}

    def _storing(self, slot: Slot, values: Array) -> Array:
        least = super()._storing(slot, values)
        if not is_float(values) or not values.size:
            return least
        sizes = np.abs(values.ravel()[:: 1 if self._is_final else values.size // _SAMPLED + 1])
        sizes = sizes[np.isfinite(sizes)]
        scale = np.asarray(sizes.max(initial=0) if self._is_final or not sizes.size else np.quantile(sizes, 0.75))
        arithmetic = max(
            self.case.arithmetic,
            FORMATS["float16" if self._precision.names else "float64"],
            key=lambda each: each.roundoff,
        )
        # A gradient, or a result that is reduced, may be a sum over all of an input.
        longest = max(max(x.size // values.size, *x.shape, 1) for x in self.case.args)
        growth = error_growth(np, longest) if self._is_final else longest**0.5 / 2
        least = least + (_OF_A_SUM * scale if self._is_final and slot.is_gradient else 0)
        return np.asarray(
            least + own_roundoff(scale, arithmetic) + own_roundoff(scale * growth, arithmetic.accumulator)
        )

    def _distance(self, slot: Slot, got: Array, expected: Array, ignored: Array | np.bool_) -> Array:
        """Nothing tells here which elements stand at a kink. So in a last word, a few may differ."""
        error = super()._distance(slot, got, expected, ignored)
        if not self._is_final:
            return error
        may_jump = slot.is_gradient or self._has_jumps
        is_rare = may_jump and (error > self._least[slot]).sum() <= _CROSSING * error.size
        return np.where((is_rare & np.isfinite(got)) | ~np.isfinite(expected), 0, error)

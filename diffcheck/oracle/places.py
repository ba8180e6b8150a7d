"""Varies a costly case, to tell rounding, which follows the values, from an error that belongs to a place."""

from typing import NamedTuple

import numpy as np

from diffcheck.core.case import Case
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import Array, Format

from .allowance import own_roundoff

_SAMPLED = 2**16
_FEWEST = 16  # elements of a slice
_GROSSLY = 0.5  # of an element's size
_MOSTLY = 0.75


def _rolled(array: Array) -> Array:
    return np.roll(array, [size // 3 + 1 for size in array.shape], range(array.ndim)) if array.ndim else array


def with_values_moved(op: Op, case: Case) -> Case | None:
    """The same numbers in other places. None if most of some input stays as it was: ties would be broken alike."""
    names = {*case.differentiable, *(each.name for each in op.domain.inputs if each.is_free)}
    moved = {name: _rolled(case.inputs[name]) for name in names}
    is_still = (x.size > 1 and 2 * np.count_nonzero(x != case.inputs[name]) < x.size for name, x in moved.items())
    if not moved or any(is_still):
        return None
    return case.with_inputs(moved).with_upstream([_rolled(each) for each in case.upstream])


def recurring(first: Array, second: Array) -> Array:
    """Where both masks hold, if they mostly agree. Otherwise nowhere."""
    both = first & second
    return np.asarray(both & (np.count_nonzero(both) > _MOSTLY * max(map(np.count_nonzero, (first, second)))))


class Gross(NamedTuple):
    elements: Array  # those that are off by half their size
    slices: list[Array]  # for each axis: the rows, say, in which most are, unless most rows are like that

    @classmethod
    def among(cls, errors: Array, expected: Array, fmt: Format) -> "Gross":
        """Only elements of a usual size count, since the small ones may have cancelled or saturated."""
        sizes = np.abs(expected)
        is_finite = np.isfinite(sizes)
        usual = np.quantile(np.nan_to_num(sizes.flat[:: sizes.size // _SAMPLED | 1], posinf=0), 0.75) / 2
        vanishing = own_roundoff(np.asarray(sizes.max(initial=0, where=is_finite)), fmt.accumulator)
        counts = is_finite & (sizes > max(usual, vanishing, fmt.tiny))
        sizes *= _GROSSLY
        elements, slices = counts & (errors > sizes), []
        for axis in range(expected.ndim):
            others = tuple(each for each in range(expected.ndim) if each != axis)
            counted = counts.sum(others, keepdims=True)
            is_wrong = elements.sum(others, keepdims=True) > np.maximum(counted / 2, _FEWEST)
            slices.append(is_wrong & (2 * is_wrong.sum() <= (counted > _FEWEST).sum()))
        return cls(elements, slices)

    def also_in(self, other: "Gross") -> Array:
        """The elements of the slices that are wrong in both."""
        wrong = np.zeros_like(self.elements)
        for ours, theirs in zip(self.slices, other.slices, strict=True):
            wrong |= self.elements & recurring(ours, theirs)
        return wrong

"""The parts of a result that the accuracy test judges apart, so that a fault in one doesn't drown in the others."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from diffcheck.strategies.formats import Array

WHOLE = "throughout"
LAST_BLOCK = 12  # no larger than the last block of any realistic size
_SHARE = 8  # the largest and the smallest elements are one in so many


class Part(NamedTuple):
    name: str  # it completes "too large ..."
    mask: Array | np.bool_
    # Where elements are chosen for being small, algorithms differ too much in their rounding to compare its size.
    has_excess: bool = True


def _by_position(shape: tuple[int, ...]) -> Iterator[Part]:
    for axis, size in enumerate(shape, -len(shape)):  # from the right, which shrinking leaves alone
        places = np.arange(size).reshape(-1, *[1] * (-axis - 1))
        if size >= 2 * LAST_BLOCK:
            yield Part(f"in the last block along axis {axis}", places >= size - LAST_BLOCK)
        if size > 1:
            yield Part(f"at the last index of axis {axis}", places == size - 1)
            yield Part(f"at the first index of axis {axis}", places == 0)


def _by_value(name: str, values: Array, is_judged: Array) -> Iterator[Part]:
    sizes = np.abs(values)
    ordered = np.sort(sizes[is_judged])
    yield Part(f"where {name} is negative", values < 0, has_excess=False)
    yield Part(f"where {name} is positive", values > 0, has_excess=False)
    if len(ordered) >= 2 * _SHARE:
        yield Part(f"where {name} is far from 0", sizes >= ordered[-len(ordered) // _SHARE])
        yield Part(f"where {name} is near 0", sizes <= ordered[len(ordered) // _SHARE], has_excess=False)


def parts(signal: Array, operand: Array | None) -> Iterator[Part]:
    """Of results that are stacked along axis 0, and NaN where they are left out."""
    is_judged = ~np.isnan(signal)
    yield from _by_position(signal.shape[1:])
    if operand is not None:
        yield from _by_value("the input", operand, is_judged)
    yield from _by_value("the right value", signal, is_judged)

"""Memory layouts. An array is placed in a padded buffer, so that stray reads and writes show."""

import math
import re
from dataclasses import dataclass

import numpy as np

from .formats import Array, Shape, is_float

CONTIGUOUS = "contiguous"
BROADCAST = "broadcast"
LAYOUTS = (CONTIGUOUS, "transposed", "step 2", "offset", BROADCAST, "channels last", "padded rows", "reversed axes")
FAR_APART = "far apart"  # the last slice starts beyond what an int32 can address
# An example may have any other: its axes from the slowest to the fastest, or its strides where they leave gaps.
_STATED = re.compile(r"(axes|strides) (\d{1,9}(?:, \d{1,9}){0,15})")
_INT32_SPAN = 2**31
GUARD = 64  # elements on either side of the buffer; a whole number of cache lines in every dtype


@dataclass(frozen=True)
class Placed:
    """A view of `buffer` that starts `GUARD + offset` elements in. Strides count elements."""

    buffer: Array
    shape: Shape
    strides: Shape
    offset: int

    @property
    def view(self) -> Array:
        size = self.buffer.itemsize
        strides = tuple(stride * size for stride in self.strides)
        return np.ndarray(
            self.shape, self.buffer.dtype, self.buffer.view(np.uint8), (GUARD + self.offset) * size, strides
        )


def is_layout(name: str, rank: int) -> bool:
    kind, numbers = _stated(name)
    return name in (*LAYOUTS, FAR_APART) or (
        len(numbers) == rank > 0 and (kind == "strides" or set(numbers) == set(range(rank)))
    )


def _stated(layout: str) -> tuple[str, list[int]]:
    match = _STATED.fullmatch(layout)
    return (match[1], list(map(int, match[2].split(",")))) if match else ("", [])


def _fastest_first(layout: str, rank: int) -> list[int]:
    order, (kind, numbers) = list(reversed(range(rank))), _stated(layout)
    if kind:
        order = numbers[::-1] if kind == "axes" else sorted(order, key=numbers.__getitem__)
    elif layout == "transposed" and rank > 1:
        order[:2] = order[1::-1]
    elif layout == "channels last" and rank > 1:
        order.remove(1)
        order.insert(0, 1)
    elif layout == "reversed axes":
        order.reverse()
    return order


def _repeats_along(array: Array, axis: int) -> bool:
    bits = array.view(f"u{array.itemsize}")
    return array.shape[axis] > 1 and bool((bits == bits.take([0], axis)).all())


def _strides(array: Array, layout: str) -> tuple[list[int], int]:
    """And how many elements they span."""
    strides, extent = [0] * array.ndim, 2 if layout == "step 2" else 1
    kind, stated = _stated(layout)
    for position, axis in enumerate(_fastest_first(layout, array.ndim)):
        may_share = layout == BROADCAST or (kind == "strides" and not stated[axis])
        if not may_share or not _repeats_along(array, axis):
            strides[axis] = extent = max(extent, stated[axis]) if kind == "strides" else extent
            extent *= max(array.shape[axis], 1) + (3 if layout == "padded rows" and position == 0 else 0)
    if layout == FAR_APART and (axes := [axis for axis, size in enumerate(array.shape) if size > 1]):
        steps = array.shape[axes[0]] - 1
        strides[axes[0]] = max(GUARD * math.ceil((_INT32_SPAN / GUARD + 1) / steps), strides[axes[0]])
        extent += steps * strides[axes[0]]
    return strides, extent


def span(array: Array, layout: str) -> int:
    return _strides(array, layout)[1]


def layout_of(array: Array, strides: Shape) -> str:
    """The one that gives an array these strides, which count elements."""
    slowest_first = sorted(range(array.ndim), key=lambda axis: -strides[axis])
    by_order, by_strides = (
        f"{kind} {', '.join(map(str, numbers))}"
        for kind, numbers in (("axes", slowest_first), ("strides", map(abs, strides)))
    )
    for layout in (*LAYOUTS, by_order) if array.size else ():
        pairs = zip(_strides(array, layout)[0], strides, array.shape, strict=True)
        if all(ours == theirs for ours, theirs, size in pairs if size > 1):
            return layout
    return by_strides if array.size else CONTIGUOUS


def place(array: Array, layout: str = CONTIGUOUS) -> Placed:
    """A copy of `array` in `layout`. "broadcast" gives stride 0 to each axis along which the array repeats."""
    strides, extent = _strides(array, layout)
    offset = 1 if layout == "offset" else 0
    if layout == FAR_APART:  # pages that nobody touches take no memory; an offset that wraps must land in them too
        buffer = np.zeros(_INT32_SPAN + extent + 2 * GUARD, f"u{array.itemsize}")[_INT32_SPAN:].view(array.dtype)
    else:
        buffer = np.empty(GUARD + offset + extent + GUARD, array.dtype)
        buffer.fill(np.nan if is_float(array) else 0)  # unlike np.full, it casts only once
    placed = Placed(buffer, array.shape, tuple(strides), offset)
    placed.view[...] = array
    return placed


def repeat_along_some_axes(array: Array, rng: np.random.Generator) -> Array:
    """`array` with its first slice copied along one axis, or all, so that "broadcast" has something to share."""
    axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    if not axes or not array.size:
        return array
    shared = axes if rng.random() < 0.25 else [axes[rng.integers(len(axes))]]
    first = tuple(slice(1) if axis in shared else slice(None) for axis in range(array.ndim))
    return np.broadcast_to(array[first], array.shape).copy()

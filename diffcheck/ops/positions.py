"""Reading and adding by flat position: what indexing, padding, convolution and pooling have in common.

Positions count from 1, so that 0, which is what padding an array of them gives, stands for no element.
"""

import math
from collections.abc import Sequence
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.formats import Shape

from .declaration import Rule

Spacing = int | tuple[int, ...]  # one for all axes of space, or one for each


def places(xp: Namespace, shape: Shape) -> Tensor:
    return xp.arange(1, math.prod(shape) + 1).reshape(shape)


def scattered(xp: Namespace, values: Tensor, positions: Tensor, shape: Shape) -> Tensor:
    """The sum of the values that fall on each position of an array of this shape."""
    sums = xp.zeros_like(values, shape=math.prod(shape) + 1)
    xp.add.at(sums, positions.reshape(-1), values.reshape(-1))
    return sums[1:].reshape(shape)


def picked(xp: Namespace, x: Tensor, positions: Tensor, fill: float = 0.0) -> Rule:
    flat = xp.concatenate([xp.full_like(x, fill, shape=1), x.reshape(-1)])
    return flat[positions], lambda g: scattered(xp, g, positions, x.shape)


def windows(xp: Namespace, shape: Shape, taps: Sequence[Tensor]) -> Tensor:
    """The positions that each window reads in [N, C, *space], as [N, C, *windows, taps].

    `taps` has an array [windows, taps] of coordinates for each axis of space. Those outside it are padding.
    """
    positions = xp.pad(places(xp, shape), [(0, 0), (0, 0), *[(1, 0)] * len(taps)])
    for axis, each in reversed(list(enumerate(taps, 2))):
        positions = xp.take(positions, xp.where((each >= 0) & (each < shape[axis]), each + 1, 0), axis)
    positions = xp.transpose(positions, (0, 1, *range(2, positions.ndim, 2), *range(3, positions.ndim, 2)))
    return positions.reshape(*positions.shape[: len(shape)], -1)


def by_axis(rank: int, *options: Any) -> list[tuple[Any, ...]]:
    """For each axis of space, the value of each option. An option is one number for all, or a tuple."""
    return [tuple(each[axis] if isinstance(each, tuple) else each for each in options) for axis in range(rank)]


def sliding(xp: Namespace, count: int, kernel: int, stride: int, padding: int, dilation: int) -> Tensor:
    """The taps of `count` windows along one axis."""
    return xp.arange(count)[:, None] * stride - padding + xp.arange(kernel) * dilation

"""Simulated rounding for a derivative, from two runs of a function at nearby points.

Both runs make the same errors, so the difference between their results at each operation is its tangent. The second
run then rounds that difference on its own, as forward mode rounds each tangent.
"""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from diffcheck.strategies.formats import Array, Format

from .precision import Precision
from .rounding import JITTER, Rounder


class Leader(Rounder):
    def __init__(self, fmt: Format, precision: Precision, number: int) -> None:
        super().__init__(fmt, replace(precision, computed_in=fmt.name), number)
        self.trail: deque[Array] = deque()

    def _passing(self, values: Array, scale: Any = 1.0) -> Array:
        self.trail.append(values)
        return values

    def input(self, values: Array) -> Array:
        return self._passing(super().input(values))

    def rounded(self, exact: Array, operands: tuple[Any, ...], *, headroom: float = 1.0) -> Array:
        return self._passing(np.asarray(super().rounded(exact, operands, headroom=headroom)))

    def transcendental(self, exact: Array, operands: tuple[Any, ...], *, absolute: bool) -> Array:
        # A slope such as 1 - tanh^2 is taken from the rounded result, and so is right only to a roundoff of that.
        operand = np.broadcast_to(operands[0], exact.shape)
        stray = self._passing(operand, np.minimum(np.abs(exact), 1)) - operand
        return np.asarray(super().transcendental(exact, operands, absolute=absolute) + np.nan_to_num(stray))


class Follower(Leader):
    def __init__(self, leader: Leader, fmt: Format) -> None:
        super().__init__(fmt, leader.precision, leader.number)
        self.trail, self._roundoff, self._own = leader.trail, fmt.roundoff, np.random.default_rng(leader.number)

    def _passing(self, values: Array, scale: Any = 1.0) -> Array:
        before = self.trail.popleft() if self.trail else values
        if before.shape != values.shape:  # the runs have taken different branches
            return values
        moved = np.nan_to_num(values - before, posinf=0, neginf=0)
        return np.asarray(values + moved * scale * self._own.uniform(-JITTER, JITTER, values.shape) * self._roundoff)

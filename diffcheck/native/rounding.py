"""Monte Carlo arithmetic: float64 results are jittered as if they had been rounded to a narrower format."""

import math
import random
from functools import cache
from typing import Any

import numpy as np

from diffcheck.strategies.formats import FORMATS, Array, Format

from .precision import FAST_MATH_ABSOLUTE, FAST_MATH_RELATIVE, TF32_ROUNDOFF, Precision

JITTER = 2.0  # in roundoffs
# Sound code multiplies and sums in other orders, or with constants folded in, and so leaves the range a little sooner.
HEADROOM = 8.0
_POOL = 2**16


@cache
def _noise_pool() -> Array:
    return np.random.default_rng(0).uniform(-JITTER, JITTER, 2 * _POOL)


def error_growth(terms: Any) -> Any:
    """How a sum's error grows with its length. Errors cancel like a random walk, unless the terms are all alike."""
    return np.maximum(np.sqrt(terms), terms / 32)


class Rounder:
    """One sample of the rounding errors that a sound implementation might make. What overflows becomes NaN."""

    def __init__(self, fmt: Format, precision: Precision, sample: int) -> None:
        self.precision = precision
        self.overflowed = False
        narrower = FORMATS[precision.computed_in or fmt.name]
        self._fmt = narrower if narrower.roundoff > fmt.roundoff else fmt
        self._sums = self._fmt if precision.narrow_sums else self._fmt.accumulator
        self._max = (self._fmt if precision.narrow_range else self._fmt.accumulator).max
        self._flushes = sample % 2 == 1
        self._random = random.Random(sample)

    def noise(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape)
        if size > _POOL:
            return np.random.default_rng(self._random.getrandbits(32)).uniform(-JITTER, JITTER, shape)
        start = self._random.getrandbits(16)
        return _noise_pool()[start : start + size].reshape(shape)

    def input(self, values: Array) -> Array:
        jittered = values + np.where(np.isinf(values), 0, values) * (self.noise(values.shape) * self._fmt.roundoff)
        jittered = np.where(np.isinf(values), values, np.clip(jittered, -np.finfo(float).max, np.finfo(float).max))
        return self.flushed_input(jittered)

    def flushed_input(self, values: Array) -> Array:
        tiny = self._fmt.accumulator.tiny
        return np.where(np.abs(values) < tiny, values * 0, values) if self._flushes else values

    def rounded(self, exact: Array, operands: tuple[Any, ...], *, headroom: float = 1.0) -> Array:
        """The result of one inexact elementwise operation on `operands`."""
        if not exact.size:
            return exact
        size, noise = np.abs(exact), self.noise(exact.shape)
        result = exact * (1 + noise * self._fmt.roundoff)
        limit = min(self._max * (1 + 4 * self._fmt.roundoff) / headroom, float(np.finfo(float).max))
        if not size.max() <= limit / 2:
            result = self._poison(np.where(np.isinf(result), exact, result), size > limit, operands)
        return self._underflow(result, size, noise) if not size.min() >= HEADROOM * self._fmt.tiny else result

    def transcendental(self, exact: Array, operands: tuple[Any, ...], *, absolute: bool) -> Array:
        """Likewise for a library function. `absolute` marks those whose fast versions are imprecise near zero."""
        if self.precision.fast_math:
            exact = exact * (1 + self.noise(exact.shape) * FAST_MATH_RELATIVE)
            exact = exact + self.noise(exact.shape) * FAST_MATH_ABSOLUTE * absolute
        return self.rounded(np.asarray(exact), operands)

    def summed(self, exact: Array, magnitude: Array, terms: Any, infinite: Any) -> Array:
        """A sum of `terms` numbers whose sizes add up to `magnitude`. `infinite` marks sums with an infinite term."""
        bound = np.where(np.isinf(magnitude), 0, magnitude) * self._sums.roundoff * error_growth(terms)
        if self._flushes:  # any term may have been flushed on its way in
            bound = bound + np.minimum(magnitude, self._fmt.accumulator.tiny * terms)
        result = np.asarray(exact + self.noise(exact.shape) * bound)
        limit = self._sums.max / HEADROOM
        overflows = (magnitude > limit) & (terms > 1) & np.logical_not(infinite)
        self.overflowed |= bool(overflows.any())
        return self.rounded(np.where(overflows, np.nan, result), (result,))

    def matmul_operand(self, values: Array) -> Array:
        return values * (1 + self.noise(values.shape) * TF32_ROUNDOFF) if self.precision.tf32 else values

    def _poison(self, result: Array, too_large: Array, operands: tuple[Any, ...]) -> Array:
        for operand in operands:  # 1/0, log(0) and inf + 1 are exactly infinite
            too_large = too_large & ~(np.isinf(result) & (np.isinf(operand) | np.equal(operand, 0)))
        self.overflowed |= bool(too_large.any())
        return np.where(too_large, np.nan, result)

    def _underflow(self, result: Array, size: Array, noise: Array) -> Array:
        fmt = self._fmt
        if fmt.tiny > fmt.accumulator.tiny:  # float16: all hardware keeps its subnormals, which are evenly spaced
            coarse = np.copysign(np.abs(size + noise * fmt.subnormal / 2), result)
            lost = self._flushes and self.precision.narrow_range
            coarse = np.where(size < fmt.subnormal, result * 0, coarse) if lost else coarse
            return np.where((size < fmt.tiny) & (size > 0), coarse, result)
        return np.where(size < HEADROOM * fmt.tiny, result * 0, result) if self._flushes else result

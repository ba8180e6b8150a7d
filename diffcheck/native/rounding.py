"""Monte Carlo arithmetic: float64 results are jittered as if they had been rounded to a narrower format."""

import math
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from diffcheck.strategies.formats import FORMATS, Format

from .namespace import Tensor
from .precision import FAST_MATH_ABSOLUTE, FAST_MATH_RELATIVE, TF32_ROUNDOFF, Precision
from .samples import SAMPLES

JITTER = 2.0  # in roundoffs
# Sound code multiplies and sums in other orders, or with constants folded in, and so leaves the range a little sooner.
HEADROOM = 8.0
_POOL, _PERIOD = 2**16, 65_521  # a larger array's noise repeats, at a prime so that rows don't share theirs
_FLOAT64 = FORMATS["float64"]


@cache
def _noise_pool(xp: Any) -> Tensor:
    return xp.asarray(np.random.default_rng(0).uniform(-JITTER, JITTER, 2 * _POOL))


@cache
def _factor_pool(xp: Any, roundoff: float) -> Tensor:
    return 1 + _noise_pool(xp) * roundoff


def error_growth(xp: Any, terms: Any) -> Any:
    """How a sum's error grows with its length. Errors cancel like a random walk, unless the terms are all alike."""
    if isinstance(terms, int):
        return max(math.sqrt(terms), terms / 32)
    return xp.maximum(xp.sqrt(terms), terms / 32)


def to_nearest(xp: Any, values: Tensor, fmt: Format) -> Tensor:
    """Rounded to the format's precision, whatever its range."""
    fractions, exponents = xp.frexp(values)
    return xp.asarray(xp.ldexp(xp.rint(fractions / fmt.roundoff) * fmt.roundoff, exponents))


def _all_regular(xp: Any, operands: tuple[Any, ...]) -> Any:
    """Where no operand is 0 or infinite. Only there is an infinite or zero result a loss of range, unlike 1/0."""
    regular: Any = True
    for operand in operands:
        regular = regular & ~xp.isinf(operand) & xp.not_equal(operand, 0)
    return regular


class Jump(Enum):
    """A kind of step at which the least change of an input can change a result by much."""

    QUANTISES = "around ceil floor rint round trunc"  # their names in NumPy, torch and jax; a cast may do so too
    PICKS = "argmax argmin argpartition argsort sort top_k topk"


JUMPS = {name: jump for jump in Jump for name in jump.value.split()}
_SATURATING = frozenset({"exp", "exp2", "expit", "logistic", "sigmoid", "tanh"})
_KINKED = frozenset(
    """abs absolute amax amin clamp clamp_max clamp_min clip hardtanh leaky_relu max max_pool2d_with_indices maximum min
    minimum reduce_max reduce_min reduce_window_max relu select_n sort top_k topk where""".split()
)


class Rounder:
    """One sample of the rounding errors that a sound implementation might make. What overflows becomes NaN."""

    is_real = False  # whether it rounds as hardware does, and no worse

    def __init__(self, fmt: Format, precision: Precision, number: int, xp: Any = np) -> None:
        self.precision, self.xp = precision, xp
        self.number, self.sample, self.overflowed = number, SAMPLES[number], False
        self.is_opaque = False  # it met a routine whose steps can't be seen
        self.saturates = False  # it met a function that can
        self.has_kinks = False  # it met a function whose gradient can jump
        self.jumps: set[Jump] = set()  # met so far
        self.steps = self.elements = 0  # rounded so far
        self.largest = 0  # elements in any array of the run so far
        self._random = random.Random(number)
        self._damping: dict[tuple[int, ...], Tensor] = {}
        self._shift: Tensor | None = None  # the last maximum, if a saved logsumexp is modelled
        self._has_exponentials = self.met_softmax = False
        self._use(fmt)
        self.takes_upstream_first = self.sample.takes_upstream_first and not self._keeps_subnormals

    def _use(self, fmt: Format) -> None:
        narrower = FORMATS[self.precision.computed_in or fmt.name]
        self.format = fmt = narrower if narrower.roundoff > fmt.roundoff else fmt
        self._sums = fmt if self.precision.narrow_sums else fmt.accumulator
        self._max = (fmt if self.precision.narrow_range else fmt.accumulator).max
        self._keeps_subnormals = fmt.tiny > fmt.accumulator.tiny  # all hardware does so for float16
        self._factors = _factor_pool(self.xp, fmt.roundoff)
        self._nearest = {None: None, "dtype": fmt, "accumulator": fmt.accumulator}[self.sample.nearest]

    def working_in(self, fmt: Format) -> AbstractContextManager[None]:
        """For the steps that are computed in another format."""
        return nullcontext() if fmt is self.format else self._switched(fmt)

    @contextmanager
    def _switched(self, fmt: Format) -> Iterator[None]:
        before = self.format
        self._use(fmt)
        try:
            yield
        finally:
            self._use(before)

    def across_blocks(self) -> "Rounder":
        """The same sample, for adding up the blocks of a large case on the host. Their terms are gone by then."""
        is_narrow = self.precision.narrow_sums or self.precision.running_sums
        return Rounder(self.format, replace(self.precision, narrow_sums=is_narrow), self.number)

    def stored(self, values: Tensor) -> Tensor:
        """In the dtype itself, so that NumPy's own arithmetic rounds them."""
        return values.astype(self.format.dtype)

    def order(self, terms: int) -> Any:
        """In which a running sum takes its terms: as they come, or as a sort or threads have left them."""
        return np.random.default_rng(self.number).permutation(terms) if self.sample.reorders else slice(None)

    def saw_step(self, name: str) -> None:
        self.saturates |= name in _SATURATING
        self.has_kinks |= name in _KINKED
        if name in JUMPS:
            self.jumps.add(JUMPS[name])

    def saw_maximum(self, top: Tensor) -> None:
        if self.precision.saved_logsumexp:
            self._shift, self._has_exponentials = top, False

    def saw_exponentials(self) -> None:
        self._has_exponentials = True

    def _from_saved_logsumexp(self, total: Tensor) -> Tensor:
        """The first sum after a maximum and an exponential is a softmax's denominator: exp(logsumexp - maximum)."""
        if self._shift is None or not self._has_exponentials or self._shift.size != total.size:
            return total
        top, self._shift, self.met_softmax = self._shift.reshape(total.shape), None, True
        # At worst the logsumexp rounds to the maximum, which is a number of the format.
        error = self.xp.fmin(self.xp.abs(top) * self.format.accumulator.roundoff, self.xp.log(total) + 1)
        return total * self.xp.exp(self.noise(total.shape) * self.xp.where(total > 0, error, 0))

    def _headroom(self, most: float) -> float:
        """Where an overflow's symptom is wanted, samples overflow at different points: so do kernels."""
        return float(most**self.sample.headroom) if self.precision.keeps_infinities else most

    def lead_with(self, upstream: Tensor) -> None:
        self._damping[upstream.shape] = self.xp.where(upstream == 0, 1, self.xp.minimum(self.xp.abs(upstream), 1))

    def noise(self, shape: tuple[int, ...]) -> Any:
        if self._nearest or self.sample.keeps_ties:
            return 0.0 if self._nearest else self._random.uniform(-JITTER, JITTER)
        return self._taken(_noise_pool(self.xp), self._random.getrandbits(16), shape)

    def _taken(self, pool: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
        if (size := math.prod(shape)) <= _POOL:
            return pool[start : start + size].reshape(shape)
        return self.xp.tile(pool[start : start + _PERIOD], size // _PERIOD + 1)[:size].reshape(shape)

    def scalar_noise(self) -> float:
        return (2 * self._random.random() - 1) * JITTER

    def input(self, values: Tensor) -> Tensor:
        if self.sample.keeps_ties:
            return self.flushed_input(values)
        jittered = values * (1 + self.noise(values.shape) * self.format.roundoff)
        if self.format is _FLOAT64:
            jittered = self.xp.where(self.xp.isinf(jittered), values, jittered)
        return self.flushed_input(jittered)

    def flushed_input(self, values: Tensor) -> Tensor:
        tiny = self.format.accumulator.tiny
        return self.xp.where(self.xp.abs(values) < tiny, values * 0, values) if self.sample.flushes else values

    def rounded(self, exact: Tensor, operands: tuple[Any, ...], *, headroom: float = 1.0) -> Tensor:
        """The result of one inexact elementwise operation on `operands`."""
        self.steps += 1
        self.elements += exact.size
        if not exact.size:
            return exact
        size, start, noise = self.xp.abs(exact), None, None
        if self._nearest:
            result, noise = to_nearest(self.xp, exact, self._nearest), 0.0
        elif self.sample.keeps_ties:
            result = exact * (1 + (noise := self.noise(())) * self.format.roundoff)
        else:
            result = exact * self._taken(self._factors, start := self._random.getrandbits(16), exact.shape)
        flat = size.ravel()
        # On small arrays argmax is quicker than max, and it too finds a NaN.
        if not flat[flat.argmax()] <= self._max / headroom / 2:
            slack = -1 if self.precision.narrow_range else 4  # a faulty algorithm may overflow at the very edge
            limit = min(self._max / self._headroom(headroom) * (1 + slack * self.format.roundoff), _FLOAT64.max)
            result = self._poison(self.xp.where(self.xp.isinf(result), exact, result), size > limit, operands)
        damping = self._damping.get(exact.shape)
        least = flat if damping is None else (size * damping).ravel()
        if least[least.argmin()] >= HEADROOM * self.format.tiny:
            return result
        if headroom > 1 and self.format is _FLOAT64:  # the simulation itself has lost such a product
            size = self.xp.where((size == 0) & _all_regular(self.xp, operands), _FLOAT64.subnormal, size)
        size = size if damping is None else size * damping
        if not (small := (size < HEADROOM * self.format.tiny) & (size > 0)).any():  # only exact zeros
            return result
        noise = noise if start is None else self._taken(_noise_pool(self.xp), start, exact.shape)
        if damping is None:
            return self._underflow(result, size, small, noise)
        return self._underflow(result * damping, size, small, noise) / damping

    def transcendental(self, exact: Tensor, operands: tuple[Any, ...], *, absolute: bool) -> Tensor:
        """Likewise for a library function. `absolute` marks those whose fast versions are imprecise near zero."""
        if self.precision.fast_math:
            exact = exact * (1 + self.noise(exact.shape) * FAST_MATH_RELATIVE)
            exact = exact + self.noise(exact.shape) * FAST_MATH_ABSOLUTE * absolute
        return self.rounded(self.xp.asarray(exact), operands)

    def summed(self, exact: Tensor, magnitude: Tensor, terms: Any, infinite: Any) -> Tensor:
        """A sum of `terms` numbers whose sizes add up to `magnitude`. `infinite` marks sums with an infinite term."""
        exact, limit = self._from_saved_logsumexp(exact), self._sums.max / self._headroom(HEADROOM)
        is_in_range = not magnitude.size or magnitude.ravel()[magnitude.argmax()] <= limit
        finite = magnitude if is_in_range else self.xp.where(self.xp.isinf(magnitude), 0, magnitude)
        bound = finite * (self._sums.roundoff * error_growth(self.xp, terms))
        if self.sample.flushes:  # any term may have been flushed on its way in
            bound = bound + self.xp.minimum(magnitude, self.format.accumulator.tiny * terms)
        result = self.xp.asarray(exact + self.noise(exact.shape) * bound)
        if is_in_range:
            return self.rounded(result, (result,))
        if self.precision.keeps_infinities and limit == self._sums.max:  # in a lucky order, the terms cancel in time
            magnitude = self.xp.abs(exact)
        overflows = (magnitude > limit) & ((terms > 1) | self.xp.isinf(magnitude)) & self.xp.logical_not(infinite)
        return self.rounded(self._overflowing(result, overflows), (result,))

    @property
    def constant_error(self) -> float:
        """The relative error of a constant that is rounded once, and so is the same at each use in this sample."""
        return float(_noise_pool(np)[self.number]) * self.format.accumulator.roundoff

    def accumulator_jitter(self, shape: tuple[int, ...]) -> Tensor:
        return 1 + self.noise(shape) * self.format.accumulator.roundoff

    def matmul_operand(self, values: Tensor) -> Tensor:
        return values * (1 + self.noise(values.shape) * TF32_ROUNDOFF) if self.precision.tf32 else values

    def _poison(self, result: Tensor, too_large: Tensor, operands: tuple[Any, ...]) -> Tensor:
        return self._overflowing(result, too_large & (self.xp.isfinite(result) | _all_regular(self.xp, operands)))

    def _overflowing(self, result: Tensor, too_large: Tensor) -> Tensor:
        self.overflowed |= bool(too_large.any())
        lost = self.xp.copysign(math.inf, result) if self.precision.keeps_infinities else math.nan
        return self.xp.where(too_large, lost, result)

    def _underflow(self, result: Tensor, size: Tensor, small: Tensor, noise: Any) -> Tensor:
        fmt, keeps_subnormals = self.format, self._keeps_subnormals
        spaced = self.xp.copysign(self.xp.abs(size + noise * fmt.subnormal / 2), result)
        if self._nearest and not keeps_subnormals:  # some numbers vanish, while larger ones survive as subnormals
            spaced = self.xp.where(size < fmt.subnormal / 2, result * 0, spaced)
        result = self.xp.where(small & (size < fmt.tiny), spaced, result)
        if self.sample.flushes and (self.precision.narrow_range or not keeps_subnormals):
            least_normal = fmt.tiny * (HEADROOM if self.sample.flushes_early else 1)
            return self.xp.where(size < (fmt.subnormal if keeps_subnormals else least_normal), result * 0, result)
        return result

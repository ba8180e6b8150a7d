"""Real rounding to nearest, with no jitter and no safety factor: what the accuracy test's baselines compute with."""

import math
from typing import Any

import numpy as np

from diffcheck.strategies.formats import FORMATS, Format

from .namespace import Tensor
from .precision import FAST_MATH_RELATIVE, TF32_ROUNDOFF, Precision
from .quick import greatest
from .rounding import JITTER, Rounder, to_nearest
from .samples import SAMPLES

_NEAREST = next(number for number, each in enumerate(SAMPLES) if each.nearest == "dtype")
_TF32 = Format("tf32", TF32_ROUNDOFF)
# Of a sum that is added up term by term, in roundoffs: the root mean square error is about this share of the sum of
# magnitudes if the terms cancel, and of the total times the root of their count if they don't. The errors of
# equal terms add up faster still.
_SUM_ERROR = 0.3


def stored(values: Tensor, fmt: Format) -> Tensor:
    """Rounded as a store in this format rounds, subnormals included. What would overflow stays as it is."""
    rounded = values.astype(FORMATS[fmt.name].dtype).astype(np.float64)
    is_finite = np.isfinite(rounded)
    return rounded if np.count_nonzero(is_finite) == rounded.size else np.where(is_finite, rounded, values)


class Nearest(Rounder):
    """Rounds each step to its format or, if it `widens`, to that format's accumulator."""

    is_real = True

    def __init__(self, fmt: Format, precision: Precision, *, widens: bool = False, seed: int = 0) -> None:
        self._widens, self._generator = widens, np.random.default_rng(seed)
        self.roundoff = 0.0  # the coarsest of any step so far
        self.met_half = False
        super().__init__(fmt, precision, _NEAREST)

    def _use(self, fmt: Format) -> None:
        super()._use(fmt.accumulator if self._widens else fmt)
        self.roundoff = max(self.roundoff, self.format.roundoff)
        self.met_half |= self.format.is_half

    def noise(self, shape: tuple[int, ...]) -> Any:
        """One roundoff at most, for errors that depend on what we can't know, such as the order of a sum."""
        return self._generator.uniform(-1, 1, shape)

    def scalar_noise(self) -> float:
        return super().scalar_noise() / JITTER

    def flushed_input(self, values: Tensor) -> Tensor:
        return values

    def rounded(self, exact: Tensor, operands: tuple[Any, ...], *, headroom: float = 1.0) -> Tensor:
        if self.format.name == "float64":  # the truth has this rounding too, so it would not show
            return exact * (1 + self.noise(exact.shape) * 2 * self.format.roundoff)
        if self.precision.narrow_range:  # a model of a fault, whose overflows are the point
            return exact.astype(FORMATS[self.format.name].dtype).astype(np.float64)
        return stored(exact, self.format)

    def transcendental(self, exact: Tensor, operands: tuple[Any, ...], *, absolute: bool) -> Tensor:
        if self.precision.fast_math:
            self.roundoff = max(self.roundoff, FAST_MATH_RELATIVE)
        return super().transcendental(exact, operands, absolute=absolute)

    def summed(self, exact: Tensor, magnitude: Tensor, terms: Any, infinite: Any) -> Tensor:
        exact = self._from_saved_logsumexp(exact)
        growth = max(math.sqrt(terms), terms / 8) if isinstance(terms, int) else np.maximum(np.sqrt(terms), terms / 8)
        error = np.asarray((magnitude + growth * np.abs(exact)) * ((terms > 1) * _SUM_ERROR * self._sums.roundoff))
        if not greatest(error) < math.inf:
            error = np.where(np.isfinite(error), error, 0)
        return self.rounded(np.asarray(exact + self.noise(exact.shape) * math.sqrt(3) * error), ())

    def matmul_operand(self, values: Tensor) -> Tensor:
        if not self.precision.tf32:
            return values
        self.roundoff = max(self.roundoff, TF32_ROUNDOFF)
        return to_nearest(np, values, _TF32)

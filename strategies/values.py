"""Recipes for floating-point values. A row runs along the last axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.random import Generator

from .formats import Array, Format, Shape

_STOCKED = 300_007  # a prime, so that no offset that wraps at a power of two finds the same number


@dataclass(frozen=True)
class Values:
    """How to fill an array of any shape. `trigger` names the kind of fault that it is there to expose."""

    trigger: str
    fill: Callable[[Generator, Shape, float], Array]
    level: float = 1.0
    sign: int = 0  # +1 or -1 gives every element that sign
    essential: bool = False  # tried even when there are few examples to spend

    def expand(self, rng: Generator, shape: Shape) -> Array:
        with np.errstate(over="ignore", under="ignore"):
            values = np.asarray(self.fill(rng, shape, self.level), np.float64)
        return np.asarray(np.copysign(values, self.sign)) if self.sign else values


def _rows(shape: Shape) -> Shape:
    return (*shape[:-1], 1) if shape else ()


def _signs(rng: Generator, shape: Shape) -> Array:
    return np.where(rng.random(shape) < 0.5, -1.0, 1.0)


def normal(rng: Generator, shape: Shape, scale: float) -> Array:
    return rng.standard_normal(shape) * scale


@cache
def _stock(fmt: Format) -> Array:
    return fmt.round(np.random.default_rng(0).standard_normal(_STOCKED))


def stocked_normal(rng: Generator, shape: Shape, fmt: Format) -> Array:
    """Rounded already. A run of numbers that were drawn once costs a tenth of new ones."""
    start, stock = int(rng.integers(_STOCKED)), _stock(fmt)
    first = stock[start : start + math.prod(shape)]
    whole, rest = divmod(math.prod(shape) - first.size, _STOCKED)
    return np.concatenate([first, *[stock] * whole, stock[:rest]]).reshape(shape)


def around(rng: Generator, shape: Shape, magnitude: float) -> Array:
    return _signs(rng, shape) * rng.uniform(0.6, 1.3, shape) * magnitude


def saturated(rng: Generator, shape: Shape, top: float) -> Array:
    return np.asarray(_signs(rng, shape) * 5 * (top / 5) ** rng.random(shape))


def spread(rng: Generator, shape: Shape, top: float) -> Array:
    """Magnitudes that are uniform in their logarithm, from 1/top to top."""
    return np.asarray(_signs(rng, shape) * top ** rng.uniform(-1, 1, shape))


def offset(rng: Generator, shape: Shape, centre: float) -> Array:
    return centre + rng.standard_normal(shape)


def row_offsets(rng: Generator, shape: Shape, top: float) -> Array:
    return np.asarray(rng.uniform(-top, top, _rows(shape)) + rng.standard_normal(shape))


def row_scales(rng: Generator, shape: Shape, top: float) -> Array:
    return np.asarray(spread(rng, _rows(shape), top) * rng.standard_normal(shape))


def ramp(rng: Generator, shape: Shape, rise: float) -> Array:
    return np.asarray(np.linspace(-rise, rise, shape[-1] if shape else 1).reshape(shape[-1:]) + normal(rng, shape, 1))


def constant(rng: Generator, shape: Shape, value: float) -> Array:
    return np.full(shape, value)


def constant_rows(rng: Generator, shape: Shape, scale: float) -> Array:
    return normal(rng, _rows(shape), scale) * np.ones(shape)


def near_one(rng: Generator, shape: Shape, width: float) -> Array:
    return 1 + normal(rng, shape, width)


def round_numbers(rng: Generator, shape: Shape, top: float) -> Array:
    pool = np.array([0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 6, -6, 20, -20])
    return np.asarray(rng.choice(pool[np.abs(pool) <= top], shape))


def with_zeros(rng: Generator, shape: Shape, share: float) -> Array:
    return np.where(rng.random(shape) < share, 0.0, normal(rng, shape, 1))


def zero_rows(rng: Generator, shape: Shape, share: float) -> Array:
    return np.where(rng.random(_rows(shape)) < share, 0.0, normal(rng, shape, 1))


def planted(rng: Generator, shape: Shape, value: float) -> Array:
    """Ordinary values, with `value` at one place in each row."""
    length = shape[-1] if shape else 1
    places = np.arange(length).reshape(shape[-1:]) == rng.integers(length or 1, size=_rows(shape))
    return np.where(places, value, normal(rng, shape, 1))


ORDINARY = Values("ordinary", normal)
ONE_SIGNED = Values("one sign", around, sign=1, essential=True)
CONSTANT = Values("constant", constant, essential=True)
ZEROS = Values("zeros", constant, 0.0, essential=True)
COPIED = Values("equal operands", normal, essential=True)  # a recipe copies these from one argument to the next


@cache
def hard_values(fmt: Format) -> tuple[Values, ...]:
    """Every recipe that aims at a kind of fault in this format, the mildest of each kind first."""
    log_max, root_max, root_tiny = math.log(fmt.max), math.sqrt(fmt.max), math.sqrt(fmt.tiny)
    cancels = fmt.roundoff**-0.5  # the offset at which a difference of squares has no digit left
    mild = (1e-2, 1e-3, 1e-4, 1e-6, 1e2, 1e4, 1e6)
    extreme = (root_max / 8, root_tiny * 4, root_max ** (2 / 3) * 4, root_tiny ** (2 / 3) / 4, root_max * 1e6)
    offsets = (cancels / 4, cancels * 8, 3e4, 0.5 / fmt.roundoff, 8 / fmt.roundoff, 1e10)
    recipes = (
        Values("saturation", saturated, 20, essential=True),
        *(Values("saturation", saturated, top, sign) for top in (20, 100) for sign in (1, -1)),
        *(Values("overflow", around, log_max * 1.05, sign, essential=True) for sign in (1, -1)),
        *(Values("overflow", around, level) for level in (log_max, log_max / 2, 110.0)),
        *(Values("overflow", planted, level) for level in (2 * log_max, -2 * log_max, root_max * 4, -fmt.max / 1024)),
        Values("huge scale", around, root_max * 2, essential=True),
        Values("tiny scale", around, root_tiny / 64, essential=True),
        Values("tiny scale", around, fmt.tiny * 1024),
        *(
            Values("huge scale" if scale > 1 else "tiny scale", normal, scale)
            for scale in (*mild, *extreme, root_tiny / 1e6, fmt.max / 1024)
        ),
        Values("mixed scales", spread, 1e3, essential=True),
        *(Values("mixed scales", spread, top) for top in (30.0, root_max, fmt.max / 1024)),
        Values("mixed scales", row_scales, 1e4),
        *(Values("offset", offset, sign * max(cancels, 200), essential=True) for sign in (1, -1)),
        *(Values("offset", offset, sign * centre) for centre in offsets for sign in (1, -1)),
        Values("offset", row_offsets, 300),
        *(Values("offset", ramp, rise) for rise in (150.0, -150.0)),
        CONSTANT,
        *(Values("constant", constant_rows, scale) for scale in (1.0, 1e3)),
        ONE_SIGNED,
        Values("one sign", around, sign=-1),
        Values("near one", near_one, 1e-3),
        Values("ties", round_numbers, 1, essential=True),
        *(Values("ties", round_numbers, top) for top in (3, 20)),
        COPIED,
        Values("zeros", planted, 0.0, essential=True),
        Values("zeros", with_zeros, 0.5),
        Values("zeros", zero_rows, 0.5),
        ZEROS,
    )
    return tuple(each for each in recipes if each.level == 0 or fmt.subnormal * 8 < abs(each.level) < fmt.max / 1.5)

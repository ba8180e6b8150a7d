"""Recipes for gradient streams. Axis 0 is the step."""

import math
from functools import cache

import numpy as np
from numpy.random import Generator

from .formats import Array, Format, Shape
from .values import Values, around, normal, round_numbers, spread, with_zeros


def _by_step(factors: Array, shape: Shape) -> Array:
    return factors.reshape(-1, *(1,) * (len(shape) - 1))


def steady(rng: Generator, shape: Shape, scale: float) -> Array:
    return around(rng, shape[1:], scale) * np.ones(shape)


def alternating(rng: Generator, shape: Shape, scale: float) -> Array:
    return np.asarray(steady(rng, shape, scale) * _by_step((-1.0) ** np.arange(shape[0]), shape))


def drifting(rng: Generator, shape: Shape, noise: float) -> Array:
    return steady(rng, shape, 1) + normal(rng, shape, noise)


def rescaled(rng: Generator, shape: Shape, overall: float) -> Array:
    """Grows or shrinks by `overall` from the first step to the last."""
    return np.asarray(normal(rng, shape, 1) * _by_step(np.geomspace(1, overall, shape[0]), shape))


def silent_steps(rng: Generator, shape: Shape, first: float) -> Array:
    """Every second step is all zeros: from the first if `first`, else from the second."""
    return np.asarray(normal(rng, shape, 1) * _by_step((np.arange(shape[0]) + 1 - first) % 2, shape))


def element_scales(rng: Generator, shape: Shape, top: float) -> Array:
    return np.asarray(spread(rng, shape[1:], top) * normal(rng, shape, 1))


ORDINARY_STREAM = Values("ordinary", normal)
STEADY = Values("constant", steady, essential=True)
DRIFTING = Values("one sign", drifting, 0.3)
SHRINKING = Values("shrinking", rescaled, 1e-3, essential=True)


@cache
def hard_streams(fmt: Format) -> tuple[Values, ...]:
    """Every stream that aims at a kind of fault in this format."""
    root_max, root_tiny = math.sqrt(fmt.max), math.sqrt(fmt.tiny)
    scales = (1e-2, 1e-3, 1e-6, 1e-10, 1e2, 1e4, root_max**0.5 * 4, root_max * 2, fmt.max / 1024, fmt.tiny * 1024)
    streams = (
        STEADY,
        SHRINKING,
        Values("alternating", alternating, essential=True),
        Values("zeros", steady, 0.0, essential=True),
        Values("sparse", with_zeros, 0.7, essential=True),
        Values("near eps", normal, 1e-8, essential=True),
        Values("near the root of eps", normal, 1e-4, essential=True),
        Values("tiny scale", around, root_tiny / 64, essential=True),
        Values("huge scale", around, root_max / 32, essential=True),
        Values("mixed scales", element_scales, 1e3, essential=True),
        *(Values("zeros", silent_steps, first) for first in (0, 1)),
        *(Values("huge scale" if scale > 1 else "tiny scale", normal, scale) for scale in scales),
        *(Values("mixed scales", spread, top) for top in (30.0, 1e6, root_max / 32)),
        Values("growing", rescaled, 1e3),
        Values("ties", round_numbers, 1),
        DRIFTING,
    )
    return tuple(each for each in streams if each.level == 0 or fmt.subnormal * 8 < each.level < fmt.max / 1.5)

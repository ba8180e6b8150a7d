"""Recipes for ids and masks."""

import math

import numpy as np
from numpy.random import Generator

from .formats import Array, Format, Shape

ID_PATTERNS = ("uniform", "skewed", "same", "distinct", "ends")
HIGH_IDS = "high"
MASK_PATTERNS = ("scattered", "prefix", "suffix", "whole rows")
_MOST_SHUFFLED = 2**20


def expand_ids(pattern: str, rng: Generator, shape: Shape, bound: int) -> Array:
    """int64 ids below `bound`."""
    if pattern == HIGH_IDS:  # the highest first, and then in turn from the upper half and from anywhere
        lowest = np.resize([bound // 2, 0], math.prod(shape))
        lowest[:1] = bound - 1
        return np.array(rng.integers(lowest, bound).reshape(shape), np.int64)
    order = rng.permutation(bound) if bound <= _MOST_SHUFFLED else rng.integers(bound, size=_MOST_SHUFFLED)
    match pattern:
        case "uniform":
            ids = rng.integers(bound, size=shape)
        case "skewed":  # duplicates with unequal counts, and rows that no id names
            ids = order[np.minimum(rng.geometric(0.5, shape), bound) - 1]
        case "same":
            ids = np.full(shape, order[0])
        case "distinct":
            ids = np.resize(order, math.prod(shape)).reshape(shape)
        case _:
            ids = rng.integers(2, size=shape) * (bound - 1)
    return np.array(ids, np.int64)


def expand_mask(pattern: str, rng: Generator, shape: Shape) -> Array:
    """True where an element is masked out. A prefix or suffix spares the row's other end, and is mostly long."""
    if pattern == "scattered" or not shape:
        return np.asarray(rng.random(shape) < 0.4)
    rows, length = (*shape[:-1], 1), shape[-1]
    if pattern == "whole rows":
        draws = rng.random(rows)
        return np.broadcast_to(draws <= max(0.4, draws.min(initial=1)), shape).copy()
    kept = np.where(rng.random(rows) < 0.6, 1, rng.integers(1, length + 1 if length else 2, rows))
    prefix = np.arange(length) < length - kept
    return prefix if pattern == "prefix" else prefix[..., ::-1].copy()


def mask_fills(fmt: Format) -> tuple[float, ...]:
    """What people write into masked scores."""
    return (-math.inf, -1e9 if fmt.max > 1e9 else -1e4, -fmt.max)

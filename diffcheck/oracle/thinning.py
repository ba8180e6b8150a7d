"""Chooses the elements of a large result that the accuracy test looks at."""

import math
from functools import lru_cache

import numpy as np

from diffcheck.strategies.formats import Array, Shape

from .parts import LAST_BLOCK

_ELEMENTS, _LEAST_ALONG = 2**14, 3 * LAST_BLOCK


@lru_cache(maxsize=64)
def kept_along(shape: Shape) -> tuple[Array, ...]:
    """For each axis: the first index, the last block, and some between them. So each part keeps its place."""
    counts, generator = list(shape), np.random.default_rng(0)
    while math.prod(counts) > _ELEMENTS and max(counts) > _LEAST_ALONG:
        counts[int(np.argmax(counts))] = max(max(counts) // 2, _LEAST_ALONG)

    def indices(size: int, count: int) -> Array:
        if count == size:
            return np.arange(size)
        between = 1 + generator.choice(size - LAST_BLOCK - 1, count - LAST_BLOCK - 1, replace=False)
        return np.concatenate([[0], np.sort(between), np.arange(size - LAST_BLOCK, size)])

    return tuple(map(indices, shape, counts))


def thinned(values: Array) -> Array:
    return values[np.ix_(*kept_along(values.shape))] if values.ndim else values

"""A few numbers that depend on where each of a tensor's values stands: a count sketch.

The distance between the sketches of two tensors estimates the root mean square of their difference, to within about
a fifth. Logs store sketches, so a change to how they are made needs a new version of the log format.
"""

import hashlib
import math
from functools import cache

import numpy as np

from diffcheck.native.namespace import Tensor
from diffcheck.strategies.formats import Array

from .hooks import hooks_of
from .measure import CHUNK, namespace, wide_chunks

BUCKETS = 17  # a prime, so that one column of a matrix is spread over all
MASKED_BELOW = -9e3  # masks are -1e4 (-9984 in bfloat16), -1e9, -inf or the dtype's minimum
_SHIFT = 7919  # each chunk starts elsewhere among the signs, or two chunks could swap unseen


@cache
def _signs() -> Array:
    """From a hash, since no random generator promises the same stream in every version."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"diffcheck").digest(CHUNK // 4), np.uint8))
    return 2 * bits.astype(np.int8) - 1


def _unmasked(values: Tensor) -> Tensor:
    """A mask would drown the rest. Values fade to 0 as they near it: at a hard edge, rounding would matter."""
    xp = namespace(values)
    return xp.maximum(values, xp.minimum(MASKED_BELOW - values, xp.zeros_like(values)))


def sketch_of(array: Tensor, *, may_hold_mask: bool) -> tuple[float, tuple[float, ...]] | tuple[None, None]:
    """The root mean square and the sketch, with NaN and Inf as 0. None if their squares overflow."""
    xp, hooks, size = namespace(array), hooks_of(array), math.prod(array.shape) or 1
    squares, sums = 0.0, np.zeros(BUCKETS)
    with np.errstate(all="ignore"):
        for number, values in enumerate(wide_chunks(array)):
            if not math.isfinite(power := float(values @ values)) or power > (MASKED_BELOW / 2) ** 2:
                values = xp.where(xp.isfinite(values), values, 0.0)
                values = _unmasked(values) if may_hold_mask else values
                power = float(values @ values)
            squares += power
            start, rest = number * _SHIFT % CHUNK, len(values) % BUCKETS
            signed = values * hooks.from_host(_signs()[start : start + len(values)], array)
            sums[:rest] += hooks.to_host(signed[:rest])
            sums += hooks.to_host(signed[rest:].reshape(-1, BUCKETS).sum(0))
    if not math.isfinite(squares):
        return None, None
    digits = 15 if array.dtype.itemsize > 4 else 9  # more would only lengthen the log
    return math.sqrt(squares / size), tuple(float(f"{each:.{digits}g}") for each in sums / math.sqrt(size))

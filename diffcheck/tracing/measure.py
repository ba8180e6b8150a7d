"""Counts what an array holds, on its own device."""

import math
import sys
from collections.abc import Iterator
from enum import Enum
from typing import Any

import numpy as np

from diffcheck.native.namespace import Tensor
from diffcheck.strategies.formats import Array, format_name

from .hooks import hooks_of
from .record import Summary

CHUNK = 2**18  # elements that are widened to float64 at a time
_FLOAT16_OVERFLOWS_AT, _FLOAT16_UNDERFLOWS_AT = 65520.0, 2.0**-25  # halfway to the next value: ties round to even


class Kind(Enum):
    NAN = "NaN"
    INF = "Inf"
    MINUS_INF = "-Inf"


def namespace(array: Tensor) -> Any:
    return sys.modules[hooks_of(array).package]


def to_host(array: Tensor) -> Array:
    return hooks_of(array).to_host(array)


def is_inexact(array: Tensor) -> bool:
    return format_name(array.dtype).startswith(("float", "bfloat", "complex"))


def _real(array: Tensor) -> Tensor:
    """A complex number stands for its larger part, which is NaN, infinite or zero when NumPy says that it is."""
    if not format_name(array.dtype).startswith("complex"):
        return array
    return namespace(array).maximum(abs(array.real), abs(array.imag))


def positions(array: Tensor, kind: Kind) -> Tensor:
    real = _real(array)
    return real != real if kind is Kind.NAN else real == (math.inf if kind is Kind.INF else -math.inf)


def kinds_in(array: Tensor) -> list[Kind]:
    if not is_inexact(array) or not math.prod(array.shape):
        return []
    real = _real(array)
    with np.errstate(all="ignore"):
        low, high = map(float, hooks_of(real).extremes(real))
    if math.isnan(high):
        return [kind for kind in Kind if positions(real, kind).any()]
    return [kind for kind, end in ((Kind.INF, high), (Kind.MINUS_INF, -low)) if end == math.inf]


def first_index(array: Tensor) -> tuple[int, ...]:
    """Where the first NaN or Inf stands."""
    is_finite = to_host(namespace(array).isfinite(array))
    return tuple(map(int, np.unravel_index(np.argmin(is_finite), is_finite.shape)))


def wide_chunks(array: Tensor) -> Iterator[Tensor]:
    """Its values in float64, row by row whatever its layout."""
    xp, flat = namespace(array), _real(array).reshape(-1)
    for start in range(0, len(flat), CHUNK):
        yield xp.asarray(flat[start : start + CHUNK], dtype=xp.float64)


def summarise(array: Tensor, name: str | None = None, device: str | None = None) -> Summary:
    xp, dtype, size = namespace(array), format_name(array.dtype), math.prod(array.shape)
    nan = inf = zeros = overflow = underflow = 0
    low, high, share = math.inf, -math.inf, 0.0
    with np.errstate(all="ignore"):
        for values in wide_chunks(array):
            least, most = float(xp.min(values)), float(xp.max(values))
            if not (math.isfinite(least) and math.isfinite(most)):
                nan += int(xp.count_nonzero(xp.isnan(values)))
                inf += int(xp.count_nonzero(xp.isinf(values)))
                if not len(values := values[xp.isfinite(values)]):
                    continue
                least, most = float(xp.min(values)), float(xp.max(values))
            low, high = min(low, least), max(high, most)
            nonzero = int(xp.count_nonzero(values))
            zeros += len(values) - nonzero
            # Each value's share of the mean, since float64 values may have a sum that overflows.
            share += float(xp.sum(values)) / size if max(-least, most) < 1e300 else float(xp.sum(values / size))
            if dtype == "float32":
                sizes = xp.abs(values)
                underflow += nonzero - int(xp.count_nonzero(sizes > _FLOAT16_UNDERFLOWS_AT))
                if max(-least, most) >= _FLOAT16_OVERFLOWS_AT:
                    overflow += int(xp.count_nonzero(sizes >= _FLOAT16_OVERFLOWS_AT))
    summary = Summary(dtype, tuple(array.shape), size, nan, inf, zeros, None, None, None)
    summary.device, summary.name = device or hooks_of(array).device_of(array), name
    if finite := size - nan - inf:
        summary.min, summary.max, summary.mean = low, high, min(max(share * (size / finite), low), high)
    if dtype == "float32":
        summary.overflow, summary.underflow = overflow, underflow
    return summary

"""How numbers are stored. The format in which a step is computed is a separate matter."""

import importlib
import zlib
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

_LARGEST_COPIED = 2**24  # bytes


@dataclass(frozen=True)
class Format:
    name: str
    roundoff: float = 0.0  # this and what follows are 0 for integers and booleans
    max: float = 0.0
    tiny: float = 0.0  # the smallest normal number
    subnormal: float = 0.0

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def is_computed(self) -> bool:
        """Whether kernels do inexact arithmetic in it. They only store integers and floats of 8 bits."""
        return self.name in FORMATS

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        # Importing ml_dtypes can take a second, which `diffcheck list` has no need to spend.
        module = importlib.import_module("ml_dtypes") if self.name.startswith(("bfloat", "float8")) else np
        dtype: np.dtype[Any] = np.dtype(getattr(module, self.name))
        return dtype

    @cached_property
    def accumulator(self) -> "Format":
        """The format in which a sound kernel sums values of this one."""
        return FORMATS["float32"] if self.roundoff > FORMATS["float32"].roundoff else self

    @property
    def is_half(self) -> bool:
        return self.accumulator is not self

    def round(self, values: Any) -> Array:
        """`values` in this format. Finite values stay finite."""
        values = np.asarray(values, np.float64)
        if values.size and not (sizes := np.abs(values)).flat[sizes.argmax()] <= self.max:
            values = np.where(np.isinf(values), values, values.clip(-self.max, self.max))
        with np.errstate(under="ignore"):
            return np.array(values, self.dtype)


def _format(name: str, digits: int, top_exponent: int) -> Format:
    roundoff, tiny = 2.0**-digits, 2.0 ** (1 - top_exponent)
    return Format(name, roundoff, (2 - 2 * roundoff) * 2.0**top_exponent, tiny, tiny * 2 * roundoff)


_BINARY = (("float64", 53, 1023), ("float32", 24, 127), ("bfloat16", 8, 127), ("float16", 11, 15))
FORMATS = {each[0]: _format(*each) for each in _BINARY}  # those that can be under test
_FLOAT8 = (Format("float8_e4m3fn", 2.0**-4, 448.0, 2.0**-6, 2.0**-9), _format("float8_e5m2", 3, 15))
FLOATS = FORMATS | {each.name: each for each in _FLOAT8}
STORED = FLOATS | {name: Format(name) for name in ("int64", "int32", "int16", "int8", "uint8", "bool")}


@cache
def format_of(dtype: Any) -> Format:
    """Of a dtype of any framework."""
    return STORED.get(format_name(dtype)) or Format(format_name(dtype))


@cache
def coarsest(*formats: Format) -> Format:
    """Of those in which kernels compute: the fewest digits, with the narrowest range."""
    computed = [each for each in formats if each.is_computed]
    fewest, narrowest = max(computed, key=lambda each: each.roundoff), min(computed, key=lambda each: each.max)
    if narrowest.tiny <= fewest.tiny:
        return fewest
    return replace(fewest, max=narrowest.max, tiny=narrowest.tiny, subnormal=narrowest.subnormal)


def format_name(dtype: Any) -> str:
    """The name of a dtype of NumPy, torch or jax."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def fingerprint(array: Array) -> bytes | int:
    """What tells its contents from others: the bytes themselves, or a checksum where a copy would be costly."""
    if array.nbytes <= _LARGEST_COPIED:
        return array.tobytes()
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "iub"

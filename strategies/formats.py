"""The floating-point formats under test."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Format:
    name: str
    roundoff: float
    max: float
    tiny: float  # the smallest normal number
    subnormal: float

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        # Importing ml_dtypes can take a second, which `diffcheck list` has no need to spend.
        module = importlib.import_module("ml_dtypes") if self.name == "bfloat16" else np
        dtype: np.dtype[Any] = np.dtype(getattr(module, self.name))
        return dtype

    @cached_property
    def accumulator(self) -> "Format":
        """The format in which a sound kernel sums values of this one."""
        return FORMATS["float32"] if self.roundoff > FORMATS["float32"].roundoff else self

    def round(self, values: Any) -> Array:
        """`values` in this format. Finite values stay finite."""
        values = np.asarray(values, np.float64)
        with np.errstate(under="ignore"):
            return np.array(np.where(np.isinf(values), values, values.clip(-self.max, self.max)), self.dtype)


def _format(name: str, digits: int, top_exponent: int) -> Format:
    roundoff, tiny = 2.0**-digits, 2.0 ** (1 - top_exponent)
    return Format(name, roundoff, (2 - 2 * roundoff) * 2.0**top_exponent, tiny, tiny * 2 * roundoff)


_BINARY = (("float64", 53, 1023), ("float32", 24, 127), ("bfloat16", 8, 127), ("float16", 11, 15))
FORMATS = {each[0]: _format(*each) for each in _BINARY}


def format_name(dtype: Any) -> str:
    """The name of a dtype of NumPy, torch or jax."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "iub"

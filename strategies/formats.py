"""The floating-point formats under test."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Format:
    name: str
    dtype: np.dtype[Any]
    roundoff: float
    max: float
    tiny: float  # the smallest normal number
    subnormal: float

    @property
    def accumulator(self) -> "Format":
        """The format in which a sound kernel sums values of this one."""
        return FORMATS["float32"] if self.dtype.itemsize < 4 else self

    def round(self, values: Any) -> Array:
        """`values` in this format. Finite values stay finite."""
        values = np.asarray(values, np.float64)
        with np.errstate(under="ignore"):
            return np.array(np.where(np.isinf(values), values, values.clip(-self.max, self.max)), self.dtype)


def _format(scalar: type) -> Format:
    info = ml_dtypes.finfo(scalar)  # type: ignore[no-untyped-call]
    dtype: np.dtype[Any] = np.dtype(scalar)
    limits = (float(info.max), float(info.smallest_normal), float(info.smallest_subnormal))
    return Format(dtype.name, dtype, float(info.eps) / 2, *limits)


FORMATS = {each.name: each for each in map(_format, (np.float64, np.float32, ml_dtypes.bfloat16, np.float16))}


def format_name(dtype: Any) -> str:
    """The name of a dtype of NumPy, torch or jax."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "iub"

"""Simulated rounding for an optimizer's scalars, which have a precision of their own: 1 - 0.999^t cancels."""

import operator
from collections.abc import Callable
from typing import Any

from .rounding import Rounder


def _arithmetic(operation: Callable[[float, float], float], reflected: bool) -> Callable[["Scalar", Any], Any]:
    def method(self: "Scalar", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        # A constant is often rounded anew for each use.
        left, right = (other, self.jittered(self)) if reflected else (self.jittered(self), other)
        return self.jittered(operation(float(left), float(right)))

    return method


class Scalar(float):
    noise: Callable[[], float]

    def jittered(self, value: float) -> "Scalar":
        # A root of what rounds to below 0 is complex in Python.
        result = Scalar(float(value) * (1 + self.noise()) if isinstance(value, float) else "nan")
        result.noise = self.noise
        return result

    def __neg__(self) -> "Scalar":
        return self.jittered(-float(self))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _prefix in ("", "r"):
        setattr(Scalar, f"__{_prefix}{_name}__", _arithmetic(getattr(operator, _name), reflected=bool(_prefix)))


def simulated_scalars(value: Any, rounder: Rounder, roundoff: float) -> Any:
    """A hyperparameter whose floats round at each operation with another scalar."""
    if isinstance(value, tuple):
        return tuple(simulated_scalars(each, rounder, roundoff) for each in value)
    if not isinstance(value, float):
        return value
    scalar = Scalar(value)
    scalar.noise = lambda: rounder.scalar_noise() * roundoff
    return scalar

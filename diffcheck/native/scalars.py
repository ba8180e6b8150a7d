"""Simulated rounding for an optimizer's scalars, which have a precision of their own: 1 - 0.999^t cancels."""

import operator
from collections.abc import Callable
from typing import Any

from .rounding import Rounder


def _arithmetic(operation: Callable[[float, float], Any], reflected: bool) -> Callable[["Scalar", Any], Any]:
    def method(self: "Scalar", other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        value = self.real * (1 + self.noise())  # a constant is often rounded anew for each use
        exact = operation(other.real, value) if reflected else operation(value, other.real)
        result = Scalar(exact * (1 + self.noise()))
        result.noise = self.noise
        return result

    return method


class Scalar(float):
    __slots__ = ("noise",)
    noise: Callable[[], float]


for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _prefix in ("", "r"):
        setattr(Scalar, f"__{_prefix}{_name}__", _arithmetic(getattr(operator, _name), reflected=bool(_prefix)))


def simulated_scalars(value: Any, rounder: Rounder | None, roundoff: float) -> Any:
    """A hyperparameter whose floats round at each operation with another scalar."""
    if isinstance(value, tuple):
        return tuple(simulated_scalars(each, rounder, roundoff) for each in value)
    if rounder is None or not isinstance(value, float):
        return value
    scalar = Scalar(value)
    scalar.noise = lambda: rounder.scalar_noise() * roundoff
    return scalar

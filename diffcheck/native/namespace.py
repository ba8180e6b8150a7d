"""`xp`: the first argument of every reference."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

Tensor: TypeAlias = Any  # an array of whichever namespace is in use

SPECIAL_FUNCTIONS = frozenset({"erf", "erfc", "expit", "ndtr", "digamma"})


class Namespace:
    """NumPy's or CuPy's functions, with a few special functions and aids for non-smooth ops."""

    def __init__(
        self,
        module: Any = np,
        special: Any = None,
        *,
        side: Literal["low", "high"] | None = None,
        exact: Callable[[Tensor], Tensor] = lambda array: array,
        inexact: Callable[[Tensor], Tensor] = lambda array: array,
        recomputes: bool = False,
    ) -> None:
        self._module = module
        self._special = special
        self._side = side
        self.met_kink = False
        self.exact = exact  # an input without the simulator's jitter, for tests such as "is a whole number"
        self.inexact = inexact  # for what kernels compute in the accumulator's type whatever the dtype
        self.recomputes = recomputes  # a backward computes scores again, and they round differently

    def __getattr__(self, name: str) -> Any:
        if name not in SPECIAL_FUNCTIONS:
            return getattr(self._module, name)
        if self._special is None:
            import scipy.special  # a fifth of a second that most commands don't need

            self._special = scipy.special
        return getattr(self._special, name)

    def subgradient(self, at: Tensor, low: float, high: float, elsewhere: Tensor) -> Tensor:
        """A slope that is `elsewhere`, except at the kinks `at`, where anything from `low` to `high` is right."""
        self.met_kink = self.met_kink or bool(at.any())
        slope = self.clip(elsewhere, low, high) if self._side is None else {"low": low, "high": high}[self._side]
        return self.where(at, slope, elsewhere)

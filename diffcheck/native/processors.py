"""Where the float64 reference and its simulation run: on the host, or on a GPU through CuPy."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from diffcheck.strategies.formats import Array

from .device_simulator import Wrapped, WrappedModule, unwrapped
from .namespace import Namespace, Tensor
from .rounding import Rounder
from .simulator import simulated


class Processor:
    """The host."""

    xp: Any = np

    def upload(self, array: Array) -> Tensor:
        return array

    def download(self, array: Tensor) -> Array:
        return np.asarray(array)

    def namespace(self, **settings: Any) -> Namespace:
        return Namespace(**settings)

    def simulated(self, array: Tensor) -> Tensor:
        return simulated(array)

    def simulating_namespace(self, rounder: Rounder, exact: Callable[[Tensor], Tensor | None]) -> Namespace:
        """`exact` gives the original of a jittered input."""
        return Namespace(
            exact=lambda x: x if (found := exact(x)) is None else found,
            inexact=lambda x: np.asarray(x) * rounder.accumulator_jitter(x.shape),
            recomputes=rounder.precision.saved_logsumexp,
        )


class Gpu(Processor):
    def __init__(self) -> None:
        self.xp, self._special = map(importlib.import_module, ("cupy", "cupyx.scipy.special"))

    def upload(self, array: Array) -> Tensor:
        return self.xp.asarray(array)

    def download(self, array: Tensor) -> Array:
        return np.asarray(unwrapped(array).get())

    def namespace(self, **settings: Any) -> Namespace:
        return Namespace(self.xp, self._special, **settings)

    def simulated(self, array: Tensor) -> Tensor:
        return Wrapped(array, is_simulated=True)

    def simulating_namespace(self, rounder: Rounder, exact: Callable[[Tensor], Tensor | None]) -> Namespace:
        return Namespace(
            *map(WrappedModule, (self.xp, self._special)),
            exact=lambda x: x if (found := exact(x)) is None else Wrapped(found, is_simulated=False),
            inexact=lambda x: Wrapped(x.array * rounder.accumulator_jitter(x.shape), is_simulated=False),
            recomputes=rounder.precision.saved_logsumexp,
        )


HOST = Processor()

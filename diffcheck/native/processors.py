"""Where the float64 reference and its simulation run: on the host, or on the GPU of a native backend."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diffcheck.strategies.formats import Array

from .namespace import Namespace, Tensor
from .rounding import Rounder
from .simulator import simulated


class Processor:
    """The host."""

    xp: Any = np

    def upload(self, array: Array) -> Tensor:
        return array

    def upload_as(self, array: Array, dtype: np.dtype[Any]) -> Tensor:
        """A copy in a floating-point type that is at least as wide."""
        return array.astype(dtype)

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


HOST = Processor()

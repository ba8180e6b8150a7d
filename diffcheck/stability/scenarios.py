"""The scenarios. Every parameter is a matrix, so that any optimizer takes it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from diffcheck.strategies.formats import Array, Format

_TENFOLD_EVERY = 20  # steps


@dataclass(frozen=True)
class Problem:
    start: Array
    gradient: Callable[[Array, int], Array]  # of the parameters, at a step counted from 0
    objective: Callable[[Array], float] | None = None


Scenario = Callable[[Generator, Format, int], Problem]  # the last is the number of steps


def _scaled_noise(rng: Generator, fmt: Format, scale: Callable[[int], float]) -> Problem:
    def gradient(params: Array, step: int) -> Array:
        return np.asarray(np.clip(rng.standard_normal(params.shape) * min(scale(step), fmt.max), -fmt.max, fmt.max))

    return Problem(rng.standard_normal((10, 10)), gradient)


def extreme(rng: Generator, fmt: Format, steps: int) -> Problem:
    return _scaled_noise(rng, fmt, lambda step: np.power(10.0, step // _TENFOLD_EVERY))


def vanishing(rng: Generator, fmt: Format, steps: int) -> Problem:
    """From 1 down to below the dtype's smallest number."""
    return _scaled_noise(rng, fmt, lambda step: fmt.subnormal ** (1.05 * step / steps))


def limits(rng: Generator, fmt: Format, steps: int) -> Problem:
    """From 1 up to where the largest gradients are a quarter of the dtype's largest number."""
    return _scaled_noise(rng, fmt, lambda step: (fmt.max / 16) ** (step / max(steps - 1, 1)))


def _quadratic(rng: Generator, axes: Array) -> Problem:
    hessian = axes @ np.diag([1000.0] + [0.001] * 9) @ axes.T
    return Problem(
        (axes @ (rng.choice((-1, 1), 10) * rng.uniform(0.5, 1.5, 10))).reshape(2, 5),
        lambda params, step: (hessian @ params.ravel()).reshape(params.shape),
        lambda params: float(params.ravel() @ hessian @ params.ravel() / 2),
    )


def ill_conditioned(rng: Generator, fmt: Format, steps: int) -> Problem:
    return _quadratic(rng, np.eye(10))


def rotated(rng: Generator, fmt: Format, steps: int) -> Problem:
    return _quadratic(rng, np.linalg.qr(rng.standard_normal((10, 10))).Q)


def noisy(rng: Generator, fmt: Format, steps: int) -> Problem:
    start, target = rng.standard_normal((2, 5, 10))
    return Problem(
        start,
        lambda params, step: params - target + 0.1 * rng.standard_normal(params.shape),
        lambda params: float(np.sum((params - target) ** 2) / 2),
    )


def sparse(rng: Generator, fmt: Format, steps: int) -> Problem:
    def gradient(params: Array, step: int) -> Array:
        is_active = rng.permutation(params.size).reshape(params.shape) < params.size // 10
        return np.where(is_active, rng.standard_normal(params.shape), 0.0)

    return Problem(rng.standard_normal((10, 10)), gradient)


SCENARIOS: dict[str, Scenario] = {
    each.__name__.replace("_", "-"): each
    for each in (extreme, vanishing, limits, ill_conditioned, rotated, noisy, sparse)
}

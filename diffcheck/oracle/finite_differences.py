"""Central differences along random directions, each with its own error bar."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from diffcheck.strategies.formats import Array, Format

from .allowance import FAILS_AT, own_roundoff

DECISIVE = 0.0025  # an error bar this small, relative to the slope, exposes an error of 1%
_STEPS = {"float64": (2.0**-17, 2.0**-26, 2.0**-10), "float32": (2.0**-7, 2.0**-4, 2.0**-11)}
_HALF_STEPS = (2.0**-2, 2.0**-4)


class Agreement(Enum):
    AGREE = "agree"
    DISAGREE = "disagree"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Estimate:
    """How far the measured slope along a direction is from the one that the gradient predicts."""

    residual: float
    bar: float
    scale: float  # the size of the slope, were its terms not to cancel

    @property
    def agreement(self) -> Agreement:
        if not abs(self.residual) <= FAILS_AT * self.bar:
            return Agreement.DISAGREE
        decided = abs(self.residual) <= self.bar <= DECISIVE * self.scale
        return Agreement.AGREE if decided else Agreement.UNDECIDED


@dataclass(frozen=True)
class WrongElement:
    index: tuple[int, ...]
    slope: float
    bar: float


def _norm(values: Array) -> float:
    largest = float(np.abs(values).max(initial=0))
    return largest * float(np.sqrt(np.square(values / largest).sum())) if 0 < largest < np.inf else largest


def flattened(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.asarray(array, np.float64).reshape(-1) for array in arrays])


@dataclass
class Differences:
    """Checks the gradient of one input. Outputs, their upstream gradient and their noise are flat float64 arrays."""

    forward: Callable[[Array], Array]
    fmt: Format  # in which `forward` takes its input
    limits: tuple[float, float]
    x: Array
    y: Array
    upstream: Array
    noise: Array
    gradient: Array
    gradient_noise: Array

    def _estimate(self, direction: Array, step: float) -> Estimate | None:
        """None if the function isn't smooth at the scale of this step."""
        low, high = self.limits
        reach = 2 * step * np.abs(direction)
        direction = np.where(np.isfinite(self.x) & (self.x - reach >= low) & (self.x + reach <= high), direction, 0)
        points = {k: self.fmt.round(self.x + k * step * direction) for k in (-2, -1, 1, 2)}
        moves = {k: np.where(direction == 0, 0, point.astype(np.float64) - self.x) for k, point in points.items()}
        if not _norm(moves[1] - step * direction) < 0.1 * _norm(step * direction):
            return None  # rounding has swallowed the step
        outputs = {k: self.forward(point) for k, point in points.items()}
        rises = {k: np.where(y == self.y, 0, y - self.y) * self.upstream for k, y in outputs.items()}
        slopes = [(rises[k] - rises[-k]) / (2 * k * step) for k in (1, 2)]
        curving = np.abs(slopes[0] - slopes[1])
        # Second differences grow with the square of the step where the function is smooth, and linearly at a kink.
        kinks = np.abs(4 * (rises[1] + rises[-1]) - (rises[2] + rises[-2])) / (2 * step)
        noise = (self.noise + own_roundoff(np.abs(outputs[2]) + np.abs(outputs[-2]), self.fmt)) * np.abs(self.upstream)
        noise = np.where(self.upstream == 0, 0, np.where(np.isfinite(self.y), noise, np.inf)) / step
        if not (curving + kinks <= 0.1 * np.abs(slopes[0]).max(initial=0) + 8 * noise).all():
            return None
        moved = direction != 0
        predicted = [float((self.gradient * (moves[k] - moves[-k]))[moved].sum()) / (2 * k * step) for k in (1, 2)]
        near, far = (float(slope.sum()) - each for slope, each in zip(slopes, predicted, strict=True))
        bar = _norm(curving) + _norm(kinks) + _norm(noise) + _norm((self.gradient_noise * direction)[moved])
        scale = max(_norm((self.gradient * direction)[moved]), _norm(slopes[0]))
        return Estimate(near + (near - far) / 3, bar, scale) if np.isfinite(bar) else None

    def _ladder(self, direction: Array) -> Iterator[tuple[Array, float]]:
        for step in _STEPS.get(self.fmt.name, _HALF_STEPS):
            yield direction, step
            yield direction * np.where(np.isfinite(self.x), np.abs(self.x), 0), step

    def _locate(self, direction: Array, step: float) -> WrongElement | None:
        """Narrows a disagreement down to one element, and measures that one with every step."""
        positions = np.flatnonzero(direction)

        def wrongness(part: Array) -> float:
            along = np.zeros(self.x.shape)
            along.flat[part] = direction.flat[part]
            estimate = self._estimate(along, step)
            ratio = 0.0 if estimate is None else abs(estimate.residual) / max(estimate.bar, self.fmt.tiny)
            return np.inf if np.isnan(ratio) else ratio

        while len(positions) > 1:
            positions = max(np.array_split(positions, 2), key=wrongness)
        index = tuple(map(int, np.unravel_index(positions[0], self.x.shape)))
        unit = np.zeros(self.x.shape)
        unit[index] = 1
        got = float(self.gradient[index])
        # Against a finite gradient the residual is exact even where rounding has changed the step.
        finite = replace(self, gradient=np.where(np.isfinite(self.gradient), self.gradient, 0))
        measured = [
            (float(finite.gradient[index]) + estimate.residual / along[index], estimate.bar / along[index])
            for along, each in self._ladder(unit)
            if (estimate := finite._estimate(along, each)) is not None
        ]
        if not measured:
            return None
        slope, bar = min(measured, key=lambda pair: pair[1])
        consistent = all(abs(other - slope) <= FAILS_AT * (bar + other_bar) for other, other_bar in measured)
        return WrongElement(index, slope, bar) if consistent and not abs(got - slope) <= FAILS_AT * bar else None

    def check(self, rng: np.random.Generator) -> tuple[Agreement, WrongElement | None]:
        direction = rng.choice((-1, 1), self.x.shape) * rng.uniform(0.5, 1, self.x.shape)
        direction = np.where(np.isinf(self.gradient_noise), 0, direction)  # no claim is made about those elements
        for along, step in self._ladder(direction):
            estimate = self._estimate(np.asarray(along), step)
            if estimate is None or estimate.agreement is Agreement.UNDECIDED:
                continue
            if estimate.agreement is Agreement.AGREE:
                return Agreement.AGREE, None
            wrong = self._locate(np.asarray(along), step)
            return (Agreement.UNDECIDED, None) if wrong is None else (Agreement.DISAGREE, wrong)
        return Agreement.UNDECIDED, None

"""Asks whether updates add up that are each too small to move a half-precision parameter.

With master weights, a compensated sum or stochastic rounding they do. No single step can show that, since its error is
below the parameter's spacing either way. So the accuracy test judges the sum of many.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.protocols import Series
from diffcheck.core.slot import SUM_OF_UPDATES, Role, Slot
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.precision import STRICT
from diffcheck.native.simulator import active_rounder
from diffcheck.optim.trajectory import Track, Trajectory
from diffcheck.oracle.allowance import widen
from diffcheck.oracle.judge import attempt
from diffcheck.oracle.measurement import Measurement, Reading
from diffcheck.running.subject import Subject
from diffcheck.strategies.formats import FORMATS, Array, Shape
from diffcheck.strategies.realistic import STEPWISE

_PARAMETER = Slot(Role.PARAMETER, "", 0)
_STEPS = 192
_OF_THE_SPACING = 0.28  # an update's size. Rounding to nearest loses all below a half.
_SWAMPED = 0.19  # of the sum. With a little more noise than this, the accuracy test has no statistics.
_SCALES = (-10, 12)  # powers of two that keep a parameter well inside float16


class Way(NamedTuple):
    """A bias toward zero cancels between parameters that grow and shrink, and a bias downward between their signs."""

    name: str
    is_mixed: bool  # in sign, and growing; otherwise all are positive, and shrink
    restores: bool = False


GROWING = Way("parameters that grow", is_mixed=True)
SHRINKING = Way("positive parameters that shrink", is_mixed=False)
RESTORING = Way("the state saved and restored at each step", is_mixed=True, restores=True)


def _path(standard: Subject, run: Trajectory) -> Array | None:
    """The true parameter at the start and after each step. Beside a half type, a plain run in float32 is exact."""
    outcome = attempt(standard, replace(run, restores_always=False).case.converted(FORMATS["float32"]))
    after = outcome.results[_PARAMETER] if isinstance(outcome, Outcome) else None
    return None if after is None else np.concatenate([widen(run.tracks[0].param)[None], widen(after)])


@dataclass(frozen=True)
class _Sum(Formula):
    """Its baseline is stochastic rounding, the noisiest way to let updates add up."""

    end: Array
    spread: Array

    def results(self, xp: Namespace, case: Case, arrays: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        noise = 0.0 if (rounder := active_rounder()) is None else rounder.noise(self.end.shape) * math.sqrt(3)
        return {SUM_OF_UPDATES: self.end + noise * self.spread}


def measured_sum(run: Trajectory, outcome: Outcome, standard: Subject) -> Measurement | None:
    if (after := outcome.results[_PARAMETER]) is None or (path := _path(standard, run)) is None:
        return None
    spacing = np.fmax(np.ldexp(run.format.roundoff, np.frexp(path[1:])[1]), run.format.subnormal)
    # The chance that a step rounds to the further neighbour. By the mean step, since a reference may round to half too.
    further = np.minimum(np.abs(np.diff(path, axis=0)).mean(0) / spacing, 0.5)
    total = _Sum(path[-1:], np.sqrt((further * (1 - further) * spacing**2).sum(0)))
    if not np.linalg.norm(total.spread) < _SWAMPED * np.linalg.norm(path[-1] - path[0]):
        return None  # or a parameter that never moved would count as exact
    reading = Reading(widen(after[-1:]), path[-1:], run.format, path[:1])
    return Measurement(run.case, {SUM_OF_UPDATES: reading}, total, run.case, STRICT)


@dataclass(frozen=True)
class Drift:
    standard: Subject  # the reference, as it runs without a shadow
    is_asked: Callable[[Way, Case], bool]  # whether updates must add up in cases like this

    def series(self, like: Trajectory, shape: Shape, seed: int) -> Iterator[Series]:
        """`like` has the dtype and the hyperparameters. The parameters' size is chosen to suit the updates."""
        path = _path(self.standard, _drifting(like, shape, GROWING, 1.0, seed))
        update = math.nan if path is None else float(np.median(np.abs(np.diff(path, axis=0)).mean(0)))
        wanted = update / (_OF_THE_SPACING * 2 * like.format.roundoff)
        scale = 2.0 ** np.clip(round(math.log2(wanted)), *_SCALES) if 0 < wanted < math.inf else 1.0
        for way in (GROWING, SHRINKING, RESTORING):

            def case(number: int, way: Way = way) -> Case:
                return _drifting(like, shape, way, scale, seed + number).case

            if self.is_asked(way, case(0)):
                yield Series(way.name, case, (STEPWISE,), shows_resolution=way is GROWING)
            elif way is GROWING:
                return


def _drifting(like: Trajectory, shape: Shape, way: Way, scale: float, seed: int) -> Trajectory:
    rng, fmt = np.random.default_rng(seed), like.format
    signs = rng.choice((-1, 1), shape) if way.is_mixed else np.ones(shape)
    param = signs * scale * (rng.uniform(1.1, 1.3, shape) + 0.6 * (not way.is_mixed))  # so it keeps its spacing
    # Noise in the gradients keeps half-precision state from getting stuck, which is another matter.
    gradients = (-signs if way.is_mixed else signs) * (1 + 0.3 * rng.standard_normal((_STEPS, *shape)))
    track = Track(fmt.round(param), fmt.round(gradients), np.zeros(_STEPS, bool))
    return replace(like, tracks=(track,), summed=True, restores_always=way.restores)

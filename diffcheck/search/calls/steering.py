"""Steers a search towards the cases that come close to their allowance, by varying the closest one."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.protocols import Draw
from diffcheck.core.verdict import Assessment, Verdict
from diffcheck.oracle.allowance import FULL_SAMPLES, GLANCE_SAMPLES, widen
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.recipes import bounds
from diffcheck.strategies.spec import Input

_WORTH_FOLLOWING = GLANCE_SAMPLES / FULL_SAMPLES
_PATIENCE = 12  # variations in a row that came no closer
_LARGEST = 5000  # elements; a larger case takes too long to follow
_MARGIN = 1024  # recipes stay this far inside the dtype's range


def closeness(verdict: Verdict) -> float:
    """Sampling stops as soon as a case passes, so for those the number of samples that it took is the measure."""
    return verdict.closeness if verdict.closeness > 1 else verdict.samples / FULL_SAMPLES


def varied(case: Case, each: Input, rng: np.random.Generator) -> Case:
    """One input scaled, shifted, squeezed, made one-signed or shaken. Its masked elements stay masked."""
    values, fmt = widen(case.inputs[each.name]), case.input(each.name).format
    finite = np.isfinite(values)
    centre, factor = float(np.median(values[finite])) if finite.any() else 0.0, 2.0 ** rng.normal(0, 2)
    changes = (values * factor, values + centre * factor, centre + (values - centre) * factor, np.abs(values))
    changed = (*changes, values * rng.uniform(0.9, 1.1, values.shape))[rng.integers(len(changes) + 1)]
    sizes = np.clip(np.abs(changed), min(fmt.tiny * _MARGIN, fmt.roundoff), max(fmt.max / _MARGIN, 1000))
    changed = np.clip(np.where(finite, np.sign(changed) * sizes, values), *bounds(each, fmt))
    return case.with_inputs({each.name: fmt.round(changed)})


class Steering:
    def __init__(self, domain: Domain, seed: int) -> None:
        self._inputs = [each for each in domain.inputs if each.is_free]
        self._rng = np.random.default_rng(random.Random(seed).getrandbits(64))
        self._lead: Case | None = None
        self._record, self._misses = _WORTH_FOLLOWING, 0

    def among(self, draws: Iterable[Draw]) -> Iterator[Draw]:
        for draw in draws:
            yield replace(draw, listener=partial(self._follow, also=draw.listener))
            for _ in range(2 if self._inputs else 0):
                if self._lead is not None:
                    self._misses += 1
                    case = varied(self._lead, self._inputs[self._rng.integers(len(self._inputs))], self._rng)
                    yield Draw(case, ("steered",), listener=self._follow)

    def _follow(self, assessment: Assessment, also: Callable[[Assessment], None] | None = None) -> None:
        if also is not None:
            also(assessment)
        case, verdict = assessment.case, assessment.verdict
        if assessment.errors or self._misses > _PATIENCE:
            self._lead, self._record, self._misses = None, _WORTH_FOLLOWING, 0
        elif not verdict.excused and closeness(verdict) > self._record and case.size <= _LARGEST:
            self._lead, self._record, self._misses = case, closeness(verdict), 0

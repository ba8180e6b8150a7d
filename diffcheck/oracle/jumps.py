"""At a tie or a kink a user's reference has several right answers. They are found by nudging its inputs."""

from functools import cached_property

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.native.formula import Formula
from diffcheck.strategies.formats import Array, is_float

from .allowance import Results, evaluate, widen
from .comparison import Comparison

_NUDGE, _OFF_ZERO = 1e-10, 1e-13  # relative to the element; for a zero, to the array's largest
_REACH = 1.5  # times the largest jump


class Jumps:
    """Those of one case."""

    def __init__(self, formula: Formula, case: Case) -> None:
        self._formula, self._case = formula, case

    @cached_property
    def _nudged(self) -> list[Results]:
        """All up, all down, and then in ways that part equal elements."""
        rng, case = np.random.default_rng(0), self._case
        floats = {name: widen(x) for name, x in case.inputs.items() if case.input(name).format.is_computed}
        sizes = {name: np.abs(np.nan_to_num(x, posinf=0, neginf=0)) for name, x in floats.items()}
        steps = {name: np.where(x > 0, x * _NUDGE, (x.max(initial=0) or 1) * _OFF_ZERO) for name, x in sizes.items()}
        uneven = {name: rng.uniform(-1, 1, x.shape) for name, x in floats.items()}
        ramps = {name: np.linspace(0.1, 1, x.size).reshape(x.shape) for name, x in floats.items()}
        return [
            evaluate(
                self._formula,
                case.with_inputs({name: np.asarray(x + sign * way[name] * steps[name]) for name, x in floats.items()}),
            )
            for way in (dict.fromkeys(floats, 1.0), uneven, ramps)
            for sign in (1, -1)
        ]

    def _sides(self, slot: Slot, shape: tuple[int, ...]) -> list[Array]:
        sides = [each[slot] for each in self._nudged if slot in each and each[slot].shape == shape]
        return sides if len(sides) == len(self._nudged) else []

    def could_explain(self, comparison: Comparison) -> Array:
        """The elements whose error another valid choice could cause."""
        expected, got = comparison.expected.astype(np.float64), comparison.got
        if not (sides := self._sides(comparison.slot, expected.shape)) or not np.isfinite(got).any():
            return np.asarray(False)
        jumps = np.nan_to_num(np.abs(np.stack(sides) - expected), posinf=0)
        jumps = np.where(jumps > comparison.bounds, jumps, 0)
        if not comparison.slot.is_gradient and jumps[:2].any():  # a step such as `x > 0` has one answer at 0
            return np.asarray(False)
        if not is_float(comparison.expected):
            return np.asarray(jumps.any(0) & _repeats_no_more(got, sides))
        if comparison.slot.is_gradient and not _has_a_valid_total(comparison, sides):
            return np.asarray(False)
        return np.asarray(np.abs(got - expected) <= _REACH * jumps.max(initial=0))


def _repeats_no_more(indices: Array, sides: list[Array]) -> Array:
    """False for a row that names an element twice, if no valid row does."""

    def repeats(each: Array) -> Array:
        return np.asarray((np.diff(np.sort(np.atleast_1d(each))) == 0).any(-1, keepdims=each.ndim > 0))

    return np.asarray(~repeats(indices) | any(repeats(each).any() for each in sides))


def _has_a_valid_total(comparison: Comparison, sides: list[Array]) -> bool:
    """A gradient may go to any of several equal elements, or be shared by them, but not go whole to each."""
    is_judged = np.isfinite(comparison.expected) & np.isfinite(comparison.bounds)
    totals = [np.nansum(each[is_judged]) for each in (comparison.expected, *sides)]
    slack = np.ptp(totals) + comparison.fails_at * comparison.bounds[is_judged].sum()
    return bool(min(totals) - slack <= comparison.got[is_judged].sum() <= max(totals) + slack)

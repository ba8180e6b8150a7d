"""One realistic case as the accuracy test sees it: the subject's results beside the truth and the baselines."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Protocol

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Mismatch
from diffcheck.native.formula import Formula
from diffcheck.native.nearest import Nearest, stored
from diffcheck.native.precision import Precision
from diffcheck.native.rounding import Jump
from diffcheck.strategies.formats import Array, Format
from diffcheck.strategies.realistic import BASELINES, ROUNDED_ONCE, STEPWISE

from .allowance import Results, evaluate, simulate, widen
from .thinning import thinned

_NUDGE, _JUMP = 1e-11, 1e-6  # relative: an element that moves so much at such a nudge stands on a tie or a kink


@dataclass
class Reading:
    """One floating-point result, in float64."""

    got: Array
    truth: Array  # NaN where it is left out
    fmt: Format  # in which it is stored
    origin: Array | float = 0.0  # what the call added to: an error counts against the change alone
    operand: Array | None = None  # the first input, if it has the same shape
    is_rough: bool = False  # the truth comes from finite differences, and has only the right size as a whole
    places: tuple[Array, ...] = ()  # if it is thinned: the indices that it has along each axis


@dataclass(frozen=True)
class Baseline:
    """What another kernel gives."""

    results: Results
    roundoff: float = 0.0  # of its coarsest step
    met_half: bool = False
    is_opaque: bool = False  # some steps are hidden, so a sound kernel may round far more often

    def thinned(self) -> "Baseline":
        return replace(self, results={slot: widen(thinned(each)) for slot, each in self.results.items()})


Maker = Callable[[], Baseline | None]
Rivals = Mapping[tuple[str, int], Maker]  # by the excuse that each stands for, and a number


def rounded_run(formula: Formula, case: Case, precision: Precision, baseline: str) -> Baseline:
    seed = sum(int.from_bytes(each.tobytes()[:8]) for each in case.args)
    rounder = Nearest(case.arithmetic, precision, widens=baseline == ROUNDED_ONCE, seed=seed)
    results = simulate(formula, case, rounder, jitter_inputs=False)
    return Baseline(results, rounder.roundoff, rounder.met_half, rounder.is_opaque)


class Measured(Protocol):
    """What the statistics take: a `Measurement`, or a part of a real result."""

    @property
    def readings(self) -> Mapping[Slot, Reading]: ...

    @property
    def jumps(self) -> frozenset[Jump]: ...

    def baseline(self, name: str) -> Baseline: ...


def errors_of(baseline: Baseline, slot: Slot, reading: Reading) -> Array:
    """Where it has no finite value, it has the store's error alone."""
    values = np.asarray(baseline.results.get(slot, reading.truth), np.float64)
    return np.asarray(stored(np.where(np.isfinite(values), values, reading.truth), reading.fmt) - reading.truth)


@dataclass
class Measurement:
    """Baselines are computed when they are first wanted: a result that is rounded correctly needs none."""

    case: Case
    readings: dict[Slot, Reading]
    formula: Formula
    given: Case  # to the formula
    precision: Precision
    rivals: Callable[[Slot], Rivals] = lambda slot: {}
    known: Callable[[Mismatch], str | None] = lambda mismatch: None  # by a deviation that has no model
    is_users_op: bool = False
    is_irregular: bool = False  # some result is not finite where the truth is
    # For a costly case, whose readings are thinned: a real kernel, which is the baseline until a closer look.
    stand_in: Baseline | None = None
    can_look_closer: bool = True
    _baselines: dict[str, Callable[[], Baseline]] = field(init=False)
    _is_close: bool = False

    def __post_init__(self) -> None:
        self._baselines = {name: cache(partial(self._simulated, self.precision, name)) for name in BASELINES}
        for reading in self.readings.values():
            size, fmt = np.abs(reading.truth), reading.fmt
            # Zeros are judged absolutely, by the allowance. So is all that is near the ends of the range.
            is_usual = (np.abs(reading.truth - reading.origin) > fmt.accumulator.tiny**0.5) & (size < fmt.max / 2)
            self.is_irregular |= bool((is_usual & ~np.isfinite(reading.got)).any())
            reading.truth = np.where(is_usual & np.isfinite(reading.got), reading.truth, np.nan)

    def _simulated(self, precision: Precision, name: str) -> Baseline:
        whole = rounded_run(self.formula, self.given, precision, name)
        return whole if self.stand_in is None else whole.thinned()

    def baseline(self, name: str) -> Baseline:
        return self._baselines[name]() if self.stand_in is None or self._is_close else self.stand_in

    def with_narrow_sums(self) -> Baseline:
        return self._simulated(replace(self.precision, narrow_sums=True), STEPWISE)

    @property
    def jumps(self) -> frozenset[Jump]:
        return self.formula.jumps

    def look_closer(self) -> None:
        """For a suspect. From now on no baseline is a stand-in."""
        if self.can_look_closer and not self._is_close:
            self._is_close = True
            self._leave_out_kinks()

    def _leave_out_kinks(self) -> None:
        """Half types have many ties, and there either side is right."""
        generator, seen = np.random.default_rng(0), np.asarray if self.stand_in is None else thinned
        floats = {name: x.astype(np.float64) for name, x in self.given.inputs.items() if self._is_float(name)}
        nudges = {name: x * generator.uniform(-_NUDGE, _NUDGE, x.shape) for name, x in floats.items()}
        up, down = (
            evaluate(
                self.formula, self.given.with_inputs({name: x + sign * nudges[name] for name, x in floats.items()})
            )
            for sign in (1, -1)
        )
        for slot in self.readings.keys() & up.keys():
            reading = self.readings[slot]
            jump = np.fmax(np.abs(seen(up[slot]) - reading.truth), np.abs(seen(down[slot]) - reading.truth))
            jumps = jump > _JUMP * np.abs(reading.truth)
            if slot.is_gradient:  # the middle one of three equals keeps its place either way
                jumps |= np.isin(x := seen(floats[slot.name]), x[jumps])
            reading.truth = np.where(jumps, np.nan, reading.truth)

    def _is_float(self, name: str) -> bool:
        return self.given.input(name).format.is_computed

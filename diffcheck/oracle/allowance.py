"""The truth for a case, and how far a sound implementation may stray from it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diffcheck.core.case import Case, Value
from diffcheck.core.slot import Slot
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.precision import Precision
from diffcheck.native.processors import HOST, Processor
from diffcheck.native.quick import greatest
from diffcheck.native.rounding import JITTER, Rounder
from diffcheck.native.simulator import rounding_with
from diffcheck.strategies.formats import Array, Format, is_float

CONSTANT = 4.0  # times the largest simulated deviation; the same for every op and dtype
FAILS_AT = 4.0  # times the allowance; in between is undecided, so that no verdict flickers between machines
PLAINLY_WRONG = 256.0  # times the allowance; a quick judgement stops sampling there
FULL_SAMPLES = 48
QUICK_SAMPLES = 12  # enough to recognise a known failure, or to guide shrinking
GLANCE_SAMPLES = 4
_FLOAT64 = np.dtype(np.float64)

Results = dict[Slot, Array]


def widen(array: Any) -> Array:
    plain: Array = np.asarray(array)
    return plain.astype(np.float64) if is_float(plain) else plain


def _wide(value: Value, on: Processor) -> Tensor:
    array = np.asarray(value.array)
    if is_float(array):
        return on.upload_as(array, _FLOAT64)
    return on.upload(array.copy() if value.is_state else array)


def evaluate_on(on: Processor, formula: Formula, case: Case, xp: Namespace) -> dict[Slot, Tensor]:
    """The truth, where it was worked out."""
    return formula.results(xp, case, {slot: _wide(value, on) for slot, value in case.values.items()})


def evaluate(formula: Formula, case: Case, xp: Namespace | None = None, on: Processor = HOST) -> Results:
    """The truth, in float64."""
    results = {slot: on.download(each) for slot, each in evaluate_on(on, formula, case, xp or Namespace()).items()}
    return {slot: x if x.dtype == np.float64 and x.flags.owndata else widen(x) for slot, x in results.items()}


def simulate(formula: Formula, case: Case, rounder: Rounder, *, jitter_inputs: bool, on: Processor = HOST) -> Results:
    """The same with one sample of rounding errors."""
    originals: dict[int, Tensor] = {}

    def rounded(value: Value) -> Tensor:
        wide = _wide(value, on)
        if not value.format.is_computed:
            return on.simulated(wide)
        with rounder.working_in(value.format):
            jittered = on.simulated(rounder.input(wide) if jitter_inputs else rounder.flushed_input(wide))
        originals[id(jittered)] = wide
        return jittered

    leading = case.upstream if rounder.takes_upstream_first else ()
    for array in leading:
        rounder.lead_with(on.upload(widen(array)))
    arrays = {slot: rounded(value) for slot, value in case.values.items()}
    with rounding_with(rounder):
        results = formula.results(on.simulating_namespace(rounder, lambda x: originals.get(id(x))), case, arrays)
    return {slot: on.download(result) for slot, result in results.items() if slot.is_gradient or not leading}


def roundoff_of_sizes(sizes: Tensor, fmt: Format) -> Tensor:
    return sizes * (CONSTANT * JITTER * fmt.roundoff) + CONSTANT * max(fmt.subnormal, fmt.accumulator.tiny)


def own_roundoff(values: Array, fmt: Format) -> Array:
    """The least allowance: what storing a value costs, or flushing it."""
    if not greatest(sizes := np.abs(values)) < np.inf:
        sizes = np.where(np.isfinite(sizes), sizes, 0)
    return np.asarray(roundoff_of_sizes(sizes, fmt))


class Allowance:
    """Starts from each element's own roundoff, and grows as samples are drawn: most cases need none."""

    def __init__(
        self,
        truth: Mapping[Slot, Array],
        least: Mapping[Slot, Array],
        sample: Callable[[Rounder], Mapping[Slot, Array]],
        fmt: Format,
        precision: Precision,
        xp: Any = np,
    ) -> None:
        self.truth = truth
        self.bounds = dict(least)
        self.overflowed = False
        self.samples = 0
        self.fmt, self._sample, self._precision, self._xp = fmt, sample, precision, xp

    def draw(self, index: int, **arithmetic: Any) -> Mapping[Slot, Array]:
        """One sample, with some fields of the precision changed."""
        rounder = Rounder(
            self.fmt, replace(self._precision, **arithmetic) if arithmetic else self._precision, index, self._xp
        )
        results = self._sample(rounder)
        self.overflowed |= rounder.overflowed
        return results

    def refine(self, limit: int) -> bool:
        """Draws the next batch of samples; False if there is none left."""
        if self.samples >= limit:
            return False
        target = min(self.samples + 1 + self.samples // 6, limit)
        for index in range(self.samples, target):
            for slot, values in self.draw(index).items():
                truth = self.truth[slot]
                deviation = CONSTANT * np.abs(np.subtract(values, truth, dtype=np.float64))
                if math.isnan(greatest(deviation)):
                    deviation = np.where(values == truth, 0, np.where(np.isnan(deviation), np.inf, deviation))
                self.bounds[slot] = np.maximum(self.bounds[slot], deviation)
        self.samples = target
        return True

    def complete(self) -> None:
        while self.refine(FULL_SAMPLES):
            pass

"""The truth for a case, and how far a sound implementation may stray from it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diffcheck.case import Case, is_gradient
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.precision import Precision
from diffcheck.native.processors import HOST, Processor
from diffcheck.native.rounding import JITTER, Rounder
from diffcheck.native.simulator import rounding_with
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import Array, Format, is_float

CONSTANT = 4.0  # times the largest simulated deviation; the same for every op and dtype
FAILS_AT = 4.0  # times the allowance; in between is undecided, so that no verdict flickers between machines
FULL_SAMPLES = 48
QUICK_SAMPLES = 12  # enough to recognise a known failure, or to guide shrinking
GLANCE_SAMPLES = 4

Results = dict[str, Array]


def widen(array: Any) -> Array:
    plain: Array = np.asarray(array)
    return plain.astype(np.float64) if is_float(plain) else plain


def evaluate(op: Op, case: Case, xp: Namespace, on: Processor = HOST) -> Results:
    """The reference in float64."""
    inputs = {name: on.upload(widen(array)) for name, array in case.inputs.items()}
    results = op.evaluate(xp, inputs, case.options, [on.upload(widen(array)) for array in case.upstream])
    return {slot: widen(on.download(result)) for slot, result in results.items()}


def simulate(op: Op, case: Case, rounder: Rounder, *, jitter_inputs: bool, on: Processor = HOST) -> Results:
    """The reference with one sample of rounding errors."""
    originals: dict[int, Tensor] = {}

    def rounded(array: Array) -> Tensor:
        wide = on.upload(widen(array))
        if not is_float(array):
            return on.simulated(wide)
        jittered = on.simulated(rounder.input(wide) if jitter_inputs else rounder.flushed_input(wide))
        originals[id(jittered)] = wide
        return jittered

    leading = case.upstream if rounder.takes_upstream_first else ()
    for array in leading:
        rounder.lead_with(on.upload(widen(array)))
    inputs = {name: rounded(array) for name, array in case.inputs.items()}
    upstream = [rounded(array) for array in case.upstream]
    with rounding_with(rounder):
        xp = on.simulating_namespace(rounder, lambda array: originals.get(id(array)))
        results = op.evaluate(xp, inputs, case.options, upstream)
    return {slot: on.download(result) for slot, result in results.items() if is_gradient(slot) or not leading}


def own_roundoff(values: Array, fmt: Format) -> Array:
    """The least allowance: what storing a value costs, or flushing it."""
    underflow = max(fmt.subnormal, fmt.accumulator.tiny)
    return np.asarray(
        np.where(np.isfinite(values), np.abs(values), 0) * (CONSTANT * JITTER * fmt.roundoff) + CONSTANT * underflow
    )


class Allowance:
    """Starts from each element's own roundoff, and grows as samples are drawn: most cases need none."""

    def __init__(
        self,
        truth: Mapping[str, Array],
        least: Mapping[str, Array],
        sample: Callable[[Rounder], Mapping[str, Array]],
        fmt: Format,
        precision: Precision,
        xp: Any = np,
    ) -> None:
        self.truth = truth
        self.bounds = dict(least)
        self.overflowed = False
        self.samples = 0
        self.fmt, self._sample, self._precision, self._xp = fmt, sample, precision, xp

    def draw(self, index: int, **arithmetic: Any) -> Mapping[str, Array]:
        """One sample, with some fields of the precision changed."""
        rounder = Rounder(self.fmt, replace(self._precision, **arithmetic), index, self._xp)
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
                if np.isnan(deviation).any():
                    deviation = np.where(values == truth, 0, np.where(np.isnan(deviation), np.inf, deviation))
                self.bounds[slot] = np.maximum(self.bounds[slot], deviation)
        self.samples = target
        return True

    def complete(self) -> None:
        while self.refine(FULL_SAMPLES):
            pass

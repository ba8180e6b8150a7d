"""Judges forward-mode and second derivatives, by central differences of the reference along the case's tangents."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from diffcheck.case import Case, tangent_slot
from diffcheck.native.namespace import Namespace
from diffcheck.native.precision import Precision
from diffcheck.native.rounding import Rounder
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import FORMATS, Array

from .allowance import CONSTANT, Results, evaluate, own_roundoff, simulate, widen
from .expectation import Expectation
from .slopes import is_moderate
from .verdict import Status, Verdict

_STEP, _LEAST_STEP = 2.0**-14, 2.0**-34  # the first is relative to the smallest input
_SMOOTH_SAMPLES_FROM = 8  # the earlier ones include those that round to nearest, which have no derivative
_ANY = "a tangent"
_FLOAT32, _FLOAT64 = FORMATS["float32"], FORMATS["float64"]


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


class TangentExpectation(Expectation):
    """With upstream gradients the case's results are the tangents of its outputs and gradients, else of its outputs."""

    def __init__(self, op: Op, case: Case, precision: Precision, samples: int) -> None:
        self._inputs = {name: widen(case.inputs[name]) for name in case.differentiable}
        self._tangents = {name: widen(tangent) for name, tangent in case.tangents.items()}
        smallest = min(np.abs(x).min(initial=1, where=x != 0) for x in self._inputs.values())
        self._step = max(_STEP * 2.0 ** np.floor(np.log2(smallest)), _LEAST_STEP)
        self._fmt = max(case.format, _FLOAT32, key=lambda each: each.roundoff)  # differences are no finer
        super().__init__(op, case, precision, samples)

    def _at(self, steps: int, run: Callable[[Case], Results]) -> Results:
        moved = {name: np.asarray(x + steps * self._step * self._tangents[name]) for name, x in self._inputs.items()}
        results = run(replace(self.case, inputs={**self.case.inputs, **moved}))
        return {tangent_slot(slot): np.asarray(values, np.float64) for slot, values in results.items()}

    def _truth_and_least(self, xp: Namespace) -> tuple[Results, Results]:
        points = {k: self._at(k, lambda case: evaluate(self.op, case, Namespace())) for k in range(-2, 3)}
        reach = 1 + max(map(_largest, self._inputs.values()))
        pull = max(map(_largest, map(widen, self.case.upstream)), default=1)
        truth, least = {}, {}
        for slot, middle in points[0].items():
            near, far = ((points[k][slot] - points[-k][slot]) / (2 * k * self._step) for k in (1, 2))
            bends = [points[k][slot] + points[-k][slot] - 2 * middle for k in (1, 2)]
            # Second differences grow with the square of the step where the function is smooth, and linearly at a kink.
            doubt = np.abs(near - far) + np.abs(4 * bends[0] - bends[1]) / (2 * self._step)
            noise = own_roundoff(np.asarray(_largest(middle)), _FLOAT64) / self._step
            # Derivative rules cancel in ways that the reference doesn't show, at the size of their largest terms.
            floor = own_roundoff(np.asarray(pull if "gradient" in slot else 1.0), self._fmt) + noise
            truth[slot] = np.where(doubt <= 0.01 * np.abs(near) + floor, near + (near - far) / 3, np.nan)
            spread = _largest(truth[slot]) * max(1, reach * _FLOAT64.roundoff / self._step / self._fmt.roundoff)
            least[slot] = np.asarray(
                np.nan_to_num(CONSTANT * doubt) + floor + own_roundoff(np.asarray(spread), self._fmt)
            )
        return truth, least

    def _sample(self, rounder: Rounder) -> Results:
        """With the same rounding errors at both ends, the difference shows how they move the derivative."""

        def run(case: Case) -> Results:
            same = Rounder(self._fmt, self._precision, rounder.sample + _SMOOTH_SAMPLES_FROM)
            results = simulate(self.op, case, same, jitter_inputs=True)
            rounder.overflowed |= same.overflowed
            return results

        ahead, behind = self._at(1, run), self._at(-1, run)
        return {slot: np.asarray((ahead[slot] - behind[slot]) / (2 * self._step)) for slot in ahead}

    def compare(self, results: Mapping[str, Array | None], only: Collection[str] | None = None) -> Verdict:
        if not is_moderate(self.case):
            return Verdict(Status.OUT_OF_RANGE)
        if not self.op.is_derivative(self.case.options):
            return Verdict(Status.UNDECIDED)
        verdict = super().compare(results, only)
        # A linear op's second derivative is rightly all zeros, and so is the tangent of a sign: one result will do.
        verdict.compared, verdict.exercised = {_ANY}, {_ANY} if verdict.exercised else set()
        return verdict

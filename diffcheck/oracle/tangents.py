"""Judges forward-mode and second derivatives, by central differences of the reference along the case's tangents."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.native.formula import Formula
from diffcheck.native.lockstep import Follower, Leader
from diffcheck.native.namespace import Namespace
from diffcheck.native.precision import Precision
from diffcheck.native.rounding import Rounder
from diffcheck.native.samples import FIRST_SMOOTH
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import FORMATS, Array
from diffcheck.strategies.recipes import bounds

from .allowance import CONSTANT, FAILS_AT, Results, evaluate, own_roundoff, simulate, widen
from .expectation import Expectation
from .judge import Returned
from .slopes import is_moderate

_STEP, _LEAST_STEP = 2.0**-14, 2.0**-34  # the first is relative to the smallest input
_FINE = 1 / 8  # of a step
_ANY = Slot(Role.CALL, "a tangent")
_FLOAT32, _FLOAT64 = FORMATS["float32"], FORMATS["float64"]


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


class TangentExpectation(Expectation):
    """The case's results are its outputs, its gradients if it has upstream ones, and the tangents of all those."""

    def __init__(self, op: Op, case: Case, precision: Precision, samples: int, formula: Formula | None = None) -> None:
        self.op = op
        self._inputs = {name: widen(case.inputs[name]) for name in case.differentiable}
        self._tangents = {name: widen(tangent) for name, tangent in case.tangents.items()}
        smallest = min(np.abs(x).min(initial=1, where=x != 0) for x in self._inputs.values())
        self._step = max(_STEP * 2.0 ** np.floor(np.log2(smallest)), _LEAST_STEP)
        self._fmt = max(case.arithmetic, _FLOAT32, key=lambda each: each.roundoff)  # differences are no finer
        super().__init__(formula or op, case, precision, samples)

    def sibling(self, formula: Formula, precision: Precision) -> Expectation:
        return TangentExpectation(self.op, self.case, precision, self.samples, formula)

    @cached_property
    def values(self) -> Expectation:
        return Expectation(self.formula, self.case, self._precision)

    def _at(self, steps: float, run: Callable[[Case], Results]) -> Results:
        moved = {name: np.asarray(x + steps * self._step * self._tangents[name]) for name, x in self._inputs.items()}
        results = run(self.case.with_inputs(moved))
        return {slot.tangent: np.asarray(values, np.float64) for slot, values in results.items()}

    def _truth_and_least(self, xp: Namespace) -> tuple[Results, Results]:
        if not is_moderate(self.case):
            return {}, {}
        steps = (-2, -1, -_FINE, 0, _FINE, 1, 2)
        points = {k: self._at(k, partial(evaluate, self.formula, xp=Namespace() if k else xp)) for k in steps}
        reach = 1 + max(map(_largest, self._inputs.values()))
        pull = max(map(_largest, map(widen, self.case.upstream)), default=1) * reach ** min(len(self._inputs), 3)
        truth, least = {}, {}
        for slot, middle in points[0].items():
            fine, near, far = ((points[k][slot] - points[-k][slot]) / (2 * k * self._step) for k in (_FINE, 1, 2))
            bends = [points[k][slot] + points[-k][slot] - 2 * middle for k in (1, 2)]
            # Second differences grow with the square of the step where the function is smooth, and linearly at a kink.
            doubt = np.abs(near - far) + np.abs(4 * bends[0] - bends[1]) / (2 * self._step)
            noise = own_roundoff(np.asarray(_largest(middle)), _FLOAT64) / self._step
            # A backward's own backward cancels in ways that the reference can't show, at the size of inputs' products.
            floor = own_roundoff(np.asarray(pull if slot.is_gradient else 1.0), self._fmt) + noise
            # Two steps that are both too long can agree by chance, so a far shorter one must confirm them.
            has_settled = (doubt <= 0.01 * np.abs(near) + floor) & (np.abs(fine - near) <= doubt + floor / _FINE)
            truth[slot] = np.where(has_settled, near + (near - far) / 3, np.nan)
            spread = _largest(truth[slot]) * max(1, reach * _FLOAT64.roundoff / self._step / self._fmt.roundoff)
            least[slot] = np.asarray(
                np.nan_to_num(CONSTANT * doubt) + floor + own_roundoff(np.asarray(spread), self._fmt)
            )
        return truth, least

    def _sample(self, rounder: Rounder) -> Results:
        leader = Leader(self._fmt, rounder.precision, rounder.number + FIRST_SMOOTH)  # real rounding has no slope
        behind = self._at(-1, lambda case: simulate(self.formula, case, leader, jitter_inputs=True))
        ahead = self._at(1, lambda case: simulate(self.formula, case, Follower(leader, self._fmt), jitter_inputs=True))
        rounder.overflowed |= leader.overflowed
        return {slot: np.asarray((ahead[slot] - behind[slot]) / (2 * self._step)) for slot in ahead}

    def _is_on_a_bound(self) -> bool:
        moved = [(self._inputs[each.name], each) for each in self.op.domain.inputs if each.name in self._inputs]
        return any((np.isin(x, bounds(each, self.case.format)) & np.isfinite(x)).any() for x, each in moved)

    def _stands_still_at_a_singularity(self) -> bool:
        """Differences can't see that a derivative is undefined by an element that they don't move."""
        if all(tangent.all() for tangent in self._tangents.values()):
            return False
        upstream = tuple(np.ones(values.shape) for slot, values in self.truth.items() if not slot.is_gradient)
        slopes = evaluate(self.formula, self.case.with_upstream(upstream))
        return any(np.isnan(slopes[Slot.gradient(name)][each == 0]).any() for name, each in self._tangents.items())

    def _standing(self, mismatch: Mismatch, results: Returned) -> Mismatch | None:
        """What is allowed in a gradient is allowed in the outputs' tangents, which have the same terms."""
        if mismatch.kind is not Kind.VALUE or mismatch.slot.is_gradient:
            return mismatch
        got = self._filled(mismatch.slot, results[mismatch.slot])
        pull = np.where(mismatch.failing & np.isfinite(got), np.sign(got - self.truth[mismatch.slot]), 0)
        if not pull.any():
            return mismatch
        outputs = [slot for slot in self.truth if not slot.is_gradient]
        upstream = tuple(pull if slot == mismatch.slot else np.zeros(self.truth[slot].shape) for slot in outputs)
        pulled = self.case.with_upstream(upstream).converted(self._fmt, rounds=False)
        reverse = Expectation(self.formula, pulled, self._precision)
        allowance = reverse.allowance
        while allowance.refine(self.samples):
            pass
        parts = [(Slot.gradient(name), tangent) for name, tangent in self._tangents.items()]
        expected = sum((allowance.truth[slot] * tangent).sum() for slot, tangent in parts)
        at_kinks = {slot: 2 * radius for slot, (_, _, radius) in reverse.subgradients.items()}
        allowed = sum(
            ((FAILS_AT * allowance.bounds[slot] + at_kinks.get(slot, 0)) * np.abs(tangent)).sum()
            for slot, tangent in parts
        )
        if not abs(np.where(pull == 0, 0, pull * got).sum() - expected) <= allowed:
            return mismatch
        broken = np.asarray(mismatch.failing & ~np.isfinite(got))
        return replace(mismatch, failing=broken) if broken.any() else None

    def compare(self, results: Returned, only: Collection[Slot] | None = None) -> Verdict:
        self.values.samples, self.values.excuser = self.samples, self.excuser
        verdict = self.values.compare({slot: each for slot, each in results.items() if not slot.is_tangent}, only)
        if any(each.kind not in (Kind.VALUE, Kind.INVARIANT) for each in verdict.mismatches):
            return verdict
        moved = self._compare({slot: each for slot, each in results.items() if slot.is_tangent}, only)
        verdict.absorb(moved)
        verdict.mismatches += moved.mismatches
        verdict.excused += moved.excused
        # A linear op's second derivative is rightly all zeros, and so is the tangent of a sign: one result will do.
        verdict.compared.add(_ANY)
        verdict.exercised |= {_ANY} if moved.exercised else set()
        return verdict

    def _compare(self, results: Returned, only: Collection[Slot] | None) -> Verdict:
        if not is_moderate(self.case):
            return Verdict(Status.OUT_OF_RANGE)
        is_rough = self._has_kinks or self._is_on_a_bound() or self._stands_still_at_a_singularity()
        if is_rough or not self.op.is_derivative(self.case.options):
            return Verdict(Status.UNDECIDED)
        verdict = super()._compare(results, only)
        found = verdict.mismatches
        verdict.mismatches = [left for each in found if (left := self._standing(each, results)) is not None]
        if found and not verdict.mismatches:
            verdict.status = Status.UNDECIDED
        return verdict

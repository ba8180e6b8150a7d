"""Judges gradients by finite differences: a reference's own, and a subject's that has none to be compared with."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.pattern import USUAL
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.native.precision import Precision
from diffcheck.ops.declaration import Op
from diffcheck.strategies.formats import FORMATS, Array, Format, is_float
from diffcheck.strategies.recipes import bounds

from .allowance import CONSTANT, FAILS_AT, QUICK_SAMPLES, evaluate, own_roundoff, widen
from .expectation import Expectation, wrong_form
from .finite_differences import Agreement, Differences, flattened
from .judge import Returned, Runs

# With no reference gradient, nothing says which intermediates may overflow. Within these bounds none should.
MODERATE = (1e-9, 7e4)
_JITTERED_RUNS = 6


def _outputs(results: Returned) -> list[Array]:
    return [array for slot, array in results.items() if array is not None and slot.role is Role.OUTPUT]


def is_moderate(case: Case) -> bool:
    sizes = np.abs(flattened([array for array in case.args if is_float(array)]))
    return bool(((sizes == 0) | np.isinf(sizes) | ((sizes > MODERATE[0]) & (sizes < MODERATE[1]))).all())


def _judge_slopes(
    verdict: Verdict,
    op: Op,
    case: Case,
    forward: Callable[[Case], Sequence[Array]],
    noise: Sequence[Array],
    gradients: Mapping[Slot, Array],
    gradient_noise: Mapping[Slot, Array],
) -> None:
    """Adds what finite differences of `forward`, in the case's dtype, say about each gradient."""
    forward_only = case.with_upstream().contiguous()
    y, agreements = flattened(forward(forward_only)), []
    for each in (each for each in op.domain.inputs if each.name in case.asked):
        if not case.inputs[each.name].size or not y.size:
            continue
        slot = Slot.gradient(each.name)

        def moved(x: Array, name: str = each.name) -> Array:
            return flattened(forward(forward_only.with_inputs({name: x})))

        x, limits = widen(case.inputs[each.name]), bounds(each, case.format)
        flat = (y, flattened(case.upstream), flattened(noise))
        claimed = np.where(op.exempt(case, slot, x.shape), np.inf, gradient_noise[slot])
        differences = Differences(moved, case.input(each.name).format, limits, x, *flat, gradients[slot], claimed)
        agreement, wrong = differences.check(np.random.default_rng(0))
        agreements.append(agreement)
        verdict.compared.add(slot)
        if wrong is not None:
            numbers = (float(gradients[slot][wrong.index]), wrong.slope, FAILS_AT * wrong.bar)
            verdict.mismatches.append(Mismatch(Kind.SLOPE, slot, "", wrong.index, *numbers))
        elif agreement is Agreement.AGREE and gradients[slot].any():
            verdict.exercised.add(slot)
    if verdict.mismatches:
        verdict.status = Status.FAILED
    elif agreements and Agreement.AGREE not in agreements and verdict.status is Status.PASSED:
        verdict.status = Status.UNDECIDED


def _reference_forward(op: Op) -> Callable[[Case], list[Array]]:
    return lambda case: _outputs(evaluate(op, case))


def _float64_allowance(op: Op, case: Case) -> dict[Slot, Array]:
    allowance = Expectation(op, case).allowance
    while allowance.refine(4):
        pass
    return allowance.bounds


class AnchoredExpectation(Expectation):
    """For the float64 reference as a subject: comparing it with itself would prove nothing."""

    formula: Op

    def compare(self, results: Returned, only: object = None) -> Verdict:
        verdict = super().compare(results)
        if verdict.status is Status.PASSED and self.case.asked and self.formula.is_derivative(self.case.options):
            noise = _float64_allowance(self.formula, self.case)
            verdict.exercised = {slot for slot in verdict.exercised if not slot.is_gradient}
            defined = {slot: np.where(np.isfinite(self.truth[slot]), bound, np.inf) for slot, bound in noise.items()}
            _judge_slopes(
                verdict, self.formula, self.case, _reference_forward(self.formula), _outputs(noise), self.truth, defined
            )
        return verdict


def _least_noise(values: Array, scale: float, fmt: Format) -> Array:
    """Rounding in a function that can't be seen into: formulas cancel at the size of their largest terms, or at 1."""
    size = np.where(np.isfinite(values), np.abs(values), 0)
    return own_roundoff(size + size.max(initial=0) + scale, fmt)


class _MeasuredGradients:
    """Judges a subject's gradients when no reference gives any."""

    def __init__(self, op: Op, case: Case, subject: Runs, precision: Precision) -> None:
        self.op, self.case, self._subject = op, case, subject
        # A kernel that takes float64 often computes in float32; each precision model keeps about 10 bits.
        widest = FORMATS["float16" if precision.names else "float32"]
        self.fmt = max(case.arithmetic, widest, key=lambda each: each.roundoff)

    def _sensitivity(self, gradients: Mapping[Slot, Array]) -> dict[Slot, Array]:
        """How much the subject's own gradients move when its inputs are jittered."""
        rng, case = np.random.default_rng(0), self.case
        moved = {slot: np.zeros(gradient.shape) for slot, gradient in gradients.items()}
        for _ in range(_JITTERED_RUNS):
            jittered = case
            for each in (each for each in self.op.domain.inputs if each.is_free):
                x = widen(case.inputs[each.name])
                x = np.clip(x * (1 + rng.uniform(-3, 3, x.shape) * self.fmt.roundoff), *bounds(each, case.format))
                jittered = jittered.with_inputs({each.name: case.input(each.name).format.round(x)})
            results = self._subject.run(jittered).results
            for slot, gradient in gradients.items():
                if (other := results.get(slot)) is not None:
                    change = np.abs(widen(other) - gradient)
                    moved[slot] = np.maximum(moved[slot], np.where(np.isfinite(change), change, 0).max(initial=0))
        return moved

    def judge(
        self,
        verdict: Verdict,
        results: Returned,
        case: Case,
        forward: Callable[[Case], Sequence[Array]],
        noise: Sequence[Array],
    ) -> Verdict:
        if verdict.mismatches or not self.case.asked:
            return verdict
        shapes = {Slot.gradient(name): self.case.inputs[name] for name in self.case.asked}
        given = {slot: got for slot in shapes if (got := results.get(slot)) is not None}
        forms = (wrong_form(slot, got, shapes[slot], self.op.format_of(self.case, slot)) for slot, got in given.items())
        if wrong := [each for each in forms if each is not None]:
            return Verdict(Status.FAILED, wrong)
        outputs = flattened(_outputs(results))
        if not is_moderate(self.case) or np.abs(outputs).max(initial=0) > self.case.arithmetic.max / 8:
            return replace(verdict, status=Status.OUT_OF_RANGE)
        gradients = {slot: widen(given[slot]) if slot in given else np.zeros(x.shape) for slot, x in shapes.items()}
        scale = float(np.abs(flattened(self.case.upstream)).max(initial=0) * (1 + np.abs(outputs).max(initial=0)))
        least = {slot: _least_noise(gradient, scale, self.fmt) for slot, gradient in gradients.items()}

        def attempt(gradient_noise: Mapping[Slot, Array]) -> Verdict:
            fresh = replace(verdict, mismatches=[], compared=set(verdict.compared), exercised=set(verdict.exercised))
            _judge_slopes(fresh, self.op, case, forward, noise, gradients, gradient_noise)
            return fresh

        if (judged := attempt(least)).mismatches:
            moved = self._sensitivity(gradients)
            judged = attempt({slot: least[slot] + CONSTANT * moved[slot] for slot in least})
        missing = "there is none, but the output depends on it"
        real = [each for each in judged.mismatches if abs(each.expected) + each.allowed < self.case.arithmetic.max / 8]
        judged.mismatches = [
            each if each.slot in given else Mismatch(Kind.MISSING, each.slot, missing) for each in real
        ]
        return replace(judged, status=Status.OUT_OF_RANGE) if judged.status is Status.FAILED and not real else judged


class ForwardExpectation(Expectation):
    """For a reference that has no backward: its finite differences, in float64, stand in."""

    def __init__(self, op: Op, case: Case, subject: Runs, precision: Precision) -> None:
        super().__init__(op, case.with_upstream(), precision, QUICK_SAMPLES)
        self._gradients = _MeasuredGradients(op, case, subject, precision)

    def compare(self, results: Returned, only: object = None) -> Verdict:
        verdict = super().compare(results)
        if verdict.status is not Status.PASSED:
            return verdict
        wide = self._gradients.case.converted(FORMATS["float64"])
        noise = _outputs(_float64_allowance(self._gradients.op, wide.with_upstream()))
        judged = self._gradients.judge(verdict, results, wide, _reference_forward(self._gradients.op), noise)
        if judged.status is Status.UNDECIDED and self.case.arithmetic.is_half:
            # One case can refute a gradient in a half type, but not confirm it. It takes the accuracy test to do that.
            return replace(judged, status=Status.PASSED)
        return judged


class Consistency:
    """For a subject with no reference at all: its backward must agree with its own forward."""

    def __init__(self, op: Op, case: Case, subject: Runs, precision: Precision) -> None:
        self.case, self._subject = case, subject
        self._gradients = _MeasuredGradients(op, case, subject, precision)
        self._noise_format = self._gradients.fmt if precision.names else case.arithmetic
        self._first: Returned | None = None
        if case.pattern != USUAL:  # the usual call is the only standard that there is
            with suppress(Exception):
                self._first = subject.run(replace(case, pattern=USUAL)).results

    def _forward(self, case: Case) -> list[Array]:
        return _outputs(self._subject.run(case).results)

    def compare(self, results: Returned) -> Verdict:
        first = self._first = self._first or results
        for slot, got in results.items():
            if got is None or (earlier := first.get(slot)) is None or got is earlier or slot.is_gradient:
                continue
            if (wrong := wrong_form(slot, got, earlier, self._gradients.op.format_of(self.case, slot))) is not None:
                return Verdict(Status.FAILED, [wrong])
            allowed = FAILS_AT * _least_noise(widen(earlier), 1, self._gradients.fmt) * is_float(earlier)
            for position in np.argwhere(np.abs(widen(got) - widen(earlier)) > allowed)[:1]:
                index = tuple(map(int, position))
                numbers = (float(got[index]), float(earlier[index]), float(allowed[index]))
                return Verdict(Status.FAILED, [Mismatch(Kind.VALUE, slot, "", index, *numbers)])
        noise = [_least_noise(widen(output), 1, self._noise_format) for output in _outputs(results)]
        try:
            return self._gradients.judge(Verdict(Status.PASSED), results, self.case, self._forward, noise)
        except Exception:  # the subject fails on a nearby input; the search will meet such a one as a case of its own
            return Verdict(Status.UNDECIDED)

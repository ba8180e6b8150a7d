"""Compares a subject's results with the reference: dtype, shape, values, then invariants."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import OUTPUT_COUNT, Slot
from diffcheck.core.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Namespace
from diffcheck.native.precision import STRICT, Precision
from diffcheck.native.processors import HOST, Processor
from diffcheck.native.quick import greatest, has_any
from diffcheck.native.rounding import JITTER, Rounder
from diffcheck.native.samples import FIRST_SMOOTH
from diffcheck.strategies.formats import FORMATS, Array, Format, is_float

from .allowance import (
    CONSTANT,
    FAILS_AT,
    FULL_SAMPLES,
    GLANCE_SAMPLES,
    PLAINLY_WRONG,
    Allowance,
    Results,
    evaluate,
    own_roundoff,
    simulate,
    widen,
)
from .comparison import Comparison
from .judge import Returned
from .neighbours import Neighbours
from .reach import Reach, is_beyond

_MOST_WRONG = 8  # results; a module may have hundreds, and seeking an excuse for each takes minutes
OF_AN_INTEGER = 2.0**-4


# Given an expectation, one result's comparison and its failing elements: each excuse, with the elements that it covers.
# An excuse of None leaves its elements undecided.
Excuser: TypeAlias = Callable[["Expectation", Comparison, Array], Iterable[tuple[str | None, Array]]]


def no_excuse(expectation: "Expectation", comparison: Comparison, failing: Array) -> Iterable[tuple[str | None, Array]]:
    return ()


def wrong_count(got: Iterable[Slot], like: Iterable[Slot]) -> Mismatch | None:
    ours, theirs = (sum(not slot.is_gradient for slot in each) for each in (got, like))
    return None if ours == theirs else Mismatch(Kind.SHAPE, OUTPUT_COUNT, f"got {ours}, expected {theirs}")


def missing(gradient: Slot) -> Mismatch:
    return Mismatch(Kind.MISSING, gradient, "there is none, but the output depends on it")


def wrong_form(slot: Slot, got: Array, like: Array, fmt: Format) -> Mismatch | None:
    """Floating-point results have this format; for the others any integer type will do, unless they are quantised."""
    is_quantised = like.dtype.char in "bB"  # int8 or uint8
    if got.dtype != fmt.dtype if is_float(like) else is_float(got) or (is_quantised and got.dtype != like.dtype):
        expected = fmt.name if is_float(like) else like.dtype.name
        return Mismatch(Kind.DTYPE, slot, f"got {got.dtype.name}, expected {expected}")
    if got.shape != like.shape:
        return Mismatch(Kind.SHAPE, slot, f"got {list(got.shape)}, expected {list(like.shape)}")
    return None


class Expectation:
    def __init__(
        self,
        formula: Formula,
        case: Case,
        precision: Precision = STRICT,
        samples: int = FULL_SAMPLES,
        processor: Processor = HOST,
    ) -> None:
        self.formula, self.case, self._precision, self._processor = formula, case, precision, processor
        self.samples = samples  # the most that may be drawn; it can be raised later
        self.excuser: Excuser = no_excuse
        self.neighbours: Neighbours | None = None  # for a large case
        self._reaches: dict[tuple[object, Kind], Reach] = {}
        self._formats: dict[Slot, Format] = {}
        self._standards: dict[object, Expectation] = {}
        self._results: Returned = {}  # those being compared
        xp = processor.namespace()
        self.truth, self._least = self._truth_and_least(xp)
        self._has_kinks = xp.met_kink
        self.allowance = Allowance(self.truth, self._least, self._sample, case.arithmetic, precision, processor.xp)

    def sibling(self, formula: Formula, precision: Precision) -> "Expectation":
        """The same results of the same case, by another algorithm or in other arithmetic."""
        return Expectation(formula, self.case, precision)

    def share_of(self, results: Returned) -> Returned:
        """The part of a whole case's results that this one is about."""
        return results

    def reach(self, name: object, formula: Formula, precision: Precision, kind: Kind) -> Reach:
        """What a model of a fault gives for this case's values or invariants. It is kept under this name."""
        if (name, kind) not in self._reaches:
            model = self.sibling(formula, precision)
            allowance = model._invariants if kind is Kind.INVARIANT else model.allowance
            self._reaches[name, kind] = Reach(allowance)
        return self._reaches[name, kind]

    def tolerated_by(
        self, name: object, formula: Formula, precision: Precision, comparison: Comparison, samples: int
    ) -> Array:
        """Where the compared values would not fail if this model were the reference. It is kept under this name."""
        if name not in self._standards:
            self._standards[name] = self.sibling(formula, precision)
        standard = self._standards[name]
        standard.samples = samples
        left = standard._compare(self._results, {comparison.slot}).mismatches
        return np.asarray(~left[0].failing if left else True)

    @cached_property
    def witness(self) -> Rounder:
        """It has seen each step of the reference, and so knows whether that has a softmax, say."""
        rounder = Rounder(self.case.arithmetic, replace(self._precision, saved_logsumexp=True), 0)
        self.sibling(self.formula, rounder.precision)._sample(rounder)
        return rounder

    def _evaluate(self, xp: Namespace) -> Results:
        return evaluate(self.formula, self.case, xp, self._processor)

    def _simulate(self, rounder: Rounder, *, jitter_inputs: bool) -> Results:
        return simulate(self.formula, self.case, rounder, jitter_inputs=jitter_inputs, on=self._processor)

    def _format(self, slot: Slot) -> Format:
        """A result of 8 bits has its own range, but the precision of the arithmetic."""
        if slot not in self._formats:
            fmt = self.formula.format_of(self.case, slot)
            self._formats[slot] = fmt if fmt.is_computed else replace(self.case.arithmetic, name=fmt.name, max=fmt.max)
        return self._formats[slot]

    def _truth_and_least(self, xp: Namespace) -> tuple[Results, Results]:
        truth = self._evaluate(xp)
        return truth, {slot: self._storing(slot, values) for slot, values in truth.items()}

    def _storing(self, slot: Slot, values: Array) -> Array:
        """What it costs: next to nothing for integers and results of 8 bits, which the truth rounds too."""
        if not is_float(values):
            return np.full(values.shape, OF_AN_INTEGER)
        is_exact = not self.formula.format_of(self.case, slot).is_computed
        return own_roundoff(values, FORMATS["float32"] if is_exact else self._format(slot))

    def _sample(self, rounder: Rounder) -> Results:
        return self._simulate(rounder, jitter_inputs=True)

    def _totals(self, results: Mapping[Slot, Array]) -> Results:
        return {says: np.asarray(total) for says, total in self.formula.totals(results, self.case.options).items()}

    @cached_property
    def _invariants(self) -> Allowance:
        def sample(rounder: Rounder) -> Results:
            # Without the input jitter, which would excuse anything where the case is ill conditioned.
            return self._totals(self._simulate(rounder, jitter_inputs=False))

        truth, least = self._totals(self.truth), self._totals(self._least)
        return Allowance(truth, least, sample, self.case.arithmetic, self._precision, self._processor.xp)

    @cached_property
    def subgradients(self) -> dict[Slot, tuple[Array, Array, Array]]:
        """Each gradient with the lowest and the highest slopes, and how far from their middle is valid."""
        if not self._has_kinks:
            return {}
        positive = self.case.with_upstream([np.abs(array) for array in self.case.upstream])
        low, high, least, most = (
            evaluate(self.formula, case, Namespace(side=side))
            for case in (self.case, positive)
            for side in ("low", "high")
        )
        slack = 1 + CONSTANT * JITTER * self.case.arithmetic.roundoff  # the steepest slope is rounded too
        radii = {slot: np.abs(most[slot] - least[slot]) / 2 * slack for slot in low if slot.is_gradient}
        return {slot: (low[slot], high[slot], radius) for slot, radius in radii.items()}

    def compare(self, results: Returned, only: Collection[Slot] | None = None) -> Verdict:
        """`only` restricts the comparison to some slots and invariants."""
        return self._compare(results, only)

    def _compare(self, results: Returned, only: Collection[Slot] | None) -> Verdict:
        self._results = results
        verdict = Verdict(Status.PASSED, self._wrong_forms(results), compared=set(self.truth))
        if verdict.mismatches:
            verdict.status = Status.FAILED
            return verdict
        got = {slot: self._filled(slot, results[slot]) for slot in self.truth}
        beyond = {slot: self._beyond_range(slot, values) for slot, values in got.items()}
        out_of_range = [slot for slot, mask in beyond.items() if has_any(mask)]
        if not all(slot.is_gradient for slot in out_of_range):
            # Backward rules start from the output, so they are out of range with it.
            got = {slot: values for slot, values in got.items() if not slot.is_gradient}
        ignored = {slot: beyond[slot] | self._exempt(slot, values) for slot, values in got.items()}
        for slot, values in got.items():
            if only is None or slot in only:
                self._record(verdict, self._compared(Kind.VALUE, slot, values, ignored[slot]))
            if len(verdict.mismatches) == _MOST_WRONG:
                return replace(verdict, status=Status.FAILED, compared={each.slot for each in verdict.mismatches})
        wrong = {mismatch.slot for mismatch in (*verdict.mismatches, *(each for _, each in verdict.excused))}
        sound = {slot: values for slot, values in got.items() if slot not in wrong and not has_any(ignored[slot])}
        for says, total in self._totals(sound).items():
            if only is None or says in only:
                self._record(verdict, self._compared(Kind.INVARIANT, says, total, np.False_))

        verdict.samples = self.allowance.samples
        outputs = [values for slot, values in self.truth.items() if not slot.is_gradient and values.size]
        if out_of_range:
            verdict.status = Status.OUT_OF_RANGE
        elif outputs and all(np.isnan(values.flat[0]) and np.isnan(values).all() for values in outputs):
            verdict.status = Status.UNDECIDED
        verdict.settle()
        return verdict

    def values_of(self, results: Returned, comparison: Comparison) -> Array | None:
        """What another subject's results have in the place of the compared ones, if they fit."""
        mine = self.share_of(results)
        fitting = {
            slot: np.asarray(widen(values), np.float64)
            for slot, truth in self.truth.items()
            if (values := mine.get(slot)) is not None and values.shape == truth.shape
        }
        return (self._totals(fitting) if comparison.kind is Kind.INVARIANT else fitting).get(comparison.slot)

    def _exempt(self, slot: Slot, got: Array) -> Array | np.bool_:
        exempt = self.formula.exempt(self.case, slot, got.shape)
        return np.asarray(exempt & np.isfinite(got)) if has_any(exempt) else np.False_

    def _filled(self, slot: Slot, values: Array | None) -> Array:
        return np.zeros(self.truth[slot].shape) if values is None else np.asarray(values, np.float64)

    def _wrong_forms(self, results: Returned) -> list[Mismatch]:
        if count := wrong_count(results, self.truth):
            return [count]
        wrong = []
        for slot, truth in self.truth.items():
            if (got := results.get(slot)) is None:
                # Autograd rightly gives no gradient to an input that the output doesn't depend on.
                if slot in results and (np.abs(truth) > FAILS_AT * self._least[slot]).any():
                    self.allowance.complete()
                    if (np.abs(truth) > FAILS_AT * self.allowance.bounds[slot]).any():
                        wrong.append(missing(slot))
            elif (mismatch := wrong_form(slot, got, truth, self._format(slot))) is not None:
                wrong.append(mismatch)
        return wrong

    def _beyond_range(self, slot: Slot, got: Array) -> Array | np.bool_:
        truth, largest = self.truth[slot], self._format(slot).max
        if not is_float(truth) or greatest(size := np.abs(truth)) <= largest / 2:
            return np.False_
        return np.asarray(np.isfinite(truth) & ((size > largest) | ((size > largest / 2) & np.isinf(got))))

    def _has_no_digit_left(self) -> bool:
        """Whether rounding can swamp an output. Errors are then far from linear, and samples can't bound them."""
        outputs = (
            (np.abs(truth), self.allowance.bounds[slot]) for slot, truth in self.truth.items() if not slot.is_gradient
        )
        largest = ((size.max(initial=0, where=np.isfinite(size)), bounds) for size, bounds in outputs)
        return any(
            size > self.case.arithmetic.tiny and (np.isfinite(bounds) & (bounds > size)).any()
            for size, bounds in largest
        )

    def _distance(self, slot: Slot, got: Array, expected: Array, ignored: Array | np.bool_) -> Array:
        error = np.abs(got - expected)
        if not greatest(error) < np.inf or has_any(ignored):
            overflowed = np.isinf(got) & np.isfinite(expected)  # it is at least the largest number
            error = np.abs(np.where(overflowed, np.sign(got) * self._format(slot).max, got) - expected)
            agrees = (got == expected) | np.isnan(expected) | ignored
            error = np.where(agrees, 0, np.where(np.isnan(error), np.inf, error))
        if slot in self.subgradients:
            low, high, radius = self.subgradients[slot]
            error = np.where(radius > 0, np.fmin(error, np.maximum(np.abs(got - (low + high) / 2) - radius, 0)), error)
        return np.asarray(error)

    def _compared(self, kind: Kind, slot: Slot, got: Array, ignored: Array | np.bool_) -> Comparison:
        """Draws samples until the slot is within its allowance, or there are none left."""
        allowance = self._invariants if kind is Kind.INVARIANT else self.allowance
        expected, fmt = allowance.truth[slot], self._format(slot)
        error = self._distance(slot, got, expected, ignored)
        # An allowance beyond the roundoff of the largest number means cancelling terms too large to store.
        is_finite, widest = np.isfinite(got), np.asarray(fmt.max)
        if np.count_nonzero(is_finite) < got.size:
            widest = np.where(is_finite, widest, widest * (CONSTANT * JITTER * fmt.roundoff))
        fewest = GLANCE_SAMPLES if self.neighbours is None else FIRST_SMOOTH  # there may be no second look
        while True:
            bounds = allowance.bounds[slot]
            if self.neighbours is not None and kind is Kind.VALUE and has_any(error > bounds):
                bounds = self.neighbours.widened(slot, allowance, error)
            unbounded, ratios = bounds > widest, np.asarray(error / bounds)
            if has_any(unbounded):
                ratios = np.where(unbounded, 0, ratios)
            worst = greatest(ratios)
            is_plain = self.samples < FULL_SAMPLES and allowance.samples >= fewest and worst > PLAINLY_WRONG
            if worst <= 1 or is_plain or not allowance.refine(self.samples):
                break
        fails_at = 1.0 if self.case.tight else FAILS_AT
        if worst > fails_at and kind is Kind.VALUE and self._has_no_digit_left():
            unbounded = unbounded | (is_finite & (bounds > np.abs(expected)))
            ratios = np.where(unbounded, 0, ratios)
        unjudged = unbounded & (error > own_roundoff(expected, fmt)) if has_any(unbounded) else unbounded
        bounds = np.where(ignored, np.inf, bounds) if has_any(ignored) else bounds
        return Comparison(kind, slot, got, expected, ratios, bounds, unjudged, fails_at)

    def _record_failures(self, verdict: Verdict, comparison: Comparison) -> Array:
        """Returns the ratios of the elements that have no excuse."""
        ratios, failing = comparison.ratios, np.asarray(comparison.ratios > comparison.fails_at)
        excused, at_first = [], int(np.count_nonzero(failing))
        for excuse, reached in self.excuser(self, comparison, failing):
            if not (covered := np.asarray(reached & failing)).any():
                continue
            if excuse is None:
                verdict.status, verdict.has_doubts = Status.UNDECIDED, True
            else:
                excused.append((excuse, comparison.mismatch(covered)))
            ratios = np.where(reached & (ratios > 1), 0, ratios)  # it clears the doubtful elements too
            failing &= ~covered  # in place: the excuser sees what is left
            if not failing.any():
                verdict.excused += excused
                return ratios
        # Where a result is wrong anyway, that some of its elements match an excuse may be chance: none is named.
        mismatch = replace(comparison, ratios=ratios).mismatch(failing)
        if self.neighbours is not None and comparison.kind is Kind.VALUE and self.allowance.samples >= FIRST_SMOOTH:
            models = [reach for (_, kind), reach in self._reaches.items() if kind is Kind.VALUE]
            mismatch = replace(mismatch, is_settled=is_beyond(models, comparison, failing, at_first))
        verdict.mismatches.append(mismatch)
        return ratios

    def _record(self, verdict: Verdict, error: Comparison) -> None:
        slot, worst = error.slot, greatest(error.ratios)
        if error.kind is Kind.VALUE and worst > verdict.closeness:
            verdict.worst = error.relative(worst)
        ratios = self._record_failures(verdict, error) if worst > error.fails_at else error.ratios
        verdict.closeness = max(verdict.closeness, worst if ratios is error.ratios else greatest(ratios))
        if worst > 1 and ((ratios > 1) & (ratios <= error.fails_at)).any():
            verdict.status, verdict.has_doubts = Status.UNDECIDED, True
        elif has_any(error.unjudged) and verdict.status is Status.PASSED:
            verdict.status = Status.OUT_OF_RANGE if self.allowance.overflowed else Status.UNDECIDED
        if error.kind is Kind.VALUE and error.tells_from_zero:
            verdict.exercised.add(slot)
        verdict.has_evidence = verdict.has_evidence or error.has_evidence
        if worst <= 1 and slot in self.subgradients:
            low, high, radius = self.subgradients[slot]
            alone = (radius > 0) & (np.abs(high - low) > 1.9 * radius) & (radius > 2 * error.bounds)
            for position in np.unique(np.round((error.got - low)[alone] / (high - low)[alone] * 2)):
                verdict.conventions.add(
                    f"{slot} at a kink: the {('lowest', 'middle', 'highest')[int(np.clip(position, 0, 2))]} subgradient"
                )

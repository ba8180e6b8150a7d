"""The excuses that one call of an op can have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import IMPRECISE, SAVED_LOGSUMEXP, Kind, Mismatch
from diffcheck.findings.deviation import Deviation
from diffcheck.findings.excuses import REFERENCE, SHARED
from diffcheck.native.precision import Precision
from diffcheck.native.rounding import HEADROOM, error_growth
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import GLANCE_SAMPLES, own_roundoff, widen
from diffcheck.oracle.comparison import Comparison
from diffcheck.oracle.expectation import Excuser, Expectation
from diffcheck.oracle.judge import Returned, Trial
from diffcheck.oracle.jumps import Jumps
from diffcheck.running.isolation import UNASKED_TIMEOUT, Isolated
from diffcheck.running.subject import Subject
from diffcheck.search.excuses import Covered, FaultModel, dies_alike, explained_by, left_in_doubt_by
from diffcheck.strategies.formats import Array, is_float

from .mixing import mixed_magnitudes
from .rare import with_usual_ids
from .user_reference import underflows

_MODERATE = 1e4  # beyond, a gradient that vanishes is more likely to have overflowed


@dataclass(frozen=True)
class Grounds:
    """All that excuses can rest on, for one subject."""

    op: Op
    subject: Subject
    precision: Precision
    deviations: Sequence[Deviation]
    baseline: Subject | None  # the framework's own op, or the user's reference as they would run it
    is_reference: bool  # which of the two

    def run_subject(self, case: Case) -> Returned:
        return outcome.results if isinstance(outcome := Trial(self.subject, case).first, Outcome) else {}

    def run_baseline(self, case: Case) -> Returned:
        return outcome.results if isinstance(outcome := Excuses(self, case).theirs, Outcome) else {}


class Excuses:
    """Those of one case. Each is worked out once, and only when needed."""

    def __init__(self, grounds: Grounds, case: Case) -> None:
        self._grounds, self._is_users = grounds, grounds.subject.is_users
        self._case = with_usual_ids(grounds.op.domain, case)  # a reference need not take the other type
        self.shared = REFERENCE if grounds.is_reference else SHARED
        self.samples = GLANCE_SAMPLES  # of each model

    @cached_property
    def theirs(self) -> Outcome | Exception | None:
        baseline = self._grounds.baseline
        if baseline is None or not any(each.could_kill(baseline, self._case) for each in self._grounds.deviations):
            return None if baseline is None else Trial(baseline, self._case).first
        with Isolated.around(baseline, UNASKED_TIMEOUT) as isolated:
            return Trial(isolated, self._case).first

    @cached_property
    def _with_exact_transforms(self) -> Outcome | None:
        try:
            return self._grounds.subject.run_with_exact_transforms(self._case)
        except RuntimeError:  # not every function can be watched
            return None

    def covering(self, slot: Slot) -> list[Deviation]:
        grounds = self._grounds
        return [each for each in grounds.deviations if each.applies(grounds.op, grounds.subject, self._case, slot)]

    def models(self, covering: Sequence[Deviation]) -> list[FaultModel]:
        op, precision = self._grounds.op, self._grounds.precision
        modelled = [each for each in covering if each.has_model(op)]
        # Two causes can meet in one element: a faulty algorithm, run in another deviation's arithmetic.
        pairs = [(a, b) for a in modelled for b in modelled if a.ops[op.name] and b.arithmetic and not a.arithmetic]
        return [
            FaultModel(each.name, (each.name, beside.name), *each.model(op, beside.model(op, precision)[1]))
            for each, beside in [*((each, each) for each in modelled), *pairs]
        ]

    def excuser(self, case: Case, *, strict: bool) -> Excuser:
        """`case` is as the reference gets it."""
        jumps = Jumps(self._grounds.op, case)

        def of_elements(expectation: Expectation, comparison: Comparison, failing: Array) -> Covered:
            if self._grounds.is_reference and not comparison.slot.is_tangent:
                yield None, jumps.could_explain(comparison)
                if (
                    comparison.slot.is_gradient
                    and underflows(expectation.truth, case)
                    and expectation.witness.has_kinks
                ):
                    yield None, np.isfinite(comparison.got)  # all that became 0 is a tie, or stands at a kink
            if not strict:
                yield from self._of_elements(expectation, comparison, failing)

        return of_elements

    def _of_elements(self, expectation: Expectation, comparison: Comparison, failing: Array) -> Covered:
        covering = self.covering(comparison.slot)
        models = self.models(covering)
        yield from explained_by(models, expectation, comparison, failing, self.samples)
        if not self._is_users:
            yield from _by_predicates(covering, comparison, failing)
            yield from left_in_doubt_by(models, expectation, comparison, self.samples)
            return
        if isinstance(self.theirs, Outcome):
            theirs = expectation.values_of(self.theirs.results, comparison)
            if theirs is not None:
                is_shared = comparison.is_wrong_like(theirs)
                # A deviation without a model can only name what the framework's op is seen to do.
                yield from _by_predicates(covering, comparison, failing & is_shared)
                yield self.shared, is_shared
        if any(each.is_arbitrary for each in covering):  # the framework's op may be right this time, and wrong the next
            yield None, np.asarray(True)
        if not comparison.slot.is_tangent:
            yield from self._as_imprecise(expectation, comparison, failing)

    def _as_imprecise(self, expectation: Expectation, comparison: Comparison, failing: Array) -> Covered:
        op, case, is_finite = self._grounds.op, self._case, np.isfinite(comparison.got)
        fmt, is_value = op.format_of(case, comparison.slot), comparison.kind is Kind.VALUE
        magnitudes = mixed_magnitudes(op, case, comparison.slot, comparison.expected) if is_value else None
        if magnitudes is not None:
            error = np.abs(np.clip(comparison.got, -fmt.max, fmt.max) - comparison.expected)
            bound = comparison.fails_at * own_roundoff(magnitudes, case.arithmetic.accumulator)
            yield IMPRECISE, error <= bound
            longest = max(max(array.shape, default=1) for array in case.args)
            # An FFT of an awkward length is partly a plain sum. That excuses only what an exact FFT would mend.
            is_near = failing & (error <= bound * error_growth(np, longest))
            if is_near.any() and self._with_exact_transforms is not None:
                mended = expectation.values_of(self._with_exact_transforms.results, comparison)
                if mended is not None:
                    yield (
                        IMPRECISE,
                        is_near & (np.abs(mended - comparison.expected) <= np.fmax(bound, comparison.bounds)),
                    )
            if self._grounds.is_reference and comparison.slot.is_gradient and expectation.witness.saturates:
                yield IMPRECISE, self._as_saturation_cancels(expectation, comparison)
            # A transform adds up a whole row of such numbers. If that can't be held, the case is beyond judging.
            yield None, ~is_finite & (magnitudes * longest > fmt.accumulator.max / HEADROOM)
        if (failing & is_finite).any() and expectation.witness.met_softmax:
            precision = replace(self._grounds.precision, saved_logsumexp=True)
            saving = FaultModel(SAVED_LOGSUMEXP, SAVED_LOGSUMEXP, op, precision)
            for excuse, covered in explained_by([saving], expectation, comparison, failing & is_finite, self.samples):
                yield excuse, covered & is_finite

    def _as_saturation_cancels(self, expectation: Expectation, comparison: Comparison) -> Array:
        """The backward of a saturated softmax or gate subtracts terms of the size of g * y, and an input multiplies
        what is left. A reference may happen to lose less, as one does that normalises twice."""
        sizes = (np.abs(widen(x)) for x in self._case.args if is_float(x))
        factor = max(each.max(initial=1, where=np.isfinite(each)) for each in sizes)
        outputs = (y for slot, y in expectation.truth.items() if slot.role is Role.OUTPUT)
        rows = math.prod(self._case.args[0].shape[:-1])  # of a total over them, as a mean loss is, each has its share
        pairs = zip(self._case.upstream, outputs, strict=True)
        terms = (np.abs(widen(g) * y) * min(y.size / max(rows, 1), 1) for g, y in pairs if is_float(y))
        largest = np.asarray(max((each.max(initial=0, where=np.isfinite(each)) for each in terms), default=0.0))
        bound = comparison.fails_at * own_roundoff(
            largest * (factor if factor <= _MODERATE else 0), self._case.arithmetic.accumulator
        )
        return np.asarray(np.abs(comparison.got - comparison.expected) <= bound)

    def of_failure(self, mismatch: Mismatch, ours: Outcome | Exception) -> str | None:
        """For a failure that has no elements, such as a crash."""
        known = (each.name for each in self.covering(mismatch.slot) if each.excuses and each.excuses(mismatch))
        if not self._is_users:
            return next(known, None)
        return next(known, self.shared) if self._is_shared(mismatch, ours) else None

    def _is_shared(self, mismatch: Mismatch, ours: Outcome | Exception) -> bool:
        if isinstance(ours, Exception):
            return dies_alike(ours, self.theirs)
        if not self._grounds.is_reference or not isinstance(self.theirs, Outcome):
            return False
        if mismatch.kind is Kind.SIDE_EFFECT:
            return self.theirs.side_effects.get(mismatch.slot) == mismatch.detail
        is_missing_too = self.theirs.has_backward and self.theirs.results.get(mismatch.slot) is None
        return mismatch.kind is Kind.MISSING and is_missing_too


def _by_predicates(deviations: Sequence[Deviation], comparison: Comparison, failing: Array) -> Covered:
    """A predicate sees one element's numbers, so NaNs and numbers are put to it apart."""
    is_nan = np.isnan(comparison.got)
    for group in (np.asarray(failing & is_nan), np.asarray(failing & ~is_nan)):
        for each in deviations if group.any() else ():
            if each.excuses and each.excuses(comparison.mismatch(group)):
                yield each.name, group

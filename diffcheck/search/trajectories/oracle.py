"""Judges a trajectory, and tells new failures from known deviations."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

import numpy as np

from diffcheck.core.case import Case, Focus, Outcome, Unsupported
from diffcheck.core.slot import SUM_OF_UPDATES, Role, Slot
from diffcheck.core.verdict import Assessment, Key, Kind, Mismatch, Status, Verdict
from diffcheck.errors import Refused
from diffcheck.findings.deviation import StepDeviation
from diffcheck.findings.excuses import REFERENCE, REFERENCE_NAN
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import PARAMETER, Trajectory, with_steps
from diffcheck.optim.variants import varied
from diffcheck.oracle.accuracy import BIAS, EXCESS
from diffcheck.oracle.allowance import FULL_SAMPLES, GLANCE_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.comparison import Comparison
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.judge import Trial, attempt, summary
from diffcheck.oracle.measurement import Measurement
from diffcheck.oracle.parts import WHOLE
from diffcheck.oracle.steps import Model, StepExpectation, StepMismatch, Steps
from diffcheck.running.registry import native_backend, own_step_subject
from diffcheck.running.steps import A_GRADIENT
from diffcheck.running.subject import Subject
from diffcheck.search.accuracy.verdict import alone
from diffcheck.search.excuses import Covered, FaultModel, dies_alike, explained_by, left_in_doubt_by
from diffcheck.search.triage import Triage, wants_more_samples
from diffcheck.strategies.formats import Array
from diffcheck.strategies.realistic import STEPWISE
from diffcheck.strategies.trajectories import LONG_RUN

from .drift import measured_sum
from .explain import matching_variants
from .measure import measured, moved_alike

_OF_A_SUM = 4  # steps that are also judged one by one
_NOT_ADDING_UP = (
    "each update is smaller than the spacing of the parameter, and only master weights or unbiased stochastic rounding "
    "let such updates add up"
)


def _is_finite(outcome: Outcome | Exception) -> bool:
    return isinstance(outcome, Outcome) and all(
        x is not None and np.isfinite(x).all() for x in outcome.results.values()
    )


def _models(sound: Model, deviations: Sequence[StepDeviation]) -> list[tuple[str, Model]]:
    """Each deviation's, then that of all together, with the name of its excuse."""
    modelled = [each for each in deviations if each.excuses is None]
    groups = [[each] for each in modelled] + ([modelled] if len(modelled) > 1 else [])
    groups += [
        [replace(each, algorithm=each.guarded or each.algorithm) for each in group]
        for group in groups
        if any(each.guarded for each in group)
    ]
    return [(group[0].name, reduce(lambda model, each: each.model(model), group, sound)) for group in groups]


@dataclass(frozen=True)
class StepOracle(Triage[Optimizer]):
    deviations: Sequence[StepDeviation] = ()
    ranks: Sequence[int] = (1, 2)  # of the parameters that the subject takes
    reference: Subject | None = None  # a user's own, as they run it

    def run_reference(self, case: Case) -> Outcome | Exception | None:
        return None if self.reference is None else attempt(self.reference, case)

    def standard(self, conventions: Sequence[str]) -> Subject:
        """The reference, as it runs without a shadow."""
        found = self.reference or own_step_subject(varied(self.declared, conventions), native_backend("cpu"))
        assert found is not None
        return found

    def lets_updates_add_up(self, case: Case) -> bool:
        """Whether the subject passes this one case of the accuracy test, whose updates are summed."""
        if (measurement := self.measure(case)) is None:
            return False
        found = (alone(measurement, Focus(SUM_OF_UPDATES, statistic, WHOLE, STEPWISE)) for statistic in (BIAS, EXCESS))
        return all(each is not None and each.excess <= 1 for each in found)

    def measure(self, case: Case) -> Measurement | None:
        run = Trajectory.of(case)
        if len(run.tracks) > 1 or not isinstance(outcome := Trial(self.subject, case).first, Outcome):
            return None
        if run.summed:
            return measured_sum(run, outcome, self.standard(run.conventions))
        sound = Model(varied(self.declared, run.conventions), self.precision)
        known = [each for each in self.deviations if each.applies(run) and (self.subject.is_users or not self.strict)]
        try:
            measurement = measured(run, outcome, sound, _models(sound, known), partial(self.run_reference, case))
        except Refused:
            return None
        if measurement is not None and not self.subject.is_users:
            measurement.known = lambda each: next((d.name for d in known if d.excuses and d.excuses(each)), None)
        return measurement

    def _by_elements(self, case: Case, *, quick: bool, reported: Collection[Key]) -> Assessment:
        trial, run = Trial(self.subject, case, self._repeats), Trajectory.of(case)
        if run.summed and _is_finite(trial.first):  # so many steps are dear, and are there for their sum
            return self.assess(replace(with_steps(run, range(min(run.steps, _OF_A_SUM))), summed=False).case)
        judging = _Judging(self, case, trial)
        is_long = run.steps > LONG_RUN  # its samples are dear
        assessment = judging.assess(GLANCE_SAMPLES // 2 if is_long and not quick else GLANCE_SAMPLES)
        if is_long and isinstance(first := next(iter(assessment.errors), None), StepMismatch):
            if quick:
                return assessment
            if (end := first.first_step * 5 // 4 + 2) < run.steps // 2:
                shorter = self.assess(with_steps(run, range(end)).case, reported=reported)
                if shorter.errors:
                    return shorter
        for samples in (QUICK_SAMPLES,) if quick else (QUICK_SAMPLES, FULL_SAMPLES):
            if wants_more_samples(assessment.verdict, reported):
                assessment = judging.assess(samples)
        return assessment

    def assess_trial(self, case: Case, trial: Trial) -> Assessment:
        """What the subject made of one case, as if it had been given another."""
        return _Judging(self, case, trial).assess(QUICK_SAMPLES)

    def explain(self, shrunk: Assessment, first_found: Assessment) -> Iterator[str]:
        if shrunk.errors[0].slot == SUM_OF_UPDATES:
            yield _NOT_ADDING_UP
            return
        yield from matching_variants(self, shrunk, first_found)
        if self.subject.is_users and shrunk.errors[0].slot == A_GRADIENT:
            yield 'if it is meant to overwrite gradients, say so with limits=Limits(in_place="gradients")'


class _Judging:
    """One trial against the reference and the deviations' models. Samples are kept from one round to the next."""

    def __init__(self, oracle: StepOracle, case: Case, trial: Trial) -> None:
        self._oracle, self._case, self._trial, self._run = oracle, case, trial, Trajectory.of(case)
        self._sound = Model(varied(oracle.declared, self._run.conventions), oracle.precision)
        self._deviations = [each for each in oracle.deviations if not oracle.strict and each.applies(self._run)]
        self._is_users, self._samples = oracle.subject.is_users, 0
        self._theirs = cache(partial(oracle.run_reference, case))
        self._expectations = {
            tight: StepExpectation(self._sound, replace(self._run, tight=tight), 0) for tight in (False, True)
        }

    def _judged(self, *, tight: bool) -> Verdict:
        expectation = self._expectations[tight]
        expectation.samples, expectation.excuser = self._samples, self._of_elements
        verdict = self._trial.judge(expectation.compare)
        verdict.excuse(self._of_failure)
        return verdict

    def assess(self, samples: int) -> Assessment:
        self._samples = samples
        try:
            verdict = self._verdict()
        except Refused as refusal:
            return Assessment(self._case, Verdict(Status.UNSUPPORTED, reason=str(refusal)))
        if self._oracle.reference is not None and (undefined := self._expectations[self._run.tight].undefined):
            verdict.excused.append((REFERENCE_NAN, undefined))
        return Assessment(self._case, verdict)

    def _verdict(self) -> Verdict:
        crashes = isinstance(self._trial.first, Exception) and not isinstance(self._trial.first, Unsupported)
        if crashes and isinstance(theirs := self._theirs(), Exception):
            raise Refused(f"the reference raises {summary(theirs).removeprefix('Unsupported: ')}")
        verdict = self._judged(tight=self._run.tight)
        is_in_doubt = verdict.status is Status.UNDECIDED and verdict.has_doubts and self._samples >= QUICK_SAMPLES
        # A mild deviation would leave case after case undecided, and go unreported.
        if is_in_doubt and self._deviations and (closer := self._judged(tight=True)).status is Status.KNOWN:
            verdict = closer
        return verdict

    def _of_elements(self, expectation: Expectation, comparison: Comparison, failing: Array) -> Covered:
        if not self._oracle.strict and isinstance(theirs := self._theirs(), Outcome):
            before = expectation.case.values[Slot(Role.INPUT, PARAMETER, comparison.slot.number)].array
            yield REFERENCE, comparison.is_wrong_like(moved_alike(self._run, theirs, comparison.slot, before))
        with_updates = len(expectation.truth) > len(self._run.tracks)
        models = [
            FaultModel(name, number, Steps(model, self._run, with_updates), model.precision)
            for number, (name, model) in enumerate(_models(self._sound, self._deviations))
        ]
        # In shadow a sample is dear, and these models only widen the rounding, which few samples show.
        samples = min(self._samples, QUICK_SAMPLES) if self._oracle.declared.is_users else self._samples
        yield from explained_by(models, expectation, comparison, failing, samples)
        if not self._is_users:
            yield from left_in_doubt_by(models, expectation, comparison, self._samples)

    def _of_failure(self, mismatch: Mismatch) -> str | None:
        is_excusable = mismatch.kind is Kind.SIDE_EFFECT and not self._oracle.strict
        if is_excusable and isinstance(theirs := self._theirs(), Outcome):
            return REFERENCE if theirs.side_effects.get(mismatch.slot) == mismatch.detail else None
        known = next((each.name for each in self._deviations if each.excuses and each.excuses(mismatch)), None)
        if known is None or not self._is_users:
            return known
        ours, subject = self._trial.first, self._oracle.subject
        baseline = own_step_subject(self._oracle.declared, subject.backend, subject.device)
        is_shared = isinstance(ours, Exception) and baseline and dies_alike(ours, Trial(baseline, self._case).first)
        return known if is_shared else None

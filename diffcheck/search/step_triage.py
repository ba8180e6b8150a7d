"""Judges a trajectory, and tells new failures from known deviations."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from diffcheck.case import Case
from diffcheck.findings.deviation import StepDeviation
from diffcheck.frameworks.backends import own_step_subject
from diffcheck.frameworks.subject import Subject
from diffcheck.native.precision import STRICT, Precision
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Trajectory, with_steps
from diffcheck.optim.variants import varied
from diffcheck.oracle.allowance import FULL_SAMPLES, GLANCE_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.comparison import Comparison
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.judge import Repeats, Trial
from diffcheck.oracle.steps import Model, StepExpectation, StepMismatch, as_op
from diffcheck.oracle.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.strategies.formats import Array
from diffcheck.strategies.trajectories import LONG_RUN

from .excuses import Covered, FaultModel, dies_alike, explained_by, left_in_doubt_by
from .triage import Assessment


@dataclass(frozen=True)
class StepTriage:
    optimizer: Optimizer
    subject: Subject
    precision: Precision = STRICT
    deviations: Sequence[StepDeviation] = ()
    strict: bool = False

    @cached_property
    def _repeats(self) -> Repeats:
        return Repeats(is_always=self.subject.device != "cpu")

    def assess(self, case: Case, *, quick: bool = False, reported: Collection[tuple[Kind, str]] = ()) -> Assessment:
        """A failure rests on every sample, unless it is of a kind `reported` already, or `quick` is enough."""
        judging = Judging(self, case, Trial(self.subject, case, self._repeats))
        run = Trajectory.of(case)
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
            is_new = assessment.errors and not any(each.key in reported for each in assessment.errors)
            if is_new or (assessment.verdict.status is Status.UNDECIDED and assessment.verdict.has_doubts):
                assessment = judging.assess(samples)
        return assessment


class Judging:
    """One trial against the reference and the deviations' models. Samples are kept from one round to the next."""

    def __init__(self, triage: StepTriage, case: Case, trial: Trial) -> None:
        self._triage, self._case, self._trial, self._run = triage, case, trial, Trajectory.of(case)
        self._sound = Model(varied(triage.optimizer, self._run.conventions), triage.precision)
        self._deviations = [each for each in triage.deviations if not triage.strict and each.applies(self._run)]
        self._is_users, self._samples = triage.subject.callee.origin is not None, 0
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
        verdict = self._judged(tight=self._run.tight)
        is_in_doubt = verdict.status is Status.UNDECIDED and verdict.has_doubts and samples >= QUICK_SAMPLES
        # A mild deviation would leave case after case undecided, and go unreported.
        if is_in_doubt and self._deviations and (closer := self._judged(tight=True)).status is Status.KNOWN:
            verdict = closer
        return Assessment(self._case, verdict)

    def _of_elements(self, expectation: Expectation, comparison: Comparison, failing: Array) -> Covered:
        """By each deviation's model, then by all together."""
        modelled = [each for each in self._deviations if each.excuses is None]
        groups = [[each] for each in modelled] + ([modelled] if len(modelled) > 1 else [])
        groups += [
            [replace(each, algorithm=each.guarded or each.algorithm) for each in group]
            for group in groups
            if any(each.guarded for each in group)
        ]
        with_updates, models = len(expectation.truth) > len(self._run.tracks), []
        for number, group in enumerate(groups):
            model = reduce(lambda model, deviation: deviation.model(model), group, self._sound)
            op = as_op(model, self._run, with_updates)
            models.append(FaultModel(group[0].name, number, op, model.precision))
        yield from explained_by(models, expectation, comparison, failing, self._samples)
        if not self._is_users:
            yield from left_in_doubt_by(models, expectation, comparison, self._samples)

    def _of_failure(self, mismatch: Mismatch) -> str | None:
        known = next((each.name for each in self._deviations if each.excuses and each.excuses(mismatch)), None)
        if known is None or not self._is_users:
            return known
        ours, subject = self._trial.first, self._triage.subject
        baseline = own_step_subject(self._triage.optimizer, subject.backend, subject.device)
        is_shared = isinstance(ours, Exception) and baseline and dies_alike(ours, Trial(baseline, self._case).first)
        return known if is_shared else None

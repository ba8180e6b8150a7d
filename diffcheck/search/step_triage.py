"""Judges a trajectory, and tells new failures from known deviations."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from diffcheck.case import Case, Outcome
from diffcheck.findings.deviation import StepDeviation, is_numeric
from diffcheck.frameworks.subject import Subject
from diffcheck.native.precision import STRICT, Precision
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Trajectory, with_steps
from diffcheck.optim.variants import varied
from diffcheck.oracle.allowance import FULL_SAMPLES, GLANCE_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.judge import Repeats, Trial
from diffcheck.oracle.steps import Model, StepExpectation, StepMismatch
from diffcheck.oracle.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.strategies.trajectories import LONG_RUN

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
            if is_new or (assessment.verdict.closeness > 1 and not assessment.verdict.mismatches):
                assessment = judging.assess(samples)
        return assessment


class Judging:
    """One trial against the reference and the deviations' models. Samples are kept from one round to the next."""

    def __init__(self, triage: StepTriage, case: Case, trial: Trial) -> None:
        self._case, self._trial, self._run = case, trial, Trajectory.of(case)
        self._sound = Model(varied(triage.optimizer, self._run.conventions), triage.precision)
        self._deviations = [each for each in triage.deviations if not triage.strict and each.applies(self._run)]
        self._expectations: dict[tuple[str, ...], StepExpectation] = {}

    def _expectation(self, deviations: Sequence[StepDeviation], samples: int) -> StepExpectation:
        key = tuple(each.name for each in deviations)
        if key not in self._expectations:
            model = reduce(lambda model, deviation: deviation.model(model), deviations, self._sound)
            self._expectations[key] = StepExpectation(model, self._run, samples)
        self._expectations[key].samples = samples
        return self._expectations[key]

    def assess(self, samples: int) -> Assessment:
        verdict = self._trial.judge(self._expectation((), samples).compare)
        assessment = Assessment(self._case, verdict)
        for mismatch in verdict.mismatches:
            if excuse := next(self._excuses(mismatch, samples), None):
                assessment.excused.append((excuse, mismatch))
            else:
                assessment.errors.append(mismatch)
        if verdict.mismatches:
            verdict.status = Status.FAILED if assessment.errors else Status.KNOWN
        elif verdict.closeness > 1 and samples >= QUICK_SAMPLES and self._passes_a_model(samples):
            # A mild deviation would leave case after case undecided, and the check without a verdict.
            verdict.status, verdict.closeness = Status.KNOWN, 0.0
        return assessment

    def _by_models(self, samples: int) -> Iterator[tuple[str, Verdict]]:
        """By each deviation's model, then by all together."""
        modelled = [each for each in self._deviations if each.excuses is None]
        if isinstance(outcome := self._trial.first, Outcome):
            for group in [*([each] for each in modelled), *[modelled] * (len(modelled) > 1)]:
                yield group[0].name, self._expectation(group, samples).compare(outcome.results)

    def _passes_a_model(self, samples: int) -> bool:
        return any(verdict.status is Status.PASSED for _, verdict in self._by_models(samples))

    def _excuses(self, mismatch: Mismatch, samples: int) -> Iterator[str]:
        yield from (each.name for each in self._deviations if each.excuses and each.excuses(mismatch))
        if is_numeric(mismatch):
            yield from (name for name, verdict in self._by_models(samples) if not verdict.mismatches)

"""Judges a case, and tells new failures from known deviations and from those that the framework shares."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from diffcheck.case import Case, Outcome, Unsupported
from diffcheck.findings.deviation import Deviation
from diffcheck.findings.finding import SHARED
from diffcheck.frameworks.subject import Subject
from diffcheck.native.precision import STRICT, Precision
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import FULL_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.judge import Trial
from diffcheck.oracle.verdict import Kind, Mismatch, Status, Verdict

SHARED_AT = 0.25  # of the allowance: the framework's own op is this far off too


@contextmanager
def quietly() -> Iterator[None]:
    """Overflow is the point of many cases, and a user's warning filters must not turn it into a crash."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


@dataclass
class Assessment:
    case: Case
    verdict: Verdict
    errors: list[Mismatch] = field(default_factory=list)
    excused: list[tuple[str, Mismatch]] = field(default_factory=list)  # by a deviation's name, or SHARED


@dataclass(frozen=True)
class Triage:
    op: Op
    subject: Subject
    precision: Precision = STRICT
    deviations: Sequence[Deviation] = ()
    baseline: Subject | None = None  # the framework's own op, beside a user's
    strict: bool = False

    def assess(self, case: Case, *, quick: bool = False) -> Assessment:
        """With `quick`, a failure rests on few samples: good enough to guide shrinking, not to report."""
        expectation, trial = Expectation(self.op, case, self.precision, QUICK_SAMPLES), Trial(self.subject, case)
        assessment = self._sort(expectation, trial)
        if not quick and (assessment.errors or (assessment.verdict.closeness > 1 and not assessment.excused)):
            expectation.samples = FULL_SAMPLES
            assessment = self._sort(expectation, trial)
        return assessment

    def _sort(self, expectation: Expectation, trial: Trial) -> Assessment:
        case, verdict = expectation.case, trial.judge(expectation.compare)
        assessment = Assessment(case, verdict)
        if not verdict.mismatches:
            return assessment
        theirs = Trial(self.baseline, case).first if self.baseline else None
        if isinstance(theirs, Unsupported) and isinstance(trial.first, Exception):
            return Assessment(case, Verdict(Status.UNSUPPORTED, reason=str(theirs)))
        for mismatch in verdict.mismatches:
            if not self.strict and (excuse := self._excuse(expectation, mismatch, trial.first, theirs)):
                assessment.excused.append((excuse, mismatch))
            else:
                assessment.errors.append(mismatch)
        verdict.status = Status.FAILED if assessment.errors else Status.KNOWN
        return assessment

    def _excuse(
        self, expectation: Expectation, mismatch: Mismatch, ours: Outcome | Exception, theirs: Outcome | Exception | None
    ) -> str | None:
        if isinstance(ours, Exception):
            return SHARED if type(theirs) is type(ours) else None
        if mismatch.kind not in (Kind.VALUE, Kind.INVARIANT) or mismatch.failing is None:
            return None
        unexplained, names = mismatch.failing, []
        for deviation in self.deviations:
            left = unexplained & deviation.unexplained(self.op, expectation.case, mismatch, ours.results, self.precision)
            names += [deviation.name] if left.sum() < unexplained.sum() else []
            if not (unexplained := left).any():
                return names[-1]
        if isinstance(theirs, Outcome) and expectation.closeness(mismatch, theirs.results) > SHARED_AT:
            return SHARED
        return None

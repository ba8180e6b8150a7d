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
from diffcheck.oracle.slopes import AnchoredExpectation, Consistency, ForwardExpectation
from diffcheck.oracle.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.strategies.formats import FORMATS

SHARED_AT = 0.25  # of the allowance: the framework's own op is this far off too
_GLANCE_SAMPLES = 4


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
    dtypes: Sequence[str] = tuple(FORMATS)  # that the subject takes

    def _expectation(self, case: Case) -> Expectation | Consistency:
        subject = self.subject
        if self.op.knows != "gradients":
            kind = ForwardExpectation if self.op.knows == "outputs" else Consistency
            return kind(self.op, case, subject, self.precision)
        is_the_reference = subject.backend == "numpy" and subject.callee.origin is None and case.dtype == "float64"
        return (AnchoredExpectation if is_the_reference else Expectation)(self.op, case, self.precision, QUICK_SAMPLES)

    def assess(self, case: Case, *, quick: bool = False) -> Assessment:
        """With `quick`, a failure rests on few samples: good enough to guide shrinking, not to report."""
        expectation, trial = self._expectation(case), Trial(self.subject, case)
        assessment = self._sort(case, expectation, trial)
        in_doubt = assessment.errors or (assessment.verdict.closeness > 1 and not assessment.excused)
        if in_doubt and not quick and isinstance(expectation, Expectation):
            expectation.samples = FULL_SAMPLES
            assessment = self._sort(case, expectation, trial)
        return assessment

    def _sort(self, case: Case, expectation: Expectation | Consistency, trial: Trial) -> Assessment:
        verdict = trial.judge(expectation.compare)
        assessment = Assessment(case, verdict)
        if not verdict.mismatches:
            return assessment
        theirs = Trial(self.baseline, case).first if self.baseline else None
        if isinstance(theirs, Unsupported) and isinstance(trial.first, Exception):
            return Assessment(case, Verdict(Status.UNSUPPORTED, reason=str(theirs)))
        for mismatch in verdict.mismatches:
            if excuse := self._excuse(expectation, mismatch, trial.first, theirs):
                assessment.excused.append((excuse, mismatch))
            else:
                assessment.errors.append(mismatch)
        verdict.status = Status.FAILED if assessment.errors else Status.KNOWN
        return assessment

    def _excuse(
        self,
        expectation: Expectation | Consistency,
        mismatch: Mismatch,
        ours: Outcome | Exception,
        theirs: Outcome | Exception | None,
    ) -> str | None:
        if self.strict or isinstance(expectation, Consistency):
            return None
        if isinstance(ours, Exception):
            return SHARED if type(theirs) is type(ours) else None
        if mismatch.kind not in (Kind.VALUE, Kind.INVARIANT) or mismatch.failing is None:
            return None
        for samples in (
            _GLANCE_SAMPLES,
            expectation.samples,
        ):  # ruling a cause out takes far more samples than finding it
            unexplained, facts = mismatch.failing, (self.op, expectation.case, mismatch, ours.results, self.precision)
            for deviation in self.deviations:
                if not (unexplained := unexplained & deviation.unexplained(*facts, samples)).any():
                    return deviation.name
        if isinstance(theirs, Outcome) and expectation.closeness(mismatch, theirs.results) > SHARED_AT:
            return SHARED
        return None

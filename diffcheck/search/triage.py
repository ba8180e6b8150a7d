"""Judges a case, and tells new failures from those that have an excuse."""

import gc
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from diffcheck.case import Case, Outcome, Unsupported
from diffcheck.findings.deviation import Deviation, is_numeric
from diffcheck.frameworks.backends import why_unavailable
from diffcheck.frameworks.gpu_errors import context
from diffcheck.frameworks.paths import TANGENT_PATHS
from diffcheck.frameworks.subject import Subject
from diffcheck.native.precision import STRICT, Precision
from diffcheck.native.processors import HOST, Gpu, Processor
from diffcheck.ops.declaration import CATALOGUE, Op
from diffcheck.oracle.allowance import FULL_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.blocks import Blocks, is_large
from diffcheck.oracle.blockwise import Blockwise
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.judge import Repeats, Trial, summary
from diffcheck.oracle.slopes import AnchoredExpectation, Consistency, ForwardExpectation
from diffcheck.oracle.tangents import TangentExpectation
from diffcheck.oracle.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.strategies.formats import FORMATS, Array

from .excuses import Excuses, Grounds
from .user_reference import in_expected_dtype, unjudged_hazards

Referenced: TypeAlias = Expectation | Blockwise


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

    @property
    def errors(self) -> list[Mismatch]:
        return self.verdict.mismatches

    @property
    def excused(self) -> list[tuple[str, Mismatch]]:
        return self.verdict.excused

    def mismatches_of(self, excuse: str | None) -> tuple[Mismatch, ...]:
        """Those that this excuses, or without one the errors."""
        return tuple(each for name, each in self.excused if name == excuse) if excuse else tuple(self.errors)


@dataclass(frozen=True)
class Triage:
    op: Op
    subject: Subject
    precision: Precision = STRICT
    deviations: Sequence[Deviation] = ()
    baseline: Subject | None = None  # beside a user's function: the framework's own op, or their reference
    strict: bool = False
    dtypes: Sequence[str] = tuple(FORMATS)  # that the subject takes
    has_own_reference: bool = False  # the op is a user's `Spec`, and the baseline its reference

    @cached_property
    def _repeats(self) -> Repeats:
        return Repeats(is_always=self.subject.device != "cpu")

    def _processor(self, op: Op) -> Processor:
        """For a large case. The catalogue's references are those known to run on CuPy."""
        is_portable = op.name in CATALOGUE and op.reference is CATALOGUE[op.name].reference
        has_gpu = self.subject.device == "cuda" and not context.is_lost and why_unavailable("cupy", "cuda") is None
        return Gpu() if is_portable and has_gpu else HOST

    def expectation_of(self, op: Op, precision: Precision, case: Case) -> Referenced:
        """What this op, soundly implemented, gives on the subject's path."""
        if self.subject.path in TANGENT_PATHS:
            return TangentExpectation(op, case, precision, QUICK_SAMPLES)
        if not is_large(op, case):
            return Expectation(op, case, precision, QUICK_SAMPLES)
        gc.collect()  # the last case's arrays are few objects, so nothing else would prompt it
        processor = self._processor(op)
        kind = Blockwise if op.rows and len(Blocks(op, case, processor)) > 1 else Expectation
        return kind(op, case, precision, QUICK_SAMPLES, processor)

    def _expectation(self, case: Case) -> Referenced | Consistency:
        subject = self.subject
        if self.op.knows != "gradients":
            kind = ForwardExpectation if self.op.knows == "outputs" else Consistency
            return kind(self.op, case, subject, self.precision)
        is_the_reference = subject.backend == "numpy" and subject.callee.origin is None and case.dtype == "float64"
        if is_the_reference:
            return AnchoredExpectation(self.op, case, self.precision, QUICK_SAMPLES)
        return self.expectation_of(self.op, self.precision, case)

    def assess(self, case: Case, *, quick: bool = False, reported: Collection[tuple[Kind, str]] = ()) -> Assessment:
        """A failure rests on every sample, unless it is of a kind `reported` already, or `quick` is enough."""
        if not self.strict and (fatal := [each for each in self.deviations if each.could_kill(self.subject, case)]):
            return Assessment(case, Verdict(Status.UNSUPPORTED, reason=f"{fatal[0].name} could kill the process"))
        expectation, trial = self._expectation(case), Trial(self.subject, case, self._repeats)
        grounds = Grounds(self.op, self.subject, self.precision, self.deviations, self.baseline, self.has_own_reference)
        excuses = Excuses(grounds, case)
        if isinstance(expectation, Referenced) and not self.strict:
            expectation.excuser = excuses.of_elements
        verdict = self._judged(trial, expectation, excuses)
        is_new = verdict.mismatches and not any(each.key in reported for each in verdict.mismatches)
        in_doubt = is_new or (verdict.status is Status.UNDECIDED and verdict.has_doubts)
        if in_doubt and not quick and isinstance(expectation, Referenced):
            expectation.samples = excuses.samples = FULL_SAMPLES
            verdict = self._judged(trial, expectation, excuses)
        if self.has_own_reference and isinstance(expectation, Expectation) and isinstance(trial.first, Outcome):
            truth = (expectation.values if isinstance(expectation, TangentExpectation) else expectation).truth
            verdict.excused += unjudged_hazards(truth, trial.first, case, lambda: excuses.theirs)
        return Assessment(case, verdict)

    def _judged(self, trial: Trial, expectation: Referenced | Consistency, excuses: Excuses) -> Verdict:
        if isinstance(trial.first, Exception):
            if isinstance(excuses.theirs, Unsupported):
                return Verdict(Status.UNSUPPORTED, reason=str(excuses.theirs))
            if _rightly_calls_it_singular(trial.first, expectation):
                return Verdict(Status.UNDECIDED)

        def compare(results: Mapping[str, Array | None]) -> Verdict:
            if self.has_own_reference:
                results = in_expected_dtype(results, expectation.case, lambda: excuses.theirs)
            return expectation.compare(results)

        verdict = trial.judge(compare)
        if not self.strict:
            verdict.excuse(lambda each: None if is_numeric(each) else excuses.of_failure(each, trial.first))
        if self.has_own_reference and isinstance(trial.first, Exception) and verdict.status is Status.KNOWN:
            verdict.status, verdict.reason = Status.UNSUPPORTED, f"the reference raises {summary(trial.first)}"
        return verdict


def _rightly_calls_it_singular(error: Exception, expectation: Referenced | Consistency) -> bool:
    if "LinAlgError" not in type(error).__name__ or not isinstance(expectation, Expectation):
        return False
    if not (allowance := expectation.allowance).truth:  # tangents have none at extreme scales
        return True
    allowance.complete()
    return not all(np.isfinite(bounds + allowance.truth[slot]).all() for slot, bounds in allowance.bounds.items())

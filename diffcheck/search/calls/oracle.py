"""Judges a call of an op, and tells new failures from those that have an excuse."""

import gc
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from diffcheck.core.case import Case, Outcome, Unsupported
from diffcheck.core.pattern import USUAL, Calling
from diffcheck.core.verdict import (
    BACKWARD_TWICE,
    FRESH_OUTPUTS,
    KEEPS_NAN,
    Assessment,
    Key,
    Kind,
    Status,
    Verdict,
    note_once,
)
from diffcheck.errors import Refused, UsageError
from diffcheck.findings.deviation import Deviation, is_numeric
from diffcheck.findings.finding import Finding
from diffcheck.native.precision import Precision
from diffcheck.native.processors import HOST, Processor
from diffcheck.ops.declaration import CATALOGUE, Op
from diffcheck.oracle.allowance import FULL_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.blocks import Blocks, is_large
from diffcheck.oracle.blockwise import Blockwise
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.glance import Glance, passes_in_parts
from diffcheck.oracle.judge import Returned, Trial, summary
from diffcheck.oracle.measurement import Measurement
from diffcheck.oracle.neighbours import Neighbours
from diffcheck.oracle.reruns import QUICK_SHAKES, SHAKES, Reruns
from diffcheck.oracle.slopes import AnchoredExpectation, Consistency, ForwardExpectation
from diffcheck.oracle.tangents import TangentExpectation
from diffcheck.running.gpu_errors import context
from diffcheck.running.isolation import UNASKED_TIMEOUT, Hang, Isolated, ProcessDied
from diffcheck.running.registry import find_backend, native_backend, why_unavailable
from diffcheck.running.subject import Subject
from diffcheck.search.pool import Evidence
from diffcheck.search.triage import Triage, wants_more_samples
from diffcheck.strategies.triggers import LONG

from .costly import is_costly
from .excuses import Excuses, Grounds
from .explain import Explanation
from .measure import measured
from .peers import peer_values
from .properties import nans_gone_astray, needless_sharing, noted
from .rare import is_rare, is_refusal, with_usual_ids
from .screening import passes_at_once
from .second_look import after_a_second_look
from .user_reference import choices_in, in_expected_dtype, is_undefined, unjudged_hazards

Referenced: TypeAlias = Expectation | Blockwise
Judge: TypeAlias = Referenced | Consistency | Reruns

_MOST_SHADOWED, _LARGEST_SHADOWED = 40_000, 2**22  # steps of a user's reference, and elements of the inputs
_MOST_SAMPLED = 3000  # steps; beyond, a failure rests on the glance and on a few samples
_SIZABLE = 2**20  # elements of a case whose copies and passes count
_PLAINLY = 4.0  # times what a glance allows
_GLANCED = (
    "The costliest cases were compared with the reference in their own dtype, relative to the size of each result. "
    "That is coarser for small elements."
)
_RERUN = (
    "Some cases were too costly to simulate. Their allowance is how far the reference moves when its inputs are shaken "
    "by a rounding."
)


@dataclass(frozen=True)
class CallOracle(Triage[Op]):
    deviations: Sequence[Deviation] = ()
    baseline: Subject | None = None  # beside a user's function: the framework's own op, or their reference

    @property
    def _has_own_reference(self) -> bool:
        """Whether the op is a user's `Spec`, and the baseline its reference."""
        return self.declared.shadow is not None and self.baseline is not None

    def _comparer(self, case: Case) -> Processor:
        """Where a case's results meet their cheap tests."""
        return self._gpu_or_host() if case.size > _SIZABLE else HOST

    def _gpu_or_host(self) -> Processor:
        is_there = self.subject.device == "cuda" and not context.is_lost
        has_gpu = is_there and why_unavailable(native_backend("cuda"), "cuda") is None
        return find_backend(native_backend("cuda")).processor() if has_gpu else HOST

    def _processor(self, op: Op) -> Processor:
        """For a large case. The catalogue's references are those known to run on CuPy."""
        is_portable = op.name in CATALOGUE and op.reference is CATALOGUE[op.name].reference
        return self._gpu_or_host() if is_portable else HOST

    def expectation_of(self, op: Op, precision: Precision, case: Case) -> Referenced:
        """What this op, soundly implemented, gives on the subject's path."""
        case = with_usual_ids(op.domain, case)
        if self.subject.route.has_tangents:
            return TangentExpectation(op, case, precision, QUICK_SAMPLES)
        if not is_costly(op, case):
            return Expectation(op, case, precision, QUICK_SAMPLES)
        processor = self._processor(op)
        if op.rows and len(Blocks(op, case, processor)) > 1:
            return Blockwise(op, case, precision, QUICK_SAMPLES, processor)
        whole = Expectation(op, case, precision, QUICK_SAMPLES, processor)
        whole.neighbours = Neighbours()
        return whole

    def _expectation(self, case: Case) -> Referenced | Consistency:
        subject = self.subject
        if self.declared.knows == "shapes":
            return Consistency(self.declared, case, subject, self.precision)
        if self.declared.knows == "outputs":
            return ForwardExpectation(
                self.declared, with_usual_ids(self.declared.domain, case), subject, self.precision
            )
        is_the_reference = subject.backend == native_backend("cpu") and not subject.is_users and case.dtype == "float64"
        if is_the_reference:
            return AnchoredExpectation(self.declared, case, self.precision, QUICK_SAMPLES)
        return self.expectation_of(self.declared, self.precision, case)

    @property
    def _grounds(self) -> Grounds:
        return Grounds(
            self.declared, self.subject, self.precision, self.deviations, self.baseline, self._has_own_reference
        )

    def pool(self) -> Evidence:
        return Evidence(self, takes_zeros=self._has_own_reference)

    def measure(self, case: Case) -> Measurement | None:
        processor = partial(self._processor, self.declared)
        return measured(self._grounds, case, processor, has_excuses=self.subject.is_users or not self.strict)

    def screen(self, case: Case) -> Assessment:
        if not self._fatal(case) and passes_at_once(self._grounds, case, self._comparer(case), strict=self.strict):
            return Assessment(case, Verdict(Status.PASSED, has_evidence=True))
        if case.size > LONG and not (assessment := self.assess(case, quick=True)).errors:
            return assessment
        return self.assess(case)

    def _fatal(self, case: Case) -> list[str]:
        return [each.name for each in self.deviations if each.could_kill(self.subject, case)]

    def _by_elements(self, case: Case, *, quick: bool, reported: Collection[Key]) -> Assessment:
        if (fatal := self._fatal(case)) and not isinstance(self.subject, Isolated):
            if self.subject.is_users:
                return self._isolated(case, fatal[0], quick=quick, reported=reported)
            if not self.strict:
                return Assessment(case, Verdict(Status.UNSUPPORTED, reason=f"{fatal[0]} could kill the process"))
        try:
            return Assessment(case, self._as_called(case, quick=quick, reported=reported))
        except Refused as refusal:
            if not is_rare(self.declared.domain, case):
                raise
            return Assessment(case, Verdict(Status.UNSUPPORTED, reason=str(refusal)))

    def _isolated(self, case: Case, fatal: str, *, quick: bool, reported: Collection[Key]) -> Assessment:
        """A function that doesn't call the op that dies has none of its excuses."""
        oracle = self if self.subject.may_convolve(case) else replace(self, deviations=(), baseline=None)
        try:
            with Isolated.around(self.subject, UNASKED_TIMEOUT) as subject:
                return replace(oracle, subject=subject)._by_elements(case, quick=quick, reported=reported)
        except UsageError:
            reason = f"{fatal} could kill the process, and the function can't be isolated"
            return Assessment(case, Verdict(Status.UNSUPPORTED, reason=reason))

    def _as_called(self, case: Case, *, quick: bool, reported: Collection[Key]) -> Verdict:
        if case.pattern.calling is Calling.POISONED:
            ours, theirs = Trial(self.subject, case).first, Excuses(self._grounds, case).theirs
            if isinstance(ours, Exception) and not isinstance(ours, ProcessDied | Hang):
                return Verdict(Status.PASSED)  # to raise an error at a NaN is not to lose it
            if (astray := nans_gone_astray(self.declared, case, ours, theirs)) is None:
                return Verdict(Status.UNDECIDED)
            return noted(Verdict(Status.PASSED, has_evidence=True), astray, KEEPS_NAN, self.require)
        verdict = self._verdict(case, quick=quick, reported=reported)
        if case.pattern.calling is Calling.TWICE and verdict.mismatches:
            once = self._verdict(replace(case, pattern=USUAL), quick=quick, reported=reported)
            return once if once.mismatches else noted(once, verdict.mismatches, BACKWARD_TWICE, self.require)
        return verdict

    def _verdict(self, case: Case, *, quick: bool, reported: Collection[Key]) -> Verdict:
        if case.size > _SIZABLE or is_large(self.declared, case):
            gc.collect()  # the last case's arrays are few objects, so nothing else would prompt it
        excuses = Excuses(self._grounds, case)
        is_glanced = self._has_own_reference and self.declared.is_slow_on(case) and not self.subject.route.has_tangents
        if is_glanced and (verdict := self._at_a_glance(case, excuses, quick=quick)) is not None:
            return verdict
        expectation, trial = self._expectation(case), Trial(self.subject, case, self._repeats)
        if (
            self._has_own_reference
            and isinstance(trial.first, Outcome)
            and (choices := choices_in(trial.first.results))
        ):
            expectation = self._expectation(replace(case, choices=choices))
        if isinstance(expectation, Referenced):
            expectation.excuser = excuses.excuser(expectation.case, strict=self.strict)
        verdict = self._judged(trial, expectation, excuses)
        quick |= self.declared.work_of(case) > _MOST_SAMPLED
        if wants_more_samples(verdict, reported) and not quick and isinstance(expectation, Referenced):
            if any(each.is_settled for each in verdict.mismatches):
                verdict.keep_to_the_settled()
            else:
                expectation.samples = excuses.samples = FULL_SAMPLES
                verdict = self._judged(trial, expectation, excuses)
        if self._has_own_reference and isinstance(expectation, Expectation) and isinstance(trial.first, Outcome):
            truth = (expectation.values if isinstance(expectation, TangentExpectation) else expectation).truth
            verdict.excused += unjudged_hazards(self.declared, truth, trial.first, case, lambda: excuses.theirs)
        if isinstance(trial.last, Outcome) and trial.last.shared and not verdict.mismatches and not self._fatal(case):
            noted(verdict, needless_sharing(self._grounds, case, trial.last), FRESH_OUTPUTS, self.require)
        return verdict

    def _at_a_glance(self, case: Case, excuses: Excuses, *, quick: bool) -> Verdict | None:
        """None if it takes the shadow to tell."""
        op = self.declared
        if not isinstance(theirs := excuses.theirs, Outcome):
            return Verdict(Status.UNSUPPORTED, reason=f"the reference raises {summary(theirs)}") if theirs else None
        if case.upstream and op.knows != "gradients":
            case = case.with_upstream()
        results = {slot: x for slot, x in theirs.results.items() if case.asked or not slot.is_gradient}
        trial = Trial(self.subject, case, self._repeats)
        ours = trial.first if case.size > _SIZABLE else None
        if isinstance(ours, Outcome) and passes_in_parts(op, case, self.precision, ours, results, self._comparer(case)):
            note_once(self.subject.notes, _GLANCED)
            return Verdict(Status.PASSED, has_evidence=True, compared=set(results), exercised=set(results))
        if op.work_of(case) > _MOST_SHADOWED or case.size > _LARGEST_SHADOWED:
            return self._by_reruns(trial, results, excuses, quick=quick)
        verdict = self._judged(trial, Glance(op, case, self.precision, results), excuses)
        is_plain = quick and any(each.excess > _PLAINLY for each in verdict.mismatches)  # enough to guide shrinking
        if is_plain or verdict.status is Status.PASSED or not _is_of_values(verdict):
            note_once(self.subject.notes, _GLANCED)
            return verdict
        return None

    def _by_reruns(self, trial: Trial, theirs: Returned, excuses: Excuses, *, quick: bool) -> Verdict:
        note_once(self.subject.notes, _RERUN)
        grounds, case, shakes = self._grounds, trial.case, QUICK_SHAKES if quick else SHAKES
        reruns = Reruns(self.declared, case, self.precision, theirs, grounds.run_subject, grounds.run_baseline, shakes)
        verdict = self._judged(trial, reruns, excuses)
        if quick or not verdict.mismatches or not _is_of_values(verdict) or not isinstance(trial.last, Outcome):
            return verdict
        return after_a_second_look(grounds, case, verdict, trial.last.results, theirs, strict=self.strict)

    def _judged(self, trial: Trial, expectation: Judge, excuses: Excuses) -> Verdict:
        if isinstance(trial.first, Exception):
            if isinstance(excuses.theirs, Unsupported):
                return Verdict(Status.UNSUPPORTED, reason=str(excuses.theirs))
            if is_refusal(self.declared.domain, trial.case, trial.first, is_users=self.subject.is_users):
                return Verdict(Status.UNSUPPORTED, reason=f"the function raises {summary(trial.first)}")
            if isinstance(trial.first, ProcessDied) and (fatal := self._fatal(expectation.case)):
                # Whether torch's own op dies there depends on what lies beside its arrays.
                return Verdict(Status.UNSUPPORTED, reason=f"the process dies, as it does of {fatal[0]}")
            if _rightly_calls_it_singular(trial.first, expectation):
                return Verdict(Status.UNDECIDED)

        def compare(results: Returned) -> Verdict:
            if self._has_own_reference:
                results = in_expected_dtype(self.declared, results, expectation.case, lambda: excuses.theirs)
                if isinstance(expectation, Expectation) and is_undefined(expectation.truth):
                    return expectation.compare(results, [slot for slot in results if not slot.is_gradient])
            return expectation.compare(results)

        verdict = trial.judge(compare)
        if not self.strict:
            verdict.excuse(lambda each: None if is_numeric(each) else excuses.of_failure(each, trial.first))
        if self._has_own_reference and isinstance(trial.first, Exception) and verdict.status is Status.KNOWN:
            verdict.status, verdict.reason = Status.UNSUPPORTED, f"the reference raises {summary(trial.first)}"
        return verdict

    def explain(self, shrunk: Assessment, first_found: Assessment) -> Iterator[str]:
        explanation = Explanation(self, shrunk, first_found)
        return itertools.chain(explanation.results(), explanation.matches())

    def write_up(self, assessment: Assessment, excuse: str | None = None) -> Finding:
        """With the other backends' values beside a wrong one."""
        finding = super().write_up(assessment, excuse)
        case, mismatch = finding.case, finding.mismatches[0]
        is_compared = excuse is None and mismatch.kind in (Kind.VALUE, Kind.INVARIANT)
        if not is_compared or case.pattern != USUAL or self._has_own_reference or is_large(self.declared, case):
            return finding
        return replace(finding, peers=dict(peer_values(self.declared, self.subject, case, mismatch)))


def _is_of_values(verdict: Verdict) -> bool:
    return verdict.status is not Status.UNSUPPORTED and all(map(is_numeric, verdict.mismatches))


def _rightly_calls_it_singular(error: Exception, expectation: Judge) -> bool:
    says_so = "LinAlgError" in type(error).__name__ or "is not invertible" in str(error)
    if not says_so or not isinstance(expectation, Expectation):
        return False
    if not (allowance := expectation.allowance).truth:  # tangents have none at extreme scales
        return True
    allowance.complete()
    return not all(np.isfinite(bounds + allowance.truth[slot]).all() for slot, bounds in allowance.bounds.items())

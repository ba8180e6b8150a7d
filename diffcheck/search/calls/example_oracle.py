"""Judges the calls of a domain that was inferred from an example."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.verdict import Assessment, Key, Status, Verdict
from diffcheck.errors import Refused
from diffcheck.findings.excuses import BEYOND_THE_EXAMPLE, REFERENCE_NAN
from diffcheck.oracle.judge import Trial, summary
from diffcheck.running.blame import causes
from diffcheck.strategies.recipes import is_within
from diffcheck.strategies.spec import Input

from .examples import has_its_shapes
from .excuses import Excuses
from .oracle import CallOracle, Judge
from .rare import has_rare_options
from .slicing import dimension_sizes


@dataclass(frozen=True, kw_only=True)
class ExampleOracle(CallOracle):
    """For a domain that was inferred: both functions may refuse a part of it."""

    example: Case | None  # None where the user gave every case
    is_refusal: Callable[[BaseException], bool]

    def _is_away(self, case: Case) -> bool:
        """From the example's sizes or layouts."""
        if self.example is None:
            return False
        usual = self.example.layouts if self.subject.has_layouts else {}
        return not has_its_shapes(case, self.example) or case.layouts != usual

    def _is_as_assumed(self, each: Input, case: Case) -> bool:
        array = case.inputs[each.name]
        if each.is_float:
            return is_within(each, case.format, array)
        return np.array_equal(each.with_traits(array, dimension_sizes(self.declared.domain, case)), array)

    def _judged(self, trial: Trial, expectation: Judge, excuses: Excuses) -> Verdict:
        error = trial.first
        if (
            isinstance(error, Exception)
            and self._is_away(expectation.case)
            and any(map(self.is_refusal, causes(error)))
        ):
            return Verdict(Status.UNSUPPORTED, reason=f"the function raises {summary(error)}")
        return super()._judged(trial, expectation, excuses)

    def _by_elements(self, case: Case, *, quick: bool, reported: Collection[Key]) -> Assessment:
        try:
            assessment = super()._by_elements(case, quick=quick, reported=reported)
        except Refused as refusal:
            return Assessment(case, Verdict(Status.UNSUPPORTED, reason=str(refusal)))
        domain = self.declared.domain
        if has_rare_options(domain, case) or not all(self._is_as_assumed(x, case) for x in domain.inputs if x.looser):
            verdict = assessment.verdict
            verdict.excused = [each for each in verdict.excused if each[0] != REFERENCE_NAN]
            verdict.excuse(lambda each: None if self.strict else BEYOND_THE_EXAMPLE)
        return assessment

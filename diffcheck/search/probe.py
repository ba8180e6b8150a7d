"""Holds a failure, and asks whether variants of its case fail as it does."""

import math
import time

from diffcheck.core.case import Case
from diffcheck.core.protocols import Oracle, Source
from diffcheck.core.verdict import Assessment, Mismatch, Status

# Budgets count judgements, not seconds, so that a seed gives the same finding everywhere.
_COMPILE_COST = 8
_ELEMENTS_PER_JUDGEMENT = 4000
ELEMENTS_PER_HUGE_JUDGEMENT = 2**16  # at production sizes a budget lasts for a few only


class OutOfBudget(Exception):
    pass


class Probe:
    def __init__(
        self, source: Source, oracle: Oracle, failure: Assessment, budget: float, deadline: float = math.inf
    ) -> None:
        self._source, self._oracle, self._original, self.budget = source, oracle, failure.errors[0], budget
        self.case, self.mismatch = failure.case, failure.errors[0]  # the simplest so far
        self._deadline = deadline
        self.failures: list[Case] = []
        self._compiled: set[str] = set()
        self._seen: dict[int, Mismatch | None] = {}

    def _assess(self, case: Case) -> Assessment:
        if self.budget <= 0 or time.monotonic() > self._deadline or (cost := self._source.cost(case)) == math.inf:
            raise OutOfBudget
        self.budget -= cost + min(case.size // _ELEMENTS_PER_JUDGEMENT, 3)
        self.budget -= case.size // ELEMENTS_PER_HUGE_JUDGEMENT
        self.budget -= _COMPILE_COST if self._oracle.subject.compiles and case.signature not in self._compiled else 0
        self._compiled.add(case.signature)
        return self._oracle.assess(case, quick=True)

    def passes(self, case: Case | None) -> bool:
        return case is not None and self._assess(case).verdict.status in (Status.PASSED, Status.KNOWN)

    def fails(self, case: Case) -> Mismatch | None:
        key = hash(
            (case.signature, case.pattern, *((each.layout, each.array.tobytes()) for each in case.values.values()))
        )
        if key not in self._seen:
            same = (each for each in self._assess(case).errors if each.key == self._original.key)
            self._seen[key] = next((each for each in same if each.is_as_clear_as(self._original)), None)
            self.failures += [case] if self._seen[key] else []
        return self._seen[key]

    def accept(self, candidate: Case | None) -> bool:
        """Moves on to the candidate, if it fails."""
        if candidate is None or (mismatch := self.fails(candidate)) is None:
            return False
        self.case, self.mismatch = candidate, mismatch
        return True

"""What the cases of one check show together, and none shows alone."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget, Draw, Oracle
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import JUDGED, Assessment, Key, Status

_REDRAWS, _KEEPS_LANDING = 8, 5  # of so many ordinary cases like a doubtful one, so many must be outside too


class Evidence:
    """A `Pool`. It finds errors too small for one case to prove, and results that no case put to the test."""

    def __init__(self, oracle: Oracle, *, takes_zeros: bool = False) -> None:
        """If it `takes_zeros`, a result may be 0 throughout, as a bias's gradient is before a norm."""
        self._takes_zeros = takes_zeros
        self._oracle, self._counts = oracle, Counter[Status]()
        self._compared, self._exercised = set[Slot](), set[Slot]()
        # A framework's own op is there to be described, so its known cases count. A user's is there to be passed.
        self._counting = (Status.PASSED,) if oracle.subject.is_users else (Status.PASSED, Status.KNOWN)

    def add(self, draw: Draw, assessment: Assessment, reported: Collection[Key]) -> Assessment:
        if assessment.verdict.has_doubts and not assessment.errors and draw.reseeded is not None:
            assessment = self._borne_out(draw.case, draw.reseeded, reported) or assessment
        verdict = assessment.verdict
        self._counts[verdict.status] += 1
        self._compared |= verdict.compared
        if verdict.status is Status.KNOWN:
            self._exercised |= verdict.compared if Status.KNOWN in self._counting else set()
        elif not verdict.has_doubts:
            self._exercised |= verdict.exercised
        return assessment

    def _borne_out(self, case: Case, reseeded: Callable[[int], Case], reported: Collection[Key]) -> Assessment | None:
        """A doubtful case as a failure, if most cases of its recipe land outside the allowance in the same result."""
        found = self._oracle.assess(replace(case, tight=True), reported=reported)
        if any(each.key in reported for each in found.errors):
            return found
        outside = Counter(dict.fromkeys((each.key for each in found.errors), 0))
        for seed in range(_REDRAWS if outside else 0):
            again = self._oracle.assess(replace(reseeded(seed), tight=True))
            outside.update(each.key for each in again.errors if each.key in outside)
            ((key, count),) = outside.most_common(1)
            if count >= _KEEPS_LANDING:
                return found.led_by(key)
            if count + _REDRAWS - 1 - seed < _KEEPS_LANDING:
                break
        return None

    def confirm(self, slots: Collection[Slot]) -> None:
        self._exercised |= set(slots)

    @property
    def untold(self) -> list[str]:
        return sorted(map(str, self._compared - self._exercised))

    def gap(self, budget: Budget) -> str:
        if 2 * (count := sum(self._counts[each] for each in self._counting)) < budget.examples:
            others = ", ".join(f"{n} {status}" for status, n in self._counts.items() if status not in self._counting)
            verb = "passed" if sum(self._counts[each] for each in JUDGED) > count else "could be judged"
            return f"only {count} cases {verb} ({others})"
        if self.untold and not (self._takes_zeros and self._exercised):
            return f"no case could tell {' or '.join(self.untold)} from all zeros"
        return "" if self._exercised else "there was no result to compare"

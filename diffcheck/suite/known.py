"""What a worker knows from the baseline. A finding there excuses its symptoms only while its own case shows them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from diffcheck.core.verdict import Status
from diffcheck.errors import UsageError
from diffcheck.findings.finding import Finding
from diffcheck.report.baseline import Baseline, stored_case
from diffcheck.report.records import Record
from diffcheck.report.results import target as target_of
from diffcheck.search.explore import Search
from diffcheck.search.replay import replay_own
from diffcheck.search.symptoms import Share, Sparing, symptoms_of

from .selection import Selection, Target


class Revisited(NamedTuple):
    symptoms: frozenset[str]  # those that stay known; with none, the finding is fixed
    finding: Finding | None = None  # how its case fails now
    doubt: str = ""  # why the replay tells nothing


class Known:
    def __init__(self, chosen: Selection, baseline: Baseline | None) -> None:
        self.findings: list[Record] = baseline["findings"] if baseline else []
        self._checks = {target_of(each): each for each in baseline["checks"]} if baseline else {}
        self._strict = chosen.strict
        self._revisited: dict[int, Revisited] = {}

    def _replay(self, finding: Record) -> Revisited:
        symptoms = frozenset(finding["symptoms"])
        if "stored" not in finding:
            return Revisited(symptoms)
        stored = stored_case(finding["stored"])
        try:
            replayed = replay_own(stored, Path("its case"), strict=self._strict)
        except UsageError as error:
            return Revisited(symptoms, doubt=str(error).partition(". ")[0])
        if replayed.status is Status.FAILED and replayed.finding is not None:
            # Where it fails in another way, that may well hide the old one.
            return Revisited(symptoms & set(symptoms_of(replayed.finding)) or symptoms, replayed.finding)
        doubt = replayed.why_no_verdict(stored)
        return Revisited(symptoms if doubt or replayed.status is Status.KNOWN else frozenset(), doubt=doubt)

    def revisit(self, number: int) -> Revisited:
        if number not in self._revisited:
            self._revisited[number] = self._replay(self.findings[number])
        return self._revisited[number]

    def of(self, target: Target) -> Callable[[str], bool]:
        """Whether a symptom is known there. Only the cases that could tell are replayed."""
        ours = [
            (number, each["symptoms"])
            for number, each in enumerate(self.findings)
            if (each["name"], each["backend"], each["dtype"]) == (target.name, target.backend, target.dtype)
        ]
        return lambda symptom: any(symptom in had and symptom in self.revisit(number).symptoms for number, had in ours)

    def shares(self, target: Target) -> dict[str, Share]:
        check = self._checks.get(target, {"symptoms": {}})
        return {symptom: Share(count, check["cases"]) for symptom, count in check["symptoms"].items()}

    def sparing(self, search: Search, target: Target) -> Search:
        return Search(search.source, Sparing(search.oracle, self.of(target)))

"""Tells failures apart by their symptom, and searches on past those that are known.

A symptom says what went wrong with which result, as in "non-finite gradient of x". Unlike a case, it is the same under
every seed. Results files store symptoms, so their wording is part of that format.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget, Draw, Oracle
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Assessment, Key, Kind, Mismatch, Status
from diffcheck.findings.finding import Finding
from diffcheck.findings.wording import describe_mismatch, title
from diffcheck.ops.declaration import CATALOGUE
from diffcheck.oracle.measurement import Measurement
from diffcheck.running.gpu_errors import context
from diffcheck.running.subject import Subject

from .check import Check
from .explore import Search, explore
from .pool import Evidence

BASELINE = "baseline"  # the excuse
_MOST_PASSES = 8
_WORDS_OF_A_CRASH = 8
_BARELY = 4.0  # times the allowed error: another seed could show such a failure to the accuracy test alone
_SPREAD, _STANDARD_ERRORS = 1 / 3, 4.0  # by which the share of failing cases must grow to count as another fault


def symptom_in(headline: str, failure: str) -> str:
    """From a finding's title and the line that describes its failure: all that the oldest results have."""
    if headline.startswith("crashes with "):
        # Numbers, shapes and places differ from case to case.
        message = re.sub(r"\([^()]*\)|\[[^\[\]]*\]|\w*\d\w*", " ", failure.partition(": ")[2])
        return f"{headline}: {' '.join(re.findall('[A-Za-z_]+', message)[:_WORDS_OF_A_CRASH])}".removesuffix(": ")
    if headline.startswith("wrong ") and re.search(r": got -?(nan|inf), expected", failure):
        headline = f"non-finite {headline.removeprefix('wrong ')}"
    return re.sub(r"^(wrong|non-finite|inaccurate) (update|parameter)( \d+)?$", r"\1 parameter", headline)


def symptom_of(mismatch: Mismatch) -> str:
    return symptom_in(title(mismatch), describe_mismatch(mismatch))


def _of_a_result(kind: Kind, slot: Slot) -> str:
    return symptom_in(title(Mismatch(kind, slot)), "")


def symptoms_of(finding: Finding) -> list[str]:
    return list(dict.fromkeys(map(symptom_of, finding.mismatches)))


class Sparing:
    """An `Oracle` that excuses the failures whose symptoms are known."""

    def __init__(self, oracle: Oracle, is_known: Callable[[str], bool]) -> None:
        self._oracle, self._is_known = oracle, is_known
        self._spared: set[Key] = set()
        self.met: list[set[str]] = []  # the known symptoms of each example that had some
        self.explain, self.write_up = oracle.explain, oracle.write_up

    @property
    def name(self) -> str:
        return self._oracle.name

    @property
    def subject(self) -> Subject:
        return self._oracle.subject

    @property
    def dtypes(self) -> Collection[str]:
        return self._oracle.dtypes

    @property
    def require(self) -> Collection[str]:
        return self._oracle.require

    def _guises(self, mismatch: Mismatch) -> Iterator[str]:
        """Its own symptom, then those under which another seed may have met the same fault."""
        yield symptom_of(mismatch)
        if mismatch.kind is Kind.INVARIANT:
            parts = CATALOGUE[self.name].parts_of(mismatch.slot)
            yield from (_of_a_result(kind, part) for part in parts for kind in (Kind.VALUE, Kind.ACCURACY))
        elif mismatch.kind is Kind.VALUE and mismatch.excess <= _BARELY:
            yield _of_a_result(Kind.ACCURACY, mismatch.slot)

    def known_as(self, mismatch: Mismatch) -> str | None:
        return next(filter(self._is_known, self._guises(mismatch)), None)

    def spare(self, assessment: Assessment) -> Assessment:
        if known := [each for each in assessment.errors if self.known_as(each)]:
            self._spared |= {each.key for each in known}
            assessment.verdict.excuse(lambda each: BASELINE if each in known else None)
        return assessment

    def assess(self, case: Case, *, quick: bool = False, reported: Collection[Key] = ()) -> Assessment:
        # A known failure needs few samples, but a new one beside it needs them all.
        spared = self._spared - set(reported)
        assessment = self._oracle.assess(case, quick=quick, reported={*reported, *spared})
        was_hurried = not quick and any(each.key in spared for each in assessment.errors)
        if self.spare(assessment).errors and was_hurried:
            return self.spare(self._oracle.assess(case, reported=reported))
        return assessment

    def screen(self, case: Case) -> Assessment:
        if not self._spared:
            return self.spare(self._oracle.screen(case))
        # A known failure would keep it from passing at a glance, and needs no more samples to be recognised.
        found = self.assess(case, quick=True)
        return self.assess(case) if found.errors else found

    def measure(self, case: Case) -> Measurement | None:
        if (measurement := self._oracle.measure(case)) is None:
            return None
        for slot in [slot for slot in measurement.readings if self._is_known(_of_a_result(Kind.ACCURACY, slot))]:
            del measurement.readings[slot]
        deviation_of = measurement.known

        def known(shortfall: Mismatch) -> str | None:
            """A result that is known to be wrong on these very values is inaccurate too."""
            wrong = _of_a_result(Kind.VALUE, shortfall.slot)
            errors = self._oracle.assess(replace(case, tight=True), quick=True).errors if self._is_known(wrong) else ()
            return BASELINE if wrong in map(symptom_of, errors) else deviation_of(shortfall)

        measurement.known = known
        return measurement

    def pool(self) -> Evidence:
        return _Tally(self)


class _Tally(Evidence):
    _oracle: Sparing

    def add(self, draw: Draw, assessment: Assessment, reported: Collection[Key]) -> Assessment:
        assessment = super().add(draw, assessment, reported)
        known = (self._oracle.known_as(each) for excuse, each in assessment.excused if excuse == BASELINE)
        if symptoms := set(filter(None, known)):
            self._oracle.met.append(symptoms)
        return assessment


class Share(NamedTuple):
    """Of a check's judged cases, those that had a symptom."""

    failing: int
    cases: int

    def exceeds(self, earlier: "Share") -> bool:
        """By far more than another seed or effort explains."""
        if not self.cases or not earlier.cases:
            return False
        both = (self.failing + earlier.failing) / (self.cases + earlier.cases)
        chance = _STANDARD_ERRORS * math.sqrt(both * (1 - both) * (1 / self.cases + 1 / earlier.cases))
        return self.failing / self.cases - earlier.failing / earlier.cases > max(_SPREAD, chance)

    def __str__(self) -> str:
        return f"{self.failing} of {self.cases} cases"


class Explored(NamedTuple):
    check: Check
    symptoms: Counter[str]  # how many of its examples had each


def explore_fully(
    search: Search,
    dtype: str,
    budget: Budget,
    is_known: Callable[[str], bool],
    shares: Mapping[str, Share],
    on_finding: Callable[[Finding], None],
) -> Explored:
    """Gives each symptom that isn't known a finding, and so each known one that has outgrown its share.

    A search stops soon after a failure. So it is repeated, sparing what it has found, until it finds nothing more. That
    last pass is just what a later run does with these findings as its baseline.
    """
    findings: list[Finding] = []
    found: set[str] = set()
    grown: dict[str, str] = {}  # with the words for it

    def is_spared(symptom: str) -> bool:
        return symptom in found or (symptom not in grown and is_known(symptom))

    for _ in range(_MOST_PASSES):
        oracle = Sparing(search.oracle, is_spared)
        check = explore(Search(search.source, oracle), dtype, budget, on_finding=on_finding)
        counts = Counter(symptom for each in oracle.met for symptom in each)
        for finding in check.findings:
            said = [grown[symptom] for symptom in symptoms_of(finding) if symptom in grown]
            findings.append(replace(finding, diagnosis=(*said, *finding.diagnosis)))
        new = {symptom for finding in check.findings for symptom in symptoms_of(finding)} - found
        found |= new
        # A subject that compiles gets few shapes, and which they are decides the share.
        for symptom in () if check.findings or oracle.subject.compiles else shares.keys() - found - grown.keys():
            if (now := Share(counts[symptom], check.cases)).exceeds(shares[symptom]):
                grown[symptom] = f"the baseline has this symptom in {shares[symptom]}, but now it is in {now}"
                new.add(symptom)
        if not new or context.is_lost or check.is_out_of_memory:
            break
    # No error of any size would be caught in a result that is known to be wrong.
    check.accuracy = [row for row in check.accuracy if not is_spared(symptom_in(f"wrong {row.result}", ""))]
    if findings:
        failed = sum(bool(each & found) for each in oracle.met)
        check.counts[Status.KNOWN] -= failed
        check.counts[Status.FAILED] = max(check.counts[Status.FAILED] + failed, len(findings))
        check.findings, check.refusal = findings, ""
        check.inconclusive = check.inconclusive if check.is_out_of_memory else ""
    return Explored(check, counts)

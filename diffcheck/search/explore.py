"""One check: an op or an optimizer, on one subject, in one dtype."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from diffcheck.core.protocols import Budget, Draw, Oracle, Source
from diffcheck.core.verdict import Assessment, Key, Kind, Mismatch, Status
from diffcheck.findings.finding import Finding
from diffcheck.findings.picture import picture
from diffcheck.oracle.judge import crash
from diffcheck.running.gpu_errors import ContextLost, is_out_of_memory
from diffcheck.strategies.realistic import ROUNDED_ONCE

from .accuracy.survey import Survey
from .check import Check
from .shrink import diagnose, shrink
from .triage import quietly

_MAX_FINDINGS = 3
_MAX_REPEATS = 5  # failures of a kind already reported; a fault that is everywhere needs no more cases
_REFUSALS_THAT_SETTLE_IT = 8
_TIGHT = "ordinary cases like this keep landing outside the allowance, so the usual margin of 4 allowances is not given"
_CONTEXT_LOST = "it destroyed the GPU context, so the case is not shrunk; isolating the function lets it shrink"
_OUT_OF_MEMORY = "the GPU ran out of memory ({}). Use fewer workers, or smaller sizes."


def share(dtype: str) -> int:
    """float32 gets most examples: it is what people run, and its allowance is tight."""
    return 3 if dtype == "float32" else 1


def examples_by_dtype(examples: int, dtypes: Sequence[str]) -> dict[str, int]:
    return {dtype: math.ceil(examples * share(dtype) / sum(map(share, dtypes))) for dtype in dtypes}


class Search(NamedTuple):
    source: Source
    oracle: Oracle


@dataclass
class Reported:
    """The failures of one subject so far, so that checks in further dtypes don't report them again."""

    keys: set[Key] = field(default_factory=set)
    findings: int = 0
    repeats: int = 0
    has_warned: bool = False  # that its results are not rounded once

    def add(self, mismatches: Iterable[Mismatch]) -> None:
        self.keys |= {mismatch.key for mismatch in mismatches}
        self.findings += 1

    @property
    def has_all_findings(self) -> bool:
        return self.findings >= _MAX_FINDINGS

    @property
    def is_enough(self) -> bool:
        return self.has_all_findings or self.repeats >= _MAX_REPEATS


def lost_context_finding(oracle: Oracle, lost: ContextLost) -> Finding:
    return replace(oracle.write_up(Assessment(lost.case, crash(lost.error, Kind.CRASH))), diagnosis=(_CONTEXT_LOST,))


class _Exploration:
    def __init__(self, search: Search, check: Check, reported: Reported, on_finding: Callable[[Finding], None]) -> None:
        self._search, self._check, self._reported, self._on_finding = search, check, reported, on_finding
        self.pool, self.refusal, self.blind_spot = search.oracle.pool(), "", ""
        self.smallest: dict[str, Assessment] = {}  # by excuse

    def run(self, budget: Budget) -> None:
        (source, oracle), check, reported = self._search, self._check, self._reported
        for draw in itertools.islice(source.draws(check.dtype, budget), 4 * budget.examples + 40):
            assessment = self.pool.add(draw, oracle.assess(draw.case, reported=reported.keys), reported.keys)
            self._count(draw, assessment)
            if check.counts[Status.UNSUPPORTED] == check.counts.total() >= _REFUSALS_THAT_SETTLE_IT:
                return
            if any(each.key in reported.keys for each in assessment.errors):
                reported.repeats += 1
            elif assessment.errors:
                self._write_up(assessment, draw)
            if reported.is_enough or (check.cases >= budget.examples and (reported.keys or not self.pool.gap(budget))):
                return

    def _count(self, draw: Draw, assessment: Assessment) -> None:
        self._check.add(draw.case, draw.triggers, assessment.verdict)
        self.refusal = assessment.verdict.reason or self.refusal
        if draw.listener is not None:
            draw.listener(assessment)
        for excuse, _ in assessment.excused:
            self.smallest[excuse] = min(
                self.smallest.get(excuse, assessment), assessment, key=lambda each: each.case.size
            )

    def measure(self, budget: Budget) -> None:
        """The accuracy test, up to its first error."""
        (source, oracle), check = self._search, self._check
        survey = Survey(oracle, warns=oracle.subject.is_users and not self._reported.has_warned)
        for found, symptoms in itertools.chain.from_iterable(map(survey.findings, source.series(check.dtype, budget))):
            if found.errors:
                check.add(found.case, (), found.verdict)
                self._write_up(found, symptoms=symptoms)
                break
            excuse = found.excused[0][0]
            check.excused.setdefault(excuse, replace(oracle.write_up(found, excuse), diagnosis=symptoms))
            self._reported.has_warned |= excuse == ROUNDED_ONCE
        self.pool.confirm(survey.resolved)
        check.accuracy, check.unmeasured = survey.rows, list(dict.fromkeys(survey.left_out))
        self.blind_spot = survey.blind_spot

    def _write_up(self, found: Assessment, draw: Draw | None = None, symptoms: tuple[str, ...] = ()) -> None:
        shrunk = shrink(*self._search, found, draw)
        finding, diagnosis = self._search.oracle.write_up(shrunk), diagnose(*self._search, shrunk, found)
        if shrunk.case.tight:
            diagnosis = (_TIGHT, *diagnosis)
        self._reported.add([*found.errors, *shrunk.errors])
        self.keep(replace(finding, diagnosis=(*symptoms, *diagnosis), picture=picture(found.errors[0])))

    def keep(self, finding: Finding) -> None:
        self._check.findings.append(finding)
        self._on_finding(finding)


def explore(
    search: Search,
    dtype: str,
    budget: Budget,
    reported: Reported | None = None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> Check:
    """Judges cases until `budget.examples` are decided, or further ones would only repeat what was found."""
    oracle, reported = search.oracle, reported or Reported()
    check = Check(oracle.name, oracle.subject.backend, dtype, oracle.subject.device, oracle.subject.route.name)
    exploration = _Exploration(search, check, reported, on_finding)
    with quietly():
        try:
            exploration.run(budget)
            if budget.measures and not reported.keys and check.cases:
                exploration.measure(budget)
        except ContextLost as lost:
            check.counts[Status.FAILED] += 1
            exploration.keep(lost_context_finding(oracle, lost))
            reported.findings = _MAX_FINDINGS  # nothing more can run
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            check.is_out_of_memory = True
            check.inconclusive = _OUT_OF_MEMORY.format(str(error).strip().partition("\n")[0][:200])
        check.excused |= {excuse: oracle.write_up(each, excuse) for excuse, each in exploration.smallest.items()}
    check.missed = sorted(search.source.essential_triggers(dtype) - set(check.triggers))
    if check.findings or check.inconclusive:
        return check
    if 2 * check.cases < min(budget.examples, check.counts[Status.UNSUPPORTED]):
        check.refusal = exploration.refusal
    elif not reported.keys:
        check.inconclusive = exploration.pool.gap(budget) or exploration.blind_spot
        check.untold = [] if check.inconclusive else exploration.pool.untold
    return check

"""One check: an op or an optimizer, on one subject, in one dtype."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from diffcheck.core.protocols import Budget, Draw, Oracle, Source
from diffcheck.core.verdict import Assessment, Key, Kind, Mismatch, Status, Verdict
from diffcheck.errors import out_of_memory
from diffcheck.findings.finding import Finding
from diffcheck.findings.picture import picture
from diffcheck.oracle.judge import crash
from diffcheck.running.gpu_errors import ContextLost, is_of_the_host, lacks_memory
from diffcheck.strategies.realistic import ROUNDED_ONCE

from .accuracy.survey import Survey
from .check import Check
from .shrink import diagnose, shrink
from .triage import quietly

T = TypeVar("T")

EXAMPLES, RARER_CASES, ACCURACY = "the examples", "the rarer cases", "the accuracy test"
_ENOUGH_IN_A_HURRY = 24  # examples, of which half must pass
_MAX_FINDINGS = 3
_MAX_REPEATS = 5  # failures of a kind already reported; a fault that is everywhere needs no more cases
_REFUSALS_THAT_SETTLE_IT = 8
_LARGE, _FEW_SAMPLES = 2**19, 2  # elements of a case that takes seconds to simulate
_TIGHT = "ordinary cases like this keep landing outside the allowance, so the usual margin of 4 allowances is not given"
_CONTEXT_LOST = "it destroyed the GPU context, so the case is not shrunk; isolating the function lets it shrink"
_NOT_SHRUNK = "the check was interrupted, so the case is not shrunk"
_NO_MEMORY = "the memory ran out, so the case is not shrunk"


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


class _Listeners(NamedTuple):
    on_finding: Callable[[Finding], None]
    on_progress: Callable[[Check, str], None]


class _Exploration:
    def __init__(self, search: Search, check: Check, budget: Budget, reported: Reported, listeners: _Listeners) -> None:
        self._search, self._check, self._budget, self._reported = search, check, budget, reported
        self._listeners = listeners
        self.pool, self.refusal, self.blind_spot = search.oracle.pool(), "", ""
        self.smallest: dict[str, Assessment] = {}  # by excuse
        self._has_measured = False
        self.aims = search.source.essential_triggers(check.dtype)

    def _in_time(self, part: str, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if time.monotonic() > self._budget.deadline:
                self._check.cut_short.append(part)
                return
            self._listeners.on_progress(self._check, part)
            yield item

    def run(self) -> None:
        source, check, budget, reported = self._search.source, self._check, self._budget, self._reported
        for draw in self._in_time(
            EXAMPLES, itertools.islice(source.draws(check.dtype, budget), 4 * budget.examples + 40)
        ):
            if draw.case.size > _LARGE and reported.findings:  # a further finding isn't worth the wait
                reported.repeats += 1
            else:
                self._judge(draw)
            if check.counts[Status.UNSUPPORTED] == check.counts.total() >= _REFUSALS_THAT_SETTLE_IT:
                return
            if reported.is_enough or (check.cases >= budget.examples and (reported.keys or not self.pool.gap(budget))):
                return

    def _judge(self, draw: Draw) -> None:
        reported = self._reported
        assessment = self._search.oracle.assess(draw.case, reported=reported.keys)
        if draw.case.size > _LARGE and assessment.verdict.samples > _FEW_SAMPLES and not assessment.errors:
            # Each such case would take as long. If the result is slightly off, the accuracy test tells far sooner.
            self.measure()
        if draw.case.size <= _LARGE or not reported.findings:
            assessment = self.pool.add(draw, assessment, reported.keys)
        self.refusal = assessment.verdict.reason or self.refusal
        self._count(draw, assessment)
        if any(each.key in reported.keys for each in assessment.errors):
            reported.repeats += 1
        elif assessment.errors:
            self._write_up(assessment, draw)

    def reach(self) -> None:
        """The rarer cases, up to the first error."""
        draws, aims = self._search.source.reach(self._check.dtype, self._budget)
        self.aims |= set(aims)
        for draw in self._in_time(RARER_CASES, draws):
            try:
                assessment = self._search.oracle.screen(draw.case)
            except Exception as error:
                if not lacks_memory(error):
                    raise
                assessment = Assessment(draw.case, Verdict(Status.UNSUPPORTED, reason="the memory ran out"))
            self._count(draw, assessment, is_further=True)
            if assessment.errors:
                self._write_up(assessment, draw)
                return

    def _count(self, draw: Draw, assessment: Assessment, *, is_further: bool = False) -> None:
        self._check.add(draw.case, draw.triggers, assessment.verdict, is_further=is_further)
        if draw.listener is not None:
            draw.listener(assessment)
        for excuse, _ in assessment.excused:
            self.smallest[excuse] = min(
                self.smallest.get(excuse, assessment), assessment, key=lambda each: each.case.size
            )

    def measure(self) -> None:
        """The accuracy test, up to its first error. It runs once."""
        if self._has_measured or not self._budget.measures or self._reported.keys:
            return
        self._has_measured = True
        (source, oracle), check = self._search, self._check
        survey = Survey(oracle, warns=oracle.subject.is_users and not self._reported.has_warned)
        series = self._in_time(ACCURACY, source.series(check.dtype, self._budget))
        for found, symptoms in itertools.chain.from_iterable(map(survey.findings, series)):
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
        self._listeners.on_progress(self._check, "shrinking")
        try:
            shrunk = shrink(*self._search, found, draw, self._budget.shrinking_ends)
            finding = self._search.oracle.write_up(shrunk)
            diagnosis = diagnose(*self._search, shrunk, found, self._budget.shrinking_ends)
        except KeyboardInterrupt:
            self.keep(replace(self._search.oracle.write_up(found), diagnosis=(*symptoms, _NOT_SHRUNK)))
            raise
        except Exception as error:
            if not lacks_memory(error):
                raise
            shrunk, finding, diagnosis = found, self._search.oracle.write_up(found), (_NO_MEMORY,)
        if shrunk.case.tight:
            diagnosis = (_TIGHT, *diagnosis)
        self._reported.add([*found.errors, *shrunk.errors])
        self.keep(replace(finding, diagnosis=(*symptoms, *diagnosis), picture=picture(found.errors[0])))

    def keep(self, finding: Finding) -> None:
        self._check.findings.append(finding)
        self._listeners.on_finding(finding)


def explore(
    search: Search,
    dtype: str,
    budget: Budget,
    reported: Reported | None = None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
    on_progress: Callable[[Check, str], None] = lambda check, part: None,
) -> Check:
    """Judges cases until `budget.examples` are decided, or further ones would only repeat what was found."""
    oracle, reported = search.oracle, reported or Reported()
    check = Check(oracle.name, oracle.subject.backend, dtype, oracle.subject.device, oracle.subject.route.name)
    exploration = _Exploration(search, check, budget, reported, _Listeners(on_finding, on_progress))
    with quietly():
        try:
            exploration.run()
            if budget.reach and not reported.keys and check.cases and not check.cut_short:
                exploration.reach()
            if check.cases and EXAMPLES not in check.cut_short:
                exploration.measure()
        except ContextLost as lost:
            check.counts[Status.FAILED] += 1
            exploration.keep(lost_context_finding(oracle, lost))
            reported.findings = _MAX_FINDINGS  # nothing more can run
        except Exception as error:
            if not lacks_memory(error):
                raise
            check.is_out_of_memory = True
            is_host = check.device == "cpu" or is_of_the_host(error)
            check.inconclusive = out_of_memory(error, "this machine" if is_host else "the GPU")
        check.excused |= {excuse: oracle.write_up(each, excuse) for excuse, each in exploration.smallest.items()}
    check.missed = sorted(exploration.aims - set(check.triggers))
    if check.findings or check.inconclusive:
        return check
    if EXAMPLES in check.cut_short:
        check.cut_short = [EXAMPLES, *([RARER_CASES] if budget.reach else []), *([ACCURACY] if budget.measures else [])]
        budget = replace(budget, examples=min(budget.examples, _ENOUGH_IN_A_HURRY))
    if 2 * check.cases < min(budget.examples, check.counts[Status.UNSUPPORTED]):
        check.refusal = exploration.refusal
    elif not reported.keys:
        check.inconclusive = exploration.pool.gap(budget) or exploration.blind_spot
        check.untold = [] if check.inconclusive else exploration.pool.untold
    return check

"""One check: an op or an optimizer, on one subject, in one dtype."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from diffcheck.case import Case
from diffcheck.findings.finding import Finding
from diffcheck.findings.picture import picture
from diffcheck.frameworks.gpu_errors import ContextLost, is_out_of_memory
from diffcheck.frameworks.paths import FORWARD
from diffcheck.frameworks.subject import Subject
from diffcheck.oracle.judge import crash
from diffcheck.oracle.verdict import Kind, Mismatch, Status
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.recipes import Recipe
from diffcheck.strategies.triggers import essential_triggers
from diffcheck.strategies.values import ORDINARY

from .check import Check
from .diagnose import diagnose
from .generate import Sharing, build_case, recipes
from .shrink import case_size, shrink
from .triage import Assessment, Triage, quietly
from .writeup import write_up

_MAX_FINDINGS = 3
_MAX_REPEATS = 5  # failures of a kind already reported; a fault that is everywhere needs no more cases
_REFUSALS_THAT_SETTLE_IT = 8
_REDRAWS, _KEEPS_LANDING = 8, 5  # of so many ordinary cases like a doubtful one, so many must be outside too
_TIGHT = "ordinary cases like this keep landing outside the allowance, so the usual margin of 4 allowances is not given"
_CONTEXT_LOST = "it destroyed the GPU context, so the case is not shrunk; isolating the function lets it shrink"
_OUT_OF_MEMORY = "the GPU ran out of memory ({}). Use fewer workers, or smaller sizes."


def share(dtype: str) -> int:
    """float32 gets most examples: it is what people run, and its allowance is tight."""
    return 3 if dtype == "float32" else 1


def examples_by_dtype(examples: int, dtypes: Sequence[str]) -> dict[str, int]:
    return {dtype: math.ceil(examples * share(dtype) / sum(map(share, dtypes))) for dtype in dtypes}


@dataclass(frozen=True)
class Budget:
    examples: int
    seed: int = 0
    signatures: int | None = None  # that a compiling subject may be asked for; None means one for every trigger
    gradients: bool = True
    start: int = 0  # triggers of the plan to pass over


@dataclass
class Reported:
    """The failures of one subject so far, so that checks in further dtypes don't report them again."""

    keys: set[tuple[Kind, str]] = field(default_factory=set)
    findings: int = 0
    repeats: int = 0

    def add(self, mismatches: Iterable[Mismatch]) -> None:
        self.keys |= {mismatch.key for mismatch in mismatches}
        self.findings += 1

    @property
    def has_all_findings(self) -> bool:
        return self.findings >= _MAX_FINDINGS

    @property
    def is_enough(self) -> bool:
        return self.has_all_findings or self.repeats >= _MAX_REPEATS


@dataclass(frozen=True)
class Attempt:
    case: Case
    triggers: tuple[str, ...]
    shrink: Callable[[Assessment], Assessment]
    drawn_with: Callable[[int], Case] | None = None  # for ordinary values: the same recipe with another seed


class Search(Protocol):
    """What differs between ops and optimizers."""

    @property
    def name(self) -> str: ...

    @property
    def subject(self) -> Subject: ...

    def attempts(self, dtype: str, budget: Budget) -> Iterator[Attempt]: ...

    def essential_triggers(self, dtype: str) -> set[str]: ...

    def assess(self, case: Case, *, reported: Collection[tuple[Kind, str]] = ()) -> Assessment: ...

    def write_up(self, assessment: Assessment, excuse: str | None = None) -> Finding: ...

    def diagnose(self, shrunk: Assessment, first_found: Assessment) -> tuple[str, ...]: ...


class OpSearch:
    def __init__(self, triage: Triage) -> None:
        self._triage, self.name, self.subject = triage, triage.op.name, triage.subject

    def attempts(self, dtype: str, budget: Budget) -> Iterator[Attempt]:
        op, sharing = self._triage.op, None
        if self.subject.compiles:
            small = (2 + len(op.domain.options)) * (1 + budget.examples // 100)
            small = small if budget.signatures is None else (budget.signatures + 1) // 2
            others = None if budget.signatures is None else budget.signatures - small
            sharing = Sharing(small, others, renewed_after=budget.examples * 3 // 2 + 10)
        seed, gradients = f"{budget.seed} {op.name} {dtype}", budget.gradients and self.subject.path != FORWARD
        for dealt in recipes(op.domain, FORMATS[dtype], seed, budget.examples, sharing, budget.start):

            def drawn_with(seed: int, recipe: Recipe = dealt.recipe) -> Case:
                return build_case(op, replace(recipe, seed=seed), gradients=gradients, layouts=self.subject.has_layouts)

            trigger, shrunk = dealt.recipe.trigger, partial(shrink, self._triage, dealt=dealt)
            is_ordinary = trigger.values.trigger == ORDINARY.trigger and trigger.mask is None
            yield Attempt(drawn_with(dealt.recipe.seed), trigger.names, shrunk, drawn_with if is_ordinary else None)

    def essential_triggers(self, dtype: str) -> set[str]:
        return {name for each in essential_triggers(self._triage.op.domain, FORMATS[dtype]) for name in each.names}

    def assess(self, case: Case, *, reported: Collection[tuple[Kind, str]] = ()) -> Assessment:
        return self._triage.assess(case, reported=reported)

    def write_up(self, assessment: Assessment, excuse: str | None = None) -> Finding:
        return write_up(self._triage, assessment, excuse)

    def diagnose(self, shrunk: Assessment, first_found: Assessment) -> tuple[str, ...]:
        return diagnose(self._triage, shrunk, first_found)


def as_search(searched: Triage | Search) -> Search:
    return OpSearch(searched) if isinstance(searched, Triage) else searched


def _borne_out(search: Search, attempt: Attempt, reported: Collection[tuple[Kind, str]]) -> Assessment | None:
    """A doubtful case as a failure, if most cases of its recipe land outside the allowance in the same result."""
    if attempt.drawn_with is None:
        return None
    found = search.assess(replace(attempt.case, tight=True), reported=reported)
    if any(each.key in reported for each in found.errors):
        return found
    outside = Counter(dict.fromkeys((each.key for each in found.errors), 0))
    for seed in range(_REDRAWS if outside else 0):
        again = search.assess(replace(attempt.drawn_with(seed), tight=True))
        outside.update(each.key for each in again.errors if each.key in outside)
        ((key, count),) = outside.most_common(1)
        if count >= _KEEPS_LANDING:
            found.errors.sort(key=lambda each: each.key != key)
            return found
        if count + _REDRAWS - 1 - seed < _KEEPS_LANDING:
            break
    return None


def lost_context_finding(search: Search, lost: ContextLost) -> Finding:
    verdict = crash(lost.error, Kind.CRASH)
    return replace(search.write_up(Assessment(lost.case, verdict)), diagnosis=(_CONTEXT_LOST,))


class _Exploration:
    def __init__(self, search: Search, check: Check, reported: Reported, on_finding: Callable[[Finding], None]) -> None:
        self._search, self._check, self._reported, self._on_finding = search, check, reported, on_finding
        self._compared, self._exercised = set[str](), set[str]()
        self.smallest: dict[str, Assessment] = {}
        self.refusal = ""
        # A framework's own op is there to be described, so its known cases count. A user's is there to be passed.
        self._is_users = search.subject.callee.origin is not None

    def run(self, budget: Budget) -> None:
        check = self._check
        for attempt in itertools.islice(self._search.attempts(check.dtype, budget), 4 * budget.examples + 40):
            assessment = self._search.assess(attempt.case, reported=self._reported.keys)
            if assessment.verdict.has_doubts and not assessment.errors:
                assessment = _borne_out(self._search, attempt, self._reported.keys) or assessment
            self._count(attempt, assessment)
            if check.counts[Status.UNSUPPORTED] == check.counts.total() >= _REFUSALS_THAT_SETTLE_IT:
                return
            keys = {mismatch.key for mismatch in assessment.errors}
            if keys & self._reported.keys:
                self._reported.repeats += 1
            elif keys:
                self._write_up(attempt, assessment)
            is_settled = check.cases >= budget.examples and (self._reported.keys or not self.why_inconclusive(budget))
            if self._reported.is_enough or is_settled:
                return

    def why_inconclusive(self, budget: Budget) -> str:
        counting = (Status.PASSED,) if self._is_users else (Status.PASSED, Status.KNOWN)
        if 2 * (count := sum(self._check.counts[each] for each in counting)) < budget.examples:
            others = ", ".join(f"{n} {status}" for status, n in self._check.counts.items() if status not in counting)
            verb = "passed" if self._check.cases > count else "could be judged"
            return f"only {count} cases {verb} ({others})"
        if unexercised := self._compared - self._exercised:
            return f"no case could tell {' or '.join(sorted(unexercised))} from all zeros"
        return "" if self._exercised else "there was no result to compare"

    def _count(self, attempt: Attempt, assessment: Assessment) -> None:
        verdict = assessment.verdict
        self._check.add(attempt.case, attempt.triggers, verdict)
        self.refusal = verdict.reason or self.refusal
        self._compared |= verdict.compared
        if verdict.status is Status.KNOWN:
            self._exercised |= set() if self._is_users else verdict.compared
        elif not verdict.has_doubts:
            self._exercised |= verdict.exercised
        for excuse, _ in assessment.excused:
            rivals = (self.smallest.get(excuse, assessment), assessment)
            self.smallest[excuse] = min(rivals, key=lambda each: case_size(each.case))

    def _write_up(self, attempt: Attempt, found: Assessment) -> None:
        shrunk = attempt.shrink(found)
        finding, diagnosis = self._search.write_up(shrunk), self._search.diagnose(shrunk, found)
        if shrunk.case.tight:
            diagnosis = (_TIGHT, *diagnosis)
        self._reported.add([*found.errors, *shrunk.errors])
        self.keep(replace(finding, diagnosis=diagnosis, picture=picture(found.errors[0])))

    def keep(self, finding: Finding) -> None:
        self._check.findings.append(finding)
        self._on_finding(finding)


def explore(
    searched: Triage | Search,
    dtype: str,
    budget: Budget,
    reported: Reported | None = None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> Check:
    """Judges cases until `budget.examples` are decided, or further ones would only repeat what was found."""
    search, reported = as_search(searched), reported or Reported()
    check = Check(search.name, search.subject.backend, dtype, search.subject.device, search.subject.path)
    exploration = _Exploration(search, check, reported, on_finding)
    with quietly():
        try:
            exploration.run(budget)
        except ContextLost as lost:
            check.counts[Status.FAILED] += 1
            exploration.keep(lost_context_finding(search, lost))
            reported.findings = _MAX_FINDINGS  # nothing more can run
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            check.is_out_of_memory = True
            check.inconclusive = _OUT_OF_MEMORY.format(str(error).strip().partition("\n")[0][:200])
        check.excused = {excuse: search.write_up(each, excuse) for excuse, each in exploration.smallest.items()}
    check.missed = sorted(search.essential_triggers(dtype) - set(check.triggers))
    if check.findings or check.inconclusive:
        return check
    if 2 * check.cases < min(budget.examples, check.counts[Status.UNSUPPORTED]):
        check.refusal = exploration.refusal
    elif not reported.keys:
        check.inconclusive = exploration.why_inconclusive(budget)
    return check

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
from diffcheck.frameworks.paths import FORWARD
from diffcheck.frameworks.subject import Subject
from diffcheck.oracle.verdict import JUDGED, Kind, Mismatch, Status
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.triggers import essential_triggers

from .diagnose import diagnose
from .generate import Sharing, build_case, recipes
from .shrink import case_size, shrink
from .triage import Assessment, Triage, quietly
from .writeup import write_up

_MAX_FINDINGS = 3
_MAX_REPEATS = 5  # failures of a kind already reported; a fault that is everywhere needs no more cases
_REFUSALS_THAT_SETTLE_IT = 8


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
class Check:
    """The record of one check."""

    name: str
    backend: str
    dtype: str
    device: str
    path: str
    counts: Counter[Status] = field(default_factory=Counter)
    triggers: Counter[str] = field(default_factory=Counter)  # judged cases, by what they aimed at
    missed: list[str] = field(default_factory=list)  # triggers that apply, but that no judged case had
    conventions: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)  # errors
    excused: dict[str, Finding] = field(default_factory=dict)  # the smallest case of each excuse
    closeness: float = 0.0  # the largest error over its allowance among the cases that passed or were undecided
    refusal: str = ""  # why the framework takes too few of the cases
    inconclusive: str = ""  # why it can't be called a pass, although nothing failed

    @property
    def cases(self) -> int:
        return sum(self.counts[status] for status in JUDGED)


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
            case = build_case(op, dealt.recipe, gradients=gradients, layouts=self.subject.has_layouts)
            yield Attempt(case, dealt.recipe.trigger.names, partial(shrink, self._triage, dealt=dealt))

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


def _why_inconclusive(check: Check, budget: Budget, unexercised: set[str]) -> str:
    if 2 * check.cases < budget.examples:
        others = ", ".join(f"{count} {status}" for status, count in check.counts.items() if status not in JUDGED)
        return f"only {check.cases} cases could be judged ({others})"
    return f"no case could tell {' or '.join(sorted(unexercised))} from all zeros" if unexercised else ""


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
    slots: set[str] = set()
    exercised: set[str] = set()
    smallest: dict[str, Assessment] = {}
    refusal = ""
    with quietly():
        for attempt in itertools.islice(search.attempts(dtype, budget), 4 * budget.examples + 40):
            assessment = search.assess(attempt.case, reported=reported.keys)
            verdict = assessment.verdict
            check.counts[verdict.status] += 1
            refusal = verdict.reason or refusal
            if check.counts[Status.UNSUPPORTED] == check.counts.total() >= _REFUSALS_THAT_SETTLE_IT:
                break
            slots |= verdict.compared
            exercised |= verdict.exercised
            check.conventions |= verdict.conventions
            check.triggers.update(attempt.triggers if verdict.status in JUDGED else ())
            check.closeness = max(check.closeness, 0 if verdict.mismatches else verdict.closeness)
            for excuse, _ in assessment.excused:
                smallest[excuse] = min(
                    smallest.get(excuse, assessment), assessment, key=lambda each: case_size(each.case)
                )
            keys = {mismatch.key for mismatch in assessment.errors}
            if keys & reported.keys:
                reported.repeats += 1
            elif keys:
                shrunk = attempt.shrink(assessment)
                reported.add([*assessment.errors, *shrunk.errors])
                check.findings.append(replace(search.write_up(shrunk), diagnosis=search.diagnose(shrunk, assessment)))
                on_finding(check.findings[-1])
            if reported.is_enough or (check.cases >= budget.examples and slots <= exercised):
                break
        check.excused = {excuse: search.write_up(assessment, excuse) for excuse, assessment in smallest.items()}
    check.missed = sorted(search.essential_triggers(dtype) - set(check.triggers))
    if 2 * check.cases < min(budget.examples, check.counts[Status.UNSUPPORTED]) and not check.findings:
        check.refusal = refusal
    elif not reported.keys:
        check.inconclusive = _why_inconclusive(check, budget, slots - exercised)
    return check

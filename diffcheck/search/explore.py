"""One check: an op on one subject in one dtype."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from diffcheck.findings.finding import Finding
from diffcheck.oracle.verdict import JUDGED, Kind, Mismatch, Status
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.triggers import essential_triggers

from .diagnose import diagnose
from .generate import Dealt, Sharing, build_case, recipes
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


@dataclass
class Check:
    """The record of one check."""

    name: str
    backend: str
    dtype: str
    device: str
    counts: Counter[Status] = field(default_factory=Counter)
    triggers: Counter[str] = field(default_factory=Counter)  # judged cases, by what they aimed at
    missed: list[str] = field(default_factory=list)  # triggers that apply, but that no judged case had
    conventions: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)  # errors
    excused: dict[str, Finding] = field(default_factory=dict)  # the smallest case of each excuse
    closeness: float = 0.0  # the largest error over its allowance among the cases that passed or were undecided
    refusal: str = ""  # why the framework takes none of the cases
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
    def is_enough(self) -> bool:
        return self.findings >= _MAX_FINDINGS or self.repeats >= _MAX_REPEATS


def _dealt(triage: Triage, dtype: str, budget: Budget) -> Iterator[Dealt]:
    domain, sharing = triage.op.domain, None
    if triage.subject.compiles:
        small = (2 + len(domain.options)) * (1 + budget.examples // 100)
        small = small if budget.signatures is None else (budget.signatures + 1) // 2
        others = None if budget.signatures is None else budget.signatures - small
        sharing = Sharing(small, others, renewed_after=budget.examples * 3 // 2 + 10)
    seed = f"{budget.seed} {triage.op.name} {dtype}"
    return itertools.islice(recipes(domain, FORMATS[dtype], seed, budget.examples, sharing), 4 * budget.examples + 40)


def _why_inconclusive(check: Check, budget: Budget, unexercised: set[str]) -> str:
    if 2 * check.cases < budget.examples:
        others = ", ".join(f"{count} {status}" for status, count in check.counts.items() if status not in JUDGED)
        return f"only {check.cases} cases could be judged ({others})"
    return f"no case could tell {' or '.join(sorted(unexercised))} from all zeros" if unexercised else ""


def explore(
    triage: Triage,
    dtype: str,
    budget: Budget,
    reported: Reported | None = None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> Check:
    """Judges cases until `budget.examples` are decided, or further ones would only repeat what was found."""
    subject, reported = triage.subject, reported or Reported()
    check = Check(triage.op.name, subject.backend, dtype, subject.device)
    slots: set[str] = set()
    exercised: set[str] = set()
    smallest: dict[str, Assessment] = {}
    with quietly():
        for dealt in _dealt(triage, dtype, budget):
            if reported.is_enough or (check.cases >= budget.examples and slots <= exercised):
                break
            case = build_case(triage.op, dealt.recipe, gradients=budget.gradients, layouts=subject.has_layouts)
            assessment = triage.assess(case, reported=reported.keys)
            verdict = assessment.verdict
            check.counts[verdict.status] += 1
            if check.counts[Status.UNSUPPORTED] == check.counts.total() >= _REFUSALS_THAT_SETTLE_IT:
                check.refusal = verdict.reason
                return check
            slots |= verdict.compared
            exercised |= verdict.exercised
            check.conventions |= verdict.conventions
            check.triggers.update(dealt.recipe.trigger.names if verdict.status in JUDGED else ())
            check.closeness = max(check.closeness, 0 if verdict.mismatches else verdict.closeness)
            for excuse, _ in assessment.excused:
                smallest[excuse] = min(
                    smallest.get(excuse, assessment), assessment, key=lambda each: case_size(each.case)
                )
            keys = {mismatch.key for mismatch in assessment.errors}
            if keys & reported.keys:
                reported.repeats += 1
            elif keys:
                shrunk = shrink(triage, assessment, dealt)
                reported.add([*assessment.errors, *shrunk.errors])
                check.findings.append(replace(write_up(triage, shrunk), diagnosis=diagnose(triage, shrunk, assessment)))
                on_finding(check.findings[-1])
        check.excused = {excuse: write_up(triage, assessment, excuse) for excuse, assessment in smallest.items()}
    essential = {name for trigger in essential_triggers(triage.op.domain, FORMATS[dtype]) for name in trigger.names}
    check.missed = sorted(essential - set(check.triggers))
    if not reported.keys:
        check.inconclusive = _why_inconclusive(check, budget, slots - exercised)
    return check

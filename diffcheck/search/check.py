"""The record of one check: an op or an optimizer, on one subject, in one dtype."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.verdict import JUDGED, Status, Verdict
from diffcheck.findings.finding import Finding
from diffcheck.findings.wording import title
from diffcheck.native.quick import greatest
from diffcheck.strategies.formats import Array, is_float

from .accuracy.resolution import Accuracy

_LARGEST_PLOTTED = 2**20  # elements; beyond that, finding the largest would cost time and memory


@dataclass
class Check:
    name: str
    backend: str
    dtype: str
    device: str
    path: str
    counts: Counter[Status] = field(default_factory=Counter)
    triggers: Counter[str] = field(default_factory=Counter)  # judged cases, by what they aimed at
    unjudged: Counter[str] = field(default_factory=Counter)  # likewise those undecided or out of range
    further: int = 0  # rarer cases that were judged after the examples, and that `counts` leaves out
    cut_short: list[str] = field(default_factory=list)  # the parts for which the time ran out
    missed: list[str] = field(default_factory=list)  # triggers that apply, but that no judged case had
    conventions: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)  # errors
    excused: dict[str, Finding] = field(default_factory=dict)  # the smallest case of each excuse
    closeness: float = 0.0  # the largest error over its allowance among the cases that passed or were undecided
    # By the decade of the largest input: the relative error that came closest to its allowance, and that allowance.
    errors: dict[int, tuple[float, float]] = field(default_factory=dict)
    # Likewise the first failure. A NaN or a broken invariant has no such error.
    failures: dict[int, str] = field(default_factory=dict)
    accuracy: list[Accuracy] = field(default_factory=list)
    unmeasured: list[str] = field(default_factory=list)  # what the accuracy test had to leave out
    untold: list[str] = field(default_factory=list)  # results that no case could tell from all zeros
    refusals: Counter[str] = field(default_factory=Counter)  # unsupported cases, by the reason
    refusal: str = ""  # why the framework takes too few of the cases
    inconclusive: str = ""  # why it can't be called a pass, although nothing failed
    is_out_of_memory: bool = False

    @property
    def cases(self) -> int:
        return sum(self.counts[status] for status in JUDGED)

    def add(self, case: Case, triggers: Iterable[str], verdict: Verdict, *, is_further: bool = False) -> None:
        if is_further and verdict.status is not Status.FAILED:
            self.further += verdict.status in JUDGED
        else:
            self.counts[verdict.status] += 1
        self.conventions |= verdict.conventions
        self.closeness = max(self.closeness, 0 if verdict.mismatches else verdict.closeness)
        if verdict.status is Status.UNSUPPORTED:
            self.refusals[verdict.reason] += 1
        else:
            (self.triggers if verdict.status in JUDGED else self.unjudged).update(triggers)
        if verdict.mismatches:
            self.failures.setdefault(math.floor(math.log10(_magnitude(case) or 1)), title(verdict.mismatches[0]))
        # Where an element cancels, an error relative to it says nothing.
        error, allowed = verdict.worst or (0, 0)
        if 1e-300 < error < 1e300 and 1e-300 < allowed < 1 and (size := _magnitude(case)):
            decade = math.floor(math.log10(size))
            rivals = (self.errors.get(decade, (error, allowed)), (error, allowed))
            self.errors[decade] = max(rivals, key=lambda pair: pair[0] / pair[1])

    def absorb(self, later: "Check") -> None:
        """Another round of the same check, with a fresh seed."""
        for name in ("counts", "triggers", "unjudged", "refusals", "findings", "further"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.excused = later.excused | self.excused
        self.conventions |= later.conventions
        self.missed = [name for name in self.missed if name not in later.triggers]
        if self.cut_short:
            self.accuracy, self.inconclusive = self.accuracy or later.accuracy, self.inconclusive and later.inconclusive
            self.cut_short = [part for part in self.cut_short if part in later.cut_short]


def _magnitude(case: Case) -> float:
    arrays = (case.inputs[name] for name in case.differentiable or case.inputs if is_float(case.inputs[name]))
    sizes = (np.abs(each, dtype=np.float64) for each in arrays if each.size <= _LARGEST_PLOTTED)
    return max(map(_largest_finite, sizes), default=0.0)


def _largest_finite(sizes: Array) -> float:
    return top if (top := greatest(sizes)) < math.inf else greatest(sizes[sizes < math.inf])

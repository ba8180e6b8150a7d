"""What the oracles of ops and optimizers share. Each tells new failures from those that have an excuse."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, TypeVar

from diffcheck.core.case import Case
from diffcheck.core.verdict import Assessment, Key, Status, Verdict
from diffcheck.findings.finding import Finding
from diffcheck.native.precision import STRICT, Precision
from diffcheck.ops.declaration import Op
from diffcheck.optim.declaration import Optimizer
from diffcheck.oracle.judge import Repeats
from diffcheck.oracle.measurement import Measurement
from diffcheck.running.subject import Subject
from diffcheck.strategies.formats import FORMATS

from .accuracy.verdict import judged_alone
from .pool import Evidence
from .quiet import quietly as quietly

Declared = TypeVar("Declared", Op, Optimizer)


@dataclass(frozen=True)
class Triage(ABC, Generic[Declared]):
    """An `Oracle`."""

    declared: Declared
    subject: Subject
    precision: Precision = STRICT
    strict: bool = False
    dtypes: Sequence[str] = tuple(FORMATS)
    require: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def name(self) -> str:
        return self.declared.name

    @cached_property
    def _repeats(self) -> Repeats:
        return Repeats(is_always=self.subject.device != "cpu")

    def assess(self, case: Case, *, quick: bool = False, reported: Collection[Key] = ()) -> Assessment:
        if case.focus is not None and (measured := self.measure(case)) is not None and not measured.is_irregular:
            return judged_alone(measured, self.require)
        return self._by_elements(replace(case, focus=None) if case.focus else case, quick=quick, reported=reported)

    def screen(self, case: Case) -> Assessment:
        return self.assess(case)

    @abstractmethod
    def _by_elements(self, case: Case, *, quick: bool, reported: Collection[Key]) -> Assessment: ...

    @abstractmethod
    def measure(self, case: Case) -> Measurement | None: ...

    @abstractmethod
    def explain(self, shrunk: Assessment, first_found: Assessment) -> Iterator[str]: ...

    def pool(self) -> Evidence:
        return Evidence(self)

    def write_up(self, assessment: Assessment, excuse: str | None = None) -> Finding:
        mismatches = [each for name, each in assessment.excused if name == excuse] if excuse else assessment.errors
        return Finding(
            self.declared,
            self.subject,
            assessment.case,
            tuple(mismatches),
            self.precision,
            excuse,
            require=self.require,
        )


def wants_more_samples(verdict: Verdict, reported: Collection[Key]) -> bool:
    is_new = bool(verdict.mismatches) and not any(each.key in reported for each in verdict.mismatches)
    return is_new or (verdict.status is Status.UNDECIDED and verdict.has_doubts)

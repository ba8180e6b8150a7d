"""A known deviation: one cause of error in a framework, and a model of it that the subject must still match."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from diffcheck.case import Case, is_gradient
from diffcheck.native.precision import Precision
from diffcheck.ops.declaration import Op, Reference
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.verdict import Kind, Mismatch
from diffcheck.strategies.formats import FORMATS, Array

OUTPUTS, GRADIENTS = "outputs", "gradients"
HALVES = ("bfloat16", "float16")


@dataclass(frozen=True)
class Deviation:
    name: str
    cause: str
    backend: str
    ops: Mapping[str, Reference | None]  # each op's faulty algorithm; None where only the arithmetic is at fault
    seen: str  # versions and devices
    covers: tuple[str, ...] = (OUTPUTS, GRADIENTS)  # those words, or single slots
    dtypes: tuple[str, ...] = tuple(FORMATS)
    arithmetic: Mapping[str, Any] = field(default_factory=dict)  # fields of `Precision`
    when: Callable[[Case], bool] = lambda case: True

    @property
    def fixture(self) -> Path:
        return Path(__file__).with_name("known") / f"{self.name}.json"

    def _covers(self, op: Op, mismatch: Mismatch) -> bool:
        slots = next((each.slots for each in op.invariants if each.says == mismatch.slot), (mismatch.slot,))
        return any(
            slot in self.covers or (GRADIENTS if is_gradient(slot) else OUTPUTS) in self.covers for slot in slots
        )

    def unexplained(
        self,
        op: Op,
        case: Case,
        mismatch: Mismatch,
        results: Mapping[str, Array | None],
        precision: Precision,
        samples: int,
    ) -> Array | np.bool_:
        """The elements of a mismatch's slot that are wrong even by the standard of the faulty algorithm."""
        if case.dtype not in self.dtypes or not self._covers(op, mismatch) or not self.when(case):
            return np.True_
        model = replace(op, reference=self.ops[op.name] or op.reference)
        expectation = Expectation(model, case, replace(precision, **self.arithmetic), samples)
        for left in expectation.compare(results, only={mismatch.slot}).mismatches:
            return left.failing if left.kind in (Kind.VALUE, Kind.INVARIANT) and left.failing is not None else np.True_
        return np.False_

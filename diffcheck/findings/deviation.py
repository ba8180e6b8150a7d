"""A known deviation: one cause of error in a framework, and a model of it that the subject must still match."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffcheck.case import Case, is_gradient
from diffcheck.native.precision import Precision
from diffcheck.ops.declaration import Op, Reference
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.verdict import Mismatch
from diffcheck.strategies.formats import FORMATS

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
    is_customary: bool = False  # both frameworks do it, so it is only a warning in a user's NumPy or CuPy kernel too

    @property
    def fixture(self) -> Path:
        return Path(__file__).with_name("known") / f"{self.name}.json"

    def covers_mismatch(self, op: Op, case: Case, mismatch: Mismatch) -> bool:
        slots = next((each.slots for each in op.invariants if each.says == mismatch.slot), (mismatch.slot,))
        kinds = {GRADIENTS if is_gradient(slot) else OUTPUTS for slot in slots}
        return case.dtype in self.dtypes and not {*slots, *kinds}.isdisjoint(self.covers) and self.when(case)

    def expectation(self, op: Op, case: Case, precision: Precision) -> Expectation:
        """What the faulty algorithm, soundly implemented, makes of the case."""
        model = replace(op, reference=self.ops[op.name] or op.reference)
        return Expectation(model, case, replace(precision, **self.arithmetic))

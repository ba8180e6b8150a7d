"""A known deviation: one cause of error in a framework, and a model of it that the subject must still match."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffcheck.case import Case, is_gradient
from diffcheck.native.precision import Precision
from diffcheck.ops.declaration import Op, Reference
from diffcheck.optim.declaration import Variant
from diffcheck.optim.trajectory import Trajectory
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.steps import Model
from diffcheck.oracle.verdict import Kind, Mismatch
from diffcheck.strategies.formats import FORMATS

OUTPUTS, GRADIENTS = "outputs", "gradients"
HALVES = ("bfloat16", "float16")


@dataclass(frozen=True)
class Known:
    name: str
    cause: str
    backend: str
    ops: Collection[str]
    seen: str  # versions and devices

    @property
    def fixture(self) -> Path:
        return Path(__file__).with_name("known") / f"{self.name}.json"


@dataclass(frozen=True)
class Deviation(Known):
    ops: Mapping[str, Reference | None]  # each op's faulty algorithm; None where only the arithmetic is at fault
    covers: tuple[str, ...] = (OUTPUTS, GRADIENTS)  # those words, or single slots
    dtypes: tuple[str, ...] = tuple(FORMATS)
    arithmetic: Mapping[str, Any] = field(default_factory=dict)  # fields of `Precision`
    when: Callable[[Case], bool] = lambda case: True
    is_customary: bool = False  # both frameworks do it, so it is only a warning in a user's NumPy or CuPy kernel too

    def covers_mismatch(self, op: Op, case: Case, mismatch: Mismatch) -> bool:
        slots = next((each.slots for each in op.invariants if each.says == mismatch.slot), (mismatch.slot,))
        kinds = {GRADIENTS if is_gradient(slot) else OUTPUTS for slot in slots}
        return case.dtype in self.dtypes and not {*slots, *kinds}.isdisjoint(self.covers) and self.when(case)

    def expectation(self, op: Op, case: Case, precision: Precision) -> Expectation:
        """What the faulty algorithm, soundly implemented, makes of the case."""
        model = replace(op, reference=self.ops[op.name] or op.reference)
        return Expectation(model, case, replace(precision, **self.arithmetic))


@dataclass(frozen=True, kw_only=True)
class StepDeviation(Known):
    """An optimizer's. Its `ops` are optimizers."""

    dtypes: tuple[str, ...] = tuple(FORMATS)
    when: Callable[[Trajectory], bool] = lambda run: True
    algorithm: Variant | None = None
    arithmetic: Mapping[str, Any] = field(default_factory=dict)
    scalars: str | None = None  # the format in which bias corrections and the like are computed
    # Where nothing can be modelled, such as a crash: the failures that it excuses wherever `when` holds.
    excuses: Callable[[Mismatch], bool] | None = None
    is_customary: bool = False  # sound optimizers of both frameworks do it, so it is a warning in any user's

    def applies(self, run: Trajectory) -> bool:
        return run.dtype in self.dtypes and self.when(run)

    def model(self, sound: Model) -> Model:
        optimizer = self.algorithm.apply(sound.optimizer) if self.algorithm else sound.optimizer
        return Model(optimizer, replace(sound.precision, **self.arithmetic), self.scalars or sound.scalars)


def is_numeric(mismatch: Mismatch) -> bool:
    return mismatch.kind in (Kind.VALUE, Kind.NON_FINITE)

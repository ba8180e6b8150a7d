"""A known deviation: one cause of error in a framework, and a model of it that the subject must still match."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from diffcheck.case import TANGENT, Case, is_gradient, is_tangent
from diffcheck.frameworks.paths import PATH_NAMES
from diffcheck.frameworks.subject import Subject
from diffcheck.native.precision import Precision
from diffcheck.ops.declaration import Op, Reference
from diffcheck.optim.declaration import Variant
from diffcheck.optim.trajectory import Trajectory
from diffcheck.oracle.steps import Model
from diffcheck.oracle.verdict import Kind, Mismatch
from diffcheck.strategies.formats import FORMATS

OUTPUTS, GRADIENTS = "outputs", "gradients"
TORCH_SEEN, JAX_SEEN = "torch 2.13.0, cpu", "jax 0.10.2, cpu"
HALVES, FLOAT16 = ("bfloat16", "float16"), ("float16",)
CONVOLUTIONS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
NARROW_RANGE, NARROW_SUMS = {"narrow_range": True}, {"running_sums": True}


class Harm(StrEnum):
    """The classes of deviation, the most serious first."""

    WRONG = "wrong result"  # on inputs of ordinary size
    RANGE = "range loss"  # an intermediate overflows or underflows, although the answer fits
    PRECISION = "precision loss"  # digits are lost that the input doesn't account for
    CONVENTION = "convention"  # documented, or a choice where there is no one right value


@dataclass(frozen=True)
class Known:
    name: str
    cause: str
    backend: str
    ops: Collection[str]
    seen: str  # versions and devices
    _: KW_ONLY
    harm: Harm
    paths: tuple[str, ...] = PATH_NAMES
    # Where nothing can be modelled, such as a crash: the failures of the framework's own op that it excuses wherever
    # `when` holds. A user's function must be seen to fail as that op does.
    excuses: Callable[[Mismatch], bool] | None = None

    @property
    def fixture(self) -> Path:
        return Path(__file__).with_name("known") / f"{self.name}.json"


@dataclass(frozen=True)
class Deviation(Known):
    ops: Mapping[str, Reference | None]  # each op's faulty algorithm; None where only the arithmetic is at fault
    covers: tuple[str, ...] = (
        OUTPUTS,
        GRADIENTS,
    )  # those words, or single slots; "index_add: outputs" for one op alone
    dtypes: tuple[str, ...] = tuple(FORMATS)
    arithmetic: Mapping[str, Any] = field(default_factory=dict)  # fields of `Precision`
    when: Callable[[Case], bool] = lambda case: True
    is_customary: bool = False  # both frameworks do it, so it is only a warning in a user's NumPy or CuPy kernel too
    where: Callable[[Subject, Case], bool] = lambda subject, case: True  # the processors and kernels that have it
    is_arbitrary: bool = False  # the wrong values differ from run to run
    is_fatal: bool = False  # it can kill the process, which no excuse could undo

    def applies(self, op: Op, subject: Subject, case: Case, slot: str) -> bool:
        """Whether it can affect this result, or this invariant."""
        slots = next((each.slots for each in op.invariants if each.says == slot), (slot,))
        slots = tuple(each.removeprefix(TANGENT) for each in slots)
        names = {*slots, *(GRADIENTS if is_gradient(each) else OUTPUTS for each in slots)}
        if is_tangent(slot):  # the same rule gives an output's tangent
            names.add(GRADIENTS)
        names |= {f"{op.name}: {name}" for name in names}
        return not names.isdisjoint(self.covers) and self._arises(subject, case)

    def _arises(self, subject: Subject, case: Case) -> bool:
        return (
            subject.path in self.paths and case.dtype in self.dtypes and self.when(case) and self.where(subject, case)
        )

    def could_kill(self, subject: Subject, case: Case) -> bool:
        """A user's function counts too, since it may well call the framework's op."""
        return self.is_fatal and subject.backend == self.backend and self._arises(subject, case)

    def has_model(self, op: Op) -> bool:
        return self.ops[op.name] is not None or bool(self.arithmetic)

    def model(self, op: Op, precision: Precision) -> tuple[Op, Precision]:
        """The faulty algorithm, and the arithmetic in which it runs."""
        return replace(op, reference=self.ops[op.name] or op.reference), replace(precision, **self.arithmetic)


@dataclass(frozen=True, kw_only=True)
class StepDeviation(Known):
    """An optimizer's. Its `ops` are optimizers."""

    dtypes: tuple[str, ...] = tuple(FORMATS)
    when: Callable[[Trajectory], bool] = lambda run: True
    algorithm: Variant | None = None
    guarded: Variant | None = None  # the same with the usual guard: it shows the error that the other's NaN hides
    arithmetic: Mapping[str, Any] = field(default_factory=dict)
    scalars: str | None = None  # the format in which bias corrections and the like are computed
    is_customary: bool = False  # sound optimizers of both frameworks do it, so it is a warning in any user's

    def applies(self, run: Trajectory) -> bool:
        return run.dtype in self.dtypes and self.when(run)

    def model(self, sound: Model) -> Model:
        optimizer = self.algorithm.apply(sound.optimizer) if self.algorithm else sound.optimizer
        return Model(optimizer, replace(sound.precision, **self.arithmetic), self.scalars or sound.scalars)


def is_numeric(mismatch: Mismatch) -> bool:
    return mismatch.kind in (Kind.VALUE, Kind.NON_FINITE, Kind.INVARIANT)


def is_wrong_tangent(mismatch: Mismatch) -> bool:
    return is_numeric(mismatch) and is_tangent(mismatch.slot)


def is_nan_tangent(mismatch: Mismatch) -> bool:
    return is_nan(mismatch) and is_tangent(mismatch.slot)


def is_nan(mismatch: Mismatch) -> bool:
    return mismatch.kind is Kind.VALUE and math.isnan(mismatch.got)

"""A known deviation: one cause of error in a framework, and a model of it that the subject must still match."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from diffcheck.core.case import Case
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.native.precision import Precision
from diffcheck.ops.declaration import Op, Reference
from diffcheck.optim.declaration import Variant
from diffcheck.optim.trajectory import Trajectory
from diffcheck.oracle.accuracy import EXCESS, Shortfall
from diffcheck.oracle.steps import Model
from diffcheck.running.registry import backends, find_backend
from diffcheck.running.subject import Subject
from diffcheck.strategies.formats import FORMATS

OUTPUTS, GRADIENTS = Role.OUTPUT, Role.GRADIENT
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
    ops: Collection[str]  # or optimizers
    _: KW_ONLY
    harm: Harm
    backend: str = ""
    seen: str = ""  # versions and devices
    paths: tuple[str, ...] | None = None  # None means all
    dtypes: tuple[str, ...] = tuple(FORMATS)
    arithmetic: Mapping[str, Any] = field(default_factory=dict)  # fields of `Precision`
    is_customary: bool = False  # sound code in every framework does it, so it may excuse a user's in another one too
    # Where nothing can be modelled, such as a crash: the failures of the framework's own op that it excuses wherever
    # `when` holds. A user's function must be seen to fail as that op does.
    excuses: Callable[[Mismatch], bool] | None = None

    @property
    def fixture(self) -> Path:
        return Path(inspect.getfile(type(find_backend(self.backend)))).with_name("known") / f"{self.name}.json"

    @property
    def custom(self) -> str:
        """Its name without the framework's, for where it excuses code of another framework."""
        return self.name.partition("-")[2]

    def is_on(self, path: str) -> bool:
        return self.paths is None or path in self.paths


@dataclass(frozen=True)
class Deviation(Known):
    ops: Mapping[str, Reference | None]  # each op's faulty algorithm; None where only the arithmetic is at fault
    covers: tuple[Role | Slot | tuple[str, Role], ...] = (OUTPUTS, GRADIENTS)  # a pair is for the op that it names
    when: Callable[[Case], bool] = lambda case: True
    where: Callable[[Subject, Case], bool] = lambda subject, case: True  # the processors and kernels that have it
    is_arbitrary: bool = False  # the wrong values differ from run to run
    is_fatal: bool = False  # it can kill the process. So far only convolutions can.

    def applies(self, op: Op, subject: Subject, case: Case, slot: Slot) -> bool:
        """Whether it can affect this result, or this invariant."""
        parts = [each._replace(is_tangent=False) for each in op.parts_of(slot)]
        roles = {GRADIENTS if each.is_gradient else OUTPUTS for each in parts}
        if slot.is_tangent:  # the same rule gives an output's tangent
            roles.add(GRADIENTS)
        is_covered = not {*parts, *roles, *((op.name, role) for role in roles)}.isdisjoint(self.covers)
        return is_covered and self._arises(subject, case)

    def _arises(self, subject: Subject, case: Case) -> bool:
        return (
            self.is_on(subject.route.name)
            and case.dtype in self.dtypes
            and self.when(case)
            and self.where(subject, case)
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
    when: Callable[[Trajectory], bool] = lambda run: True
    algorithm: Variant | None = None
    guarded: Variant | None = None  # the same with the usual guard: it shows the error that the other's NaN hides
    scalars: str | None = None  # the format in which bias corrections and the like are computed

    def applies(self, run: Trajectory) -> bool:
        return run.dtype in self.dtypes and self.when(run)

    def model(self, sound: Model) -> Model:
        optimizer = self.algorithm.apply(sound.optimizer) if self.algorithm else sound.optimizer
        return Model(optimizer, replace(sound.precision, **self.arithmetic), self.scalars or sound.scalars)


D = TypeVar("D", bound=Known)


def of_backend(backend: str, seen: str, deviations: Iterable[Known]) -> list[Known]:
    """`seen` is for those that don't say otherwise."""
    return [replace(each, backend=backend, seen=each.seen or seen) for each in deviations]


def all_deviations() -> list[Known]:
    return [each for backend in backends().values() for each in backend.deviations()]


def deviations_for(kind: type[D], name: str, backend: str, *, borrows: bool = False) -> list[D]:
    """Of an op or an optimizer. With `borrows`, the customary ones of other backends too."""
    known = (each for each in all_deviations() if name in each.ops)
    return [
        each
        for each in known
        if isinstance(each, kind) and (each.backend == backend or (borrows and each.is_customary))
    ]


def is_numeric(mismatch: Mismatch) -> bool:
    return mismatch.kind in (Kind.VALUE, Kind.NON_FINITE, Kind.INVARIANT, Kind.ACCURACY)


def is_noisy(mismatch: Mismatch) -> bool:
    """The accuracy test finds too much rounding in it, but no bias."""
    return isinstance(mismatch, Shortfall) and mismatch.focus.statistic == EXCESS


def is_wrong_tangent(mismatch: Mismatch) -> bool:
    return is_numeric(mismatch) and mismatch.slot.is_tangent


def is_nan_tangent(mismatch: Mismatch) -> bool:
    return is_nan(mismatch) and mismatch.slot.is_tangent


def is_nan(mismatch: Mismatch) -> bool:
    return mismatch.kind is Kind.VALUE and math.isnan(mismatch.got)

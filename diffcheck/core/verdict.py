"""What the oracle says of one case."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeAlias

import numpy as np

from diffcheck.errors import UsageError, require_known
from diffcheck.strategies.formats import Array
from diffcheck.strategies.realistic import ROUNDED_ONCE

from .case import Case
from .pattern import Calling
from .slot import Slot


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    KNOWN = "known"  # it failed, but each failing element has an excuse
    UNDECIDED = "undecided"
    OUT_OF_RANGE = "out of range"
    UNSUPPORTED = "unsupported"


IMPRECISE, SAVED_LOGSUMEXP = "imprecise", "saved logsumexp"
KEEPS_NAN, BACKWARD_TWICE, FRESH_OUTPUTS = str(Calling.POISONED), str(Calling.TWICE), "fresh-outputs"
# Sound kernels may lack these, so it takes `require=` to make that an error.
PROPERTIES = (ROUNDED_ONCE, KEEPS_NAN, BACKWARD_TWICE, FRESH_OUTPUTS)
JUDGED = (Status.PASSED, Status.FAILED, Status.KNOWN)
_CLEARLY = 4.0  # times what is allowed
_WORST_FIRST = (Status.FAILED, Status.KNOWN, Status.OUT_OF_RANGE, Status.UNDECIDED, Status.PASSED)


class Kind(StrEnum):
    VALUE = "value"
    NON_FINITE = "non-finite"  # an optimizer's; it is reported and shrunk apart from a value that is merely off
    INVARIANT = "invariant"
    ACCURACY = "accuracy"  # no one element is wrong, but the result as a whole is worse than a sound one
    SLOPE = "slope"  # a gradient that finite differences contradict
    SHAPE = "shape"
    DTYPE = "dtype"
    MISSING = "missing"
    CRASH = "crash"
    SIDE_EFFECT = "side effect"
    UNREPEATABLE = "unrepeatable"
    SWALLOWED = "swallowed"  # a NaN or an Inf that came in
    SHARED = "shared memory"


Key: TypeAlias = tuple[Kind, Slot]  # failures with the same one are reported once


@dataclass(frozen=True, eq=False)
class Mismatch:
    kind: Kind
    slot: Slot
    detail: str = ""  # for the kinds that have no worst element
    index: tuple[int, ...] = ()
    got: float = math.nan
    expected: float = math.nan
    allowed: float = math.nan  # the error beyond which it is a failure
    failing: Array = field(default_factory=lambda: np.asarray(True))  # every element that is beyond it
    ratios: Array | None = field(default=None, kw_only=True)  # each element's error over its allowance
    is_settled: bool = field(default=False, kw_only=True)  # in a large case: further samples would not excuse it

    @property
    def key(self) -> Key:
        return self.kind, self.slot

    @property
    def excess(self) -> float:
        """The error over what is allowed."""
        error = abs(self.got - self.expected)
        return error / self.allowed if math.isfinite(error) and self.allowed > 0 else math.inf

    def is_as_clear_as(self, original: "Mismatch") -> bool:
        """Whether shrinking may move on from that failure to this one."""
        return self.excess >= min(_CLEARLY, original.excess)


@dataclass
class Verdict:
    status: Status
    mismatches: list[Mismatch] = field(default_factory=list)
    excused: list[tuple[str, Mismatch]] = field(default_factory=list)  # each with the name of its excuse
    closeness: float = 0.0  # the largest error over its allowance, among the elements that have no excuse
    has_doubts: bool = False  # an element is outside its allowance, but not by enough to fail
    has_evidence: bool = False  # some element could be compared at all
    worst: tuple[float, float] | None = None  # that error and its allowance, relative to the right value
    samples: int = 0  # of simulated rounding that it took
    compared: set[Slot] = field(default_factory=set)  # the outputs and gradients
    exercised: set[Slot] = field(default_factory=set)  # slots with a right element where 0 would have failed
    conventions: set[str] = field(default_factory=set)  # which subgradient was chosen at a kink
    reason: str = ""  # why it is unsupported

    def settle(self) -> None:
        """Failures decide the status, and then excuses. A case that is merely imprecise has been judged, and passes."""
        if self.mismatches:
            self.status = Status.FAILED
        elif any(excuse not in (IMPRECISE, SAVED_LOGSUMEXP, *PROPERTIES) for excuse, _ in self.excused):
            self.status = Status.KNOWN

    def excuse(self, excuse_of: Callable[[Mismatch], str | None]) -> None:
        """Sets aside the mismatches that have an excuse as a whole."""
        named = [(excuse_of(each), each) for each in self.mismatches]
        self.mismatches = [each for excuse, each in named if excuse is None]
        self.excused += [(excuse, each) for excuse, each in named if excuse is not None]
        self.settle()

    def keep_to_the_settled(self) -> None:
        """Further samples might excuse the other wrong values. So those count as neither wrong nor right."""
        kept = [each for each in self.mismatches if each.is_settled or each.kind not in (Kind.VALUE, Kind.INVARIANT)]
        if len(kept) < len(self.mismatches):
            self.mismatches, self.compared = kept, {each.slot for each in kept}

    def absorb(self, other: "Verdict") -> None:
        """Adds what was found in another part of the same case, but for its mismatches."""
        self.status = min(self.status, other.status, key=_WORST_FIRST.index)
        self.closeness, self.samples = max(self.closeness, other.closeness), max(self.samples, other.samples)
        self.has_doubts |= other.has_doubts
        self.has_evidence |= other.has_evidence


@dataclass
class Assessment:
    case: Case
    verdict: Verdict

    @property
    def errors(self) -> list[Mismatch]:
        return self.verdict.mismatches

    @property
    def excused(self) -> list[tuple[str, Mismatch]]:
        return self.verdict.excused

    def led_by(self, key: Key) -> "Assessment":
        """The first error is the one that is shrunk and reported."""
        self.errors.sort(key=lambda each: each.key != key)
        return self


def required(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({require_known("property", name, PROPERTIES) for name in names}))


def required_of_any(names: Iterable[str]) -> tuple[str, ...]:
    """For an optimizer, or a framework's own op."""
    if others := [name for name in required(names) if name != ROUNDED_ONCE]:
        raise UsageError(f"{others[0]} is a property of your own ops. Here only {ROUNDED_ONCE} can be required.")
    return required(names)


def note_once(notes: list[str], text: str) -> None:
    """Notes tell the user what had to be done differently."""
    if text not in notes:
        notes.append(text)

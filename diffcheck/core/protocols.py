"""The two halves of a search. A source makes cases, and an oracle judges what a backend's subject makes of them."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from diffcheck.strategies.realistic import BASELINES

from .case import Case
from .slot import Slot
from .verdict import Assessment, Key

if TYPE_CHECKING:
    from diffcheck.findings.finding import Finding
    from diffcheck.oracle.measurement import Measurement
    from diffcheck.running.subject import Subject
    from diffcheck.search.probe import Probe


@dataclass(frozen=True)
class Budget:
    examples: int
    seed: int = 0
    signatures: int | None = None  # that a compiling subject may be asked for; None means one for every trigger
    start: int = 0  # triggers of the plan to pass over
    measures: bool = True  # whether the accuracy test follows the search
    other_sizes: int | None = None  # that it tries beside the usual ones; None means all
    reach: float = 0.0  # how much is spent on the rarer cases; 1 is the usual amount for a user's function
    steers: bool = False  # whether cases that come close to failing are varied
    deadline: float = math.inf  # by `time.monotonic`
    shrinking_ends: float = math.inf  # likewise


@dataclass(frozen=True)
class Draw:
    case: Case
    triggers: tuple[str, ...]  # the classes of case that it aims at
    reseeded: Callable[[int], Case] | None = None  # for ordinary values: the same recipe with another seed
    shrink_recipe: Callable[["Probe"], None] | None = None  # a first, coarse way to a smaller failure
    listener: Callable[[Assessment], None] | None = None  # for a source that steers by verdicts


class Reach(NamedTuple):
    """The rarer cases, which follow the examples: special sizes, options and ways of calling."""

    draws: Iterator[Draw] = iter(())
    aims: Collection[str] = ()  # the triggers that it is to reach


@dataclass(frozen=True)
class Series:
    """Realistic cases for the accuracy test. They differ only in their random numbers."""

    name: str
    case: Callable[[int], Case] | None  # by its number; None where even one is too large
    baselines: tuple[str, ...] = BASELINES  # that they are held to
    long: str = ""  # the dimension that is long, in the user's words
    shortened: Callable[[Case], Case | None] = lambda case: None  # with a small part of that dimension
    shows_resolution: bool = False
    is_spare: bool = False  # it is beyond the budget, unless a result is too coarse without it
    is_costly: bool = False  # each case is, so there are as few as possible


class Source(Protocol):
    """Draws and shrinks cases: the calls of an op, or the trajectories of an optimizer."""

    def draws(self, dtype: str, budget: Budget) -> Iterator[Draw]:
        """Without end, unless the user has given all cases."""

    def reach(self, dtype: str, budget: Budget) -> Reach: ...

    def series(self, dtype: str, budget: Budget) -> Iterator[Series]: ...

    def essential_triggers(self, dtype: str) -> set[str]: ...

    def cost(self, case: Case) -> float:
        """Of judging it, in judgements of a small case. Infinite if shrinking should not try."""

    def simplify(self, probe: "Probe") -> None:
        """Offers the probe simpler cases than the failing one that it holds."""

    def conditions(self, probe: "Probe") -> Iterator[str]:
        """What the probe's minimal failure depends on, in words."""

    def validated(self, case: Case) -> Case:
        """A stored case, completed. Raises ValueError if it is no valid call."""

    def admitted(self, case: Case) -> Case | None:
        """Likewise, but None if it lies outside the user's limits."""


class Pool(Protocol):
    """The evidence of all the cases of one check."""

    def add(self, draw: Draw, assessment: Assessment, reported: Collection[Key]) -> Assessment:
        """Returns a failure where many cases together show one. That is shrunk like any other."""

    def confirm(self, slots: Collection[Slot]) -> None:
        """The accuracy test has put these results to the test."""

    @property
    def untold(self) -> list[str]:
        """The results that no case could tell from all zeros."""

    def gap(self, budget: Budget) -> str:
        """Why the cases so far don't make a pass, if they don't."""


class Oracle(Protocol):
    """Runs a subject, and holds it to the truth."""

    @property
    def name(self) -> str: ...

    @property
    def subject(self) -> "Subject": ...

    @property
    def dtypes(self) -> Collection[str]:
        """That the subject takes."""

    @property
    def require(self) -> Collection[str]:
        """The properties whose absence is an error, and no mere warning."""

    def measure(self, case: Case) -> "Measurement | None":
        """None if the subject's results can't be set beside a truth."""

    def assess(self, case: Case, *, quick: bool = False, reported: Collection[Key] = ()) -> Assessment:
        """A failure rests on every sample, unless it is of a kind `reported` already, or `quick` is enough."""

    def screen(self, case: Case) -> Assessment:
        """As `assess`, but a large case passes if it agrees with a cheaper standard."""

    def pool(self) -> Pool: ...

    def explain(self, shrunk: Assessment, first_found: Assessment) -> Iterator[str]:
        """Which other algorithm or arithmetic would give the subject's wrong results, in words."""

    def write_up(self, assessment: Assessment, excuse: str | None = None) -> "Finding":
        """The finding for an assessment's errors or, given an excuse, for what that excuses."""

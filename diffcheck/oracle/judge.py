"""Runs a subject on a case, twice, and gives the verdict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, TypeAlias

from diffcheck.core.case import Case, Outcome, Unsupported
from diffcheck.core.pattern import USUAL
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Kind, Mismatch, Status, Verdict
from diffcheck.errors import UsageError
from diffcheck.running.blame import place_of
from diffcheck.running.gpu_errors import ContextLost, is_out_of_memory
from diffcheck.strategies.formats import Array, fingerprint

_REPEATED_UP_TO = 20_000  # elements; beyond that a second run costs a slow kernel more than it is likely to show
_STEADY_AFTER, _THEN_EVERY = 40, 5

Returned: TypeAlias = Mapping[Slot, Array | None]  # a subject's results
Run: TypeAlias = Callable[[Case], Returned]  # it gives no results where the function raises
Compare: TypeAlias = Callable[[Returned], Verdict]


class Runs(Protocol):
    def run(self, case: Case, *, interleaved: bool = False) -> Outcome: ...


def _bits(outcome: Outcome) -> list[bytes | None]:
    return [None if result is None else result.tobytes() for result in outcome.results.values()]


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")[:500]


def summary_with_place(error: Exception) -> str:
    return f"{summary(error)} ({place})" if (place := place_of(error)) else summary(error)


def crash(error: Exception, kind: Kind) -> Verdict:
    return Verdict(Status.FAILED, [Mismatch(kind, Slot(Role.CALL, type(error).__name__), summary_with_place(error))])


def _assess(compare: Compare, outcome: Outcome) -> Verdict:
    verdict = compare(outcome.results)
    if outcome.side_effects:
        verdict.status = Status.FAILED
        verdict.mismatches[:0] = [Mismatch(Kind.SIDE_EFFECT, name, done) for name, done in outcome.side_effects.items()]
    return verdict


@dataclass
class Repeats:
    """Which cases run twice: every one, until a subject on the CPU has repeated itself bit for bit many times."""

    is_always: bool = True
    _asked: int = 0

    def is_due(self, case: Case) -> bool:
        if case.size > _REPEATED_UP_TO or case.pattern != USUAL:
            return False
        self._asked += 1
        return self.is_always or self._asked <= _STEADY_AFTER or self._asked % _THEN_EVERY == 0


def attempt(subject: Runs, case: Case, *, interleaved: bool = False) -> Outcome | Exception:
    try:
        return subject.run(case, interleaved=interleaved)
    except (UsageError, ContextLost):
        raise
    except Exception as error:
        if is_out_of_memory(error):  # that says nothing about the case
            raise
        return error


def fingerprints(subject: Runs, case: Case) -> dict[Slot, object]:
    """Of the results of one run, which aren't kept. Empty unless it ran without any incident."""
    outcome = attempt(subject, case)
    if not isinstance(outcome, Outcome) or outcome.side_effects or outcome.shared:
        return {}
    return {slot: x is not None and (x.dtype, x.shape, fingerprint(x)) for slot, x in outcome.results.items()}


class Trial:
    """A subject's runs on one case. Each is made once, however often it is judged: a race may not recur."""

    def __init__(self, subject: Runs, case: Case, repeats: Repeats | None = None) -> None:
        self._subject, self.case, self._repeats = subject, case, repeats or Repeats()
        self.first = attempt(subject, case)
        self.last = self.first

    @cached_property
    def _second(self) -> Outcome | Exception:
        self.last = (
            attempt(self._subject, self.case, interleaved=True) if self._repeats.is_due(self.case) else self.first
        )
        return self.last

    def judge(self, compare: Compare) -> Verdict:
        if isinstance(self.first, Unsupported):
            return Verdict(Status.UNSUPPORTED, reason=str(self.first))
        if isinstance(self.first, Exception):
            return crash(self.first, Kind.CRASH)
        verdict = _assess(compare, self.first)
        if verdict.status not in (Status.PASSED, Status.UNDECIDED) or self._second is self.first:
            return verdict
        if isinstance(self._second, Outcome) and _bits(self._second) == _bits(self.first):
            return verdict
        self._repeats.is_always = True
        if isinstance(self._second, Exception):
            return crash(self._second, Kind.UNREPEATABLE)
        # Results may differ from run to run, as those of atomic adds do, while they stay within the allowance.
        second = _assess(compare, self._second)
        if second.mismatches:
            return Verdict(Status.FAILED, [replace(each, kind=Kind.UNREPEATABLE) for each in second.mismatches])
        return verdict if second.status is Status.PASSED else second

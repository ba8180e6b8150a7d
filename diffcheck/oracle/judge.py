"""Runs a subject on a case, twice, and gives the verdict."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from diffcheck.case import Case, Outcome, Unsupported
from diffcheck.errors import UsageError
from diffcheck.strategies.formats import Array

from .verdict import Kind, Mismatch, Status, Verdict

_REPEATED_UP_TO = 20_000  # elements; beyond that a second run costs a slow kernel more than it is likely to show

Compare = Callable[[Mapping[str, Array | None]], Verdict]


class Runs(Protocol):
    def run(self, case: Case, *, interleaved: bool = False) -> Outcome: ...


def _bits(outcome: Outcome) -> list[bytes | None]:
    return [None if result is None else result.tobytes() for result in outcome.results.values()]


def _crash(error: Exception, kind: Kind) -> Verdict:
    summary = traceback.format_exception_only(error)[0].strip().splitlines()[0][:500]
    return Verdict(Status.FAILED, [Mismatch(kind, type(error).__name__, summary)])


def _assess(compare: Compare, outcome: Outcome) -> Verdict:
    verdict = compare(outcome.results)
    if outcome.side_effects:
        verdict.status = Status.FAILED
        verdict.mismatches[:0] = [Mismatch(Kind.SIDE_EFFECT, name, done) for name, done in outcome.side_effects.items()]
    return verdict


class Trial:
    """A subject's runs on one case. Each is made once, however often it is judged: a race may not recur."""

    def __init__(self, subject: Runs, case: Case) -> None:
        self._subject, self._case = subject, case
        self.first = self._attempt(interleaved=False)

    def _attempt(self, *, interleaved: bool) -> Outcome | Exception:
        try:
            return self._subject.run(self._case, interleaved=interleaved)
        except UsageError:
            raise
        except Exception as error:
            return error

    @cached_property
    def _second(self) -> Outcome | Exception:
        return self._attempt(interleaved=True)

    def judge(self, compare: Compare) -> Verdict:
        if isinstance(self.first, Unsupported):
            return Verdict(Status.UNSUPPORTED, reason=str(self.first))
        if isinstance(self.first, Exception):
            return _crash(self.first, Kind.CRASH)
        verdict = _assess(compare, self.first)
        if verdict.status is not Status.PASSED or sum(array.size for array in self._case.args) > _REPEATED_UP_TO:
            return verdict
        if isinstance(self._second, Exception):
            return _crash(self._second, Kind.UNREPEATABLE)
        # Results may differ from run to run, as those of atomic adds do, while they stay within the allowance.
        if _bits(self._second) != _bits(self.first) and (mismatches := _assess(compare, self._second).mismatches):
            return Verdict(Status.FAILED, [replace(each, kind=Kind.UNREPEATABLE) for each in mismatches])
        return verdict

"""Finds where the logs of two runs first part."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from diffcheck.errors import UsageError

from .align import Pair, align
from .likeness import Likeness
from .log import LogReader
from .overlap import Overlap, can_pair
from .record import Record

_SHOWN = 5
_MOST_POINTS = 2000


def _magnitude(record: Record) -> float | None:
    return None if record.min is None or record.max is None else max(abs(record.min), abs(record.max))


@dataclass(frozen=True)
class Difference:
    reason: str
    pair: Pair
    born: Pair = (None, None)  # an op just before it that only one run has, such as a cast, with a NaN or Inf

    def lines(self) -> list[str]:
        lines = [f"  {next(filter(None, self.pair[::-1])).place()}: {self.reason}"]
        lines += [f"    {run}: {each.contents()}" for run, each in zip("AB", self.pair, strict=True) if each]
        earlier = [(run, each) for run, each in zip("AB", self.born, strict=True) if each]
        return lines + [f"    before it, only in {run}: {each.place()}: {each.contents()}" for run, each in earlier]


@dataclass
class Comparison:
    keeps_curve: bool = False
    pairs: int = 0
    differing: int = 0
    alone: list[int] = field(default_factory=lambda: [0, 0])  # the records of each run that have no partner
    first: list[Difference] = field(default_factory=list)
    first_non_finite: Difference | None = None
    gaps: list[str] = field(default_factory=list)  # why finding no difference would be no agreement
    unvouched: list[Path] = field(default_factory=list)  # the logs that don't say whether they are whole
    _points: list[tuple[int, Record, Record]] = field(default_factory=list)  # evenly spread over a run of any length
    _stride: int = 1
    _parting: int | None = None

    def count(self, a: Record, b: Record, *, differs: bool) -> None:
        self.pairs += 1
        if self.keeps_curve and (self.pairs % self._stride == 0 or (differs and not self.differing)):
            self._points.append((self.pairs, a, b))
        if len(self._points) > _MOST_POINTS:
            self._stride *= 2
            self._points = [each for each in self._points if each[0] % self._stride == 0 or each[0] == self._parting]

    def curve(self) -> dict[str, Any]:
        points = [(at, b.place(), _magnitude(a), _magnitude(b)) for at, a, b in self._points]
        return {"points": points, "first": self._parting}

    def add(self, difference: Difference, is_non_finite: bool) -> None:
        self._parting = self._parting if self.differing else self.pairs
        self.differing += 1
        if len(self.first) < _SHOWN:
            self.first.append(difference)
        if is_non_finite and self.first_non_finite is None:
            self.first_non_finite = difference

    def __str__(self) -> str:
        if self.first:
            lines = ["The runs first part at", *self.first[0].lines()]
        elif self.gaps:
            lines = ["No verdict: no difference was found, but the runs could not be compared in full."]
        else:
            lines = ["The runs agree."]
        if self.first[1:]:
            lines += ["Next come", *(each.lines()[0] for each in self.first[1:])]
        if self.first_non_finite and self.first_non_finite is not self.first[0]:
            lines += ["The first NaN or Inf that only one of them has is at", *self.first_non_finite.lines()]
        if self.first and self.gaps:
            lines.append("The runs could not be compared in full.")
        lines += [f"  {gap}" for gap in self.gaps]
        alone = f"{self.alone[0]} only in A, {self.alone[1]} only in B"
        return "\n".join([*lines, f"Tensors: {self.pairs} compared, {self.differing} differ, {alone}."])


def _key(record: Record, are_ours: bool) -> Hashable:
    """What must be equal in two records of one tensor. Some records are never paired."""
    if not can_pair(record):
        return object()
    # A name in the forward or backward pass may be lost to a cast.
    name = record.name if record.role == "optimizer" or record.op == "gradient" else None
    where = (record.step, record.role, record.module, record.gradient_of, name) if are_ours else ()
    return record.op, record.elements, where


def _peek(log: LogReader) -> tuple[bool, Iterator[Record]]:
    """Whether the log is ours and not Paddle's, and its records."""
    records = iter(log)
    first = next(records, None)
    return first is None or first.step is not None, chain([first] if first else [], records)


def compare_logs(
    a: Path, b: Path, loss_scale: float | None = None, tolerance: float | None = None, *, keeps_curve: bool = False
) -> Comparison:
    logs = LogReader(a), LogReader(b)
    (a_is_ours, left), (b_is_ours, right) = map(_peek, logs)
    result, likeness, overlap = Comparison(keeps_curve), Likeness(loss_scale, tolerance), Overlap(logs)
    born: Pair = (None, None)
    for pair in align(left, right, partial(_key, are_ours=a_is_ours and b_is_ours)):
        overlap.note(pair)
        for record in filter(None, pair):
            likeness.note(record)
        if pair[0] is None or pair[1] is None:
            result.alone[pair[0] is None] += 1
            if not any(born) and not record.is_finite:
                born = pair
            continue
        reason = likeness.difference(pair[0], pair[1])
        result.count(pair[0], pair[1], differs=bool(reason))
        if reason:
            is_non_finite = pair[0].is_finite != pair[1].is_finite
            result.add(Difference(reason, pair, born if is_non_finite else (None, None)), is_non_finite)
        born = (None, None)
    # The run stopped there, or logged nothing else. If the other's log is cut short, that may have had it too.
    if any(born) and not result.first_non_finite and not logs[born[0] is not None].is_partial:
        result.add(Difference("only one run has this tensor, and it is not finite", born), True)
    result.gaps, result.unvouched = list(overlap.gaps()), [log.path for log in logs if not log.is_whole]
    if not result.pairs and not result.differing:
        remedies = result.gaps or ["Log the same steps of one program, at level 3."]
        raise UsageError(" ".join([f"{a} and {b} have no op in common.", *remedies]))
    return result

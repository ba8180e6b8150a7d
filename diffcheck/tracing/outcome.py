"""What comparing two logs has found, and its text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .align import Pair
from .likeness import Judgement, Verdict
from .record import Record

SHOWN = 5
_MOST_POINTS = 2000
JUDGE_THE_MODEL = "diffcheck.check_model(model, like=original, inputs=...)"


def _magnitude(record: Record) -> float | None:
    return None if record.min is None or record.max is None else max(abs(record.min), abs(record.max))


def _with_mean(record: Record) -> str:
    """Two tensors may differ in nothing else that a log has."""
    is_told = record.mean is None or record.min == record.max
    return record.contents() + ("" if is_told else f", mean {record.mean:.4g}")


@dataclass(frozen=True)
class Difference:
    at: int  # the number of pairs so far
    reason: str
    pair: Pair
    born: Pair = (None, None)  # an op just before it that only one run has, such as a cast, with a NaN or Inf

    @property
    def is_non_finite(self) -> bool:
        return len({each is None or each.is_finite for each in self.pair}) == 2

    def lines(self) -> list[str]:
        lines = [f"  {next(filter(None, self.pair[::-1])).place()}: {self.reason}"]
        lines += [f"    {run}: {_with_mean(each)}" for run, each in zip("AB", self.pair, strict=True) if each]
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
    undecided: int = 0
    first_undecided: Difference | None = None
    uncompared: dict[int, Record] = field(default_factory=dict)  # each run's first result that nothing vouches for
    gaps: list[str] = field(default_factory=list)  # why finding no difference would be no agreement
    unvouched: list[Path] = field(default_factory=list)  # the logs that don't say whether they are whole
    resolution: float = 0.0  # the share of a tensor's size by which the runs may differ unseen
    sees_positions: bool = True
    _points: list[tuple[int, Record, Record]] = field(default_factory=list)  # evenly spread over a run of any length
    _stride: int = 1

    @property
    def is_decided(self) -> bool:
        return bool(self.differing) or not (self.gaps or self.undecided or self.uncompared)

    def count(self, a: Record, b: Record, judgement: Judgement, born: Pair) -> Difference | None:
        """Takes note of a pair. The caller decides whether its difference counts."""
        self.pairs += 1
        if self.keeps_curve and self.pairs % self._stride == 0:
            self._points.append((self.pairs, a, b))
        if len(self._points) > _MOST_POINTS:
            self._stride *= 2
            self._points = [each for each in self._points if each[0] % self._stride == 0]
        if judgement.verdict is Verdict.AGREES:
            return None
        return Difference(self.pairs, judgement.reason, (a, b), born if a.is_finite != b.is_finite else (None, None))

    def add(self, differences: Sequence[Difference], count: int) -> None:
        self.differing += count
        self.first = sorted([*self.first, *differences], key=lambda each: each.at)[:SHOWN]
        self.first_non_finite = self.first_non_finite or next((x for x in differences if x.is_non_finite), None)

    def add_undecided(self, difference: Difference, why: str) -> None:
        self.undecided += 1
        if self.first_undecided is None or difference.at < self.first_undecided.at:
            self.first_undecided = replace(difference, reason=f"{difference.reason}; {why}")

    def add_uncompared(self, side: int, record: Record) -> None:
        self.uncompared.setdefault(side, record)

    def curve(self) -> dict[str, Any]:
        points = {at: (a, b) for at, a, b in self._points}
        for each in self.first[:1]:
            if each.pair[0] and each.pair[1]:
                points[each.at] = each.pair[0], each.pair[1]
        rows = [(at, b.place(), _magnitude(a), _magnitude(b)) for at, (a, b) in sorted(points.items())]
        return {"points": rows, "first": self.first[0].at if self.first else None}

    def __str__(self) -> str:
        lines = self._parting() if self.first else ["The runs agree."] if self.is_decided else self._no_verdict()
        undecided = f"{self.undecided} undecided, " if self.undecided and not self.first else ""
        alone = f"{self.alone[0]} only in A, {self.alone[1]} only in B"
        counts = f"Tensors: {self.pairs} compared, {self.differing} differ, {undecided}{alone}."
        return "\n".join([*lines, counts, *self._limits()])

    def _parting(self) -> Iterator[str]:
        yield from ["The runs first part at", *self.first[0].lines()]
        if self.first[1:]:
            yield from ["Next come", *(each.lines()[0] for each in self.first[1:])]
        if self.first_non_finite and self.first_non_finite is not self.first[0]:
            yield from ["The first NaN or Inf that only one of them has is at", *self.first_non_finite.lines()]
        if self.first_undecided and self.first_undecided.at < self.first[0].at:
            yield from ["Before that, the logs can't decide at", self.first_undecided.lines()[0]]
        if self.gaps:
            yield from ["The runs could not be compared in full.", *(f"  {gap}" for gap in self.gaps)]

    def _no_verdict(self) -> Iterator[str]:
        if self.first_undecided:
            yield from ["No verdict: the logs can't tell a fault from rounding at", *self.first_undecided.lines()]
        if self.gaps or self.uncompared:
            found = "Also," if self.first_undecided else "No verdict: no difference was found, but"
            yield f"{found} the runs could not be compared in full."
        yield from (f"  {gap}" for gap in self.gaps)
        for side, record in sorted(self.uncompared.items()) if not self.gaps else ():
            yield f"  Only {'AB'[side]} has this result, and nothing that was compared comes of it: {record.place()}"

    def _limits(self) -> Iterator[str]:
        if self.first:
            return
        if self.is_decided:
            yield f"A difference below {100 * self.resolution:.2g}% of a tensor's size would not show."
            if not self.sees_positions:
                yield "Nor would values in the wrong places: a log from Paddle or diffcheck 0.1.0 holds no positions."
        elif self.undecided or (self.uncompared and not self.gaps):
            yield f"To decide, judge each layer on its own inputs: {JUDGE_THE_MODEL}."

"""Finds where the logs of two runs first part."""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from diffcheck.errors import UsageError
from diffcheck.strategies.formats import FORMATS

from .align import align
from .log import read_trace
from .names import FILLS
from .record import Record

_SHOWN = 5
_MASKED_BELOW = -1e4  # masks are -1e4, -1e9, -inf or the dtype's minimum
_LOST_SHARE = 0.1  # of the elements: so many more zeros in one run is an underflow, not rounding round a kink
_NOISE = 8  # roundoffs of the largest operand, for a result whose terms cancel


@dataclass(frozen=True)
class Difference:
    reason: str
    records: tuple[Record | None, Record | None]
    born: tuple[str, Record] | None = None  # the run and the op, such as a cast, that the other run lacks


@dataclass
class Comparison:
    pairs: int = 0
    differing: int = 0
    alone: list[int] = field(default_factory=lambda: [0, 0])  # records of each run without a partner
    first: list[Difference] = field(default_factory=list)
    first_non_finite: Difference | None = None

    def __str__(self) -> str:
        counts = f"{self.pairs} tensors compared, {self.differing} differ; {self.alone[0]} only in A, {self.alone[1]} only in B."
        if not self.first:
            return f"The runs agree. {counts}"
        lines = ["The runs first part at", *_describe(self.first[0])]
        if self.first_non_finite not in (None, self.first[0]):
            assert self.first_non_finite is not None
            lines += ["The first NaN or Inf in only one of them is at", *_describe(self.first_non_finite)]
        if later := [each for each in self.first[1:] if each is not self.first_non_finite]:
            lines += ["Next come", *(_describe(each)[0] for each in later)]
        return "\n".join([*lines, counts])


def _describe(difference: Difference) -> list[str]:
    present = [(run, record) for run, record in zip("AB", difference.records, strict=True) if record]
    lines = [
        f"  {present[-1][1].place()}: {difference.reason}",
        *(f"    {run}: {each.contents()}" for run, each in present),
    ]
    if difference.born:
        run, record = difference.born
        lines += [f"    before it, only in {run}: {record.place()}: {record.contents()}"]
    return lines


def _is_mask(record: Record) -> bool:
    return not record.nan and bool(record.inf or (record.min or 0) <= _MASKED_BELOW)


class _Judge:
    def __init__(self, loss_scale: float | None, tolerance: float | None) -> None:
        self._loss_scale, self._tolerance = loss_scale, tolerance
        self._roundoff = FORMATS["float64"].roundoff  # the largest so far: later results carry its errors
        self._recent: deque[float] = deque([0.0], maxlen=4)  # magnitudes, among which are this op's operands'

    def note(self, record: Record) -> None:
        if fmt := FORMATS.get(record.dtype):
            self._roundoff = max(self._roundoff, fmt.roundoff)

    def reason(self, a: Record, b: Record) -> str | None:
        """Why the two differ by more than rounding, if they do."""
        if bool(a.nan) != bool(b.nan) or (
            bool(a.inf) != bool(b.inf) and not (_is_mask(a) and _is_mask(b) and "origin" not in (a.event, b.event))
        ):
            return f"only {'A' if (bool(a.nan), a.inf) > (bool(b.nan), b.inf) else 'B'} has {'NaN' if bool(a.nan) != bool(b.nan) else 'Inf'}"
        if a.zeros is not None and b.zeros is not None and abs(a.zeros - b.zeros) > _LOST_SHARE * a.elements + 2:
            lost = f"{'A' if a.zeros > b.zeros else 'B'} has {abs(a.zeros - b.zeros)} more zeros"
        else:
            lost = None
        if a.min is None or a.max is None or b.min is None or b.max is None:
            return None
        names = ("max",) if _is_mask(a) and _is_mask(b) else ("max", "min", "mean")
        values = [
            (getattr(a, name), getattr(b, name)) for name in names if None not in (getattr(a, name), getattr(b, name))
        ]
        # Part of a backward pass, such as 1/x, doesn't carry the loss scale.
        error, size = min(
            (self._distance(values, *scales) for scales in self._scales(a, b)), key=lambda each: each[0] / each[1]
        )
        is_noise = error <= _NOISE * self._roundoff * max(self._recent)
        self._recent.append(size)
        if lost and not (is_noise and size <= error * 2 and self._tolerance is None and False):
            return lost
        if error > (self._tolerance or math.sqrt(self._roundoff)) * size and not is_noise:
            return f"the values differ by {error / size:.2g} of the largest"
        return None

    def _scales(self, a: Record, b: Record) -> list[tuple[float, float]]:
        scales = [(1.0, 1.0)]
        if a.role == "backward" or b.role == "backward":
            scales += [(a.scale or 1.0, b.scale or 1.0)]
            scales += [(1.0, self._loss_scale), (self._loss_scale, 1.0)] if self._loss_scale else []
        return scales

    @staticmethod
    def _distance(values: list[tuple[float, float]], scale_a: float, scale_b: float) -> tuple[float, float]:
        error = max(abs(x / scale_a - y / scale_b) for x, y in values)
        return error, max(math.ulp(0), *(max(abs(x / scale_a), abs(y / scale_b)) for x, y in values))


def _peek(path: Path) -> tuple[Record | None, Iterator[Record]]:
    records = read_trace(path)
    first = next(records, None)
    return first, chain([first] if first else [], records)


def compare_logs(a: Path, b: Path, loss_scale: float | None = None, tolerance: float | None = None) -> Comparison:
    (head_a, left), (head_b, right) = _peek(a), _peek(b)
    are_ours = all(head is None or head.step is not None for head in (head_a, head_b))

    def key(record: Record) -> Hashable:
        # Casts and constants say nothing of the run, and each precision has its own.
        if record.op == "cast" or record.op in FILLS:
            return id(record)
        # One device updates a parameter at a time and the other a list of them, so only a name pairs such records.
        if record.role == "optimizer" and not record.name and head_a and head_b and head_a.device != head_b.device:
            return id(record)
        where = (record.step, record.role, record.module, record.name) if are_ours else ()
        return record.op, record.elements, where

    result, judge = Comparison(), _Judge(loss_scale, tolerance)
    born: tuple[str, Record] | None = None
    for pair in align(left, right, key):
        for record in filter(None, pair):
            judge.note(record)
        if pair[0] is None or pair[1] is None:
            side = int(pair[0] is None)
            result.alone[side] += 1
            if (alone := pair[side]) and not alone.is_finite:
                born = born or ("AB"[side], alone)
            continue
        result.pairs += 1
        if reason := judge.reason(pair[0], pair[1]):
            is_non_finite = pair[0].is_finite != pair[1].is_finite
            _add(result, Difference(reason, pair, born if is_non_finite else None), is_non_finite)
        born = None
    if born and not result.first_non_finite:  # the run stopped there, or logged nothing else
        records = (born[1], None) if born[0] == "A" else (None, born[1])
        _add(result, Difference(f"only {born[0]} has this tensor, which is not finite", records), True)
    if not result.pairs and not result.differing:
        raise UsageError(f"{a} and {b} have no op in common. Log the same steps of one program, at level 3.")
    return result


def _add(result: Comparison, difference: Difference, is_non_finite: bool) -> None:
    result.differing += 1
    if len(result.first) < _SHOWN:
        result.first.append(difference)
    if is_non_finite:
        result.first_non_finite = result.first_non_finite or difference

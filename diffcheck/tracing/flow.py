"""Follows each difference, and each result that has no partner, to the records that read it.

Two sound programs may take other steps to the same result, and records are paired by little more than their op. So
a difference counts only if it lasts, and a result without a partner only if nothing that is compared comes of it.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from .align import Pair
from .likeness import Drift, Judgement, Likeness, Verdict
from .names import FILLS, LAST_RESULT
from .outcome import SHOWN, Comparison, Difference
from .record import Record

REMEMBERED = 2**16  # records of each run
_COPIES = ("cast", "clone")
_ENDS = ("loss", "gradient", "parameter", "output", LAST_RESULT)
_AS_BEFORE = 2  # times the difference that the runs had before they parted


class _State(Enum):
    OPEN = auto()
    FADED = auto()  # it has shrunk, but is still more than rounding
    REAL = auto()


@dataclass(eq=False)
class _Parting:
    """A pair that differs though its operands don't, with those that come of it."""

    start: int
    drift: float  # of its operands
    is_reordered: bool
    state: _State = _State.OPEN
    count: int = 0
    differences: list[Difference] = field(default_factory=list)


class _Known(NamedTuple):
    """Of one record."""

    pair: int | None  # the pair that it is, or is a copy of
    drift: Drift
    parting: _Parting | None


class _Run:
    def __init__(self) -> None:
        self.known: OrderedDict[int, _Known] = OrderedDict()
        self.unread: OrderedDict[int, Record] = OrderedDict()  # those that differ, or have no partner
        self.last: Record | None = None

    def read(self, record: Record) -> tuple[list[_Known], bool]:
        """Its operands, and whether any was waiting for a reader."""
        waiting = [self.unread.pop(number) for number in record.reads if number in self.unread]
        return [self.known[number] for number in record.reads if number in self.known], bool(waiting)


def _drift(record: Record, share: float, is_noise: bool) -> Drift:
    return Drift(share, record.rms or 0.0, record.elements, record.role, is_noise)


def _first_parting(operands: list[_Known]) -> _Parting | None:
    partings = (each.parting for each in operands if each.parting)
    return min(partings, key=lambda each: (each.state is not _State.REAL, each.start), default=None)


def _is_same_call(a: Record, b: Record, operands_a: list[_Known], operands_b: list[_Known]) -> bool:
    pairs = [each.pair for each in operands_a]
    return (a.file, a.line) == (b.file, b.line) and None not in pairs and pairs == [each.pair for each in operands_b]


def _are_other_pairs(operands_a: list[_Known], operands_b: list[_Known]) -> bool:
    pairs = {each.pair for each in operands_a + operands_b}
    return len(pairs) > 1 and None not in pairs and not _first_parting(operands_a + operands_b)


class Flow:
    """For two logs whose records name their operands."""

    def __init__(self, likeness: Likeness, result: Comparison) -> None:
        self._likeness, self._result = likeness, result
        self._runs = _Run(), _Run()

    def alone(self, side: int, record: Record) -> None:
        run = self._runs[side]
        if record.op == LAST_RESULT:  # it is no op of the program's
            return
        operands, was_waiting = run.read(record)
        share = max((each.drift.share for each in operands), default=0.0)
        is_noise = bool(operands) and all(each.drift.is_noise for each in operands)
        pair = operands[0].pair if record.op in _COPIES and len(operands) == 1 else None
        known = _Known(pair, _drift(record, share, is_noise), _first_parting(operands))
        # What matters of the other roles ends in a gradient or a parameter. An op's further results are often unused.
        is_further = run.last is not None and (run.last.op, run.last.reads) == (record.op, record.reads) and operands
        is_result = record.role in ("forward", "loss") and record.op != "cast" and record.op not in FILLS
        self._remember(side, record, known, waits=was_waiting or (is_result and not is_further))

    def paired(self, a: Record, b: Record, born: Pair) -> None:
        operands_a, operands_b = self._runs[0].read(a)[0], self._runs[1].read(b)[0]
        if a.op == LAST_RESULT and _are_other_pairs(operands_a, operands_b):  # the last ops ran in another order
            return
        operands = operands_a + operands_b
        judgement = self._likeness.judge(a, b, [each.drift for each in operands_a], [x.drift for x in operands_b])
        is_same_call, parting = _is_same_call(a, b, operands_a, operands_b), _first_parting(operands)
        difference = self._result.count(a, b, judgement, born)
        if difference is None or (judgement.verdict is Verdict.NOISE and not parting):
            for each in {each.parting for each in operands if each.parting}:
                self._rejoin(each, judgement, operands, is_same_call)
            parting = None
        elif judgement.verdict is Verdict.MAY_BE_ROUNDING and not parting:
            self._result.add_undecided(difference, "rounding may explain it")
        else:
            is_reordered = judgement.verdict is Verdict.REORDERED
            drift = max((each.drift.share for each in operands), default=0.0)
            parting = parting or _Parting(difference.at, drift, is_reordered)
            self._add(parting, difference)
            # The one line of the program has given two results for the same operands.
            if judgement.verdict is Verdict.SPOILT or (is_same_call and not is_reordered):
                self._confirm(parting)
        for side, record in enumerate((a, b)):
            drift_of = _drift(record, judgement.share, judgement.verdict is Verdict.NOISE)
            self._remember(side, record, _Known(self._result.pairs, drift_of, parting), waits=parting is not None)
        if parting and a.op in _ENDS:
            self._confirm(parting)
        if a.op == "output":  # a jax function has no other results
            self._forget_results()

    def finish(self) -> None:
        for side, run in enumerate(self._runs):
            for number in list(run.unread):
                self._unread(side, number)

    def _rejoin(self, parting: _Parting, judgement: Judgement, operands: list[_Known], is_same_call: bool) -> None:
        """A pair that agrees has read one that differs."""
        before = max([parting.drift, *(each.drift.share for each in operands if not each.parting)])
        if is_same_call and not parting.is_reordered:  # both programs use it alike, so it was rightly paired
            self._confirm(parting)
        elif judgement.share > _AS_BEFORE * (before + self._likeness.roundoff) and parting.state is _State.OPEN:
            parting.state = _State.FADED
            self._result.add_undecided(parting.differences[0], "it fades, so these may be two different tensors")

    def _add(self, parting: _Parting, difference: Difference) -> None:
        if parting.state is _State.REAL:
            self._result.add([difference], 1)
            return
        parting.count += 1
        if len(parting.differences) < SHOWN or difference.is_non_finite:
            parting.differences.append(difference)

    def _confirm(self, parting: _Parting) -> None:
        if parting.state is not _State.REAL:
            parting.state = _State.REAL
            self._result.add(parting.differences, parting.count)

    def _remember(self, side: int, record: Record, known: _Known, *, waits: bool) -> None:
        run = self._runs[side]
        run.last = record
        if record.number is None:
            return
        run.known[record.number] = known
        if waits:
            run.unread[record.number] = record
        if len(run.known) > REMEMBERED:
            if (oldest := next(iter(run.known))) in run.unread:
                self._unread(side, oldest)
            del run.known[oldest]

    def _unread(self, side: int, number: int) -> None:
        run = self._runs[side]
        record, known = run.unread.pop(number), run.known[number]
        if known.parting and known.pair is not None:
            self._confirm(known.parting)
        else:
            self._result.add_uncompared(side, record)

    def _forget_results(self) -> None:
        for run in self._runs:
            run.unread.clear()

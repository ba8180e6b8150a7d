"""Pairs the records of two runs in one pass, with a bounded look ahead."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import TypeAlias

from .record import Record

Pair: TypeAlias = tuple[Record | None, Record | None]  # None where a run has no such record

LOOK_AHEAD = 4000  # records of each run
_RUN = 3  # so many records in a row must match to show that the runs are in step again; one may by chance


class _Window:
    def __init__(self, records: Iterable[Record], key: Callable[[Record], Hashable]) -> None:
        self._source, self._key = iter(records), key
        self.records: deque[Record] = deque()
        self.keys: deque[Hashable] = deque()

    def fill(self) -> int:
        if len(self.records) < LOOK_AHEAD:
            more = list(islice(self._source, LOOK_AHEAD))
            self.records += more
            self.keys += map(self._key, more)
        return len(self.records)

    def take(self) -> Record:
        self.keys.popleft()
        return self.records.popleft()


def _runs(keys: Iterable[Hashable], length: int) -> Iterator[Hashable]:
    recent: deque[Hashable] = deque(maxlen=length)
    for key in keys:
        recent.append(key)
        if len(recent) == length:
            yield tuple(recent)


def _nearest(left: Iterable[Hashable], right: Iterable[Hashable]) -> tuple[int, int] | None:
    """The positions of the nearest item that both have."""
    sides = (iter(left), iter(right))
    seen: tuple[dict[Hashable, int], ...] = ({}, {})
    for position in range(LOOK_AHEAD):
        items = [next(side, None) for side in sides]
        if items == [None, None]:
            break
        for side, item in enumerate(items):
            if item is not None:
                seen[side].setdefault(item, position)
        if common := [(seen[0][item], seen[1][item]) for item in items if item in seen[0] and item in seen[1]]:
            return min(common, key=sum)
    return None


def _gap(a: _Window, b: _Window, in_a: int, in_b: int) -> Iterator[Pair]:
    """The next records of each, among which only single ones match."""
    while in_a or in_b:
        match = _nearest(islice(a.keys, in_a), islice(b.keys, in_b))
        only_a, only_b = match or (in_a, in_b)
        yield from ((a.take(), None) for _ in range(only_a))
        yield from ((None, b.take()) for _ in range(only_b))
        if not match:
            return
        yield a.take(), b.take()
        in_a, in_b = in_a - only_a - 1, in_b - only_b - 1


def align(left: Iterable[Record], right: Iterable[Record], key: Callable[[Record], Hashable]) -> Iterator[Pair]:
    a, b = _Window(left, key), _Window(right, key)
    while any([a.fill(), b.fill()]):
        steps = [side.records[0].step if side.records else None for side in (a, b)]
        if not b.records or (steps[0] is not None and steps[1] is not None and steps[0] < steps[1]):
            yield a.take(), None
        elif not a.records or (steps[0] is not None and steps[1] is not None and steps[1] < steps[0]):
            yield None, b.take()
        elif a.keys[0] == b.keys[0]:
            yield a.take(), b.take()
        else:
            match = _nearest(_runs(a.keys, _RUN), _runs(b.keys, _RUN))
            yield from _gap(a, b, *(match or (min(len(side.keys), LOOK_AHEAD) for side in (a, b))))

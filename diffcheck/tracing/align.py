"""Pairs the records of two runs in one pass, with a bounded look ahead."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice, zip_longest
from typing import TypeAlias

from .record import Record

Pair: TypeAlias = tuple[Record | None, Record | None]  # None where a run has no such record

LOOK_AHEAD = 4000  # records of each run
_RUN = 3  # so many records in a row must match to show that the runs are in step again; one may by chance


class _Window:
    def __init__(self, records: Iterable[Record], key: Callable[[Record], Hashable]) -> None:
        self._source, self._key = iter(records), key
        self._records: deque[Record] = deque()
        self.keys: deque[Hashable] = deque()
        self.counts: Counter[Hashable] = Counter()

    def fill(self) -> bool:
        if len(self.keys) < LOOK_AHEAD:
            self._records += (more := list(islice(self._source, LOOK_AHEAD)))
            self.keys += (keys := list(map(self._key, more)))
            self.counts.update(keys)
        return bool(self.keys)

    def take(self) -> Record:
        key = self.keys.popleft()
        self.counts[key] -= 1
        if not self.counts[key]:
            self.counts.pop(key)
        return self._records.popleft()

    def starts_alone(self, other: "_Window") -> bool:
        """Whether the next record has no partner ahead in the other run, whose steps only go up."""
        if not self.keys or self.keys[0] in other.counts:
            return False
        steps = (self._records[0].step, other._records[0].step if other.keys else None)
        return steps[0] is None or steps[1] is None or steps[0] <= steps[1]

    def runs(self, other: "_Window", length: int) -> Iterator[tuple[int, Hashable]]:
        """Each run of keys that the other window has too, with its position."""
        recent: deque[tuple[int, Hashable]] = deque(maxlen=length)
        for position, key in enumerate(self.keys):
            if key in other.counts:
                recent.append((position, key))
                if len(recent) == length:
                    yield recent[0][0], tuple(each for _, each in recent)


def _nearest_run(a: _Window, b: _Window, length: int) -> tuple[int, int] | None:
    in_a: dict[Hashable, int] = {}
    in_b: dict[Hashable, int] = {}
    for found in zip_longest(a.runs(b, length), b.runs(a, length)):
        for seen, each in zip((in_a, in_b), found, strict=True):
            if each:
                seen.setdefault(each[1], each[0])
        if common := [(in_a[run], in_b[run]) for _, run in filter(None, found) if run in in_a and run in in_b]:
            return min(common, key=sum)
    return None


def align(left: Iterable[Record], right: Iterable[Record], key: Callable[[Record], Hashable]) -> Iterator[Pair]:
    a, b = _Window(left, key), _Window(right, key)
    singly = 0  # after a search for a run has failed, so many are not tried: each would read both windows whole
    while any([a.fill(), b.fill()]):
        if a.starts_alone(b):
            yield a.take(), None
        elif b.starts_alone(a):
            yield None, b.take()
        elif a.keys[0] == b.keys[0]:
            yield a.take(), b.take()
        else:
            match = None if singly else _nearest_run(a, b, _RUN)
            singly = 0 if match else (singly or LOOK_AHEAD // 8) - 1
            only_a, only_b = match or _nearest_run(a, b, 1) or (1, 1)
            yield from [(a.take(), None) for _ in range(only_a)]
            yield from [(None, b.take()) for _ in range(only_b)]

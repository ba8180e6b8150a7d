"""Tells at which sizes a subject would take too long, as one does that loops in Python or squares a length."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

_STAGES = (4, 32, 256, 2048)
_NOTICEABLE = 0.02  # seconds


class _Growth(NamedTuple):
    size: int
    seconds: float  # beyond those of the smallest case
    exponent: float


@dataclass
class Pace:
    """Only this, and a hang, are found by the clock. It decides nothing for a subject of ordinary speed."""

    run: Callable[[Mapping[str, int]], object]  # a case with these sizes, and small ones otherwise
    _growths: dict[str, _Growth] = field(default_factory=dict)
    _least: float = 0.0

    def _timed(self, sizes: Mapping[str, int]) -> float:
        """The quicker of two calls: the first may compile a kernel, and the machine may be busy."""
        seconds = []
        for _ in range(2):
            started = time.perf_counter()
            self.run(sizes)
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    def _growth(self, label: str) -> _Growth:
        before = 0.0
        for size in _STAGES:
            seconds = max(self._timed({label: size}) - self._least, 0)
            if seconds > _NOTICEABLE + self._least:
                exponent = math.log(seconds / before, _STAGES[1] / _STAGES[0]) if before > 0 else 1
                return _Growth(size, seconds, min(max(exponent, 1), 2))
            before = seconds
        return _Growth(_STAGES[-1], 0, 1)

    def seconds(self, sizes: Mapping[str, int]) -> float:
        """What such a case is likely to take beyond a small one. 0 where no growth could be noticed."""
        self._least = self._least or self._timed({})
        factor = 1.0
        for label, size in ((label, size) for label, size in sizes.items() if size > _STAGES[0]):
            if label not in self._growths:
                self._growths[label] = self._growth(label)
            at, seconds, exponent = self._growths[label]
            factor *= 1 + seconds / self._least * (size / at) ** exponent
        return self._least * (factor - 1)

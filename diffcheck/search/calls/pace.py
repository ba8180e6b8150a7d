"""Tells at which sizes a subject would take too long, as one does that loops in Python or squares a length."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

_FIRST, _LAST, _STEP = 4, 2048, 8  # the sizes that are timed, each so many times the one before
_NOTICEABLE = 0.02  # seconds


@dataclass
class Pace:
    """Only this, and a hang, are found by the clock. It decides nothing for a subject of ordinary speed."""

    run: Callable[[Mapping[str, int]], object]  # a case with these sizes, and small ones otherwise
    _timings: dict[tuple[tuple[str, int], ...], float] = field(default_factory=dict)

    def _timed(self, *sizes: tuple[str, int]) -> float:
        """The quicker of two calls: the first may compile a kernel, and the machine may be busy."""
        for _ in range(0 if sizes in self._timings else 2):
            started = time.perf_counter()
            self.run(dict(sizes))
            self._timings[sizes] = min(self._timings.get(sizes, math.inf), time.perf_counter() - started)
        return self._timings[sizes]

    def _along(self, label: str, wanted: int) -> float:
        """What this size adds to the smallest case. It is timed at smaller ones, until a growth shows."""
        size, before, least = _FIRST, 0.0, self._timed()
        while size < wanted and size <= _LAST:
            seconds = max(self._timed((label, size)) - least, 0)
            if seconds > _NOTICEABLE + least:
                exponent = math.log(seconds / before, _STEP) if before > 0 else 1
                return float(seconds * (wanted / size) ** min(max(exponent, 1), 2))
            size, before = size * _STEP, seconds
        return 0.0

    def seconds(self, sizes: Mapping[str, int]) -> float:
        """What such a case is likely to take beyond a small one. 0 where no growth could be noticed."""
        least = self._timed()
        return least * (math.prod(1 + self._along(*each) / least for each in sizes.items()) - 1)

"""What is simpler for any case: plain layouts, shorter axes and rounder numbers."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.strategies.formats import Array, is_float
from diffcheck.strategies.layouts import CONTIGUOUS

from .probe import Probe

# Faults that depend on a size come and go round powers of two, so bisection alone would miss the smallest.
_SIZES = sorted({1, 2, 3, 4, 5, 6} | {2**power + step for power in range(3, 31) for step in (-1, 0, 1)})
_ONE_BY_ONE = 24  # arrays up to this size are simplified element by element


def to_digits(values: Array, digits: int) -> Array:
    """Rounded to significant digits."""
    exponents = np.floor(np.log10(np.where(np.isfinite(values) & (values != 0), np.abs(values), 1))) - digits + 1
    unit = 10.0 ** np.minimum(np.abs(exponents), 300)  # 0.1 is inexact, 10 is not
    return np.asarray(np.where(exponents < 0, np.round(values * unit) / unit, np.round(values / unit) * unit))


def simpler_numbers(value: float) -> Iterator[float]:
    yield from (0.0, 1.0, -1.0, 2.0)
    if math.isfinite(value) and value != 0:
        exponent = int(math.log10(abs(value)))
        steps = sorted({1, 2, 3, abs(exponent) // 2, abs(exponent)})
        yield from (
            math.copysign(10 ** math.copysign(step, exponent), value) for step in steps if 0 < step <= abs(exponent)
        )
        yield from (float(to_digits(np.asarray(value), digits)) for digits in (1, 2, 3))


class Simplifier(ABC):
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._accept: Callable[[Case | None], bool] = probe.accept

    @property
    def case(self) -> Case:
        return self._probe.case

    @abstractmethod
    def _round(self) -> None:
        """Tries each way of simplifying once."""

    @abstractmethod
    def _constants(self, slot: Slot) -> Sequence[float]:
        """What an array is first filled with, the plainest first."""

    def _allows(self, slot: Slot, values: Array) -> bool:
        return True

    def run(self) -> None:
        for _ in range(3):
            before = self.case
            self._round()
            if self.case is before:
                return

    def _plain_layouts(self) -> None:
        if self.case.layouts and not self._accept(self.case.contiguous()):
            for slot in self.case.layouts:
                self._accept(self.case.with_value(slot, layout=CONTIGUOUS))

    @staticmethod
    def _shorten(size: int, allowed: Sequence[int], keeps: Callable[[int], bool]) -> None:
        """`keeps` cuts an axis to a length, if the case still fails then."""
        passes, fails = -1, bisect.bisect_left(allowed, size)  # positions in `allowed`
        for place in dict.fromkeys(bisect.bisect_left(allowed, wanted) for wanted in _SIZES):
            if place >= fails or keeps(allowed[place]):
                fails = min(place, fails)
                break
            passes = place
        while passes >= 0 and fails - passes > 1:
            middle = (passes + fails) // 2
            passes, fails = (passes, middle) if keeps(allowed[middle]) else (middle, fails)

    def _array(self, slot: Slot) -> Array:
        return self.case.values[slot].array

    def _try_values(self, slot: Slot, values: Array) -> bool:
        current = self.case.values[slot]
        candidate = current.format.round(values) if is_float(current.array) else np.asarray(values, current.array.dtype)
        if candidate.tobytes() == current.array.tobytes():
            return True
        return self._allows(slot, candidate) and self._accept(self.case.with_value(slot, array=candidate))

    @property
    def _varied_slots(self) -> list[Slot]:
        """A statistic needs random values. Equal ones round alike, and would give a sound kernel a bias."""
        return [] if self.case.focus else list(self.case.values)

    def _plainer_array(self, slot: Slot) -> None:
        array = self._array(slot)
        values = array.astype(np.float64)
        plain = (np.full(array.shape, constant) for constant in self._constants(slot))
        if not array.size or any(self._try_values(slot, each) for each in plain) or not is_float(array):
            return
        largest = to_digits(np.asarray(values.flat[np.argmax(np.abs(values))]), 1)
        candidates = [
            np.full(array.shape, largest),
            np.round(values),
            *(to_digits(values, digits) for digits in (1, 2, 3)),
        ]
        any(self._try_values(slot, candidate) for candidate in candidates)
        start, stop = 0, array.size  # zero all but the part that matters
        while stop - start > _ONE_BY_ONE:
            middle = (start + stop) // 2
            for zeroed, left in (((start, middle), (middle, stop)), ((middle, stop), (start, middle))):
                values = self._array(slot).astype(np.float64)
                values.flat[slice(*zeroed)] = 0
                if self._try_values(slot, values):
                    start, stop = left
                    break
            else:
                return

    def _rounder_elements(self, slot: Slot) -> None:
        array = self._array(slot)
        if not is_float(array):
            return
        values = array.astype(np.float64)
        if array.size and (values == values.flat[0]).all():
            if values.flat[0] not in (0, 1):
                any(self._try_values(slot, np.full(array.shape, number)) for number in simpler_numbers(values.flat[0]))
            return
        positions = np.flatnonzero(values != 0)
        for position in positions if len(positions) <= _ONE_BY_ONE else ():
            values = self._array(slot).astype(np.float64)
            for number in simpler_numbers(float(values.flat[position])):
                values.flat[position] = number
                if self._try_values(slot, values):
                    break

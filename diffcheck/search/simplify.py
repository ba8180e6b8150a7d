"""Simplifies a failing case's concrete arrays: default options, plain layouts, fewer elements, rounder numbers."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from diffcheck.case import Case
from diffcheck.ops.declaration import Op
from diffcheck.oracle.verdict import Mismatch
from diffcheck.strategies.domain import Axis, FromShape, SizeOf, option_value
from diffcheck.strategies.formats import Array, is_float
from diffcheck.strategies.recipes import bounds

from .slicing import batch_labels, dimension_sizes, rebuilt, take, with_last_axis, with_one_batch_axis, without_axis

# Faults that depend on a size come and go round powers of two, so bisection alone would miss the smallest.
SIZES = sorted({1, 2, 3, 4, 5, 6} | {2**power + step for power in range(3, 31) for step in (-1, 0, 1)})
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


class Simplifier:
    """`fails` gives the mismatch if a case still fails in the same way. It may raise to end the search."""

    def __init__(self, op: Op, case: Case, mismatch: Mismatch, fails: Callable[[Case], Mismatch | None]) -> None:
        self._op, self._fails = op, fails
        self.case, self._mismatch = case, mismatch

    def run(self) -> None:
        for _ in range(3):
            before = self.case
            self._default_options()
            self._plain_layouts()
            self._fewer_elements()
            for name in reversed(self.case.arrays):
                self._plainer_array(name)
            self._fewer_elements()
            for name in reversed(self.case.arrays):
                self._rounder_elements(name)
            if self.case is before:
                return

    def _accept(self, candidate: Case | None) -> bool:
        if candidate is None or (mismatch := self._fails(candidate)) is None:
            return False
        self.case, self._mismatch = candidate, mismatch
        return True

    def _default_options(self) -> None:
        self._accept(with_last_axis(self._op, self.case))
        ignoring = {each.ignored: each.name for each in self._op.domain.inputs if each.ignored}
        for name, option in self._op.domain.options.items():
            if isinstance(option, Axis | SizeOf):
                continue
            case, inputs = self.case, dict(self.case.inputs)
            choices = option.choices(case.args[0].shape) if isinstance(option, FromShape) else option
            if (default := option_value(choices[0], case.format)) != case.options[name]:
                if ids := ignoring.get(name):
                    inputs[ids] = np.where(inputs[ids] == case.options[name], default, inputs[ids])
                self._accept(rebuilt(self._op, case, inputs, {**case.options, name: default}))

    def _plain_layouts(self) -> None:
        if self.case.layouts and not self._accept(replace(self.case, layouts={})):
            for name in list(self.case.layouts):
                self._accept(replace(self.case, layouts={k: v for k, v in self.case.layouts.items() if k != name}))

    def _sizes(self) -> dict[str, int]:
        return dimension_sizes(self._op.domain, self.case)

    def _fewer_elements(self) -> None:
        self._accept(with_one_batch_axis(self._op, self.case))
        for label in sorted(self._sizes(), key=self._sizes().__getitem__):  # small ones first: each cut is then cheaper
            self._shorten(label)
        for label in batch_labels(self._sizes()):
            if self._sizes().get(label) == 1:
                self._accept(without_axis(self._op, self.case, label))

    def _keep(self, label: str, indices: Sequence[int]) -> bool:
        allowed = len(indices) in self._op.domain.allowed(label)
        return allowed and self._accept(take(self._op, self.case, label, indices))

    def _keep_window(self, label: str, length: int) -> bool:
        size = self._sizes()[label]
        hints = [position for position in self._mismatch.index if position < size]
        hints += [
            int(self.case.inputs[i.name].flat[0])
            for i in self._op.domain.inputs
            if i.bound == label and self.case.inputs[i.name].size
        ]
        starts = range(size - length + 1) if size <= 6 else [0, size - length, *hints]
        return any(
            self._keep(label, range(start, start + length))
            for start in dict.fromkeys(min(max(start, 0), size - length) for start in starts)
        )

    def _shorten(self, label: str) -> None:
        allowed, size = self._op.domain.allowed(label), self._sizes()[label]
        places = dict.fromkeys(bisect.bisect_left(allowed, wanted) for wanted in SIZES if wanted < size)
        passes = -1  # positions in `allowed`
        for place in (place for place in places if place < len(allowed) and allowed[place] < size):
            if self._keep_window(label, allowed[place]):
                break
            passes = place
        fails = bisect.bisect_left(allowed, self._sizes()[label])
        while passes >= 0 and fails - passes > 1:
            middle = (passes + fails) // 2
            passes, fails = (passes, middle) if self._keep_window(label, allowed[middle]) else (middle, fails)
        self._cut_out_middles(label)

    def _cut_out_middles(self, label: str) -> None:
        """For failures that need elements far apart."""
        while (size := self._sizes()[label]) > 2:
            chunk = max(size // 4, 1)
            cuts = ([*range(start), *range(start + chunk, size)] for start in range(1, size - chunk, chunk))
            if not any(self._keep(label, kept) for kept in cuts):
                return

    def _try_values(self, name: str, values: Array) -> bool:
        current = self.case.arrays[name]
        candidate = self.case.format.round(values) if is_float(current) else np.asarray(values, current.dtype)
        if candidate.tobytes() == current.tobytes():
            return True
        for each in self._op.domain.inputs:
            if each.name == name and each.is_float:
                low, high = bounds(each, self.case.format)
                wide = candidate.astype(np.float64)
                if each.is_coupled or (wide < low).any() or (wide > high).any():
                    return False
        return self._accept(self.case.with_array(name, candidate))

    def _plainer_array(self, name: str) -> None:
        array = self.case.arrays[name]
        values = array.astype(np.float64)
        constants = (1.0, 0.0) if name not in self.case.inputs or array.dtype == bool else (0.0, 1.0)
        plain = (np.full(array.shape, constant) for constant in constants[: 1 + is_float(array)])
        if not array.size or any(self._try_values(name, each) for each in plain) or not is_float(array):
            return
        largest = to_digits(np.asarray(values.flat[np.argmax(np.abs(values))]), 1)
        candidates = [
            np.full(array.shape, largest),
            np.round(values),
            *(to_digits(values, digits) for digits in (1, 2, 3)),
        ]
        any(self._try_values(name, candidate) for candidate in candidates)
        start, stop = 0, array.size  # zero all but the part that matters
        while stop - start > _ONE_BY_ONE:
            middle = (start + stop) // 2
            for zeroed, left in (((start, middle), (middle, stop)), ((middle, stop), (start, middle))):
                values = self.case.arrays[name].astype(np.float64)
                values.flat[slice(*zeroed)] = 0
                if self._try_values(name, values):
                    start, stop = left
                    break
            else:
                return

    def _rounder_elements(self, name: str) -> None:
        array = self.case.arrays[name]
        if not is_float(array):
            return
        values = array.astype(np.float64)
        if array.size and (values == values.flat[0]).all():
            if values.flat[0] not in (0, 1):
                any(self._try_values(name, np.full(array.shape, number)) for number in simpler_numbers(values.flat[0]))
            return
        positions = np.flatnonzero(values != 0)
        for position in positions if len(positions) <= _ONE_BY_ONE else ():
            values = self.case.arrays[name].astype(np.float64)
            for number in simpler_numbers(float(values.flat[position])):
                values.flat[position] = number
                if self._try_values(name, values):
                    break

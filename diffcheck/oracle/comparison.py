"""How the elements of one result stand to their allowance."""

from dataclasses import dataclass

import numpy as np

from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.native.quick import has_any
from diffcheck.strategies.formats import Array

from .allowance import FAILS_AT

_FIRST = 256  # elements; nearly always they settle it


@dataclass(frozen=True)
class Comparison:
    kind: Kind
    slot: Slot
    got: Array
    expected: Array
    ratios: Array  # each element's error over its allowance; 0 where the reference says nothing
    bounds: Array
    unjudged: Array  # elements that differ where the allowance is unbounded
    fails_at: float  # the ratio beyond which an element fails

    @property
    def has_evidence(self) -> bool:
        return has_any(np.isfinite(self.bounds) & ~np.isnan(self.expected))

    @property
    def tells_from_zero(self) -> bool:
        """Whether some element is right where 0 would have failed."""

        def among(part: slice) -> bool:
            expected, bounds, ratios = (each.reshape(-1)[part] for each in (self.expected, self.bounds, self.ratios))
            return has_any((np.abs(expected) > FAILS_AT * bounds) & (ratios <= 1))

        return among(slice(_FIRST)) or among(slice(_FIRST, None))

    def relative(self, worst: float) -> tuple[float, float]:
        """The error and the allowance of the worst element, over its size."""
        place = self.ratios.argmax()
        allowed = float(self.bounds.flat[place] / np.abs(self.expected.flat[place]))
        return worst * allowed, allowed

    def mismatch(self, failing: Array) -> Mismatch:
        """Of these elements, with the numbers of the worst."""
        index = tuple(map(int, np.unravel_index(np.argmax(np.where(failing, self.ratios, -1)), self.ratios.shape)))
        numbers = (float(self.got[index]), float(self.expected[index]), self.fails_at * float(self.bounds[index]))
        return Mismatch(self.kind, self.slot, "", index, *numbers, failing, ratios=self.ratios)

    def is_wrong_like(self, theirs: Array) -> Array:
        """Where other results have the same NaN or Inf, or an error at least half as large."""
        is_same = (self.got == theirs) | (np.isnan(self.got) & np.isnan(theirs))
        error, their_error = np.abs(self.got - self.expected), np.abs(theirs - self.expected)
        return np.asarray(is_same | (np.isfinite(their_error) & (error <= 2 * their_error)))

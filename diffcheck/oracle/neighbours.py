"""What the elements of a large result tell of each other's allowance, so that few of them need samples of their own."""

from typing import NamedTuple

import numpy as np

from diffcheck.core.slot import Slot
from diffcheck.native.namespace import Tensor
from diffcheck.native.processors import HOST, Processor
from diffcheck.strategies.formats import Array

from .allowance import FAILS_AT, Allowance

_FEWEST = 1024  # elements to learn from
_OF_A_ROW, _SHORTEST_ROW = 256, 16  # elements that stand for a row; a result with shorter rows counts as one
_MOST_SAMPLES = 2
_RARE, _OUTLYING = 1 / 64, 8.0  # the share of the smallest, and of the largest; so many times beyond those


class _Rates(NamedTuple):
    """The median allowance: of the larger elements over their size, and of the smallest over their row's median."""

    relative: float
    cancelling: float  # 0 unless the smallest elements are far less accurate, for their size, than the larger ones
    largest: float  # times the median: an element beyond it, such as a target's gradient, is not like the others


def _as_rows(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1] if values.shape[-1] >= _SHORTEST_ROW else values.size)


def _thinned(rows: Array, most: int = _OF_A_ROW) -> Array:
    return rows[:, :: rows.shape[1] // most | 1]


def _medians(rows: Array) -> Array:
    middle = rows.shape[1] // 2
    return np.partition(rows, middle)[:, middle : middle + 1]


def typical_by_row(sizes: Array) -> Array:
    """The median of a sample of each row, as a column. Short rows count as one."""
    return _medians(_thinned(_as_rows(sizes)))


class Neighbours:
    """One or two samples say little of one element, but much of thousands that are computed alike."""

    def __init__(self) -> None:
        self._rates: dict[Slot, _Rates] = {}

    def _learn(self, slot: Slot, truth: Array, bounds: Array) -> None:
        sizes, bounds = (_thinned(_as_rows(each), 4 * _FEWEST) for each in (np.abs(truth), bounds))
        typical = _medians(sizes)
        sizes, bounds = sizes / typical, bounds / typical
        is_usable = np.isfinite(sizes + bounds) & (sizes > 0)
        sizes, bounds = sizes[is_usable], bounds[is_usable]
        if sizes.size >= _FEWEST:
            relative = np.median((bounds / sizes)[sizes >= 1])
            small, large = np.quantile(sizes, (_RARE, 1 - _RARE))
            cancelling = np.median((bounds - FAILS_AT * relative * sizes)[sizes <= small])
            self._rates[slot] = _Rates(float(relative), max(float(cancelling), 0.0), float(_OUTLYING * large))

    def widened(self, slot: Slot, allowance: Allowance, error: Array) -> Array:
        """Its bounds, raised where an error is within the neighbours' allowance. Other errors fail as soon as before.

        If a result still needs samples after the first few, something in it stands out, and it gets no such help.
        """
        truth, bounds = allowance.truth[slot], allowance.bounds[slot]
        if truth.size < _FEWEST or allowance.samples > _MOST_SAMPLES:
            return bounds
        if allowance.samples:
            self._learn(slot, truth, bounds)
        if (lent := self.lent(slot, np.abs(truth), bounds)) is None:
            return bounds
        return np.where(error <= lent, np.maximum(bounds, lent), bounds)

    def lent(self, slot: Slot, sizes: Tensor, bounds: Tensor, on: Processor = HOST) -> Tensor | None:
        """The neighbours' allowance for true values of these sizes, if it is known. Both lie on the processor."""
        if slot not in self._rates or sizes.size < _FEWEST:
            return None
        rates, rows, xp = self._rates[slot], _as_rows(sizes), on.xp
        few, their_bounds = (on.download(_thinned(each)) for each in (rows, _as_rows(bounds)))
        typical = _medians(few)
        # The rates may come from noisier rows. So a row gets no more than what would fail its own median element.
        most = FAILS_AT * _medians(their_bounds / np.maximum(few, typical))
        lent = xp.minimum(rows, on.upload(rates.largest * typical)) * on.upload(np.minimum(rates.relative, most))
        if rates.cancelling:  # an exact 0, such as a mask leaves, is no matter of rounding
            lent = xp.maximum(lent, (rows > 0) * on.upload(typical * np.minimum(rates.cancelling, most)))
        return lent.reshape(sizes.shape)

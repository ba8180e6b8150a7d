"""The values that a model of a fault can give, element by element."""

from collections.abc import Iterable

import numpy as np

from diffcheck.core.slot import Slot
from diffcheck.strategies.formats import Array

from .allowance import CONSTANT, PLAINLY_WRONG, Allowance
from .comparison import Comparison

_WRONG_AT = 0.5  # of the sound allowance: twice as far as a sound sample strays
_MANY, _CLEARLY = 32, 2.0  # elements; times the widest allowance


class _Span:
    """The least and the greatest finite value seen."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.low, self.high = np.full(shape, np.nan), np.full(shape, np.nan)

    def add(self, values: Array) -> None:
        finite = np.where(np.isfinite(values), values, np.nan)
        self.low, self.high = np.fmin(self.low, finite), np.fmax(self.high, finite)

    @property
    def width(self) -> Array:
        return np.asarray(np.nan_to_num(self.high - self.low, posinf=np.inf))


class Reach:
    """Grows as samples of the model are drawn.

    A sample marks an overflow with NaN, which says where it happens but not what comes of it. So such a sample is drawn
    again with real infinities: that is how a norm whose squares overflow turns out to give 0.
    """

    def __init__(self, model: Allowance) -> None:
        self._model, self._samples = model, 0
        self._seen = {slot: _Span(truth.shape) for slot, truth in model.truth.items()}
        self._rounded = {slot: _Span(truth.shape) for slot, truth in model.truth.items()}  # without overflows
        self._breaks = {slot: np.zeros(truth.shape, bool) for slot, truth in model.truth.items()}
        for slot, truth in model.truth.items():
            self._see(slot, truth)

    def _see(self, slot: Slot, values: Array) -> None:
        self._seen[slot].add(values)
        self._breaks[slot] = self._breaks[slot] | ~(np.abs(values) <= self._model.fmt.max)

    def _draw(self) -> None:
        for slot, values in self._model.draw(self._samples).items():
            self._see(slot, values)
            self._rounded[slot].add(values)
        if self._model.overflowed:
            for slot, values in self._model.draw(self._samples, keeps_infinities=True).items():
                self._see(slot, values)
        self._samples += 1

    def strays(self, sound: Comparison) -> Array:
        """How far from the truth the samples have gone so far."""
        if sound.slot not in self._seen:
            return np.zeros(())
        seen = self._seen[sound.slot]
        farthest = np.fmax(np.abs(seen.low - sound.expected), np.abs(seen.high - sound.expected))
        return np.where(self._breaks[sound.slot], np.inf, farthest)

    def _contains(self, sound: Comparison) -> Array:
        seen, breaks = self._seen[sound.slot], self._breaks[sound.slot]
        is_wrong = breaks | (self.strays(sound) > _WRONG_AT * sound.bounds)
        # Noise round the truth is thus allowed CONSTANT times its largest deviation, as in the sound allowance.
        slack = (CONSTANT - 1) / 2 * self._rounded[sound.slot].width
        slack = slack + np.maximum(self._model.bounds[sound.slot], sound.bounds)
        is_near = (sound.got >= seen.low - slack) & (sound.got <= seen.high + slack)
        return np.asarray(np.where(np.isfinite(sound.got), is_wrong & is_near, breaks))

    def explains(self, sound: Comparison, wanted: Array, samples: int) -> Array:
        """Where the model is wrong too, and in the same way. Samples are drawn until all that is `wanted` is so."""
        if sound.slot not in self._seen:
            return np.asarray(False)
        while (wanted & ~(explained := self._contains(sound))).any() and self._samples < samples:
            for _ in range(min(1 + self._samples // 3, samples - self._samples)):
                self._draw()
        return explained


def is_beyond(models: Iterable[Reach], sound: Comparison, unexcused: Array, failing: int) -> bool:
    """Whether further samples would leave a result wrong. Of its `failing` elements, the `unexcused` ones are left.

    A few samples may fall short in some elements, but not in most of many, nor by a factor of hundreds.
    """
    widest = sound.bounds
    for model in models:
        widest = np.fmax(widest, CONSTANT * model.strays(sound))
    errors = np.where(np.isnan(sound.got), np.inf, np.abs(sound.got - sound.expected))
    ratios = np.asarray(errors / widest)[unexcused]
    if (np.isfinite(ratios) & (ratios > PLAINLY_WRONG)).any():
        return True
    return bool(np.count_nonzero(ratios > _CLEARLY) > max(failing / 2, min(_MANY, unexcused.size / 2)))

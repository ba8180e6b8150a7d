"""The statistics of the accuracy test. They ask whether a result as a whole is worse than a baseline's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from diffcheck.core.case import Focus
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.native.rounding import Jump
from diffcheck.strategies.formats import Array
from diffcheck.strategies.realistic import ROUNDED_ONCE, STEPWISE

from .measurement import Baseline, Measured, errors_of
from .parts import WHOLE, Part, parts

M = TypeVar("M", bound=Measured)

EXCESS, BIAS, DIRECTION = "excess", "bias", "direction"
STATISTICS = (BIAS, EXCESS, DIRECTION)
# The errors beyond this quantile count as if they were at it: rare ones are the allowance's matter. In a half type many
# inputs of a quantiser cross a boundary, and there either side is right.
_KEPT, _KEPT_OF_A_QUANTISER = 0.98, 0.7

# By whether some step is in a half type. In a wider one, library functions alone are a few roundoffs off.
_MOST_EXCESS, _MOST_BIAS = {True: 4.0, False: 16.0}, {True: 1.5, False: 16.0}
# A rounded constant is amplified as rounding is. That counts from this many roundoffs of noise on, or where the origin
# is this many times as large as the change.
_AMPLIFIES_FROM = 3.0
_MOST_DIRECTION, _LEAST_FOR_DIRECTION = 0.3, 64  # over the baseline's share; elements
_IN_A_PART = 2.0  # times the bias: its few rows share their rounding errors
_BESIDE_A_RIVAL = 2.0  # an excuse covers an error up to so many times its own
_ROUGH = 2.0**-16  # stands for the roundoff where finite differences give the truth
_SWAMPED = 0.2  # where rounding alone costs this share of a result, kernels differ too much to be compared
_STANDARD_ERRORS = 4.0
_TYPICAL = 0.75  # the quantile of magnitudes against which smaller elements are judged
_ENOUGH, _CLEARLY = 100, 1.3  # a shrunk case keeps so many elements, and stays so far beyond its bound


def _quantile(signed: Array, share: float) -> float:
    """Of their magnitudes."""
    values, place = np.abs(signed), math.ceil(share * (len(signed) - 1))
    values.partition(place)
    return float(values[place])


def _capped(errors: Array, kept: float = _KEPT) -> Array:
    cap = _quantile(errors, kept)
    return np.minimum(np.maximum(errors, -cap), cap)


def _stacked(arrays: Sequence[Array]) -> Array:
    """Where shapes depend on the values, each array is flattened and filled up with NaN."""
    if len({each.shape for each in arrays}) == 1:
        return np.array(arrays)
    longest = max(each.size for each in arrays)
    return np.stack([np.pad(each.ravel(), (0, longest - each.size), constant_values=np.nan) for each in arrays])


def _rms(values: Array) -> float:
    return math.sqrt(values @ values / len(values))


@dataclass(frozen=True, eq=False, kw_only=True)
class Shortfall(Mismatch):
    """`got` is a statistic, `expected` what it is for a perfect kernel, and `allowed` how far it may be from that."""

    focus: Focus
    cases: int
    count: int  # of the elements behind it
    margin: float  # that chance could add, where several cases are pooled
    unit: float  # of the statistic, as a relative error
    shared: float = 0.0  # the part of `allowed` that the baseline's own bias accounts for
    # For the repro of a single case. `failing` marks the elements that count.
    kept: float  # the quantile at which errors are capped
    truth: Array  # of the change, where the call adds to an origin
    scale: Array  # the divisor of each of their errors
    places: tuple[Array, ...] = ()  # of a thinned result, to which all this then refers

    @property
    def relative(self) -> float:
        """The error's size, for a bias or an excess."""
        return abs(self.got) * self.unit

    @property
    def is_proven(self) -> bool:
        return abs(self.got - self.expected) > self.allowed + self.margin

    def is_as_clear_as(self, original: Mismatch) -> bool:
        assert isinstance(original, Shortfall)
        clearly = min(_CLEARLY, original.excess)
        if self.focus.statistic == EXCESS and self.count < _ENOUGH:  # among many tries, luck would find a mild one
            return self.count >= min(original.count, 4) and self.excess >= max(original.excess * 0.6, clearly)
        return self.count >= min(original.count, _ENOUGH) and self.excess >= clearly


class Pooled(Generic[M]):
    """One result of several cases that have the same shapes and options. Axis 0 of each array is the case."""

    def __init__(self, measurements: Sequence[M], slot: Slot, gain: float = 1.0) -> None:
        """With a `gain`, it is as if the subject's results were so many times as large."""
        self.measurements, self.slot, readings = measurements, slot, [each.readings[slot] for each in measurements]
        self.fmt, self.truth = readings[0].fmt, _stacked([each.truth for each in readings])
        self.signal = _stacked([each.truth - each.origin for each in readings])
        self.errors = _stacked([(each.got - each.origin) * gain for each in readings]) - self.signal
        self.is_judged, self.is_rough = ~np.isnan(self.truth), readings[0].is_rough
        self.origin = self.truth - self.signal if any(np.any(each.origin) for each in readings) else None

    @cached_property
    def spacing(self) -> Array:
        """Between the format's numbers, round each true value."""
        return np.asarray(np.fmax(np.ldexp(self.fmt.roundoff, np.frexp(self.truth)[1]), self.fmt.subnormal))

    @property
    def is_rounded_correctly(self) -> bool:
        """But for near ties, and for what cancels in float32. Then no statistic can fail."""
        return not (np.abs(self.errors) > 0.55 * self.spacing).sum() > self.is_judged.sum() // 200

    def parts(self, *, met_half: bool) -> Iterator[Part]:
        yield Part(WHOLE, np.True_)
        operands = [each.readings[self.slot].operand for each in self.measurements]
        known = [each for each in operands if each is not None]
        if met_half and not self.is_rough:
            yield from parts(self.signal, _stacked(known) if len(known) == len(operands) else None)

    def beside(self, name: str, rivals: Sequence[Baseline] | None = None) -> "Contrast":
        return Contrast(self, name, rivals)


class Contrast:
    """A pooled result beside a baseline, or beside the rivals that stand for an excuse."""

    def __init__(self, pooled: Pooled[Any], name: str, rivals: Sequence[Baseline] | None) -> None:
        self._pooled, self._name, self._is_rival = pooled, name, rivals is not None
        own = [each.baseline(name) for each in pooled.measurements]
        self.met_half = own[0].met_half or pooled.fmt.is_half
        self.roundoff = max(own[0].roundoff, pooled.fmt.roundoff, _ROUGH if pooled.is_rough else 0)
        self._has_excess = not (own[0].is_opaque and name == STEPWISE)
        quantises = Jump.QUANTISES in pooled.measurements[0].jumps
        self._kept = _KEPT_OF_A_QUANTISER if quantises and self.met_half else _KEPT
        pairs = zip(pooled.measurements, rivals or own, strict=True)
        self._theirs = _stacked([errors_of(rival, pooled.slot, each.readings[pooled.slot]) for each, rival in pairs])

    def shortfalls(self) -> list[Shortfall]:
        """Those beyond their bounds, whether or not chance could explain them."""
        found = (each for part in self._pooled.parts(met_half=self.met_half) for each in self.statistics(part))
        # Of the many parts that have only an element or two, some are always beyond their bounds.
        return [each for each in found if each.excess > 1 + (each.focus.part != WHOLE) * 2 / each.count]

    def at(self, focus: Focus) -> Shortfall | None:
        """One statistic of one part, if the result has that part."""
        named = (part for part in self._pooled.parts(met_half=self.met_half) if part.name == focus.part)
        found = (each for part in named for each in self.statistics(part))
        return next((each for each in found if each.focus.statistic == focus.statistic), None)

    def statistics(self, part: Part) -> Iterator[Shortfall]:
        pooled = self._pooled
        mask = pooled.is_judged & part.mask
        if not (count := len(places := np.flatnonzero(mask))):
            return
        signal = pooled.signal.take(places)
        scale = np.hypot(signal, _quantile(signal, _TYPICAL))
        ours, theirs = (_capped(each.take(places) / scale, self._kept) for each in (pooled.errors, self._theirs))
        signal = signal / scale
        noise = max(_rms(theirs), _rms(_capped(pooled.spacing.take(places) / scale)) / math.sqrt(12))
        if noise > _SWAMPED * (size := _rms(signal)) and not self._is_rival:
            return

        def shortfall(
            statistic: str, got: float, allowed: float, margin: float, unit: float = 1, shared: float = 0
        ) -> Shortfall:
            numbers = (got, 0.5 if statistic == DIRECTION else 0.0, allowed, mask[0])
            focus = Focus(pooled.slot, statistic, part.name, self._name)
            return Shortfall(
                Kind.ACCURACY,
                pooled.slot,
                "",
                (),
                *numbers,
                focus=focus,
                cases=len(mask),
                count=count,
                margin=margin,
                unit=unit,
                shared=shared,
                kept=self._kept,
                truth=pooled.signal[0],
                scale=scale,
                places=pooled.measurements[0].readings[pooled.slot].places,
            )

        cases = places // mask[0].size if len(mask) > 1 else None
        (bias, doubt), (their_bias, their_doubt) = (_slope(each, signal, cases) for each in (ours, theirs))
        origin = 0.0 if pooled.origin is None else _rms(pooled.origin.take(places) / scale)
        amplified = max(max(noise / self.roundoff, origin) / size / _AMPLIFIES_FROM, 1)
        allowed = _MOST_BIAS[self.met_half] * amplified * (1 if part.name == WHOLE else _IN_A_PART)
        shared = abs(their_bias) / self.roundoff if bias * their_bias > 0 else 0.0
        shared *= _BESIDE_A_RIVAL if self._is_rival else 1
        margin = _STANDARD_ERRORS * max(doubt, their_doubt) / self.roundoff
        yield shortfall(BIAS, bias / self.roundoff, allowed + shared, margin, self.roundoff, shared)
        if pooled.is_rough:
            return
        # Even a good fused kernel has parts where a rounded operand costs it more than the store does.
        if self._has_excess and (part.has_excess if self._name == STEPWISE else part.name == WHOLE):
            allowed = _BESIDE_A_RIVAL if self._is_rival else _MOST_EXCESS[self.met_half]
            yield shortfall(EXCESS, _rms(ours) / noise, allowed, allowed * 3 / math.sqrt(count), noise)
        if part.name == WHOLE and self._name == ROUNDED_ONCE and self.met_half and count >= _LEAST_FOR_DIRECTION:
            signs = np.sign(pooled.truth[mask])
            share, their_share = (_toward_zero(each, signs) for each in (ours, theirs))
            margin = _STANDARD_ERRORS / 2 / math.sqrt(count)
            yield shortfall(DIRECTION, share, _MOST_DIRECTION + abs(their_share - 0.5), margin)


def _slope(errors: Array, signal: Array, cases: Array | None) -> tuple[float, float]:
    """Of the errors on the true values, with its standard error. Only errors of different cases are independent."""
    if cases is None:
        return float(errors @ signal / (signal @ signal)), math.inf
    sums, weights = np.bincount(cases, errors * signal), np.bincount(cases, signal * signal)
    slope, count = sums.sum() / weights.sum(), np.count_nonzero(weights)
    scatter = math.sqrt(np.square(sums - slope * weights).sum() * count / (count - 1)) if count > 1 else math.inf
    return float(slope), scatter / weights.sum()


def _toward_zero(errors: Array, signs: Array) -> float:
    """Their share. An exact element counts for half."""
    return float(1 - np.sign(errors) @ signs / len(signs)) / 2

"""The accuracy test on a real result, which may be huge: it is judged on a typical part and on its worst elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.native.nearest import stored
from diffcheck.native.rounding import Jump
from diffcheck.strategies.formats import Array, Format, Shape
from diffcheck.strategies.realistic import STEPWISE

from .accuracy import BIAS, EXCESS, Pooled, Shortfall
from .measurement import Baseline, Reading
from .parts import WHOLE, Part

_GROUPS = 8  # into which the typical part is cut, to tell a bias from chance
_MOST_AT_ONE_ELEMENT = {True: 32.0, False: 256.0}  # times the noise round it, by whether it is in a half type
_BESIDE_A_RIVAL = 4.0  # an excuse covers an element's error up to so many times the noise that it has there
_SLACK = {BIAS: 1.02, EXCESS: 2.5}
MASKED = -9e3  # models add anything from -1e4 to -inf to a score that they mask


@dataclass
class Sample:
    """Some rows and columns of one result, seen as a matrix. Values are float64, and NaN where they are left out."""

    slot: Slot
    shape: Shape
    rows: Array
    columns: Array
    typical: tuple[int, int]  # so many of them were chosen at random; the others are where it differs most
    fmt: Format  # in which it is stored
    arithmetic: Format  # the coarsest of its steps
    got: Array
    baseline: Array  # what a stepwise kernel gives
    jumps: frozenset[Jump] = frozenset()
    truth: Array | None = None

    @property
    def is_half(self) -> bool:
        return self.arithmetic.is_half

    def index(self, row: int, column: int) -> tuple[int, ...]:
        flat = int(self.rows[row]) * math.prod(self.shape[-1:]) + int(self.columns[column])
        return tuple(map(int, np.unravel_index(flat, self.shape)))


@dataclass(frozen=True)
class Judgement:
    excess: float  # its root mean square error, over the baseline's
    resolution: float  # 1 where rounding swamps it, and 0 where it is 0 throughout
    mismatch: Mismatch | None = None
    relative: float = 0.0  # the mismatch's size, as a share of a typical element


@dataclass
class _Group:
    """A part of a sample, as the accuracy test takes a case."""

    readings: dict[Slot, Reading]
    own: Baseline
    jumps: frozenset[Jump]

    def baseline(self, name: str) -> Baseline:
        return self.own


def _truth(sample: Sample) -> Array:
    """NaN where nothing can be said. Of a mask, only that it masks."""
    truth = sample.truth
    assert truth is not None
    is_masked = truth < MASKED
    if is_masked.any() and (is_masked | (truth == 0)).all():
        truth = np.where(is_masked & (sample.got < MASKED), np.nan, truth)
    return np.where(np.isfinite(truth + sample.baseline), truth, np.nan)


def _is_usual(sample: Sample, truth: Array) -> Array:
    """Zeros are judged absolutely, element by element."""
    return np.asarray((np.abs(truth) > sample.fmt.accumulator.tiny**0.5) & np.isfinite(sample.got))


def counted(sample: Sample) -> tuple[Array, Array]:
    """The flat positions of the elements that the statistics take, and their truth."""
    truth, typical = _truth(sample), tuple(map(slice, sample.typical))
    positions, counts = sample.rows[:, None] * math.prod(sample.shape[-1:]) + sample.columns, _is_usual(sample, truth)
    return positions[typical][counts[typical]], truth[typical][counts[typical]]


def _statistics(sample: Sample, truth: Array, rival: Array | None) -> list[Shortfall]:
    slot, typical = sample.slot, tuple(map(slice, sample.typical))
    is_usual = _is_usual(sample, truth)

    def cut(values: Array) -> list[Array]:
        return np.array_split(values[typical].ravel(), _GROUPS)

    def baselines(values: Array) -> list[Baseline]:
        return [Baseline({slot: each}, sample.arithmetic.roundoff, sample.is_half) for each in cut(values)]

    parts = zip(cut(sample.got), cut(np.where(is_usual, truth, np.nan)), baselines(sample.baseline), strict=True)
    # Like a quantiser's boundaries, near ties move a good share of the elements.
    jumps = frozenset({Jump.QUANTISES} if sample.jumps else ())
    groups = [_Group({slot: Reading(got, right, sample.fmt)}, own, jumps) for got, right, own in parts]
    contrast = Pooled(groups, slot).beside(STEPWISE, None if rival is None else baselines(rival))
    return list(contrast.statistics(Part(WHOLE, np.True_)))


def noise_round(sample: Sample, baseline: Array) -> Array:
    """How far sound rounding moves each element, by what it does to that element, its row and its column."""
    truth = np.nan_to_num(_truth(sample))
    errors = np.nan_to_num(stored(baseline, sample.fmt) - _truth(sample), posinf=0, neginf=0)
    squares = np.square(errors) + np.square(truth * sample.arithmetic.roundoff) / 3
    rows, columns, whole = squares.mean(1, keepdims=True), squares.mean(0, keepdims=True), np.median(squares.mean(1))
    noise = np.sqrt(np.maximum(np.maximum(squares, whole), np.maximum(rows, columns)))
    # Terms that cancel exactly in the baseline need not in another order, and nothing tells their size.
    noise = np.where(np.abs(truth) < noise, noise.max(initial=0), noise)
    return np.asarray(np.maximum(noise, max(sample.fmt.subnormal, sample.fmt.accumulator.tiny)))


def _worst_element(sample: Sample, truth: Array, rival: Array | None) -> Mismatch | None:
    allowed = noise_round(sample, sample.baseline) * _MOST_AT_ONE_ELEMENT[sample.is_half]
    lost = ~np.isfinite(sample.got) & np.isfinite(truth)
    if rival is not None:
        allowed = np.maximum(allowed, noise_round(sample, rival) * _BESIDE_A_RIVAL)
        lost &= np.isfinite(rival) | (not sample.slot.is_gradient)  # our upstream gradients may be too large
    ratios = np.nan_to_num(np.abs(sample.got - truth) / allowed, posinf=0) * (not sample.jumps)
    ratios[lost] = np.inf
    if not ratios.max(initial=0) > 1:
        return None
    row, column = at = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
    numbers = (float(sample.got[at]), float(truth[at]), float(allowed[at]))
    kind = Kind.NON_FINITE if lost[at] else Kind.VALUE
    return Mismatch(kind, sample.slot, "", sample.index(row, column), *numbers, failing=ratios > 1)


def _resolution(found: Sequence[Shortfall], truth: Array) -> float:
    """By the statistic that would tell first. Over a few elements, only the excess can."""
    if not found:
        return float(np.nan_to_num(truth).any())
    reaches = ((x.allowed + x.margin + abs(x.got)) * x.unit * _SLACK[x.focus.statistic] for x in found)
    return min(1.0, *reaches)


def _relative(sample: Sample, shortfall: Shortfall) -> float:
    """As a share of the true values."""
    size = math.sqrt(np.square(counted(sample)[1] / shortfall.scale).mean())
    return shortfall.relative / (size if shortfall.focus.statistic == EXCESS else 1)


def judged(sample: Sample, rival: Array | None = None) -> Judgement | None:
    """None if no element has a truth. With a `rival`, only what is clearly worse than that is a mismatch."""
    if np.isnan(truth := _truth(sample)).all():
        return None
    found = _statistics(sample, truth, rival)
    excess = next((each.got for each in found if each.focus.statistic == EXCESS), math.nan)
    judgement = Judgement(excess, _resolution(found, truth))
    element = _worst_element(sample, truth, rival)
    proven = sorted((each for each in found if each.is_proven), key=lambda each: each.focus.statistic != EXCESS)
    if proven and not (element and element.kind is Kind.NON_FINITE):
        return replace(judgement, mismatch=proven[0], relative=_relative(sample, proven[0]))
    if element is None:
        return judgement
    size = max(abs(element.expected), float(np.nanmean(np.abs(truth))), sample.fmt.tiny)
    return replace(
        judgement, mismatch=element, relative=np.nan_to_num(abs(element.got - element.expected) / size, nan=1)
    )


def times_the_noise(sample: Sample, mismatch: Mismatch) -> float:
    """For one element."""
    return mismatch.excess * _MOST_AT_ONE_ELEMENT[sample.is_half]


def as_a_bound(sample: Sample) -> Shortfall | None:
    """The excess that another result for the same elements may have."""
    return next((each for each in _statistics(sample, _truth(sample), None) if each.focus.statistic == EXCESS), None)


def plain_bias(sample: Sample) -> float | None:
    """By what share the result is too large, if that is most of what is wrong with it."""
    found = {each.focus.statistic: each for each in _statistics(sample, _truth(sample), None)}
    bias, excess = found.get(BIAS), found.get(EXCESS)
    is_plain = bias and excess and bias.margin < abs(bias.got) / 3 and bias.relative > 0.85 * _relative(sample, excess)
    return bias.got * bias.unit if bias and is_plain else None

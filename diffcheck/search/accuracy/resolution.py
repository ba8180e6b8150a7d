"""How accurate a result is, and how small an error in it the accuracy test would have caught."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from diffcheck.core.case import Focus
from diffcheck.core.slot import Slot
from diffcheck.oracle.accuracy import BIAS, EXCESS, Pooled
from diffcheck.oracle.measurement import Measurement
from diffcheck.oracle.parts import WHOLE
from diffcheck.strategies.realistic import STEPWISE

COARSEST = 0.1  # a result with a coarser resolution counts as not tested
_FINE = 2.2  # roundoffs: 0.86% in bfloat16


@dataclass(frozen=True)
class Accuracy:
    """One result in one dtype."""

    dtype: str
    result: str
    excess: float  # its root mean square error, over that of a kernel that rounds each step
    bias: float  # how much too large it is, in roundoffs
    resolution: float | None  # 0.01 is 1%; None for a result that is exact or 0, and so is judged absolutely

    @property
    def is_too_coarse(self) -> bool:
        return self.resolution is not None and self.resolution > COARSEST


def _is_caught(measurements: Sequence[Measurement], focus: Focus, gain: float) -> bool:
    bias = Pooled(measurements, focus.slot, gain).beside(STEPWISE).at(focus)
    return bias is not None and bias.is_proven


def accuracy_of(measurements: Sequence[Measurement], slot: Slot) -> tuple[Accuracy, bool]:
    """And whether more cases would be wasted on it."""
    pooled, dtype, focus = Pooled(measurements, slot), measurements[0].case.dtype, Focus(slot, BIAS, WHOLE, STEPWISE)
    contrast = pooled.beside(STEPWISE)
    bias, excess = contrast.at(focus), contrast.at(focus._replace(statistic=EXCESS))
    if bias is None:
        is_zero = not any(np.any(each.readings[slot].got - each.readings[slot].origin) for each in measurements)
        return Accuracy(dtype, str(slot), 0.0, 0.0, None if is_zero else 1.0), True
    if not pooled.errors[pooled.is_judged].any():
        return Accuracy(dtype, str(slot), 0.0, 0.0, None), True
    resolution = (bias.allowed + bias.margin + abs(bias.got)) * bias.unit * 1.02
    while resolution < 1 and not all(_is_caught(measurements, focus, 1 + sign * resolution) for sign in (1, -1)):
        resolution *= 1.1
    row = Accuracy(dtype, str(slot), excess.got if excess else math.nan, bias.got, float(min(resolution, 1)))
    return row, resolution <= _FINE * bias.unit or bias.margin <= bias.allowed / 4


def percent(share: float) -> str:
    """Rounded up to two digits."""
    unit = 10.0 ** (math.floor(math.log10(100 * share)) - 1)
    return f"{math.ceil(100 * share / unit) * unit:.3g}%"


def evidence(rows: Iterable[Accuracy]) -> str:
    """What a pass is worth, by the coarsest result of each dtype."""
    coarsest: dict[str, float] = {}
    for row in (row for row in rows if not row.is_too_coarse):
        coarsest[row.dtype] = max(coarsest.get(row.dtype, 0), row.resolution or 0)
    caught = ", ".join(f"{percent(share)} in {dtype}" for dtype, share in coarsest.items() if share)
    exact = ", ".join(dtype for dtype, share in coarsest.items() if not share)
    return "; ".join(
        filter(None, (caught and f"would have caught an error of {caught}", exact and f"exact in {exact}"))
    )

"""The cheap tests of a large result. They run in parts, on a GPU if there is one, and only their answers come back."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Tensor
from diffcheck.native.processors import Processor
from diffcheck.strategies.formats import Array

from .allowance import roundoff_of_sizes
from .blocks import block_size
from .neighbours import Neighbours


class Strays(NamedTuple):
    worst: float  # NaN if any element's error is
    number: int  # of the elements beyond the bound


def strays(
    ours: Array, theirs: Array, floor: float, bound: float, dtype: np.dtype[np.floating], on: Processor
) -> Strays:
    """Each error counts over `floor` plus the size of their element. It is worked out in `dtype`."""
    if not floor < float(np.finfo(dtype).max * np.finfo(dtype).eps) / 8:  # the divisor could overflow
        return Strays(np.nan, theirs.size)
    ours, theirs, step, xp = ours.reshape(-1), theirs.reshape(-1), block_size(on), on.xp
    worst, number = [0.0], 0
    for start in range(0, theirs.size, step):
        got, expected = (on.upload_as(each[start : start + step], dtype) for each in (ours, theirs))
        errors = xp.abs(got - expected) / (xp.abs(expected) + floor)
        worst.append(float(on.download(xp.max(errors))))
        number += 0 if worst[-1] <= bound else int(on.download(xp.sum(errors > bound)))
    return Strays(float(np.max(worst)), number)


def needs_no_sample(
    formula: Formula,
    case: Case,
    results: Mapping[Slot, Array],
    truth: Mapping[Slot, Tensor],
    neighbours: Neighbours,
    on: Processor,
) -> bool:
    """Whether an `Expectation` would pass these results at once. `truth` lies on the processor."""
    xp, got, least = on.xp, dict[Slot, Tensor](), dict[Slot, Tensor]()

    def holds(condition: Tensor) -> bool:
        return bool(xp.all(condition))

    for slot, result in results.items():
        fmt, sizes = formula.format_of(case, slot), xp.abs(truth[slot])
        if not holds(sizes <= fmt.max / 2):
            return False
        got[slot], least[slot] = on.upload_as(result, np.dtype(np.float64)), roundoff_of_sizes(sizes, fmt)
        error = xp.abs(got[slot] - truth[slot])
        if not holds(is_within := error <= least[slot]):
            lent = neighbours.lent(slot, sizes, least[slot], on)
            if lent is None or not holds(is_within | (error <= lent)):
                return False
    ours, right, allowed = (formula.totals(each, case.options) for each in (got, truth, least))
    return all(holds(xp.abs(ours[says] - right[says]) <= allowed[says]) for says in ours)

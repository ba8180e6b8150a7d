"""Finds the dimensions along which a user's reference grows faster than its inputs, before a long case meets them."""

import bisect
import math
from dataclasses import replace

from diffcheck.errors import UsageError
from diffcheck.native.precision import STRICT
from diffcheck.native.rounding import Rounder
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import simulate
from diffcheck.search.calls.generate import ordinary_case
from diffcheck.strategies.spec import BATCH
from diffcheck.strategies.triggers import VERY_LONG, Extent, Trigger

_MOST_ELEMENTS = 2**25  # in one of the reference's arrays, of which a simulated run holds several in float64
_QUICK_ELEMENTS, _QUICK_STEPS = 2**19, 600
_MEASURED_AT = (32, 64)
_FASTER_THAN_LINEAR = 1.25  # as an exponent


def _cost(op: Op, dim: str, size: int) -> Rounder:
    case = ordinary_case(op, "float32", gradients=False, trigger=Trigger(Extent("long", ((dim, size),))))
    rounder = Rounder(case.arithmetic, STRICT, 0)
    simulate(op, case, rounder, jitter_inputs=False)
    return rounder


def _longest(op: Op, dim: str) -> tuple[float, float]:
    """At which one case still fits the memory, and at which dozens are still quick."""
    near = op.domain.nearest(dim, _MEASURED_AT[0])
    far = op.domain.nearest(dim, max(_MEASURED_AT[1], 2 * near))
    if far == near:
        return math.inf, math.inf
    try:
        small, large = _cost(op, dim, near), _cost(op, dim, far)
    except UsageError:  # if the search draws such a size, it will say so
        return math.inf, math.inf
    exponent = math.log(max(large.largest, 1) / max(small.largest, 1)) / math.log(far / near)

    def reaching(elements: int) -> float:
        is_steep = exponent > _FASTER_THAN_LINEAR
        return max(far * (elements / large.largest) ** (1 / exponent), far) if is_steep else math.inf

    looping = (
        max(far * _QUICK_STEPS / large.steps, far) if large.steps > _FASTER_THAN_LINEAR * small.steps else math.inf
    )
    return reaching(_MOST_ELEMENTS), min(reaching(_QUICK_ELEMENTS), looping)


def affordable(op: Op) -> tuple[Op, list[str]]:
    """The op without the sizes at which its reference would run out of memory, and what that leaves out."""
    sizes, quick, left_out = dict(op.domain.sizes), {}, []
    for dim in op.domain.dims:
        allowed = op.domain.allowed(dim)
        is_stated = not isinstance(allowed, range)  # sizes that were listed one by one are each meant
        if is_stated or (dim == BATCH and not max(op.domain.batch_ranks)):
            continue
        longest, quick[dim] = _longest(op, dim)
        if longest < min(allowed[-1], VERY_LONG):
            sizes[dim] = allowed[: bisect.bisect_right(allowed, longest)]
            left_out.append(f"sizes of {dim} above {sizes[dim][-1]:,}, for which the reference needs too much memory")
    return replace(op, domain=replace(op.domain, sizes=sizes, quick_sizes=quick)), left_out

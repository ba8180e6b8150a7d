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
_MEASURED_AT = (32, 64)
_FASTER_THAN_LINEAR = 1.25  # as an exponent


def _largest_array(op: Op, dim: str, size: int) -> int:
    case = ordinary_case(op, "float32", gradients=False, trigger=Trigger(Extent("long", ((dim, size),))))
    rounder = Rounder(case.arithmetic, STRICT, 0)
    simulate(op, case, rounder, jitter_inputs=False)
    return max(rounder.largest, 1)


def _longest(op: Op, dim: str) -> float:
    near = op.domain.nearest(dim, _MEASURED_AT[0])
    far = op.domain.nearest(dim, max(_MEASURED_AT[1], 2 * near))
    if far == near:
        return math.inf
    try:
        small, large = _largest_array(op, dim, near), _largest_array(op, dim, far)
    except UsageError:  # if the search draws such a size, it will say so
        return math.inf
    exponent = math.log(large / small) / math.log(far / near)
    return max(far * (_MOST_ELEMENTS / large) ** (1 / exponent), far) if exponent > _FASTER_THAN_LINEAR else math.inf


def affordable(op: Op) -> tuple[Op, list[str]]:
    """The op without the sizes at which its reference would run out of memory, and what that leaves out."""
    sizes, left_out = dict(op.domain.sizes), []
    for dim in op.domain.dims:
        allowed = op.domain.allowed(dim)
        is_stated = not isinstance(allowed, range)  # sizes that were listed one by one are each meant
        if is_stated or (dim == BATCH and not max(op.domain.batch_ranks)):
            continue
        if (longest := _longest(op, dim)) < min(allowed[-1], VERY_LONG):
            sizes[dim] = allowed[: bisect.bisect_right(allowed, longest)]
            left_out.append(f"sizes of {dim} above {sizes[dim][-1]:,}, for which the reference needs too much memory")
    return replace(op, domain=replace(op.domain, sizes=sizes)), left_out

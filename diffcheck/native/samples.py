"""The samples of simulated rounding. Each stands for a kind of sound hardware or kernel."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Sample:
    # Real rounding keeps equal values equal, and random noise doesn't. So some samples leave the inputs alone, and add
    # the same noise to all elements of a result.
    keeps_ties: bool = False
    nearest: Literal["dtype", "accumulator"] | None = None  # it really rounds, to that format, and adds no noise
    flushes: bool = False  # subnormal numbers become 0
    flushes_early: bool = False  # so do the smallest normal ones, as where products are taken in another order
    reorders: bool = False  # where a model of a fault knows two orders of work, it takes the less usual one
    # Backward rules often multiply by the upstream gradient first, where ours do so last. A small one then brings each
    # intermediate of its shape closer to underflow.
    takes_upstream_first: bool = False
    headroom: float = 0.0  # where an overflow's symptom is wanted: how early it comes, from 0 to 1


_FIRST_ROUND = (
    Sample(),
    Sample(flushes=True, flushes_early=True, reorders=True),
    Sample(keeps_ties=True),
    Sample(flushes=True, reorders=True),
    Sample(nearest="dtype", headroom=0.5),
    Sample(keeps_ties=True, flushes=True, flushes_early=True, reorders=True, headroom=0.5),
    Sample(nearest="accumulator", headroom=0.5),
    Sample(flushes=True, reorders=True, takes_upstream_first=True, headroom=0.5),
    Sample(keeps_ties=True, headroom=1),
    Sample(flushes=True, flushes_early=True, reorders=True, headroom=1),
    Sample(headroom=1),
    Sample(keeps_ties=True, flushes=True, reorders=True, headroom=1),
)
# What has no noise would give the same again.
_LATER_ROUND = tuple(replace(each, nearest=None, takes_upstream_first=False) for each in _FIRST_ROUND)
SAMPLES = (*_FIRST_ROUND, *_LATER_ROUND * 4)
FIRST_SMOOTH = 1 + max(number for number, each in enumerate(SAMPLES) if each.nearest or each.takes_upstream_first)

"""The sizes on which kernels dispatch: large ones, aligned ones, real models' widths, and those that a kernel names."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .domain import Domain, batch_label, is_batch, product
from .spec import BATCH, BROADCAST_BATCH
from .triggers import Extent

BEYOND_A_GRID, LARGEST_ALLOWED = "beyond 65,535", "largest allowed"
_PAST_UINT16 = 1025 * 64  # also half a block over a multiple of 128
# Each class at several magnitudes, since a fast path may have an upper threshold as well as a lower one.
_CLASSES = {
    "large and aligned": ((8192, 512, 1024, 2048), (4096, 16_384, 32_768)),
    "large multiple of 8": ((4104, 520, 1040), (2080, 264, 16_392)),
    "large and one over": ((8193, 1025), (513, 2049, 32_769)),
    "half a block over": ((192, 320, 1088), (384, 576, 4224)),
    "model width": ((80, 96, 768, 3072), (24, 40, 48, 72, 112, 160, 1280, 1536, 2560, 5120, 11_008, 14_336, 50_257)),
}
_CROSSED = ((4352, 16), (1280, 64), (1025, 32), (2056, 8))  # one axis, and the others
_MILLION = 2**19 + 2**10 + 8  # beside an axis of 2
_USUAL, _MOST = 2**17, 2**22  # elements of the inputs: what the other axes may fill up to, and the most of any case
_FLOPS_PER_ELEMENT = 32
_NAMED, _MOST_NAMED, _LARGEST_PAIR = "a constant of its code", 40, 2**19


class Tier(NamedTuple):
    funds: int  # elements to spend on it, in one dtype
    extents: list[Extent]
    is_essential: bool  # a report names its triggers if they were not reached


def _count(domain: Domain, sizes: Mapping[str, int]) -> int:
    batch = math.prod(size for label, size in sizes.items() if is_batch(label))
    whole = {**sizes, BATCH: batch, BROADCAST_BATCH: batch}
    return sum(math.prod(product(dim, whole) for dim in each.dims) for each in domain.inputs)


def load(domain: Domain, sizes: Mapping[str, int]) -> int:
    """What a case costs, in elements. Axes that share no input may still meet in a product, or in an output."""
    return max(_count(domain, sizes), math.prod(sizes.values()) // _FLOPS_PER_ELEMENT)


def _above(size: int, multiple: int) -> int:
    return (size // multiple + 1) * multiple


def _round(constants: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Each may be a threshold, a block or a remainder."""
    thresholds = [each for each in constants if each > 6]
    likely = [size for each in thresholds for size in (each + 1, _above(each, 256 if each > 128 else 16))]
    others = [size for each in thresholds for size in (each - 1, 2 * each, 3 * each, each + each // 2, _above(each, 8))]
    for block, threshold in itertools.combinations(sorted(constants), 2):
        likely += [_above(threshold, block), block * threshold + 1] if threshold > 6 else []
        others += [block * (threshold + 1), 2 * threshold + block]
    for remainder, block, threshold in itertools.combinations(sorted(constants)[-6:], 3):
        others.append(_above(threshold, block) + remainder)
    return thresholds, likely, others


class _Extents:
    def __init__(self, domain: Domain, rng: random.Random) -> None:
        self._domain, self._rng, first = domain, rng, domain.inputs[0]
        ranks = [rank for rank in domain.batch_ranks if rank] if BATCH in domain.dims else []
        self._rank = min(ranks, key=lambda rank: abs(rank + first.fixed_rank - 2), default=0)
        self._may_drop_the_batch = first.fixed_rank > 1 and 0 in domain.batch_ranks
        named = [dim for dim in domain.dims if dim != BATCH]
        self._labels = [*map(batch_label, range(self._rank)), *named]
        self.free = [label for label in self._labels if len(domain.allowed(label)) > 1]
        last = first.dims[-1] if first.dims else ()
        self._last = batch_label(0) if last in ((BATCH,), (BROADCAST_BATCH,)) else next(iter(last[-1:]), None)

    def of(self, name: str, wanted: Mapping[str, int], beside: int = 2) -> Iterator[Extent]:
        """The other axes get the size `beside`, as many as fit. The last one, along which kernels vectorise, first."""
        domain, rng = self._domain, self._rng
        has_batch = any(map(is_batch, wanted)) or not self._may_drop_the_batch or rng.random() < 0.5
        others = [label for label in self._labels if label not in wanted and (has_batch or not is_batch(label))]
        sizes = {label: domain.nearest(label, size) for label, size in (*wanted.items(), *((x, 1) for x in others))}
        others.sort(key=lambda label: (label != self._last, rng.random()))
        for size in dict.fromkeys((2, beside)) if beside > 1 else ():
            for place, label in enumerate(others):
                wider = sizes | {label: domain.nearest(label, size)}
                if load(domain, wider) <= (_MOST if (size, place) == (2, 0) else _USUAL):
                    sizes = wider
        is_reached = all(sizes[label] >= size for label, size in wanted.items())
        if load(domain, sizes) <= _MOST:
            yield Extent(name if is_reached else LARGEST_ALLOWED, tuple(sizes.items()), self._rank * has_batch)

    def on_each_axis(self, name: str, sizes: Sequence[int], beside: int = 2) -> list[Extent]:
        return [
            x for label in self.free for size in sizes if size <= _MOST for x in self.of(name, {label: size}, beside)
        ]

    def on_pairs(self, name: str, sizes: Sequence[tuple[int, int]], most: int) -> list[Extent]:
        wanted = [dict(zip(pair, each, strict=True)) for pair in itertools.permutations(self.free, 2) for each in sizes]
        return [extent for each in self._rng.sample(wanted, min(len(wanted), most)) for extent in self.of(name, each)]


def _named(extents: _Extents, constants: Sequence[int], rng: random.Random) -> tuple[list[Extent], ...]:
    """Each constant itself, what lies just above, and then the rest."""
    exact, likely, others = (rng.sample(sorted(x), min(len(x), _MOST_NAMED)) for x in map(set, _round(constants)))
    blocks = [(_above(a, 16), b) for a, b in itertools.permutations(constants, 2) if 6 < a < _LARGEST_PAIR / b]
    blocks += [(a, _above(b, 16)) for a, b in blocks]
    return (
        extents.on_each_axis(_NAMED, exact),
        extents.on_each_axis(_NAMED, likely) + extents.on_pairs(_NAMED, blocks, _MOST_NAMED),
        extents.on_each_axis(_NAMED, others),
    )


def dispatched_sizes(domain: Domain, constants: Sequence[int], rng: random.Random) -> list[Tier]:
    """The likeliest to matter first. `constants` are the whole numbers in the subject's code."""
    extents = _Extents(domain, rng)
    exact, above, round_them = _named(extents, constants, rng)
    common, others = (
        [extent for name, sizes in _CLASSES.items() for extent in extents.on_each_axis(name, sizes[part])]
        for part in (0, 1)
    )
    aligned = [x for size in (8, 16, 64, 128) for x in extents.on_each_axis("all aligned", (size,), size)]
    crossed = [x for size, beside in _CROSSED for x in extents.on_each_axis("large by aligned", (size,), beside)]
    # A grid of at most so many blocks, of so many elements each.
    spans = [a * b for a, b in itertools.combinations([1, *constants], 2) if _PAST_UINT16 < a * b <= _MOST // 2]
    beyond = extents.on_each_axis(_NAMED, [_above(max(spans), 1024)] if spans else [], beside=1)
    million = extents.on_each_axis("a million", (_MILLION,))[-1:]
    tiers, seen = [], set[frozenset[tuple[str, int]]]()
    for funds, listed, is_essential in (
        (1_000_000, extents.on_each_axis(BEYOND_A_GRID, (_PAST_UINT16,)), True),
        (400_000, common, True),
        (400_000, exact, True),
        (400_000, above, False),
        (150_000, aligned, True),
        (400_000, extents.on_pairs("two large axes", [(512, 512)], _MOST_NAMED), False),
        (250_000, crossed, True),
        (300_000, others + round_them, False),
        (2_000_000, beyond, False),
        (500_000, million, False),
    ):
        unique = {frozenset(each.sizes): each for each in listed if frozenset(each.sizes) not in seen}
        tiers.append(Tier(funds, list(unique.values()), is_essential))
        seen |= unique.keys()
    return tiers


def empty_sizes(domain: Domain) -> list[Extent]:
    """The other sizes are equal, so that a kernel that takes the wrong array for an empty one goes on."""
    equal = {dim: domain.nearest(dim, 3) for dim in domain.dims if dim != BATCH}
    return [Extent("empty", ((dim, 0), *(x for x in equal.items() if x[0] != dim))) for dim in domain.may_be_empty]

"""The sizes on which kernels dispatch: large ones, aligned ones, real models' widths, and those that a kernel names."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence

from .domain import Domain, batch_label, is_batch, product
from .spec import BATCH, BROADCAST_BATCH
from .triggers import Extent

BEYOND_A_GRID = "beyond 65,535"
_PAST_UINT16 = 1025 * 64  # also half a block over a multiple of 128
# Each class at several magnitudes, since a fast path may have an upper threshold as well as a lower one.
_CLASSES = {
    "large and aligned": ((8192, 512, 1024, 2048), (4096, 16_384, 32_768)),
    "large multiple of 8": ((4104, 520, 1040), (2080, 264, 16_392)),
    "large and one over": ((8193, 1025), (513, 2049, 32_769)),
    "half a block over": ((192, 320, 1088), (384, 576, 4224)),
    "model width": ((80, 96, 768, 3072), (24, 40, 48, 72, 112, 160, 1280, 1536, 2560, 5120, 11_008, 14_336, 50_257)),
}
_MILLION = 2**20 + 2**10 + 8
_USUAL, _MOST = 2**17, 2**22  # elements of the inputs: what the other axes may fill up to, and the most of any case
_FLOPS_PER_ELEMENT = 32
_MOST_NAMED, _MOST_NAMED_PAIRS = 48, 32


def _count(domain: Domain, sizes: Mapping[str, int]) -> int:
    batch = math.prod(size for label, size in sizes.items() if is_batch(label))
    whole = {**sizes, BATCH: batch, BROADCAST_BATCH: batch}
    return sum(math.prod(product(dim, whole) for dim in each.dims) for each in domain.inputs)


def load(domain: Domain, sizes: Mapping[str, int]) -> int:
    """What a case costs, in elements. Axes that share no input may still meet in a product, or in an output."""
    return max(_count(domain, sizes), math.prod(sizes.values()) // _FLOPS_PER_ELEMENT)


def _above(size: int, multiple: int) -> int:
    return (size // multiple + 1) * multiple


def _round(constants: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes round a kernel's constants, likely ones and others. Each may be a threshold, a block or a remainder."""
    thresholds = [each for each in constants if each > 6]
    likely = [size for each in thresholds for size in (each + 1, each, _above(each, 256 if each > 128 else 16))]
    others = [size for each in thresholds for size in (each - 1, 2 * each, 3 * each, each + each // 2, _above(each, 8))]
    for block, threshold in itertools.combinations(sorted(constants), 2):
        likely += [_above(threshold, block)] if threshold > 6 else []
        others += [block * threshold + 1, block * (threshold + 1), 2 * threshold + block]
    for remainder, block, threshold in itertools.combinations(sorted(constants)[-6:], 3):
        others.append(_above(threshold, block) + remainder)
    return likely, others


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
        for size in dict.fromkeys((2, beside)):
            for place, label in enumerate(others):
                wider = sizes | {label: domain.nearest(label, size)}
                if load(domain, wider) <= (_MOST if (size, place) == (2, 0) else _USUAL):
                    sizes = wider
        is_reached = all(sizes[label] >= size for label, size in wanted.items())
        if load(domain, sizes) <= _MOST:
            yield Extent(name if is_reached else "largest allowed", tuple(sizes.items()), self._rank * has_batch)

    def on_each_axis(self, name: str, sizes: Sequence[int], beside: int = 2) -> list[Extent]:
        return [
            x for label in self.free for size in sizes if size <= _MOST for x in self.of(name, {label: size}, beside)
        ]

    def on_pairs(self, name: str, sizes: Sequence[tuple[int, int]], most: int) -> list[Extent]:
        wanted = [dict(zip(pair, each, strict=True)) for pair in itertools.permutations(self.free, 2) for each in sizes]
        return [extent for each in self._rng.sample(wanted, min(len(wanted), most)) for extent in self.of(name, each)]


def dispatched_sizes(domain: Domain, constants: Sequence[int], rng: random.Random) -> list[list[Extent]]:
    """In tiers, the likeliest to matter first. `constants` are the whole numbers in the subject's code."""
    extents, (likely, others) = _Extents(domain, rng), _round(constants)
    first, second = (
        [extent for name, sizes in _CLASSES.items() for extent in extents.on_each_axis(name, sizes[tier])]
        for tier in (0, 1)
    )
    crossed = [x for size in (8, 16, 64, 128) for x in extents.on_each_axis("all aligned", (size,), size)]
    crossed += extents.on_each_axis("large by aligned", (4352,), 16) + extents.on_each_axis(
        "large by aligned", (1280,), 64
    )
    second += extents.on_each_axis("large by aligned", (1025, 2056), 32) + extents.on_each_axis(
        "large by aligned", (272,), 256
    )
    likely, others = (rng.sample(sorted(set(x)), min(len(set(x)), _MOST_NAMED)) for x in (likely, others))
    named = extents.on_each_axis("a constant of its code", likely)
    pairs = [(_above(a, 16), b) for a, b in itertools.permutations(constants, 2) if a > 6 and a * b <= _USUAL * 4]
    pairs += [(_above(a, 16), _above(b, 16)) for a, b in itertools.combinations(constants, 2) if 6 < a < _USUAL * 4 / b]
    named += extents.on_pairs("a constant of its code", pairs, _MOST_NAMED_PAIRS)
    second += extents.on_each_axis("a constant of its code", others)
    largest = extents.on_each_axis(BEYOND_A_GRID, (2 * _PAST_UINT16,), 8) + extents.on_each_axis(
        "a million", (_MILLION // 2,)
    )
    tiers, seen = [], set[frozenset[tuple[str, int]]]()
    for tier in (extents.on_each_axis(BEYOND_A_GRID, (_PAST_UINT16,)), first, named, crossed, second, largest):
        unique = {frozenset(each.sizes): each for each in tier if frozenset(each.sizes) not in seen}
        tiers.append(list(unique.values()))
        seen |= unique.keys()
    return tiers

"""What a search must reach, and the order in which to spend examples on it."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .discrete import MASK_PATTERNS, mask_fills
from .domain import Domain, product
from .formats import Format
from .spec import BATCH, BROADCAST_BATCH, dimension_names
from .values import CONSTANT, ONE_SIGNED, ORDINARY, ZEROS, Values, hard_values, near_one

BLOCKS = (8, 16, 32, 64, 128, 256)
BLOCK_EDGES = tuple(block + step for block in BLOCKS for step in (-1, 0, 1))
LONG = 4099  # past 256 and 2,048, where bfloat16 and float16 stop counting
VERY_LONG = 70_001  # past 65,504, the largest float16
MAX_ELEMENTS = 300_000  # in one input, unless a limit asks for more


@dataclass(frozen=True)
class Extent:
    """What a trigger asks of the shapes. Dimensions that it doesn't name stay small."""

    name: str = "small"  # signatures.py knows what each name changes about the rest
    sizes: tuple[tuple[str, int], ...] = ()
    rank: int | None = None  # of the batch. With one, `sizes` names each axis, and nothing is broadcast.
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def largest(self) -> int:
        return max((size for _, size in self.sizes), default=0)


@dataclass(frozen=True)
class Trigger:
    """A class of cases. Whatever is None is left for Hypothesis to draw."""

    extent: Extent = Extent()
    values: Values = ORDINARY
    mask: tuple[str, float] | None = None  # pattern and fill, for logits
    ids: str | None = None
    upstream: str | None = None
    layout: str | None = None  # of the first input
    target: str | None = None  # the one input that gets the values
    is_plain: bool = False  # usual layouts, a random upstream gradient, no ignored id and no long mask

    @property
    def names(self) -> tuple[str, ...]:
        extent = " ".join([self.extent.name, *(f"({dim})" for dim, _ in self.extent.sizes[:1])])
        mask = (f"mask: {self.mask[0]}",) if self.mask else ()
        return (extent, self.values.trigger, *mask, *(("last step only",) if self.upstream == "last" else ()))


def elements(domain: Domain, sizes: dict[str, int]) -> int:
    """How large the largest input is at least, given some dimensions' sizes."""
    least = {dim: sizes.get(dim) or domain.nearest(dim, 1) for dim in domain.dims}
    least[BROADCAST_BATCH] = least.get(BATCH, 1)
    return max(math.prod(product(dim, least) for dim in each.dims) for each in domain.inputs)


def is_affordable(domain: Domain, sizes: dict[str, int]) -> bool:
    return elements(domain, sizes) <= max(MAX_ELEMENTS, 4 * elements(domain, {}))


def _sized(domain: Domain, name: str, wanted: dict[str, int]) -> list[Extent]:
    """The extent closest to `wanted` that the domain allows, or none if that would not serve its purpose."""
    sizes = {dim: domain.nearest(dim, size) for dim, size in wanted.items()}
    exact = all(sizes[dim] == size for dim, size in wanted.items() if size < 2)
    reached = name == "block edge" or all(sizes[dim] >= size for dim, size in wanted.items())
    return [Extent(name, tuple(sizes.items()))] if exact and reached and is_affordable(domain, sizes) else []


def sizable(domain: Domain) -> list[str]:
    return [dim for dim in domain.dims if dim != BATCH or max(domain.batch_ranks) > 0]


def block_edges(domain: Domain) -> list[Extent]:
    """One past a few blocks, on each dimension of the first input in turn."""
    dims = (dim for dim in sizable(domain) if dim in dimension_names(domain.inputs[:1]))
    return [extent for dim in dims for extent in _sized(domain, "block edge", {dim: 129})]


def _masks(domain: Domain, fmt: Format) -> list[tuple[str, float]]:
    has_logits = any(each.kind == "logits" for each in domain.inputs)
    lowest = max(each.low for each in domain.inputs if each.kind == "logits") if has_logits else math.inf
    return [(pattern, fill) for fill in mask_fills(fmt) if fill >= lowest for pattern in MASK_PATTERNS]


def essential_triggers(domain: Domain, fmt: Format) -> list[Trigger]:
    """One trigger for each kind of fault that applies, on each dimension."""
    dims, masks = sizable(domain), _masks(domain, fmt)
    triggers = [Trigger(), Trigger(Extent("ones")), Trigger(upstream="last")]
    triggers += [Trigger(values=values) for values in hard_values(fmt) if values.essential]
    if any(isinstance(option, Sequence) and len(option) > 1 for option in domain.options.values()):
        # The last value of each option is its most unusual; a tiny eps matters only where all else is 0.
        triggers += [Trigger(Extent("last options"), values) for values in (ORDINARY, ZEROS, CONSTANT)]
    if any(each.batch == BROADCAST_BATCH for each in domain.inputs):
        triggers.append(Trigger(Extent("broadcast")))
    if BATCH in domain.dims and 0 in domain.batch_ranks:
        triggers.append(Trigger(Extent("rank 0")))
    first = domain.inputs[0]
    is_image = (first.fixed_rank == 2 and first.dims[-1] == (BATCH,)) or first.dims[2:] == (("H",), ("W",))
    if is_image and not domain.contiguous:
        # Kernels take another path for channels-last images, at rank 4 alone.
        triggers.append(Trigger(Extent("image"), layout="channels last"))
    if BATCH in dims:
        triggers += map(Trigger, _sized(domain, "empty", {BATCH: 0}))
    for dim in dims:
        triggers += [Trigger(extent, upstream="random") for extent in _sized(domain, "block edge", {dim: 257})]
        for extent in _sized(domain, "long", {dim: LONG}):
            triggers.append(Trigger(extent, ONE_SIGNED, ids="same", upstream="positive"))
        if fmt.max < VERY_LONG and dim in domain.reduces:
            for extent in _sized(domain, "very long", {dim: VERY_LONG}):
                # Values so alike that even a sum of exp(x - max) passes 65,504, yet with a variance.
                triggers.append(Trigger(extent, Values("near one", near_one, 0.01), upstream="positive"))
        if isinstance(domain.sizes.get(dim), tuple):  # sizes that were listed one by one are each meant
            triggers += [Trigger(Extent("stated size", ((dim, size),))) for size in domain.sizes[dim][-16:]]
    if masks:
        triggers += [Trigger(mask=masks[0]), Trigger(mask=masks[-1])]
        row = next(each for each in domain.inputs if each.kind == "logits").dims[-1:]
        for dim in (factor for last in row for factor in last[-1:] if factor in dims):
            triggers += [Trigger(extent, mask=masks[1]) for extent in _sized(domain, "block edge", {str(dim): 257})]
    return triggers


def _further_shapes(domain: Domain, rng: random.Random) -> list[Trigger]:
    """The likeliest to matter first."""
    dims = sizable(domain)
    full = [Trigger(extent) for dim in dims for extent in _sized(domain, "block edge", {dim: 256})]
    full += [Trigger(extent, upstream="last") for dim in dims[:1] for extent in _sized(domain, "block edge", {dim: 65})]
    wanted = [{dim: rng.choice(sizes)} for dim in dims for sizes in (BLOCK_EDGES[:9], BLOCK_EDGES[9:])]
    pairs = list(itertools.combinations(dims, 2))
    wanted += [{dim: rng.choice((33, 65, 70)) for dim in pair} for pair in rng.sample(pairs, min(len(pairs), 10))]
    others = [Trigger(extent) for sizes in wanted for extent in _sized(domain, "block edge", sizes)]
    return [*full, Trigger(Extent("square")), Trigger(Extent("ones")), *rng.sample(others, len(others))]


def _taken_alone(domain: Domain, rng: random.Random) -> list[str]:
    """The inputs that get hard values one by one. Of a model's many parameters, only a few do in each round."""
    others = [each.name for each in domain.inputs if each.is_free and each.name not in domain.targets]
    return [*domain.targets, *rng.sample(others, min(len(others), 2))]


def _further_triggers(domain: Domain, fmt: Format, rng: random.Random) -> list[Trigger]:
    hard = [Trigger(values=values) for values in hard_values(fmt) if not values.essential]
    hard += [Trigger(mask=mask) for mask in _masks(domain, fmt)[1:-1]]
    # Essential values go to all inputs at once. Some faults need them in one alone.
    essential = {values.trigger: values for values in reversed(hard_values(fmt)) if values.essential}
    kinds = [essential[kind] for kind in ("offset", "zeros", "huge scale", "tiny scale") if len(domain.floats) > 1]
    alone = [Trigger(values=values, target=name) for values in kinds for name in _taken_alone(domain, rng)]
    ordinary = [Trigger(values=replace(ORDINARY, level=scale)) for scale in (1.0, 3.0, 1.0, 0.3) * 2]
    hard, shaped = rng.sample(hard, len(hard)), _further_shapes(domain, rng)
    # Alternate, so that a small budget gets some of each, and keep a good share of cases ordinary.
    rows = itertools.zip_longest(hard[0::3], shaped[0::2], alone, hard[1::3], ordinary, hard[2::3], shaped[1::2])
    return [trigger for row in rows for trigger in row if trigger is not None]


def plan(domain: Domain, fmt: Format, seed: str) -> Iterator[Trigger]:
    """Triggers without end: the essential ones, then every other, then hard values crossed with hard shapes."""
    rng = random.Random(seed)
    essential = essential_triggers(domain, fmt)
    yield from sorted(essential, key=lambda trigger: trigger.extent.largest)  # a fault in a small case is found first
    while True:
        further = _further_triggers(domain, fmt, rng)
        yield from further
        extents = [trigger.extent for trigger in essential + further if trigger.extent.largest <= LONG]
        for trigger in rng.sample(essential + further, len(essential)):
            yield replace(trigger, extent=rng.choice(extents))

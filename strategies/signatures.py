"""Draws the shapes and options of a call: all that a compiler specialises on."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st

from .choices import pick
from .domain import Axis, Domain, FromShape, SizeOf, batch_label, is_batch, product
from .formats import Shape
from .spec import BATCH, BROADCAST_BATCH, SpecError, dimension_names
from .triggers import Extent

_SMALL = (2, 3, 4, 5, 3, 6, 1)
_BESIDE_LARGE = (2, 3, 2)
_GROWTH = (0, 1, 2, 3, 4, 6, 9, 14, 21, 32, 64, 128, 256)


@dataclass(frozen=True)
class Signature:
    shapes: dict[str, Shape]
    options: dict[str, Any]
    sizes: dict[str, int]


def _small_size(draw: st.DrawFn, domain: Domain, label: str, extent: Extent) -> int:
    if extent.name == "ones" and not extent.sizes:
        wanted = pick(draw, (1, 2, 1, 3))
    elif extent.name == "square":
        wanted = 3
    elif extent.name == "wide":
        wanted = pick(draw, (4, 5, 7, 8, 3) if len(domain.dims) < 5 else (2, 3, 4))
    elif extent.largest > 10_000:
        wanted = 1
    elif extent.largest > 1000 and len(domain.dims) > 5:  # twos and threes on so many axes would multiply into millions
        wanted = pick(draw, (1, 2, 1))
    else:
        wanted = pick(draw, _BESIDE_LARGE if extent.largest > 8 or extent.name == "image" else _SMALL)
    allowed = domain.allowed(label)
    if wanted in allowed:
        return wanted
    start = min(bisect.bisect_left(allowed, wanted), len(allowed) - 1)
    return pick(draw, [size for size in allowed[start : start + 3] if size <= 32] or allowed[:1])


def _batch_rank(draw: st.DrawFn, domain: Domain, extent: Extent) -> int:
    if BATCH not in domain.dims or extent.rank is not None:
        return extent.rank or 0
    named = domain.inputs[0].fixed_rank
    if extent.name in ("rank 0", "image"):
        wanted = [0 if extent.name == "rank 0" else 4 - named]
    elif extent.largest > 8:
        wanted = [1] if extent.largest > 10_000 or named > 1 else [1, 2]
    else:
        wanted = [[1, 2, 2, 3, 4], [1, 1, 2, 3], [1, 0, 2]][min(named, 2)]
    needs_batch = extent.name == "broadcast" or BATCH in dict(extent.sizes)
    usable = [rank for rank in domain.batch_ranks if rank or not needs_batch] or list(domain.batch_ranks)
    return pick(draw, [rank for rank in wanted if rank in usable] or usable)


def _broadcast(draw: st.DrawFn, domain: Domain, rank: int, extent: Extent) -> dict[str, tuple[int, set[str]]]:
    """For each input that broadcasts: how many batch axes it keeps, and which of those have size 1."""
    names = [each.name for each in domain.inputs if each.batch == BROADCAST_BATCH]
    if (
        not names
        or not rank
        or extent.rank is not None
        or (extent.name != "broadcast" and pick(draw, (True, False, False)))
    ):
        return {}
    labels = [batch_label(position) for position in range(rank)]
    thinned: dict[str, tuple[int, set[str]]] = {name: (rank, set()) for name in names}
    for label in labels:  # one input at a time gives way, so each axis keeps its size in some other
        name = pick(draw, names if label == labels[-1] else [None, *names])
        if name is not None and (len(names) > 1 or any(each.batch == BATCH for each in domain.inputs)):
            thinned[name][1].add(label)
    for name, (kept, ones) in thinned.items():
        while kept - 1 in domain.batch_ranks and labels[kept - 1] in ones and pick(draw, (False, True, True)):
            kept -= 1
        thinned[name] = (kept, ones)
    return thinned


def _concessions(
    domain: Domain, sizes: dict[str, int], options: dict[str, Any]
) -> Iterator[tuple[dict[str, int], dict[str, Any]]]:
    """What was drawn, then with a larger first input, then with default options, then with the other sizes least."""
    mirrored = {name: option.dim for name, option in domain.options.items() if isinstance(option, SizeOf)}
    constrained = [mirrored.get(name, name) for name in domain.constrained]
    growing = [dim for dim in dimension_names(domain.inputs[:1]) if dim in constrained]
    defaults = [
        (name, option[0])
        for name in reversed(domain.constrained)
        if isinstance(option := domain.options.get(name), Sequence)
    ]
    least = {dim: domain.allowed(dim)[0] for dim in constrained if dim in sizes and dim not in growing}
    for base in (sizes, sizes | least):
        for count in range(len(defaults) + 1):
            for step in _GROWTH:
                # The smallest grow first: a large size is there on purpose.
                floor = min((sizes[dim] for dim in growing), default=0) + step
                grown = {dim: domain.nearest(dim, max(floor, sizes[dim])) for dim in growing}
                conceded = base | grown
                yield conceded, options | dict(defaults[:count]) | {name: conceded[d] for name, d in mirrored.items()}


def _reconciled(
    domain: Domain, sizes: dict[str, int], options: dict[str, Any]
) -> tuple[dict[str, int], dict[str, Any]]:
    for candidate in _concessions(domain, sizes, options):
        if domain.accepts(*candidate):
            return candidate
    raise SpecError(f"no allowed values of {', '.join(domain.constrained)} go together")


def draw_signature(draw: st.DrawFn, domain: Domain, extent: Extent) -> Signature:
    rank = _batch_rank(draw, domain, extent)
    batch = [batch_label(position) for position in range(rank)]
    sizes = {pick(draw, batch) if dim == BATCH else dim: size for dim, size in extent.sizes}
    for label in [*batch, *(dim for dim in domain.dims if not is_batch(dim))]:
        if label not in sizes:
            sizes[label] = _small_size(draw, domain, label, extent)

    options: dict[str, Any] = {}
    for name, option in domain.options.items():
        if isinstance(option, Axis):
            count = rank + domain.inputs[0].fixed_rank
            places = [-1, *range(count), *range(-count, 0)] if extent.rank is None else [-1]
            options[name] = pick(draw, places) if option.fixed is None else option.fixed
        elif isinstance(option, SizeOf):
            options[name] = sizes[option.dim]
        elif not isinstance(option, FromShape):
            options[name] = option[-1] if extent.name == "last options" else pick(draw, option)
    options |= extent.options

    for floored, dim in domain.floors:
        if isinstance(floored, str):
            sizes[floored] = max(sizes[floored], domain.nearest(floored, product(dim, sizes)))
    sizes, options = _reconciled(domain, sizes, options)
    thinned = _broadcast(draw, domain, rank, extent)
    shapes = {}
    for each in domain.inputs:
        kept, ones = thinned.get(each.name, (rank if each.batch else 0, set()))
        axes = domain.axes(each, each.fixed_rank + kept, options)
        shapes[each.name] = tuple(1 if dim[0] in ones else product(dim, sizes) for dim in axes)

    for name, option in domain.options.items():
        if isinstance(option, FromShape):
            options[name] = pick(draw, option.choices(shapes[domain.inputs[0].name]))
    return Signature(shapes, {name: options[name] for name in domain.options}, sizes)

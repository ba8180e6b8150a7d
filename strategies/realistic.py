"""The cases of the accuracy test: well conditioned, with values such as a model has, and enough elements to average."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from .domain import Domain
from .formats import Format
from .spec import BATCH
from .triggers import Extent, Trigger, elements, is_affordable, sizable
from .values import ONE_SIGNED, ORDINARY, Values, near_one, offset, planted

STEPWISE, ROUNDED_ONCE = "stepwise", "rounded-once"
BASELINES = (STEPWISE, ROUNDED_ONCE)
USUAL, SHORT = "usual sizes", "short rows"

_RUNGS = (2, 3, 5, 8, 12, 20, 40)  # at 40, a count that is 1 off is still 2.5% off
# Each leaves a last block that is nearly full, whatever power of two the block size is.
_SEVERAL_BLOCKS, _LONG = 191, 4351
_USUAL_ELEMENTS, _LONG_ELEMENTS = 2000, 14_000  # in one input
_WORK_PER_ELEMENT = 30  # bounds the product of all sizes, which is about what a case costs


@dataclass(frozen=True)
class Setting:
    """A class of realistic cases."""

    name: str
    trigger: Trigger
    baselines: tuple[str, ...] = BASELINES  # that its cases are held to
    long: str = ""  # the dimension that is long
    # Ids name the largest logit of their row, or the upstream gradient follows the output.
    twist: Literal["confident", "aligned"] | None = None


def _extent(domain: Domain, name: str, fixed: dict[str, int], most: int, rungs: tuple[int, ...] = _RUNGS) -> Extent:
    """The other dimensions grow together, the first input's last one first."""
    order = [factor for dim in reversed(domain.inputs[0].dims) for factor in dim if isinstance(factor, str)]
    dims = sorted(sizable(domain), key=lambda dim: order.index(dim) if dim in order else len(order))
    sizes = {dim: domain.nearest(dim, fixed.get(dim, 1)) for dim in dims}
    for rung in (*rungs, *([most // 2] if dims == [BATCH] else [])):
        for dim in (dim for dim in dims if dim not in fixed):
            grown = sizes | {dim: domain.nearest(dim, rung)}
            if elements(domain, grown) <= most and math.prod(grown.values()) <= most * _WORK_PER_ELEMENT:
                sizes = grown
    return Extent(name, tuple(sizes.items()))


def has_classes(domain: Domain) -> bool:
    """Whether some ids name an element in each row of the first input."""
    rows = domain.inputs[0].dims
    return any(each.kind == "ids" and (*each.dims, (each.bound,)) == rows for each in domain.inputs)


def _hard_values(domain: Domain, usual: Trigger) -> Iterator[Setting]:
    first = replace(usual, target=domain.floats[0])
    yield Setting("large values", replace(first, values=replace(ORDINARY, level=3.0)))
    # These cancel. How much a sound kernel loses then depends on its algorithm, so they can only show a warning.
    warns = (ROUNDED_ONCE,)
    yield Setting("a common offset", replace(first, values=Values("offset", offset, 8.0)), warns)
    scales = replace(usual, values=Values("near one", near_one, 0.05))
    yield Setting("an upstream gradient that follows the output", scales, warns, twist="aligned")
    if domain.inputs[0].kind == "logits" or has_classes(domain):
        confident = replace(first, values=Values("confident", planted, 9.0))
        yield Setting("confident logits", confident, warns, twist="confident")


def settings(domain: Domain, fmt: Format) -> Iterator[Setting]:
    """The most telling first. In wider types than half, the allowance already sees what the later ones would."""
    usual = Trigger(_extent(domain, USUAL, {}, _USUAL_ELEMENTS), ids="uniform", upstream="random")
    is_half = fmt.accumulator is not fmt or domain.is_mixed

    def along(dim: str, size: int, most: int) -> Iterator[Trigger]:
        extent = _extent(domain, "long", {dim: size}, most)
        if dict(extent.sizes)[dim] > _RUNGS[-1] and is_affordable(domain, dict(extent.sizes)):
            yield replace(usual, extent=extent)

    yield Setting(USUAL, usual)
    yield Setting(SHORT, replace(usual, extent=_extent(domain, SHORT, {}, _USUAL_ELEMENTS, _RUNGS[:3])))
    for dim in sizable(domain):
        for long in along(dim, _LONG, _LONG_ELEMENTS):
            yield Setting("a long dimension", long, long=dim)
            if is_half:
                one_signed = replace(long, values=ONE_SIGNED, ids="same", upstream="positive")
                yield Setting("a long sum of one sign", one_signed, (STEPWISE,), long=dim)
        for blocks in along(dim, _SEVERAL_BLOCKS, _USUAL_ELEMENTS) if is_half else ():
            yield Setting("several blocks", blocks)
    if is_half:
        yield from _hard_values(domain, usual)
        if domain.options:
            yield Setting("unusual options", replace(usual, extent=replace(usual.extent, name="last options")))

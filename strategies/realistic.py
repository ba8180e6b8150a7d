"""The cases of the accuracy test: well conditioned, with values such as a model has, and enough elements to average."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from .domain import Domain
from .formats import Format
from .spec import BATCH, Input
from .triggers import Extent, Trigger, elements, is_affordable, sizable
from .values import ONE_SIGNED, ORDINARY, Values, around, near_one, offset, planted

STEPWISE, ROUNDED_ONCE = "stepwise", "rounded-once"
BASELINES = (STEPWISE, ROUNDED_ONCE)
USUAL, SHORT = "usual sizes", "short rows"

_RUNGS = (2, 3, 5, 8, 12, 20, 40)  # at 40, a count that is 1 off is still 2.5% off
# Each leaves a last block that is nearly full, whatever power of two the block size is.
_SEVERAL_BLOCKS, _PAST_256, _LONG = 191, 383, 4351
_USUAL_ELEMENTS, _LONG_ELEMENTS = 2000, 14_000  # in one input
_WORK = 60_000  # the product of all sizes, which is about what a case costs


@dataclass(frozen=True)
class Setting:
    """A class of realistic cases."""

    name: str
    trigger: Trigger
    baselines: tuple[str, ...] = BASELINES  # that its cases are held to
    long: str = ""  # the dimension that is long
    # The labels agree with the logits, or the upstream gradient follows the output.
    twist: Literal["confident", "aligned"] | None = None

    @property
    def has_default_options(self) -> bool:
        """Others may saturate, as attention's scale of 1 does. There no kernel is close to rounded once."""
        return ROUNDED_ONCE in self.baselines


def _extent(
    domain: Domain, name: str, fixed: dict[str, int], most: int, rungs: tuple[int, ...] = _RUNGS, work: int = _WORK
) -> Extent:
    """The other dimensions grow together, the first input's last one first."""
    order = [factor for dim in reversed(domain.inputs[0].dims) for factor in dim if isinstance(factor, str)]
    dims = sorted(sizable(domain), key=lambda dim: order.index(dim) if dim in order else len(order))
    sizes = {dim: domain.nearest(dim, fixed.get(dim, 1)) for dim in dims}
    # What no size changes, such as a model's parameters, is no reason to keep the others small.
    varying = replace(domain, inputs=tuple(each for each in domain.inputs if not each.is_parameter) or domain.inputs)
    for rung in (*rungs, *([most // 2] if dims == [BATCH] and name == USUAL else [])):
        for dim in (dim for dim in dims if dim not in fixed):
            grown = sizes | {dim: domain.nearest(dim, rung)}
            if elements(varying, grown) <= most and math.prod(grown.values()) <= work:
                sizes = grown
    return Extent(name, tuple(sizes.items()))


def has_classes(domain: Domain) -> bool:
    """Whether some ids name an element in each row of the first input."""
    rows = domain.inputs[0].dims
    return any(each.kind == "ids" and (*each.dims, (each.bound,)) == rows for each in domain.inputs)


def labels_of(domain: Domain) -> list[Input]:
    """The inputs that give a right answer for each element of the first."""
    first, *others = domain.inputs
    is_share = (each for each in others if each.kind == "distribution" or (each.low, each.high) == (0, 1))
    return [each for each in is_share if each.dims == first.dims and first.kind in ("real", "logits")]


def _facing(domain: Domain) -> list[tuple[str, str]]:
    """Dimensions that take each other's place in the first two inputs, as the positions of queries and keys do."""
    if len(domain.inputs) < 2 or len(domain.inputs[0].dims) != len(domain.inputs[1].dims):
        return []
    first, second = (each.dims for each in domain.inputs[:2])
    pairs = ((a[0], b[0]) for a, b in zip(first, second, strict=True) if a not in second and b not in first)
    return [(str(a), str(b)) for a, b in pairs if a != b and {a, b} <= set(domain.dims) - {BATCH}][-1:]


def _hard_values(domain: Domain, usual: Trigger) -> Iterator[Setting]:
    first = replace(usual, target=domain.targets[0])
    yield Setting("large values", replace(first, values=replace(ORDINARY, level=3.0)))
    # These cancel. How much a sound kernel loses then depends on its algorithm, so they can only show a warning.
    warns = (ROUNDED_ONCE,)
    if not any(each.is_float and len(each.dims) > 1 for each in domain.inputs[1:]):  # else it would only saturate
        yield Setting("a common offset", replace(first, values=Values("offset", offset, 8.0)), warns)
    scales = replace(usual, values=Values("near one", near_one, 0.05))
    yield Setting("an upstream gradient that follows the output", scales, warns, twist="aligned")
    labels = labels_of(domain)
    if domain.inputs[0].kind == "logits" or has_classes(domain) or labels:
        is_binary = any(each.kind != "distribution" for each in labels)
        confident = replace(first, values=Values("confident", *((around, 6.0) if is_binary else (planted, 9.0))))
        yield Setting("confident logits", confident, warns, twist="confident")


def settings(domain: Domain, fmt: Format) -> list[Setting]:
    """Without those that come to the same, as they do where limits fix the sizes."""
    distinct: dict[object, Setting] = {}
    for each in _settings(domain, fmt):
        extent = each.trigger.extent
        distinct.setdefault((extent.sizes, extent.name == "last options", each.trigger.values), each)
    return list(distinct.values())


def _settings(domain: Domain, fmt: Format) -> Iterator[Setting]:
    """The most telling first. In wider types than half, the allowance already sees what the later ones would."""
    usual = Trigger(_extent(domain, USUAL, {}, _USUAL_ELEMENTS), ids="uniform", upstream="random")
    is_half = fmt.is_half or domain.is_mixed

    def along(dim: str, size: int, most: int) -> Iterator[Trigger]:
        extent = _extent(domain, "long", {dim: int(min(size, domain.quick_sizes.get(dim, size)))}, most)
        if dict(extent.sizes)[dim] > _RUNGS[-1] and is_affordable(domain, dict(extent.sizes)):
            yield replace(usual, extent=extent)

    yield Setting(USUAL, usual)
    yield Setting(SHORT, replace(usual, extent=_extent(domain, SHORT, {}, _USUAL_ELEMENTS, _RUNGS[:3])), (STEPWISE,))
    for dim in sizable(domain):
        for long in along(dim, _LONG, _LONG_ELEMENTS):
            yield Setting("a long dimension", long, long=dim)
            if is_half:
                one_signed = replace(long, values=ONE_SIGNED, ids="same", upstream="positive")
                yield Setting("a long sum of one sign", one_signed, (STEPWISE,), long=dim)
        for blocks in along(dim, _SEVERAL_BLOCKS, _USUAL_ELEMENTS) if is_half else ():
            yield Setting("several blocks", blocks, (STEPWISE,))
    if is_half:
        yield from _hard_values(domain, usual) if domain.targets else ()
        for pair in _facing(domain):
            # bfloat16 can't count such positions. The last options are those that compare them, as a causal mask does.
            both = _extent(domain, "last options", dict.fromkeys(pair, _PAST_256), 2 * _PAST_256, work=2 * _PAST_256**2)
            if all(dict(both.sizes)[dim] == _PAST_256 for dim in pair) and is_affordable(domain, dict(both.sizes)):
                yield Setting(f"{' and '.join(pair)} both past 256", replace(usual, extent=both), (STEPWISE,))
        if domain.options:
            yield Setting(
                "unusual options", replace(usual, extent=replace(usual.extent, name="last options")), (STEPWISE,)
            )

"""A recipe is a few choices and a seed. Hypothesis draws and shrinks it; NumPy expands it into arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from numpy.random import Generator

from .choices import pick, pick_seed
from .discrete import ID_PATTERNS, MASK_PATTERNS, expand_ids, expand_mask
from .domain import Domain
from .formats import Array, Format, Shape
from .layouts import BROADCAST, CONTIGUOUS, LAYOUTS, repeat_along_some_axes
from .signatures import Signature
from .spec import Input
from .triggers import Trigger
from .values import COPIED, ORDINARY, stocked_normal

# Mostly random and asymmetric: all ones hides swapped indices, and gives softmax a zero gradient.
_UPSTREAMS = ("random",) * 7 + ("positive", "ones", "sparse")
_LAYOUTS = (CONTIGUOUS,) * 6 + ("transposed", *LAYOUTS[1:])
_ID_PATTERNS = ("uniform", "skewed", *ID_PATTERNS)
_FROM_STOCK = 2000  # elements
_DRAWN_AT_ONCE = 2**22  # elements; drawing takes several float64 arrays of that size


def bounds(each: Input, fmt: Format) -> tuple[float, float]:
    """The closed interval in which an input's values lie."""
    fmt = each.stored_in(fmt)
    natural = {
        "positive": (fmt.tiny, math.inf),
        "nonnegative": (0.0, math.inf),
        "negative": (-math.inf, 0.0),
        "probability": (fmt.tiny, 1 - fmt.roundoff),
        "distribution": (0.0, 1.0),
    }
    low, high = natural.get(each.kind, (-math.inf, math.inf))
    return max(low, each.low), min(high, each.high)


def is_within(each: Input, fmt: Format, values: Array) -> bool:
    (low, high), wide = bounds(each, fmt), values.astype(np.float64)
    return not ((wide < low) | (wide > high)).any()


def _definite(values: Array, fmt: Format) -> Array:
    """Symmetric and positive definite, even once rounded, and of about the same scale."""
    largest = np.abs(values).max((-2, -1), keepdims=True)
    unit, size = values / np.where(largest > 0, largest, 1), values.shape[-1]
    gram = unit @ unit.mT / size + np.eye(size) * max(8 * size * fmt.roundoff, 1e-3)
    return np.asarray((gram + gram.mT) / 2 * np.clip(largest, fmt.tiny * 1024, fmt.max / 8))


def _into_domain(values: Array, each: Input, fmt: Format, rng: Generator) -> Array:
    if each.kind in ("positive", "nonnegative"):
        values = np.abs(values)
    elif each.kind == "negative":
        values = -np.abs(values)
    elif each.kind == "base":  # a negative base has a real power only at whole exponents, which come with whole bases
        values = np.where(values * 2 == np.round(np.clip(values, -20, 20) * 2), values, np.abs(values))
    elif each.kind == "probability":
        values = np.exp(-np.logaddexp(0, -values))
    elif each.kind == "distribution":
        values = np.exp(values - values.max(-1, keepdims=True, initial=-fmt.max))
        values /= values.sum(-1, keepdims=True)
    elif each.kind == "definite":
        values = _definite(values, fmt)
    values, (low, high) = each.with_traits(values, {}), bounds(each, fmt)
    if math.isfinite(each.low) or math.isfinite(each.high):
        # Clipping alone would put most hard values on the bounds.
        start = low if math.isfinite(low) else high - max(abs(high), 4.0)
        stop = high if math.isfinite(high) else low + max(abs(low), 4.0)
        redraw = ((values < low) | (values > high)) & (rng.random(values.shape) < 0.8)
        values = np.where(redraw, rng.uniform(start, stop, values.shape), values)
    rounded = fmt.round(np.clip(values, low, high))
    if math.isfinite(each.low) or math.isfinite(each.high):  # rounding may have crossed a bound
        wide = rounded.astype(np.float64)
        inward = np.where(wide < low, np.inf, -np.inf).astype(fmt.dtype)
        rounded = np.where((wide < low) | (wide > high), np.nextafter(rounded, inward), rounded)
    return rounded


@dataclass(frozen=True)
class Recipe:
    domain: Domain
    fmt: Format
    signature: Signature
    trigger: Trigger
    targets: tuple[str, ...]  # the inputs that get the trigger's values; the others get ordinary ones
    opposed: bool  # every second target is negated
    patterns: dict[str, str]  # for ids and masks
    ignored_share: float
    layouts: dict[str, str]
    upstream_kind: str
    upstream_layout: str
    seed: int

    def inputs(self) -> dict[str, Array]:
        rng = np.random.default_rng(self.seed)
        arrays: dict[str, Array] = {}
        with np.errstate(all="ignore"):
            for each in self.domain.inputs:
                shape = self.signature.shapes[each.name]
                axis = self.signature.options[self.domain.axis_option or ""] if self.domain.moves_axis(each) else None
                if axis is not None:  # rows run along the op's axis
                    shape = (*(size for place, size in enumerate(shape) if place != axis % len(shape)), shape[axis])
                array = self._floats(each, shape, rng, arrays) if each.is_float else self._discrete(each, shape, rng)
                if axis is not None:
                    array = np.moveaxis(array, -1, axis).copy()
                if self.layouts[each.name] == BROADCAST and not each.is_coupled:
                    array = repeat_along_some_axes(array, rng)
                arrays[each.name] = array
        return arrays

    def _takes_stock(self, shape: Shape) -> bool:
        return math.prod(shape) > (_FROM_STOCK if self.trigger.is_plain else _DRAWN_AT_ONCE)

    def _floats(self, each: Input, shape: Shape, rng: Generator, earlier: dict[str, Array]) -> Array:
        fmt = each.stored_in(self.fmt)
        is_unbounded = each.kind in ("real", "logits") and each.is_free and each.high == -each.low == math.inf
        is_normal = each.usual == (0, 1) and self.trigger.values is ORDINARY and self.trigger.mask is None
        if is_unbounded and is_normal and self._takes_stock(shape):
            return stocked_normal(rng, shape, fmt)
        if math.prod(shape) > _DRAWN_AT_ONCE > shape[-1] and each.kind != "definite" and not each.traits:
            rows, step = np.empty((math.prod(shape[:-1]), shape[-1]), fmt.dtype), _DRAWN_AT_ONCE // shape[-1]
            for part in np.split(rows, range(step, len(rows), step)):
                part[...] = self._floats(each, part.shape, rng, {})
            return rows.reshape(shape)
        recipe = self.trigger.values if each.name in self.targets else ORDINARY
        values = recipe.expand(rng, shape)
        if recipe.trigger == ORDINARY.trigger and each.usual != (0, 1):
            values = each.usual[0] + each.usual[1] * values
        values = np.clip(values, -fmt.max, fmt.max)
        if self.opposed and each.name in self.targets[1::2]:
            values = -values
        if each.kind == "weight" and shape:  # as an initialiser would, so that ordinary cases don't saturate
            values = values / math.sqrt(max(shape[-1], 1))
        if recipe is COPIED and (first := earlier.get(self.domain.targets[0])) is not None and first.size:
            copied = np.resize(first.astype(np.float64), values.size).reshape(shape)
            values = np.where(rng.random(shape) < 0.7, copied, values)
        if each.kind == "logits" and self.trigger.mask is not None:
            pattern, fill = self.trigger.mask
            values = np.where(expand_mask(pattern, rng, shape), fill, values)
        return _into_domain(np.asarray(values), each, fmt, rng)

    def _discrete(self, each: Input, shape: Shape, rng: Generator) -> Array:
        pattern, sizes = self.patterns[each.name], self.signature.sizes
        if each.kind == "mask":
            values = np.asarray(~expand_mask(pattern, rng, shape))
        elif each.kind == "whole":
            values = int(each.low) + expand_ids(pattern, rng, shape, int(each.high - each.low) + 1)
        else:
            values = expand_ids(pattern, rng, shape, sizes[each.bound])
        values = np.array(each.with_traits(values, sizes))
        if each.ignored and self.domain.takes(each.ignored):
            values[rng.random(shape) < self.ignored_share] = self.signature.options[each.ignored]
        elif each.padding is not None:
            values[rng.random(shape) < self.ignored_share] = each.padding
        return values.astype(each.dtype or ("bool" if each.kind == "mask" else "int64"))

    def upstream(self, outputs: Sequence[tuple[Shape, Format]]) -> tuple[Array, ...]:
        """A gradient for each output. The op's reference knows their shapes and formats; a recipe doesn't."""
        rng = np.random.default_rng([self.seed, 1])
        gradients = [
            stocked_normal(rng, shape, fmt)
            if self._takes_stock(shape) and fmt.is_computed and self.upstream_kind == "random"
            else fmt.round(self._upstream(shape, fmt, rng))
            for shape, fmt in outputs
        ]
        if self.upstream_layout == BROADCAST:
            gradients = [repeat_along_some_axes(gradient, rng) for gradient in gradients]
        return tuple(gradients)

    def _upstream(self, shape: Shape, fmt: Format, rng: Generator) -> Array:
        values = np.asarray(rng.standard_normal(shape))
        loss_scale = fmt.max ** (1 / 8) if fmt.max < 1e6 else 2.0**20
        match self.upstream_kind:
            case "positive":
                return np.asarray(rng.uniform(0.5, 1.0, shape))
            case "ones":
                return np.ones(shape)
            case "sparse" if values.size > 2:
                return np.where(rng.random(shape) < 0.5, values, 0.0)
            case "last" if shape:
                values[:-1] = 0
            case "large":
                values *= loss_scale
            case "small":
                values /= loss_scale
        return values


def draw_recipe(
    draw: st.DrawFn, domain: Domain, fmt: Format, signature: Signature, trigger: Trigger, seed: int | None = None
) -> Recipe:
    floats = domain.targets
    # Hard values go to all operands at once, or to one; an accumulator shows only if all terms have one sign.
    is_plain = trigger.upstream == "positive" or trigger.values.trigger in ("ordinary", COPIED.trigger)
    alone = [(name,) for name in floats]
    if trigger.target or len(floats) <= 1 or is_plain or trigger.values.essential:
        targets = (trigger.target,) if trigger.target else floats
    else:
        targets = pick(draw, [floats] * len(floats) + alone[:1] * (len(floats) - 2) + alone)
    opposed = len(targets) > 1 and not is_plain and pick(draw, (False, True, False))
    patterns = {
        each.name: pick(draw, MASK_PATTERNS[:1] if trigger.is_plain else MASK_PATTERNS)
        if each.kind == "mask"
        else trigger.ids or pick(draw, _ID_PATTERNS)
        for each in domain.inputs
        if not each.is_float
    }
    ignores = any(each.ignored or each.padding is not None for each in domain.inputs)
    ignored_share = pick(draw, (0.0, 0.3, 0.0, 0.3, 0.5, 0.3, 0.5, 1.0)) if ignores and not trigger.is_plain else 0.0

    def layout(usual: str = CONTIGUOUS) -> str:
        return usual if domain.contiguous or trigger.is_plain else pick(draw, (usual,) * 5 + _LAYOUTS[5:])

    layouts = {each.name: each.layout if each.is_parameter else layout(each.layout) for each in domain.inputs}
    layouts |= {domain.inputs[0].name: trigger.layout} if trigger.layout else {}
    scaled = ("large", "small") if trigger.values.trigger == "ordinary" else ()
    upstream = trigger.upstream or pick(draw, _UPSTREAMS + scaled)
    upstream_layout = layout()
    if trigger.upstream == "last" and upstream_layout == BROADCAST:
        upstream_layout = CONTIGUOUS
    seed = pick_seed(draw) if seed is None else seed
    choices = (targets, opposed, patterns, ignored_share, layouts, upstream, upstream_layout, seed)
    return Recipe(domain, fmt, signature, trigger, *choices)

"""Strategies for anyone's `@given`. They draw from the same recipes as diffcheck's own search."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from .choices import pick, pick_seed
from .discrete import ID_PATTERNS, MASK_PATTERNS, expand_ids, expand_mask, mask_fills
from .domain import Domain
from .formats import FORMATS, Array, Format, Shape, format_name
from .layouts import BROADCAST, LAYOUTS, place, repeat_along_some_axes
from .recipes import draw_recipe
from .signatures import draw_signature
from .spec import SpecError, parse_spec
from .streams import ORDINARY_STREAM, hard_streams
from .triggers import Trigger, plan
from .values import ORDINARY, hard_values

T = TypeVar("T")
ShapeLike: TypeAlias = int | Sequence[int] | st.SearchStrategy[Shape] | None
DTypeLike: TypeAlias = Any


def _resolve(draw: st.DrawFn, value: T | st.SearchStrategy[T]) -> T:
    return draw(value) if isinstance(value, st.SearchStrategy) else value


def _shape(draw: st.DrawFn, shape: ShapeLike) -> Shape:
    drawn: Any = _resolve(draw, shapes() if shape is None else shape)
    return (drawn,) if isinstance(drawn, int) else tuple(drawn)


def _format(draw: st.DrawFn, dtype: DTypeLike) -> Format:
    name = format_name(_resolve(draw, dtype))
    if name not in FORMATS:
        raise InvalidArgument(f"dtype={name!r} is not supported. Use one of {', '.join(FORMATS)}.")
    return FORMATS[name]


def _rng(draw: st.DrawFn) -> np.random.Generator:
    return np.random.default_rng(pick_seed(draw))


@cache
def _spec_triggers(spec: str, fmt: Format) -> tuple[Domain, list[Trigger]]:
    try:
        domain = Domain(parse_spec(spec))
    except SpecError as error:
        raise InvalidArgument(str(error)) from None
    return domain, list(itertools.islice(plan(domain, fmt, seed=""), 127))


def _shapes_of(draw: st.DrawFn, spec: str) -> tuple[Shape, ...]:
    domain, triggers = _spec_triggers(spec, FORMATS["float32"])
    extent = pick(draw, list(dict.fromkeys(trigger.extent for trigger in triggers)))
    return tuple(draw_signature(draw, domain, extent).shapes.values())


def dtypes() -> st.SearchStrategy[str]:
    """The name of a floating-point dtype."""
    return st.sampled_from(["float32", "float64", "bfloat16", "float16"])


@st.composite
def shapes(draw: st.DrawFn, dims: str = "...") -> Shape:
    """A shape that fits `dims`, such as "..., N": small, empty, with ones, at a block's edge, or long on one axis."""
    return _shapes_of(draw, f"x[{dims}]")[0]


@st.composite
def broadcast_shapes(draw: st.DrawFn, count: int = 2) -> tuple[Shape, ...]:
    """`count` shapes that broadcast together, with size-1 and missing axes on any of them."""
    return _shapes_of(draw, ", ".join(f"x{index}[*]" for index in range(count)))


@st.composite
def _arrays(draw: st.DrawFn, shape: ShapeLike, dtype: DTypeLike, triggers: Iterable[str] | None) -> Array:
    fmt = _format(draw, dtype)
    hard = [values for values in hard_values(fmt) if triggers is None or values.trigger in triggers]
    values = pick(draw, [ORDINARY] * (len(hard) // 3) + hard if triggers is None else hard)
    return fmt.round(np.clip(values.expand(_rng(draw), _shape(draw, shape)), -fmt.max, fmt.max))


def arrays(shape: ShapeLike = None, dtype: DTypeLike = "float32") -> st.SearchStrategy[Array]:
    """Finite arrays: ordinary ones, and all the hard kinds below."""
    return _arrays(shape, dtype, None)


def saturating(shape: ShapeLike = None, dtype: DTypeLike = "float32") -> st.SearchStrategy[Array]:
    """Magnitudes of 5 to 100, and either side of the point where exp overflows."""
    return _arrays(shape, dtype, ("saturation", "overflow"))


def extreme_scales(shape: ShapeLike = None, dtype: DTypeLike = "float32") -> st.SearchStrategy[Array]:
    """Scales up to the dtype's limits, above all those whose squares leave its range."""
    return _arrays(shape, dtype, ("huge scale", "tiny scale", "mixed scales"))


def offsets(shape: ShapeLike = None, dtype: DTypeLike = "float32") -> st.SearchStrategy[Array]:
    """A large common offset of either sign with a small spread, and constant rows."""
    return _arrays(shape, dtype, ("offset", "constant"))


def ties(shape: ShapeLike = None, dtype: DTypeLike = "float32") -> st.SearchStrategy[Array]:
    """Exact zeros of both signs, and round numbers that repeat."""
    return _arrays(shape, dtype, ("ties", "zeros"))


@st.composite
def repeated_ids(draw: st.DrawFn, bound: int, shape: ShapeLike = None) -> Array:
    """int64 ids below `bound`: uniform, with unequal counts, all the same, distinct, or the first and last row."""
    if bound < 1:
        raise InvalidArgument(f"bound={bound} leaves no valid id. Pass the number of rows, at least 1.")
    return expand_ids(pick(draw, ID_PATTERNS), _rng(draw), _shape(draw, shape), bound)


@st.composite
def masks(draw: st.DrawFn, shape: ShapeLike = None) -> Array:
    """Boolean masks, True where an element is kept: scattered, with a long prefix or suffix, or whole rows, off."""
    return np.asarray(~expand_mask(pick(draw, MASK_PATTERNS), _rng(draw), _shape(draw, shape)))


@st.composite
def masked_scores(draw: st.DrawFn, shape: ShapeLike = None, dtype: DTypeLike = "float32") -> Array:
    """Ordinary scores with a mask written in as -inf, -1e9 or the dtype's minimum."""
    fmt, kept = _format(draw, dtype), draw(masks(shape))
    return fmt.round(np.where(kept, ORDINARY.expand(_rng(draw), kept.shape), pick(draw, mask_fills(fmt))))


@st.composite
def strided(draw: st.DrawFn, array: Array | st.SearchStrategy[Array]) -> Array:
    """`array` as a view in some layout, inside a padded buffer. Stride 0 repeats one slice of it."""
    drawn, layout = _resolve(draw, array), pick(draw, LAYOUTS)
    return place(repeat_along_some_axes(drawn, _rng(draw)) if layout == BROADCAST else drawn, layout).view


@st.composite
def inputs(draw: st.DrawFn, spec: str, dtype: DTypeLike = "float32") -> tuple[Array, ...]:
    """All the arguments of an op, from a spec such as "table[V, D], ids[...]: ids(V)", each in its own layout."""
    fmt = _format(draw, dtype)
    domain, triggers = _spec_triggers(spec, fmt)
    trigger = pick(draw, triggers)
    recipe = draw_recipe(draw, domain, fmt, draw_signature(draw, domain, trigger.extent), trigger)
    return tuple(place(array, recipe.layouts[name]).view for name, array in recipe.inputs().items())


@st.composite
def gradient_streams(draw: st.DrawFn, shape: ShapeLike = None, dtype: DTypeLike = "float32", steps: int = 8) -> Array:
    """A gradient for each step, along axis 0: ordinary, constant, alternating, sparse, zero, or of extreme scale."""
    fmt, drawn = _format(draw, dtype), _shape(draw, shape)
    stream = pick(draw, (ORDINARY_STREAM, *hard_streams(fmt)))
    return fmt.round(np.clip(stream.expand(_rng(draw), (steps, *drawn)), -fmt.max, fmt.max))

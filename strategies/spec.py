"""The shape spec: "table[V, D], ids[...]: ids(V)"."""

import keyword
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from .formats import FLOATS, Array, Format, is_float
from .layouts import CONTIGUOUS
from .traits import Trait

BATCH = "..."  # any number of axes, the same in every input
BROADCAST_BATCH = "*"  # the same axes, but each input may drop leading ones or give them size 1
MAX_SPEC_LENGTH = 2000

Dim: TypeAlias = tuple[str | int, ...]  # a product of named dimensions and numbers

_COUPLED_KINDS = ("distribution", "definite")
FLOAT_KINDS = (
    "real",
    "logits",
    "weight",
    "positive",
    "nonnegative",
    "negative",
    "base",
    "probability",
    *_COUPLED_KINDS,
)
_GRAMMAR = (
    'A spec looks like "x[..., N], scale[N]: positive, ids[B]: ids(N)". A dimension is a name, a number, a product '
    f"such as 4*H, ... (any axes) or * (axes that broadcast). Domains: {', '.join(FLOAT_KINDS)}, "
    'between(low, high), mask, ids(N). "fixed" before a domain, or alone, means that the input has no gradient. '
    f"A dtype before a domain, or alone, is the one that the input always has: {', '.join(FLOATS)}."
)
_INPUT = re.compile(
    r"\s*(\w+)\s*\[([^\[\]]*)\]\s*"
    rf"(?::\s*(?=\w)(fixed\b\s*)?(?:({'|'.join(FLOATS)})\b\s*)?(?:(\w+)\s*(?:\(([^()]*)\))?\s*)?)?"
    r"(?:[,;]\s*|$)"
)


class SpecError(ValueError):
    """A spec, or a limit on one, that describes no input."""


@dataclass(frozen=True)
class Input:
    name: str
    dims: tuple[Dim, ...]
    kind: str = "real"
    bound: str = ""  # for ids: the dimension that they index
    ignored: str = ""  # for ids: the option whose value may stand in for one
    low: float = -math.inf
    high: float = math.inf
    is_fixed: bool = False  # floating-point, yet without a gradient: a target, a table of angles
    dtype: str = ""  # if it is not the one under test
    # The rest is what an example call shows. It has one more kind too, "whole": integers from `low` to `high`.
    traits: tuple[Trait, ...] = ()
    usual: tuple[float, float] = (0.0, 1.0)  # the centre and the spread of ordinary values
    padding: int | None = None  # an integer that stands for none
    layout: str = CONTIGUOUS
    is_parameter: bool = False  # its owner keeps it in its layout, and it is rarely extreme
    is_state: bool = False  # the call updates it
    # Its kind and traits without what only the example shows, and the reference doesn't need: a sign, say.
    looser: tuple[str, tuple[Trait, ...]] | None = None

    def __str__(self) -> str:
        kind = {"real": "", "ids": f"ids({self.bound})"}.get(self.kind, self.kind)
        if not kind and (self.low > -math.inf or self.high < math.inf):
            kind = f"between({self.low:g}, {self.high:g})"
        words = " ".join(filter(None, ("fixed" if self.is_fixed else "", self.dtype, kind)))
        return f"{self.name}[{', '.join('*'.join(map(str, dim)) for dim in self.dims)}]: {words}".rstrip(": ")

    def stored_in(self, under_test: Format) -> Format:
        return FLOATS.get(self.dtype, under_test)

    @property
    def loosened(self) -> "Input":
        return self if self.looser is None else replace(self, kind=self.looser[0], traits=self.looser[1], looser=None)

    def with_traits(self, values: Array, sizes: Mapping[str, int]) -> Array:
        """Values of its range, in float64 or int64, given its structure."""
        values = values.astype(np.float64 if is_float(values) else np.int64, copy=False)
        bound = sizes[self.bound] if self.bound else int(self.high) + 1 if self.kind == "whole" else 0
        for trait in self.traits if values.size else ():
            values = trait.imposed(values, bound)
        return values

    @property
    def is_coupled(self) -> bool:
        """Whether its elements depend on each other, so that none may be changed alone."""
        return self.kind in _COUPLED_KINDS or bool(self.traits)

    @property
    def is_float(self) -> bool:
        return self.kind in FLOAT_KINDS

    @property
    def is_free(self) -> bool:
        """Whether any element may be moved a little."""
        return self.is_float and not self.is_coupled

    @property
    def batch(self) -> str | None:
        return next((marker for marker in (BATCH, BROADCAST_BATCH) if (marker,) in self.dims), None)

    @property
    def fixed_rank(self) -> int:
        return len(self.dims) - (self.batch is not None)


def _malformed(problem: str) -> SpecError:
    return SpecError(f"{problem}. {_GRAMMAR}")


def _parse_dim(text: str) -> Dim:
    if text in (BATCH, BROADCAST_BATCH):
        return (text,)
    factors = [factor.strip() for factor in text.split("*")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", factor) or factor.isidentifier() for factor in factors):
        raise _malformed(f"{text!r} is not a dimension")
    return tuple(int(factor) if factor.isdigit() else factor for factor in factors)


def _parse_interval(name: str, text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not low < high:
        raise _malformed(f"{name} needs between(low, high) with two ascending numbers")
    return low, high


def _parse_input(name: str, dims_text: str, fixed: str, dtype: str, kind: str, arguments: str | None) -> Input:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise _malformed(f"{name!r} can't name an argument")
    dims = tuple(_parse_dim(text.strip()) for text in dims_text.split(",")) if dims_text.strip() else ()
    if sum(dim in ((BATCH,), (BROADCAST_BATCH,)) for dim in dims) > 1:
        raise _malformed(f"{name} has more than one of ... and *")
    if dtype and kind in ("ids", "mask"):
        raise _malformed(f"{name} holds no floating-point numbers, so it can't be {dtype}")
    if kind == "ids" and arguments:
        bound, _, ignored = arguments.partition(",")
        return Input(name, dims, kind, bound.strip(), ignored.strip())
    is_fixed = bool(fixed) or dtype.startswith("float8")  # frameworks give no gradient in 8 bits
    if kind == "between" and arguments:
        low, high = _parse_interval(name, arguments)
        return Input(name, dims, low=low, high=high, is_fixed=is_fixed, dtype=dtype)
    if kind == "definite" and (len(dims) < 2 or dims[-1] != dims[-2]):
        raise _malformed(f"{name} is definite, so its last two dimensions must be the same")
    if arguments is not None or kind not in ("", "mask", *FLOAT_KINDS):
        raise _malformed(f"{name} has the unknown or incomplete domain {kind!r}")
    return Input(name, dims, kind or "real", is_fixed=is_fixed, dtype=dtype)


def dimension_names(inputs: tuple[Input, ...]) -> tuple[str, ...]:
    """Each named dimension in order of appearance, with "..." for the batch axes."""
    factors = (factor for each in inputs for dim in each.dims for factor in dim if isinstance(factor, str))
    return tuple(dict.fromkeys(BATCH if factor == BROADCAST_BATCH else factor for factor in factors))


def parse_spec(spec: str, counted: Collection[str] = ()) -> tuple[Input, ...]:
    """`counted` are dimensions whose size an option gives, so that ids may index them although no input has them."""
    if not isinstance(spec, str) or not spec.strip() or len(spec) > MAX_SPEC_LENGTH:
        raise _malformed(f"The spec must be a string of 1 to {MAX_SPEC_LENGTH} characters")
    inputs: list[Input] = []
    position = 0
    while position < len(spec):
        match = _INPUT.match(spec, position)
        if match is None:
            raise _malformed(f"Can't read the spec from {spec[position:]!r} on")
        if any(each.name == match[1] for each in inputs):
            raise _malformed(f"The spec names {match[1]} twice")
        name, dims, fixed, dtype, kind, _ = match.groups("")
        inputs.append(_parse_input(name, dims, fixed, dtype, kind, match[6]))
        position = match.end()
    for each in inputs:
        if each.kind == "ids" and each.bound not in {*dimension_names(tuple(inputs)), *counted} - {BATCH}:
            raise _malformed(f"{each.name} indexes {each.bound!r}, which is no dimension of any input")
    if not any(each.is_float and not each.is_fixed for each in inputs):
        raise _malformed("The spec has no floating-point input with a gradient")
    return tuple(inputs)

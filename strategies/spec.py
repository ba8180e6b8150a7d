"""The shape spec: "table[V, D], ids[...]: ids(V)"."""

import keyword
import math
import re
from dataclasses import dataclass
from typing import TypeAlias

BATCH = "..."  # any number of axes, the same in every input
BROADCAST_BATCH = "*"  # the same axes, but each input may drop leading ones or give them size 1
MAX_SPEC_LENGTH = 2000

Dim: TypeAlias = tuple[str | int, ...]  # a product of named dimensions and numbers

FLOAT_KINDS = ("real", "logits", "weight", "positive", "nonnegative", "base", "probability", "distribution")
_GRAMMAR = (
    'A spec looks like "x[..., N], scale[N]: positive, ids[B]: ids(N)". A dimension is a name, a number, a product '
    f"such as 4*H, ... (any axes) or * (axes that broadcast). Domains: {', '.join(FLOAT_KINDS)}, mask, ids(N)."
)
_INPUT = re.compile(r"\s*(\w+)\s*\[([^\[\]]*)\]\s*(?::\s*(\w+)\s*(?:\(([^()]*)\))?\s*)?(?:[,;]\s*|$)")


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

    def __str__(self) -> str:
        domain = {"real": "", "ids": f": ids({self.bound})"}.get(self.kind, f": {self.kind}")
        return f"{self.name}[{', '.join('*'.join(map(str, dim)) for dim in self.dims)}]{domain}"

    @property
    def is_float(self) -> bool:
        return self.kind in FLOAT_KINDS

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


def _parse_input(name: str, dims_text: str, kind: str | None, arguments: str | None) -> Input:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise _malformed(f"{name!r} can't name an argument")
    dims = tuple(_parse_dim(text.strip()) for text in dims_text.split(",")) if dims_text.strip() else ()
    if sum(dim in ((BATCH,), (BROADCAST_BATCH,)) for dim in dims) > 1:
        raise _malformed(f"{name} has more than one of ... and *")
    if kind == "ids" and arguments:
        bound, _, ignored = arguments.partition(",")
        return Input(name, dims, kind, bound.strip(), ignored.strip())
    if arguments is not None or kind not in (None, "mask", *FLOAT_KINDS):
        raise _malformed(f"{name} has the unknown or incomplete domain {kind!r}")
    return Input(name, dims, kind or "real")


def dimension_names(inputs: tuple[Input, ...]) -> tuple[str, ...]:
    """Each named dimension in order of appearance, with "..." for the batch axes."""
    factors = (factor for each in inputs for dim in each.dims for factor in dim if isinstance(factor, str))
    return tuple(dict.fromkeys(BATCH if factor == BROADCAST_BATCH else factor for factor in factors))


def parse_spec(spec: str) -> tuple[Input, ...]:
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
        inputs.append(_parse_input(*match.groups()))
        position = match.end()
    for each in inputs:
        if each.kind == "ids" and each.bound not in set(dimension_names(tuple(inputs))) - {BATCH}:
            raise _malformed(f"{each.name} indexes {each.bound!r}, which is no dimension of any input")
    if not any(each.is_float for each in inputs):
        raise _malformed("The spec has no floating-point input")
    return tuple(inputs)

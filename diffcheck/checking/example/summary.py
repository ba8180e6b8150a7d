"""Says in words what was assumed of an example's domain."""

import math
from collections.abc import Iterator, Sequence

from diffcheck.strategies.domain import LARGEST_SIZE, Domain
from diffcheck.strategies.spec import Input

from .pairing import listed

_KINDS = {
    "negative": "at most 0",
    "nonnegative": "at least 0",
    "positive": "positive",
    "probability": "between 0 and 1",
    "definite": "positive definite",
    "logits": "may hold -inf",
}


def _values(each: Input) -> Iterator[str]:
    if each.kind in _KINDS:
        yield _KINDS[each.kind]
    elif each.kind == "ids":
        yield f"into {each.bound}"
    elif math.isfinite(each.low) and each.kind != "mask" and not any(trait.is_discrete for trait in each.traits):
        yield f"from {each.low:.10g} to {each.high:.10g}"
    yield from (trait.says for trait in each.traits)
    if each.padding is not None:
        yield f"or {each.padding}"


def _sizes(allowed: Sequence[int]) -> str:
    if not isinstance(allowed, range):
        return " or ".join(map(str, allowed))
    steps = f"a multiple of {allowed.step}" if allowed.step > 1 else ""
    least = f"from {allowed.start}" if allowed.start > allowed.step else ""
    return " ".join(filter(None, (steps, least, f"up to {allowed[-1]:,}" if allowed.stop < LARGEST_SIZE else "")))


def assumptions(domain: Domain) -> Iterator[str]:
    varied = []
    for label in domain.dims:
        axes = ((each.name, axis, dim) for each in domain.inputs for axis, dim in enumerate(each.dims) if label in dim)
        equal = [f"{name}.shape[{axis}]" + (f"/{dim[0]}" if dim[1:] else "") for name, axis, dim in axes]
        said = " = ".join([label, *(each for each in equal if each != label)])
        varied.append(f"{said} ({text})" if (text := _sizes(domain.allowed(label))) else said)
    if varied:
        yield f"These sizes were varied: {'; '.join(varied)}."
    by_text: dict[str, list[str]] = {}
    for each in domain.inputs:
        by_text.setdefault(", ".join(_values(each)), []).append(each.name)
    if kept := [f"{listed(names)}: {text}" for text, names in by_text.items() if text]:
        yield f"Values were taken to be as in the example. {'; '.join(kept)}."

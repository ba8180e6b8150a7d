"""Fits a user's function to an op: arrays by position, and by keyword the options that its signature names."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from diffcheck.core.backend import Described
from diffcheck.errors import UsageError
from diffcheck.findings.script import importable_name
from diffcheck.running.registry import backends
from diffcheck.running.subject import Callee
from diffcheck.strategies.domain import Domain

_USUAL_NAMES = {"dim": "axis", "keepdim": "keepdims", "is_causal": "causal", "epsilon": "eps", "dims": "axes"}


@dataclass(frozen=True)
class Fitted:
    callee: Callee
    bound: Mapping[str, Any]  # the options that a functools.partial has fixed
    is_inspected: bool  # False where the signature says nothing: a built-in, or *args

    @property
    def options(self) -> tuple[str, ...]:
        return self.callee.options or ()


def expected_call(name: str, domain: Domain) -> str:
    options = f", and may name {', '.join(domain.options)}" if domain.options else ""
    return f"A function like {name} takes {', '.join(map(str, domain.inputs))} by position{options}."


def described(fn: Any) -> Described:
    """By the first backend that knows it as more than a plain function."""
    if found := next(filter(None, (each.described(fn) for each in backends().values() if each.is_loaded)), None):
        return found
    try:
        return Described(fn, inspect.signature(fn))
    except ValueError:  # a built-in
        return Described(fn, None)


def origin_of(fn: Any) -> str:
    if found := importable_name(fn):
        return ":".join(found)
    owner = getattr(fn, "__self__", None)  # a class whose method it is, such as an inherited `apply`
    named = owner if isinstance(owner, type) else getattr(fn, "func", fn)
    return str(getattr(named, "__name__", type(named).__name__))


def fit(fn: Any, name: str, domain: Domain, role: str = "function", leading: int = 0) -> Fitted:
    """`leading` further arguments come before the arrays, as the upstream gradient does for a backward."""
    if not callable(fn):
        raise UsageError(f"The {role} is a {type(fn).__name__}, which can't be called. {expected_call(name, domain)}")
    function, signature, takes_keywords = described(fn)
    if signature is None:
        return Fitted(Callee(function, origin_of(function), ()), {}, False)
    kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    parameters = [each.name for each in signature.parameters.values() if each.kind not in kinds]
    options = tuple(each for each in parameters if each in domain.options)
    try:
        signature.bind(*range(leading + len(domain.inputs)), **dict.fromkeys(options))
    except TypeError as error:
        renames = [
            f" Rename {each} to {new}." for each in parameters if (new := _USUAL_NAMES.get(each)) in domain.options
        ]
        first = " A backward takes the upstream gradient first." if leading else ""
        problem = f"The {role} {origin_of(function)}{signature} doesn't fit {name}: {error}."
        raise UsageError(f"{problem} {expected_call(name, domain)}{first}{''.join(renames)}") from None
    bound = {key: value for key, value in fn.keywords.items() if key in options} if isinstance(fn, partial) else {}
    if not takes_keywords and options != tuple(parameters[len(domain.inputs) :][: len(options)]):
        raise UsageError(
            f"{origin_of(function)} takes no keywords, so its options must follow its arrays. Wrap it in a lambda."
        )
    callee = Callee(function, origin_of(function), options, positional_options=not takes_keywords)
    return Fitted(callee, bound, len(parameters) >= len(domain.inputs))

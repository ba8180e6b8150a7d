"""Which array libraries a function seems to be written for, by what its code and its module name."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from diffcheck.core.backend import Backend
from diffcheck.errors import UsageError
from diffcheck.running.blame import is_foreign
from diffcheck.running.registry import backends, plugin_names

_ARRAY_CLASSES = ("Tensor", "array", "Array", "ndarray", "NDArray")


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _named(fn: Any) -> Iterator[Any]:
    """The function, what it names, and then all else in its module."""
    while isinstance(fn, partial):
        fn = fn.func
    yield fn
    fn = getattr(fn, "__func__", fn if inspect.isroutine(fn) else type(fn).__call__)
    if inspect.isfunction(fn):
        yield from fn.__annotations__.values()
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # it is not bound yet
                yield cell.cell_contents
        yield from (fn.__globals__[name] for name in fn.__code__.co_names if name in fn.__globals__)
        yield from list(fn.__globals__.values())


def _sources(fn: Any) -> list[Any]:
    return [each for each in _named(fn) if isinstance(each, ModuleType) or callable(each)]


def backends_seen_by(fn: Any) -> list[Backend]:
    """The likeliest first. All use NumPy, so that says nothing."""
    known = [each for each in backends().values() if each.native_on != "cpu"]
    return list(dict.fromkeys(x for each in _sources(fn) for x in known if _package(each) in x.packages))


def is_unknown_array(kind: Any) -> bool:
    if not isinstance(kind, type) or kind.__name__ not in _ARRAY_CLASSES or not hasattr(kind, "shape"):
        return False
    return not any(is_foreign(_package(each)) for each in kind.__mro__)


def unknown_array_seen_by(fn: Any) -> type | None:
    for each in _sources(fn):
        home = each.__name__ if isinstance(each, ModuleType) else getattr(each, "__module__", None)
        modules = (sys.modules.get(name) for name in (str(home), _package(each)))
        found = (getattr(module, "__dict__", {}).get(name) for module in modules for name in _ARRAY_CLASSES)
        if isinstance(kind := next(filter(is_unknown_array, found), None), type):
            return kind
    return None


def no_backend_for(kind: type, who: str) -> UsageError:
    package = _package(kind)
    remedy = (
        f'Pass framework="{package}", for its plug-in'
        if package in plugin_names()
        else f"Install or write a plug-in for {package} (docs/backends.md)"
    )
    return UsageError(
        f"{who} {kind.__module__}.{kind.__name__}, an array type that no backend knows. {remedy}; or, if the "
        f"function takes the arrays of {', '.join(backends())}, say which with framework=."
    )

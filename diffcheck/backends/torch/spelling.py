"""Writes a module, or an argument of one, as Python for a repro. It takes the private dicts of a module."""

import ast
import functools
import math
import types
from collections.abc import Callable
from enum import Enum
from typing import Any, cast

import torch

_BARE = frozenset(vars(torch.nn.Module()))
_DEEPEST = 12
BUILDERS = """def restored(cls, attributes):
    value = object.__new__(cls)
    vars(value).update(attributes)
    return value


def build(cls, attributes, methods, parameters, buffers, children):
    module = cls.__new__(cls)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes, **{name: method.__get__(module) for name, method in methods.items()})
    for name, x in parameters.items():
        tied = vars(x).setdefault("parameter", torch.nn.Parameter(x, x.is_floating_point())) if x is not None else x
        module.register_parameter(name, tied)
    for name, values in buffers.items():
        module.register_buffer(name, values)
    for name, child in children.items():
        module.add_module(name, child)
    return module


"""
Spell = Callable[[torch.Tensor], str]


def _table(entries: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name!r}: {value}" for name, value in entries.items()) + "}"


class Speller:
    """Its methods raise ValueError for what no expression gives."""

    def __init__(self, named: Callable[[Any], str | None], tensor: Spell, parameter: Spell) -> None:
        """`named` gives an expression for a class or a function, if it can be imported."""
        self._named, self._tensor, self._parameter = named, tensor, parameter

    def value(self, value: Any, depth: int = 0) -> str:
        if depth > _DEEPEST:
            raise ValueError("it is nested too deeply, or holds itself")
        if isinstance(value, torch.nn.Module):
            return self.module(value, depth + 1)
        inner = functools.partial(self.value, depth=depth + 1)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.dtype | torch.device):
            return f"torch.{value!r}" if isinstance(value, torch.device) else str(value)
        if type(value) in (tuple, list, set, torch.Size):
            return f"{'tuple' if isinstance(value, tuple) else type(value).__name__}([{', '.join(map(inner, value))}])"
        if type(value) is dict:
            return "{" + ", ".join(f"{inner(key)}: {inner(each)}" for key, each in value.items()) + "}"
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        if isinstance(value, Enum):
            return f"{inner(type(value))}[{value.name!r}]"
        if type(value) is functools.partial:
            return f"functools.partial({inner(value.func)}, *{inner(value.args)}, **{inner(value.keywords)})"
        if callable(value) and (name := self._named(value)):
            return name
        if cast(Any, type(value)).__new__ is object.__new__ and hasattr(
            value, "__dict__"
        ):  # such as a config, or a cache
            return f"restored({inner(type(value))}, {inner(vars(value))})"
        try:
            return repr(ast.literal_eval(repr(value)))
        except SyntaxError:
            raise ValueError(f"a {type(value).__name__} can't be written") from None

    def module(self, module: torch.nn.Module, depth: int = 0) -> str:
        """Its constructor's arguments are unknown, so it is put together attribute by attribute."""
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            raise ValueError("it has hooks")
        own = {name: value for name, value in vars(module).items() if name not in _BARE}
        methods = {name: x.__func__ for name, x in own.items() if type(x) is types.MethodType and x.__self__ is module}
        tables = (
            {name: self.value(value, depth) for name, value in own.items() if name not in methods},
            {name: self.value(function) for name, function in methods.items()},
            {name: "None" if x is None else self._parameter(x) for name, x in module._parameters.items()},
            {name: self.value(x) for name, x in module._buffers.items()},
            {name: self.module(child, depth) for name, child in module._modules.items() if child is not None},
        )
        return f"build({self.value(type(module))}, {', '.join(map(_table, tables))})"

"""The part of a repro that calls a user's function as their example did."""

import ast
from pathlib import Path
from typing import Any

from diffcheck.core.case import Case
from diffcheck.running.flat_call import TRAINING, FlatCall, Hole

from .copied import Copies, user_source
from .script import Verbatim, importable_name, literal

_OUTPUTS = """

def flat(value):
    if isinstance(value, (tuple, list)):
        return [x for each in value for x in flat(each)]
    if hasattr(value, "keys"):
        return flat([value[key] for key in (sorted(value, key=str) if type(value) is dict else value)])
    if hasattr(value, "__dataclass_fields__"):
        return flat([getattr(value, name) for name in value.__dataclass_fields__])
    if isinstance(value, (bool, int, float)):
        return [array(value, {number})]
    return [{pairs} if "complex" in str(x.dtype) else x for x in [value] if hasattr(x, "dtype")]

"""
_UNKNOWN = "None  # FILL IN: this can't be imported by name"
_NUMBER = '"float32" if isinstance(value, float) else "int64"'


def _leaf_source(name: str, leaf: Any) -> Verbatim:
    if isinstance(leaf, Hole):
        return Verbatim(f"given[{leaf.name!r}]")
    if type(leaf).__name__ == "dtype" and "." in str(leaf):  # torch's print as they are written
        return Verbatim(str(leaf))
    if callable(leaf) and (found := importable_name(leaf)):
        return Verbatim(f"importlib.import_module({found[0]!r}).{found[1]}")
    try:
        return Verbatim(literal(leaf if isinstance(leaf, float) else ast.literal_eval(repr(leaf))))
    except (ValueError, SyntaxError):
        return Verbatim(f"FILL_IN({type(leaf).__name__!r})")


def _container_source(value: Any) -> str:
    """Containers other than tuples, lists and dicts are made by their classes."""
    if isinstance(value, Verbatim):
        return value
    if type(value) in (tuple, list):
        items = "".join(f"{_container_source(each)}, " for each in value)
        return f"[{items}]" if type(value) is list else f"({items})"
    if type(value) is dict:
        return "{" + ", ".join(f"{_leaf_source('', key)}: {_container_source(x)}" for key, x in value.items()) + "}"
    made_by = _leaf_source("", type(value))
    if isinstance(value, tuple):
        return f"{made_by}(*{_container_source(tuple(value))})"
    if hasattr(value, "keys"):
        return f"{made_by}({_container_source(dict(value))})"
    if fields := getattr(value, "__dataclass_fields__", None):
        return f"{made_by}(**{_container_source({name: getattr(value, name) for name in fields})})"
    return _leaf_source("", value)


def _function_source(call: FlatCall, folder: Path | None) -> list[str]:
    copies = Copies()
    if call.construction:
        uses = [f"{name} = {copies.named(each) or _UNKNOWN}" for name, each in call.uses.items()]
        return [*copies.lines(folder), *uses, *call.construction]
    holder = getattr(call.function, "__self__", call.function) if call.owner else call.function
    if call.owner is None or importable_name(holder):
        return user_source(holder, "function", folder)
    if (built := call.owner.construction(copies.named)) is not None:
        return [*copies.lines(folder), "", "", built]
    return [f"function = None  # FILL IN: make the {type(holder).__name__}; its parameters are set below"]


def call_source(call: FlatCall, case: Case, folder: Path | None) -> list[str]:
    """Defines `subject`, which takes the case's arrays by position."""
    args, kwargs = map(_container_source, call.arrays.mapped((call.args, dict(call.kwargs)), "", _leaf_source))
    body = [f"given = dict(zip({call.names!r}, arrays), **options)"]
    body += [
        f"given[{name!r}] = (lambda x: {call.arrays.complex_source})(given[{name!r}])" for name in sorted(call.complex)
    ]
    body += [f"given[{name!r}] = inputs[{name!r}] = given[{name!r}].clone()" for name in sorted(call.updated)]
    body += [
        f"given[{name!r}] = inputs[{name!r}] = (lambda x: {call.arrays.fetched_source})(given[{name!r}])"
        for name in sorted(call.on_host)
    ]
    body.append(f"args, kwargs = {args}, {kwargs}")
    if call.owner is None:
        body.append("result = function(*args, **kwargs)")
    else:
        own = "{" + ", ".join(f"{name!r}: given[{each!r}]" for name, each in call.lent.items()) + "}"
        body.append(f"main = arrays[{call.names.index(call.main) if call.main else 0}]")
        body += call.owner.source(own, case.options.get(TRAINING))
    body += call.arrays.rule_source(has_backward=call.backward is not None)
    lines = _function_source(call, folder) + (
        user_source(call.backward, "their_backward", folder) if call.backward else []
    )
    outputs = _OUTPUTS.format(pairs=call.arrays.pairs_source, number=_NUMBER)
    return [*lines, outputs, "def subject(*arrays, **options):", *(f"    {line}" for line in body)]

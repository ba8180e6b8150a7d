"""Reads the whole numbers in a user's code. Among them are its thresholds and block sizes."""

import dis
import functools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .blame import is_foreign
from .flat_call import FlatCall

_LEAST, _LARGEST = 3, 2**21
_MOST_VISITED, _MOST_CONSTANTS = 2000, 40
_LONGEST_LIST = 32  # a longer one is data
# Where Triton keeps a kernel's function, the value of a constexpr, and the block sizes that it tunes.
_WRAPPED = ("fn", "value", "configs", "kwargs", "values", "__wrapped__")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _codes(each) if isinstance(each, CodeType) else ()


def _in_function(function: FunctionType) -> Iterator[Any]:
    for code in _codes(function.__code__):
        yield from (
            each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        )
        for value in (function.__globals__[name] for name in code.co_names if name in function.__globals__):
            if not isinstance(value, ModuleType):
                yield value
            elif _is_theirs(value.__name__):
                yield from (vars(value).get(name) for name in code.co_names)
    yield from (function.__defaults__, function.__kwdefaults__)


def _is_theirs(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    return not is_foreign(package) and package not in sys.stdlib_module_names


def _in_closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is not bound yet
            continue


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, FlatCall):
        yield value.function
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, BuiltinMethodType):  # as an autograd.Function's apply may be
        yield value.__self__
    elif isinstance(value, FunctionType) and _is_theirs(value.__globals__.get("__name__")):
        yield from (*_in_function(value), *_in_closure(value), vars(value).get("__wrapped__"))
    elif isinstance(value, FunctionType):  # a framework's decorator, round a function of theirs
        yield from filter(callable, (*_in_closure(value), vars(value).get("__wrapped__")))
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, type):
        for base in (each for each in value.__mro__ if _is_theirs(each.__module__)):
            yield from (each for name, each in vars(base).items() if name != "__firstlineno__")
    elif isinstance(value, tuple | list | set | frozenset | dict):
        items = [*value, *value.values()] if isinstance(value, dict) and len(value) <= _LONGEST_LIST else value
        yield from items if len(value) <= _LONGEST_LIST else ()
    elif not isinstance(value, ModuleType) and isinstance(own := getattr(value, "__dict__", None), Mapping):
        if _is_theirs(type(value).__module__):
            yield from (type(value), *own.values())
        else:  # a framework's wrapper or container
            yield from (each for name, each in own.items() if name in _WRAPPED or callable(each) or name == "_modules")


def constants_of(*functions: Any) -> list[int]:
    """From their code, and from the functions, classes and globals that it names. The nearest are kept, ascending."""
    found: dict[int, None] = {}
    waiting, seen = deque(functions), dict[int, Any]()
    while waiting and len(seen) < _MOST_VISITED and len(found) < _MOST_CONSTANTS:
        if type(value := waiting.popleft()) is int:
            found |= {abs(value): None} if _LEAST <= abs(value) <= _LARGEST else {}
        elif id(value) not in seen and not isinstance(value, str | float | None):
            seen[id(value)] = value  # held, or its id could be given to another
            waiting.extend(_parts(value))
    return sorted(found)

"""Takes the arguments of one call apart into named arrays and options."""

import inspect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from diffcheck.checking.libraries import is_unknown_array, no_backend_for
from diffcheck.core.backend import Backend
from diffcheck.core.slot import Role
from diffcheck.errors import UsageError
from diffcheck.running.arrays import Arrays, Seen
from diffcheck.running.flat_call import Hole
from diffcheck.running.registry import backends
from diffcheck.strategies.formats import STORED, format_name

MOST_ARRAYS = 10_000  # in one call
Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


def calls_in(inputs: Any) -> list[Arguments]:
    """A list that holds anything but tuples and dicts is one call's arguments."""
    is_several = isinstance(inputs, list) and all(isinstance(each, tuple | Mapping) for each in inputs)
    calls = [arguments_of(each) for each in (inputs if is_several else [inputs])]
    if not calls:
        raise UsageError("inputs is an empty list. Give the arguments of one call, such as inputs=(x, weight).")
    return calls


def arguments_of(call: Any) -> Arguments:
    if isinstance(call, Mapping):
        return (), dict(call)
    if not isinstance(call, tuple | list) and not hasattr(call, "dtype"):
        raise UsageError(
            f"inputs has a {type(call).__name__} for a call. Give a tuple of arguments, a dict of keywords, a list of "
            "either, or a Hypothesis strategy of either."
        )
    return (tuple(call) if isinstance(call, tuple | list) else (call,)), {}


def loaded_arrays() -> dict[Backend, Arrays]:
    """The frameworks first: they know containers that NumPy doesn't."""
    loaded = sorted((each for each in backends().values() if each.is_loaded), key=lambda each: bool(each.native_on))
    return {each: arrays for each in loaded if (arrays := each.arrays()) is not None}


def backend_of(arguments: Arguments) -> Backend | None:
    """The one whose arrays it holds."""
    for backend, arrays in loaded_arrays().items():
        if any(map(arrays.owns, arrays.leaves(arguments).values())):
            return backend
    for arrays in loaded_arrays().values():
        if kind := next(filter(is_unknown_array, map(type, arrays.leaves(arguments).values())), None):
            raise no_backend_for(kind, "inputs= holds a")
    return None


@dataclass
class Call:
    args: tuple[Any, ...] = ()  # with holes
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    seen: dict[str, Seen] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # the arguments that a fixture can hold
    constants: dict[str, Any] = field(default_factory=dict)  # all other leaves
    nested: set[str] = field(default_factory=set)  # the arrays that stand in a dict or an object

    @property
    def numbers(self) -> set[int]:
        """The whole numbers among the arguments."""
        return {each for each in (*self.options.values(), *self.constants.values()) if type(each) is int}

    def unused(self, name: str) -> str:
        while name in self.seen or name in self.options or name == Role.UPSTREAM:
            name += "_"
        return name


def read(arrays: Arrays, array: Any) -> Seen | None:
    seen = arrays.read(array)
    return seen if seen is not None and format_name(seen.array.dtype) in STORED else None


def device_of(arrays: Iterable[Seen]) -> str:
    return next((each.device for each in arrays if each.device != "cpu"), "cpu")


def _is_storable(value: Any) -> bool:
    return type(value) in (bool, int, str, type(None)) or (type(value) is float and math.isfinite(value))


def positional_names(signature: inspect.Signature | None, count: int) -> list[str]:
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [each.name for each in signature.parameters.values() if each.kind in positional] if signature else []
    return [*names, *(f"arg{place}" for place in range(len(names), count))][:count]


def taken_apart(arguments: Arguments, arrays: Arrays, signature: inspect.Signature | None) -> Call:
    """The arrays are named as the signature names them. One that is passed twice is one input."""
    call, names = Call(), dict[int, str]()

    def of_leaf(label: str, leaf: Any) -> Any:
        if id(leaf) not in names and arrays.owns(leaf) and (seen := read(arrays, leaf)) is not None:
            names[id(leaf)] = name = call.unused(label)
            call.seen[name] = seen
            call.nested |= {name} if "." in label else set()
        if len(call.seen) > MOST_ARRAYS:
            raise UsageError(f"The example has more than {MOST_ARRAYS:,} arrays. Check a smaller part of it.")
        if id(leaf) in names:
            return Hole(names[id(leaf)])
        call.constants[label] = leaf
        return leaf

    def of_argument(label: str, value: Any) -> Any:
        if not _is_storable(value):
            return arrays.mapped(value, label, of_leaf)
        call.options[name := call.unused(label)] = value
        return Hole(name)

    args, kwargs = arguments
    call.args = tuple(map(of_argument, positional_names(signature, len(args)), args))
    call.kwargs = {name: of_argument(str(name), value) for name, value in kwargs.items()}
    return call

"""Sees each tensor that enters or leaves a module, and can put another in its place."""

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeAlias

import torch

from diffcheck.backends.torch.arrays import TorchArrays
from diffcheck.backends.torch.dispatch import without_dispatch_modes, without_function_modes
from diffcheck.backends.torch.tracing.tensors import readable
from diffcheck.checking.example.call import Arguments, positional_names
from diffcheck.models.places import ROOT, Call, Side

Tensors: TypeAlias = dict[str, torch.Tensor]
OnEntry: TypeAlias = Callable[[Call, torch.nn.Module, Arguments, Mapping[str, int]], None]  # last, the calls so far
ARRAYS = TorchArrays()
HALVES = (torch.bfloat16, torch.float16)


def is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and readable(value) is value and not value.is_complex() and value.numel() > 0


@contextmanager
def unseen() -> Iterator[None]:
    """For our own steps, which no mode may round or widen."""
    with without_dispatch_modes(), without_function_modes():
        yield


@cache
def _signature(forward: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(partial(forward, None))
    except ValueError:
        return None


def argument_names(module: torch.nn.Module, count: int) -> list[str]:
    return positional_names(_signature(type(module).forward), count)


def _in_tuples(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    """A module may write to a list or a dict that it is given, so those stay as they are."""
    if type(value) is tuple:
        return tuple(_in_tuples(each, f"{name}[{place}]", change) for place, each in enumerate(value))
    return change(name, value)


def _in_outputs(value: Any, change: Callable[[str, Any], Any]) -> Any:
    return ARRAYS.mapped(value, "", change)


class Taps(ABC):
    def __init__(self) -> None:
        self.running: list[Call] = []
        self.calls: list[Call] = []
        self._counts = Counter[str]()
        self.on_entry: OnEntry = lambda call, module, arguments, counts: None
        self.on_crossing: Callable[[Call], None] = lambda call: None

    @abstractmethod
    def _crossing(self, call: Call, side: Side, tensors: Tensors) -> Tensors:
        """Returns the replacements. A tensor that stands in several places has only its first name."""

    def _replaced(self, call: Call, side: Side, walk: Callable[[Callable[[str, Any], Any]], Any], value: Any) -> Any:
        names: dict[int, str] = {}
        tensors: Tensors = {}

        def collect(name: str, leaf: Any) -> Any:
            if is_plain(leaf):
                tensors[names.setdefault(id(leaf), name)] = leaf
            return leaf

        with unseen():
            self.on_crossing(call)
            walk(collect)
            new = self._crossing(call, side, tensors)
        return walk(lambda _, leaf: new.get(names[id(leaf)], leaf) if id(leaf) in names else leaf) if new else value

    def _enter(self, layer: str, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        call = Call(layer, self._counts[layer])
        self._counts[layer] += 1
        with unseen():
            self.on_entry(call, module, (args, kwargs), self._counts)

        def walk(change: Callable[[str, Any], Any]) -> Arguments:
            by_position = zip(args, argument_names(module, len(args)), strict=True)
            changed = tuple(_in_tuples(each, name, change) for each, name in by_position)
            return changed, {name: _in_tuples(each, name, change) for name, each in kwargs.items()}

        arguments = self._replaced(call, Side.INPUT, walk, (args, kwargs))
        self.running.append(call)
        self.calls.append(call)
        return arguments

    def _leave(self, module: torch.nn.Module, args: Any, result: Any) -> Any:
        return self._replaced(self.running.pop(), Side.OUTPUT, partial(_in_outputs, result), result)

    def forward(self, model: torch.nn.Module, layers: Mapping[str, torch.nn.Module], arguments: Arguments) -> Any:
        """The user's own hooks count as a part of their module. Ours are gone before a checkpoint runs it again."""
        with ExitStack() as hooks:
            for name, module in (each for each in layers.items() if each[0] != ROOT.layer):
                enter = partial(self._enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            args, kwargs = self._enter(ROOT.layer, layers[ROOT.layer], *arguments)
            result = _in_outputs(model(*args, **kwargs), _as_real)
        return self._leave(model, args, result)


def _as_real(name: str, leaf: Any) -> Any:
    return ARRAYS.result(leaf) if isinstance(leaf, torch.Tensor) else leaf

"""Knows what each tensor of the original derives from, and rounds each step as code in a half type would."""

from collections.abc import Hashable, Iterable
from enum import Enum, auto
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch

from diffcheck.backends.torch.dispatch import mapped, tensors_in, without_function_modes
from diffcheck.backends.torch.rounding import Steps, is_contraction, is_exact, name_of
from diffcheck.backends.torch.shadow import ignores_values, written_by
from diffcheck.native.rounding import JUMPS

from .taps import HALVES

Marked: TypeAlias = frozenset[Hashable]  # half types, jumps, places without a twin, and these:
_NONE: Marked = frozenset()
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32
_LARGEST = 3e38  # so that a mask's number doesn't round to -inf


class Mark(Enum):
    FORCED = auto()  # it holds the model's own values, and no step has been taken since
    RANDOM = auto()


def floor_in(marks: Marked) -> torch.dtype | None:
    return next((each for each in HALVES if each in marks), None)


def _round(tensor: torch.Tensor, floor: torch.dtype) -> torch.Tensor:
    """In place, and to the type's precision only: a sound kernel has float32's range between two stores."""
    if tensor.dtype is torch.float32 and tensor.layout is torch.strided:
        last = 1 << _DROPPED_BITS[floor]
        tensor.clamp_(-_LARGEST, _LARGEST).view(torch.int32).add_(last // 2).bitwise_and_(-last)
    return tensor


class Marks:
    def __init__(self, *, rounds: bool, rounds_operands: bool = False) -> None:
        """Under autocast, matmuls also round their operands."""
        self._rounds, self._rounds_operands = rounds, rounds and rounds_operands
        self._marks = WeakKeyDictionary[torch.UntypedStorage, Marked]()
        self._steps = Steps()

    def of(self, tensor: torch.Tensor) -> Marked:
        return self._marks.get(tensor.untyped_storage(), _NONE) if tensor.layout is torch.strided else _NONE

    def add(self, tensor: torch.Tensor, marks: Iterable[Hashable]) -> None:
        if tensor.layout is torch.strided:
            self._marks[tensor.untyped_storage()] = self.of(tensor).union(marks) - {None}

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.is_view or (ignores_values(func) and not _draws(func)):
            return func(*args, **kwargs)
        with without_function_modes():
            return self._step(func, args, kwargs)

    def _step(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = list(tensors_in([*args, *kwargs.values()]))
        marks = _NONE.union(*map(self.of, operands))
        floor = floor_in(marks) if self._rounds else None
        if floor and self._steps.has(func):
            return self._steps.run(self, func, args, kwargs)
        written = written_by(func, args, kwargs)
        if floor and self._rounds_operands and is_contraction(func) and not written:
            args = mapped(lambda each: _round(each.clone(), floor), args)
        result = func(*args, **kwargs)
        if name_of(func) != "clone":
            marks -= {Mark.FORCED}
        marks |= {JUMPS[name_of(func)]} if name_of(func) in JUMPS else _NONE
        if _draws(func):
            marks |= {Mark.RANDOM}
        for each in (each for each in (*tensors_in([result]), *written) if each.layout is torch.strided):
            self._marks[each.untyped_storage()] = marks
            if floor and not is_exact(func):
                _round(each, floor)
        return result


def _draws(func: Any) -> bool:
    """Attention and recurrent ops have the tag for their dropout, which is off."""
    is_tagged = torch.Tag.nondeterministic_seeded in func.tags
    return is_tagged and not any(part in name_of(func) for part in ("attention", "rnn", "lstm", "gru"))

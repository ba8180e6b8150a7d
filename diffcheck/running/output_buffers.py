"""Poisoned, guarded buffers for a compiled kernel to write its results into."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffcheck.core.slot import Role, Slot
from diffcheck.strategies.formats import Array, is_float

OVERRUN = "was written out of bounds"
UNWRITTEN = "has an element that was never written, or added to before it was set"
_LEAST_GUARD = 1024  # elements
_CANARY = 0x35  # in every byte: a small finite number in each format, so that adding to it shows too
_POISON = 0xFF  # in every byte: a NaN that arithmetic doesn't produce by itself, or -1


@dataclass(frozen=True)
class _Guarded:
    array: Array
    guards: tuple[Array, Array]


_handed_out: ContextVar[list[_Guarded] | None] = ContextVar("handed_out", default=None)


def output_buffer(shape: int | Sequence[int], dtype: Any) -> Array:
    """Like `numpy.empty`. During a check, writes just outside it, and results left unwritten in it, are findings."""
    sizes, kind = (shape,) if isinstance(shape, int | np.integer) else tuple(shape), np.dtype(dtype)
    # Room for two slices too many on either side, and aligned as the allocation is.
    guard = -(-max(_LEAST_GUARD, 2 * math.prod(sizes[1:])) // 64) * 64 * kind.itemsize
    memory = np.full(2 * guard + math.prod(sizes) * kind.itemsize, _CANARY, np.uint8)
    memory[guard:-guard] = _POISON
    array: Array = memory[guard:-guard].view(kind).reshape(sizes)
    if (handed_out := _handed_out.get()) is not None:
        handed_out.append(_Guarded(array, (memory[:guard], memory[-guard:])))
    return array


class Watch:
    def __init__(self) -> None:
        self.buffers: list[_Guarded] = []

    def side_effects(self, results: Mapping[Slot, Any]) -> dict[Slot, str]:
        """`results` are the arrays as the function returned them, by slot."""
        effects = {}
        for position, each in enumerate(self.buffers):
            slots = [
                slot
                for slot, result in results.items()
                if result is not None and np.may_share_memory(result, each.array)
            ]
            if any((guard != _CANARY).any() for guard in each.guards):
                effects[slots[0] if slots else Slot(Role.CALL, "output buffer", position)] = OVERRUN
            for slot in (slot for slot in slots if slot not in effects and is_float(results[slot])):
                if (np.asarray(results[slot]).view(f"i{results[slot].itemsize}") == -1).any():
                    effects[slot] = UNWRITTEN
        return effects


@contextmanager
def watching() -> Iterator[Watch]:
    watch = Watch()
    token = _handed_out.set(watch.buffers)
    try:
        yield watch
    finally:
        _handed_out.reset(token)

"""What the frameworks' shadow executors share.

Each runs a user's reference step by step in float64, and knows the dtype that every value really has. A sound kernel
may skip the reference's casts, or compute in its inputs' own dtype throughout. So the truth keeps every digit, and a
sample rounds each step in the coarser of two formats: the result's real one, and its floor.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np
import psutil

from diffcheck.core.case import Case
from diffcheck.core.verdict import note_once
from diffcheck.strategies.formats import Array, Format, coarsest

from .namespace import Tensor
from .rounding import Rounder
from .simulator import active_rounder, opaque

# The coarsest format among the case's values that a value derives from. A constant has none.
Floor: TypeAlias = Format | None


_ROOM_FOR, _NEGLIGIBLE = 4, 2**26  # arrays like the last one; bytes
_device = ContextVar("device", default="cpu")


@contextmanager
def shadowing_on(device: str) -> Iterator[None]:
    """Where an executor may work out the truth. Rounding is always simulated on the host."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def truths_device() -> str:
    return "cuda" if _device.get() == "cuda" and active_rounder() is None else "cpu"  # others may lack float64


def require_room(size: int) -> None:
    """For a step of so many bytes on the host. The system would kill the process sooner than refuse it memory."""
    if size > _NEGLIGIBLE and _ROOM_FOR * size > psutil.virtual_memory().available:
        raise MemoryError(f"a step takes {size / 2**30:.1f} GiB in float64")


def floor_of(floors: Iterable[Floor]) -> Floor:
    known = {each for each in floors if each is not None and each.is_computed}
    return coarsest(*sorted(known, key=lambda each: each.name)) if len(known) > 1 else next(iter(known), None)


def step_format(case: Case, floor: Floor, real: Format) -> Format:
    if floor is None and real.is_computed and (rounder := active_rounder()) is not None and rounder.is_real:
        return real  # no sound kernel takes positions or angles in half where its reference takes them in float32
    return coarsest(floor or case.format, real)


def is_quantised(real: Format) -> bool:
    """A cast to 8 bits is part of a reference's meaning, so the truth is rounded too."""
    return bool(real.roundoff) and not real.is_computed


def note_hidden(name: str, notes: list[str]) -> None:
    note_once(notes, f"The steps of {name} are hidden, so its error is taken relative to its largest element.")


def complex_step(rounder: Rounder, exact: Array, terms: int | None) -> Array:
    """Its errors are relative to each modulus or, where it sums so many `terms`, to the largest."""
    sizes = np.abs(exact)
    if terms is None:
        noisy = [rounder.rounded(sizes, ()) - sizes for _ in range(2)]
        noisy = [each + rounder.noise(sizes.shape) * sizes * rounder.format.roundoff for each in noisy]
    else:
        noisy = [opaque(rounder, sizes, terms) - sizes for _ in range(2)]
    return np.asarray(exact + noisy[0] + 1j * noisy[1])


def _only_moves(results: Array, operands: Sequence[Array]) -> bool:
    # One element nearly always tells, and spares sorting them all.
    if results.size and not any((each == results[results.size // 2]).any() for each in operands):
        return False
    return not results.size or bool(np.isin(results, np.concatenate([each.ravel() for each in operands])).all())


def unknown_step(rounder: Rounder, name: str, exact: Array, operands: Sequence[Array], notes: list[str]) -> Tensor:
    """A step that is neither elementwise nor a sum. One that only moves its operands' elements is exact."""
    if _only_moves(exact[np.isfinite(exact) & (exact != 0)], operands):
        return exact
    note_hidden(name, notes)
    return opaque(rounder, exact, max((max(each.shape, default=1) for each in operands), default=1))

"""Cases that are nearly the same as a costly one. What a reference gives for them stands in for a simulation."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Role, Slot
from diffcheck.native.processors import HOST
from diffcheck.native.rounding import JITTER
from diffcheck.native.shadowing import require_room
from diffcheck.ops.declaration import Op
from diffcheck.running.gpu_errors import lacks_memory
from diffcheck.strategies.formats import FORMATS, Array

from .blocks import block_size
from .judge import Returned, Run


def as_rows(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1] if values.ndim and values.size else 1)


def in_parts(rows: Array) -> Iterator[slice]:
    """Of a matrix. Each fits the processor's cache, unless a single row doesn't."""
    step = max(block_size(HOST) // rows.shape[1], 1)
    return (slice(start, start + step) for start in range(0, len(rows), step))


def _movable(op: Op, case: Case) -> dict[Slot, Array]:
    names = {*case.differentiable, *(each.name for each in op.domain.inputs if each.is_free)}
    return {slot: x.array for slot, x in case.values.items() if slot.role is Role.UPSTREAM or slot.name in names}


def _with_arrays(case: Case, arrays: dict[Slot, Array]) -> Case:
    return replace(case, values={slot: replace(x, array=arrays.get(slot, x.array)) for slot, x in case.values.items()})


def shaken(op: Op, case: Case, roundoff: float, number: int) -> Case:
    """Each value moves by a rounding. In a sum those would cancel, so in turn whole rows and columns move as one."""
    rng, moved = np.random.default_rng(number), {}
    for slot, array in _movable(op, case).items():
        if not (fmt := case.values[slot].format).is_computed:
            continue
        rows, wide = as_rows(array), fmt.accumulator.dtype
        result, step = np.empty_like(rows), JITTER * roundoff
        factors = np.array([1 - step, 1 + step], wide)
        of_columns = factors[rng.integers(2, size=rows.shape[1], dtype=np.uint8)]
        for part in in_parts(rows):
            values = rows[part].astype(wide)
            shape = values.shape if number % 3 == 0 else (len(values), 1)
            scaled = values * (of_columns if number % 3 == 2 else factors[rng.integers(2, size=shape, dtype=np.uint8)])
            result[part] = np.where(np.abs(scaled) <= fmt.max, scaled, values)
        moved[slot] = result.reshape(array.shape)
    return _with_arrays(case, moved)


def _widened(case: Case) -> Case:
    fmt = FORMATS["float32" if case.arithmetic.is_half else "float64"]
    narrower = {slot: x for slot, x in case.values.items() if x.format.is_computed and x.format.roundoff > fmt.roundoff}
    require_room(2 * fmt.dtype.itemsize * sum(x.array.size for x in narrower.values()))
    changed = {slot: replace(x, array=x.array.astype(fmt.dtype), format=fmt) for slot, x in narrower.items()}
    return replace(case, dtype=fmt.name, values={**case.values, **changed})


def in_a_wider_dtype(case: Case, reference: Run) -> Returned:
    """What it gives for the same numbers in the next wider dtype. Nothing, if the memory is too small for that."""
    try:
        return reference(_widened(case))
    except Exception as error:
        if not lacks_memory(error):
            raise
        return {}


def _rolled(array: Array) -> Array:
    return np.roll(array, [size // 3 + 1 for size in array.shape], range(array.ndim)) if array.ndim else array


def with_values_moved(op: Op, case: Case) -> Case | None:
    """The same numbers in other places. None if most of some input stays as it was: ties would be broken alike."""
    moved = {slot: _rolled(x) for slot, x in _movable(op, case).items()}
    inputs = [(x, case.values[slot].array) for slot, x in moved.items() if slot.role is Role.INPUT]
    if not inputs or any(x.size > 1 and 2 * np.count_nonzero(x != before) < x.size for x, before in inputs):
        return None
    return _with_arrays(case, moved)

"""How cases and mismatches are put into words."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.pattern import USUAL
from diffcheck.core.slot import OUTPUT_COUNT
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.oracle.steps import StepMismatch
from diffcheck.strategies.formats import Array, is_float
from diffcheck.strategies.layouts import CONTIGUOUS

_SHOWN_ELEMENTS = 24


def number(value: float) -> str:
    return f"{value:.7g}"


def shortest(value: Any) -> float:
    """The number with the fewest digits that rounds to `value` in its own dtype. Whole numbers stay whole."""
    exact = float(value)
    if not math.isfinite(exact) or (exact.is_integer() and abs(exact) < 1e6):
        return exact
    with np.errstate(all="ignore"):
        candidates = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
        return next(each for each in candidates if np.asarray(each).astype(value.dtype) == value)


def _elements(array: Array) -> str:
    if array.ndim:
        return "[" + ", ".join(_elements(np.asarray(row)) for row in array) + "]"
    if not is_float(array):
        return str(array)
    value = shortest(array[()])
    return np.format_float_scientific(value, trim="-") if abs(value) >= 1e6 else repr(value).removesuffix(".0")


def describe_array(array: Array) -> str:
    is_constant = array.size > 4 and (array == array.flat[0]).all()
    if 0 < array.size <= _SHOWN_ELEMENTS and not is_constant:
        return _elements(array)
    shape, flat = f"shape {list(array.shape)}", array.reshape(-1)
    if not array.size:
        return f"empty, {shape}"
    if is_constant:
        return f"{shape}, all {_elements(np.asarray(flat[0]))}"
    nonzero = np.argwhere(array != 0)
    if len(nonzero) <= 4:
        listed = ", ".join(f"{_elements(np.asarray(array[tuple(index)]))} at {index.tolist()}" for index in nonzero)
        return f"{shape}, all 0 but {listed}"
    wide = flat.astype(np.float64)
    return f"{shape}, from {wide.min():.4g} to {wide.max():.4g}"


def describe_case(case: Case, options: Mapping[str, Any]) -> list[str]:
    lines = []
    for slot, value in case.values.items():
        unusual = [value.format.name] if value.format.roundoff and value.format.name != case.dtype else []
        unusual += [] if value.layout == CONTIGUOUS else [value.layout]
        lines.append(f"{slot} = {describe_array(value.array)}  ({', '.join(unusual)})".removesuffix("  ()"))
    lines += [", ".join(f"{name}={value!r}" for name, value in options.items())] if options else []
    return lines if case.pattern == USUAL else [*lines, str(case.pattern)]


def title(mismatch: Mismatch) -> str:
    slot = mismatch.slot
    return {
        Kind.VALUE: f"wrong {slot}",
        Kind.NON_FINITE: f"non-finite {slot}",
        Kind.ACCURACY: f"inaccurate {slot}",
        Kind.SLOPE: f"the {slot} disagrees with finite differences",
        Kind.INVARIANT: f'breaks "{slot}"',
        Kind.SHAPE: "wrong number of outputs" if slot == OUTPUT_COUNT else f"wrong shape of {slot}",
        Kind.DTYPE: f"wrong dtype of {slot}",
        Kind.MISSING: f"no {slot}",
        Kind.CRASH: f"crashes with {slot}",
        Kind.SIDE_EFFECT: f"{slot} {mismatch.detail}",
        Kind.SWALLOWED: f"a NaN or an Inf doesn't reach the {slot}",
        Kind.SHARED: f"the {slot} {mismatch.detail}",
        Kind.UNREPEATABLE: f"a second run gives another result ({slot})",
    }[mismatch.kind]


def describe_mismatch(mismatch: Mismatch) -> str:
    if mismatch.detail:
        return (
            mismatch.detail if mismatch.detail.startswith(str(mismatch.slot)) else f"{mismatch.slot}: {mismatch.detail}"
        )
    where = "sum" if mismatch.kind is Kind.INVARIANT else str(mismatch.slot)
    where += f" at {list(mismatch.index)}" if mismatch.index else ""
    got, expected = number(mismatch.got), number(mismatch.expected)
    if got == expected:
        got, expected = repr(mismatch.got), repr(mismatch.expected)
    values = f"got {got}, expected {expected}, allowed error {mismatch.allowed:.2g}"
    return _describe_step(mismatch, values) if isinstance(mismatch, StepMismatch) else f"{where}: {values}"


def _describe_step(mismatch: StepMismatch, values: str) -> str:
    tensor, step, *element = mismatch.index
    text = f"{mismatch.slot} {tensor}{f' at {element}' if element else ''}, step {step + 1}: {values}"
    if not mismatch.before or not math.isfinite(mismatch.got):
        return text
    return f"{text}; it moved by {mismatch.got - mismatch.before:.4g}, not {mismatch.expected - mismatch.before:.4g}"

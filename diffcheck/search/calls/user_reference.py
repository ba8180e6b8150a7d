"""What a user's reference says about itself, when it runs in the case's own dtype."""

from collections.abc import Callable, Iterator

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.findings.excuses import REFERENCE, REFERENCE_NAN
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import Results, widen
from diffcheck.oracle.judge import Returned
from diffcheck.strategies.formats import Array, is_float

Theirs = Callable[[], Outcome | Exception | None]  # runs the reference, which few cases need


def in_expected_dtype(op: Op, results: Returned, case: Case, theirs: Theirs) -> Returned:
    """Where the reference returns another floating-point type than its inputs', that one is right too."""
    converted = dict(results)
    for slot, got in results.items():
        if got is not None and is_float(got) and got.dtype != op.format_of(case, slot).dtype:
            like = outcome.results.get(slot) if isinstance(outcome := theirs(), Outcome) else None
            if like is not None and like.dtype == got.dtype:
                converted[slot] = got.astype(op.format_of(case, slot).dtype)
    return converted


def choices_in(results: Returned) -> tuple[Array, ...]:
    """The outputs that could be indices."""
    return tuple(x for x in results.values() if x is not None and x.dtype.kind in "iu")


def is_undefined(truth: Results) -> bool:
    """Whether some output is NaN throughout, as a mean of nothing is. It has no gradient then."""
    return any(y.size and np.isnan(y).all() for slot, y in truth.items() if slot.role is Role.OUTPUT)


def underflows(truth: Results, case: Case) -> bool:
    """Whether all outputs are too small for a normal number, without being 0."""
    sizes = (np.abs(y).max(initial=0) for slot, y in truth.items() if slot.role is Role.OUTPUT and is_float(y))
    return bool(0 < max(sizes, default=0) < case.arithmetic.tiny)


def at_first(kind: Kind, slot: Slot, where: Array, got: Array, says: str) -> Mismatch:
    index = tuple(map(int, np.unravel_index(np.argmax(where), where.shape)))
    place = f" at {list(index)}" if index else ""
    return Mismatch(kind, slot, f"{slot}{place}: got {float(got[index]):.7g}, {says}", index, failing=where)


def unjudged_hazards(
    op: Op, truth: Results, ours: Outcome, case: Case, theirs: Theirs
) -> Iterator[tuple[str, Mismatch]]:
    """The NaNs and overflows of the reference. They fail no case, since nothing can be judged there."""
    for slot, expected in truth.items():
        if (result := ours.results.get(slot)) is None or result.shape != expected.shape or not is_float(result):
            continue
        got = widen(result)
        if (undefined := np.isnan(expected)).any():
            yield REFERENCE_NAN, at_first(Kind.NON_FINITE, slot, undefined, got, "and the reference gives nan")
        lost = ~np.isfinite(got) & (np.abs(expected) < op.format_of(case, slot).max / 2)
        like = outcome.results.get(slot) if lost.any() and isinstance(outcome := theirs(), Outcome) else None
        if like is not None and like.shape == got.shape and (lost := lost & ~np.isfinite(widen(like))).any():
            yield REFERENCE, at_first(Kind.NON_FINITE, slot, lost, got, "although the right value is finite")

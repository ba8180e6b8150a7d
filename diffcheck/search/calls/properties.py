"""The properties that sound kernels may lack. Their absence is a warning, unless they are required."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Kind, Mismatch, Verdict
from diffcheck.errors import Refused
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import evaluate, widen
from diffcheck.oracle.blocks import is_huge
from diffcheck.oracle.judge import attempt
from diffcheck.running.registry import find_backend
from diffcheck.strategies.formats import FORMATS, Array, is_float

from .excuses import Grounds
from .user_reference import at_first

_IN_ITS_PLACE = (-100.0, 0.3, 100.0)


def noted(verdict: Verdict, mismatches: list[Mismatch], name: str, require: Collection[str]) -> Verdict:
    if name in require:
        verdict.mismatches += mismatches
    else:
        verdict.excused += [(name, each) for each in mismatches]
    verdict.settle()
    return verdict


def _lost_or_spread(slot: Slot, got: Array, truth: Array, theirs: Array) -> Iterator[Mismatch]:
    """Only where the reference and the framework agree. One NaN among those due is enough to be noticed."""
    is_finite, due, spared = np.isfinite(got), ~np.isfinite(truth) & ~np.isfinite(theirs), np.isfinite(truth + theirs)
    if due.any() and is_finite[due].all():
        yield at_first(Kind.SWALLOWED, slot, due, got, "and the reference gives no finite number")
    if (spread := spared & ~is_finite).any():
        yield at_first(Kind.NON_FINITE, slot, spread, got, "although no NaN or Inf reaches it in the reference")


def _truth(op: Op, case: Case) -> Mapping[Slot, Array]:
    with suppress(Refused, np.linalg.LinAlgError):
        return evaluate(op, case if op.knows == "gradients" else case.with_upstream())
    return {}


def _depends_on_it(op: Op, case: Case, slot: Slot) -> bool:
    """If not, a NaN reaches that result only as 0 times NaN, which a kernel does well to skip."""
    found = set()
    for number in _IN_ITS_PLACE:
        floats = {name: widen(x.array) for name, x in case.values.items() if is_float(x.array)}
        finite = {name: np.nan_to_num(x, nan=number, posinf=number, neginf=-np.inf) for name, x in floats.items()}
        values = {name: replace(x, array=finite.get(name, x.array)) for name, x in case.values.items()}
        if (result := _truth(op, replace(case, values=values)).get(slot)) is None:
            return True
        found.add((result + 0.0).tobytes())
    return len(found) > 1


def nans_gone_astray(op: Op, case: Case, ours: object, theirs: object) -> list[Mismatch] | None:
    """None if it can't be told."""
    if not isinstance(ours, Outcome) or not isinstance(theirs, Outcome):
        return None
    differing = [
        (slot, got, like)
        for slot, got in ours.results.items()
        if got is not None and (like := theirs.results.get(slot)) is not None
        if is_float(got) and got.shape == like.shape and not np.array_equal(np.isfinite(got), np.isfinite(like))
    ]
    if not differing:
        return []
    if is_huge(op, case) or not (truth := _truth(op, case)):
        return None
    found: list[Mismatch] = []
    for slot, got, like in differing:
        found += _lost_or_spread(slot, widen(got), truth.get(slot, widen(like)), widen(like))
    return [each for each in found if each.kind is not Kind.SWALLOWED or _depends_on_it(op, case, each.slot)]


def needless_sharing(grounds: Grounds, case: Case, ours: Outcome) -> list[Mismatch]:
    """The outputs that share memory although the baseline's don't."""
    if (baseline := grounds.baseline) is None:
        return []
    if find_backend(baseline.backend).native_on and not grounds.is_reference:
        case = case.converted(FORMATS["float64"])  # our own ops copy what they widen
    if not isinstance(theirs := attempt(baseline, case, interleaved=True), Outcome):
        return []
    return [Mismatch(Kind.SHARED, slot, shares) for slot, shares in ours.shared.items() if slot not in theirs.shared]

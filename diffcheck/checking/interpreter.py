"""Triton's interpreter runs kernels without a GPU. It computes bfloat16 wrongly, and takes each program in turn."""

import bisect
import os
import sys
from dataclasses import replace
from typing import Any

from diffcheck.core.case import Case
from diffcheck.errors import UsageError
from diffcheck.ops.declaration import Op
from diffcheck.oracle.judge import Trial
from diffcheck.running.isolation import Isolated
from diffcheck.running.subject import Subject
from diffcheck.search.calls.generate import ordinary_case
from diffcheck.strategies.triggers import Extent, Trigger, sizable

WRONG_IN_BFLOAT16 = (
    "bfloat16 was not checked: the kernel runs in Triton's interpreter, which computes it wrongly. Check it on a GPU."
)
_MEASURED_AT, _MOST_PROGRAMS = (4, 12), 17  # along one dimension


def _may_be_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0") not in ("", "0") and "triton" in sys.modules


def _steps(subject: Subject, case: Case) -> int:
    """How many of the interpreter's own functions this call enters."""
    count, before = 0, sys.getprofile()

    def watch(frame: Any, event: str, argument: Any) -> None:
        nonlocal count
        count += frame.f_globals.get("__name__") == "triton.runtime.interpreter"

    sys.setprofile(watch)
    try:
        Trial(subject, case)
    finally:
        sys.setprofile(before)
    return count


def is_interpreted(subject: Subject, case: Case) -> bool:
    """An isolated subject can't be watched from here, so it is taken to be."""
    return _may_be_interpreted() and (isinstance(subject, Isolated) or _steps(subject, case) > 0)


def without_long_grids(op: Op, subject: Subject, dtype: str) -> tuple[Op, list[str]]:
    """The op with few programs along each dimension of a kernel's grid, and what that leaves out."""
    domain, sizes, left_out = op.domain, dict(op.domain.sizes), []
    for dim in sizable(domain) if _may_be_interpreted() and not isinstance(subject, Isolated) else ():
        allowed, triggers = (
            domain.allowed(dim),
            (Trigger(Extent("long", ((dim, domain.nearest(dim, size)),))) for size in _MEASURED_AT),
        )
        try:
            few, many = (_steps(subject, ordinary_case(op, dtype, gradients=False, trigger=each)) for each in triggers)
        except UsageError:
            continue
        if 0 < 1.5 * few < many and isinstance(allowed, range) and allowed[0] <= _MOST_PROGRAMS < allowed[-1]:
            sizes[dim] = allowed[: bisect.bisect_right(allowed, _MOST_PROGRAMS)]
            left_out.append(f"sizes of {dim} above {_MOST_PROGRAMS}, for which Triton's interpreter is too slow")
    return replace(op, domain=replace(domain, sizes=sizes)) if left_out else op, left_out

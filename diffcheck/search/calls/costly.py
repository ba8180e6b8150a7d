"""Which cases are too costly for the usual treatment."""

from diffcheck.core.case import Case
from diffcheck.ops.declaration import Op
from diffcheck.oracle.blocks import is_held, is_large

MOST_WORK = 4000  # steps of a user's reference; a case beyond that is costly
_MOST_COSTLY_WORK, _ON_A_GPU = 70_000, 8  # that is about 2^24 input elements; so many times as much


def is_costly(op: Op, case: Case) -> bool:
    """Then its elements share their allowance, and the accuracy test takes only a sample of each result."""
    return op.work_of(case) > MOST_WORK or is_large(op, case)


def is_measurable(op: Op, case: Case, device: str) -> bool:
    """By the accuracy test. Out of reach, a user's reference in float32 is still true enough for a half type."""
    is_rerun = op.shadow is not None and op.knows == "gradients" and case.format.is_half
    return is_rerun or is_within_reach(op, case, device)


def is_within_reach(op: Op, case: Case, device: str) -> bool:
    """Whether its whole truth can be worked out a few times."""
    most_work = _MOST_COSTLY_WORK * (_ON_A_GPU if device == "cuda" else 1)
    return op.work_of(case) <= most_work and (op.shadow is not None or is_held(op, case))

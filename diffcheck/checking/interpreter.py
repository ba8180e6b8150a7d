"""Triton's interpreter, which runs kernels without a GPU, computes wrongly in bfloat16."""

import os
import sys
from typing import Any

from diffcheck.core.case import Case
from diffcheck.oracle.judge import Trial
from diffcheck.running.isolation import Isolated
from diffcheck.running.subject import Subject

WRONG_IN_BFLOAT16 = (
    "bfloat16 was not checked: the kernel runs in Triton's interpreter, which computes it wrongly. Check it on a GPU."
)


def is_interpreted(subject: Subject, case: Case) -> bool:
    """Whether this call runs a kernel in it."""
    if os.environ.get("TRITON_INTERPRET", "0") in ("", "0") or "triton" not in sys.modules:
        return False
    if isinstance(subject, Isolated):  # its calls can't be watched from here
        return True
    modules, before = set(), sys.getprofile()

    def watch(frame: Any, event: str, argument: Any) -> None:
        modules.add(frame.f_globals.get("__name__"))

    sys.setprofile(watch)
    try:
        Trial(subject, case)
    finally:
        sys.setprofile(before)
    return "triton.runtime.interpreter" in modules

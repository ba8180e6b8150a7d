"""Whether torch.compile works on this machine. If not, its errors would be laid at each function's door."""

import os
import time
from functools import cache

import torch

from diffcheck.errors import UsageError


@cache
def _why_broken(device: str, compiler: str | None) -> str | None:
    fresh = float(time.time_ns() % 2**20 + 1)  # a program that no cache on disk has

    def canary(x: torch.Tensor) -> torch.Tensor:
        return x + fresh if torch.compiler.is_compiling() else x

    try:
        result = torch.compile(canary, options={"compile_threads": 1})(torch.zeros(2, device=device))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
        remedy = (
            "Mend the C++ compiler, or name a working one in CXX." if device == "cpu" else "Check Triton's install."
        )
        return f"torch.compile can't compile x + 1 on this machine ({cause}). {remedy}"
    if not result.all():
        return (
            "torch.compile runs functions uncompiled here. Check the C++ compiler, and unset TORCHDYNAMO_DISABLE, "
            "TORCH_COMPILE_DISABLE and TORCHDYNAMO_SUPPRESS_ERRORS."
        )
    return None


def require_working_compiler(device: str) -> None:
    if reason := _why_broken(device, os.environ.get("CXX")):
        raise UsageError(reason)

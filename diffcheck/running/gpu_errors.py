"""The two ways in which a GPU fails that outlast the call: it is full, or its context is lost."""

import re
from dataclasses import dataclass

from diffcheck.core.case import Case

# In the words of torch, of XLA and the driver, and of CuPy and the runtime.
_FULL = re.compile(
    "OutOfMemoryError|out of memory|RESOURCE_EXHAUSTED|STATUS_ALLOC_FAILED|ALLOCATION_FAILED|ERROR_OUT_OF_MEMORY"
)
_STICKY = re.compile(
    "device-side assert|illegal memory access|misaligned address|illegal instruction|unspecified launch failure"
    "|CUDA_ERROR_(ASSERT|ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|LAUNCH_FAILED)"
)
_FAILED_LAUNCH = re.compile(r"CUDA[ _]?error|Triton Error|invalid configuration|launch", re.IGNORECASE)


@dataclass
class _Context:
    is_lost: bool = False  # every later CUDA call of this process fails


context = _Context()


class ContextLost(Exception):
    def __init__(self, case: Case, error: Exception) -> None:
        super().__init__(str(error))
        self.case, self.error = case, error


def is_out_of_memory(error: BaseException) -> bool:
    return _FULL.search(f"{type(error).__name__}: {error}") is not None


def is_of_the_host(error: BaseException) -> bool:
    """Python's own MemoryError, or NumPy's. CuPy's subclass is about the GPU."""
    return isinstance(error, MemoryError) and type(error).__name__ != "OutOfMemoryError"


def loses_the_context(message: str) -> bool:
    return _STICKY.search(message) is not None


def is_failed_launch(message: str) -> bool:
    return _FAILED_LAUNCH.search(message) is not None


def lacks_memory(error: Exception) -> bool:
    """Also where Python or NumPy was refused it."""
    return is_out_of_memory(error) or isinstance(error, MemoryError)

"""Where in a user's code an error was raised."""

import dis
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .registry import backends

_NOT_THEIRS = ("diffcheck", "triton", "contextlib", "functools", "jaxlib")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__


def is_foreign(package: str) -> bool:
    return package in _NOT_THEIRS or any(package in each.packages for each in backends().values())


def place_of(error: BaseException) -> str:
    """The innermost file and line that belong neither to diffcheck nor to a framework."""
    for each in reversed(list(causes(error))):
        for frame, line in reversed(list(traceback.walk_tb(each.__traceback__))):
            if not is_foreign(str(frame.f_globals.get("__name__")).partition(".")[0]):
                path = Path(frame.f_code.co_filename)
                with suppress(ValueError):
                    path = path.relative_to(Path.cwd())
                return f"{path}, line {line}"
    return str(getattr(error, "place", ""))  # that of an isolated subject's error


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` in Python code made it, and not the failure of some operation."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    is_raised = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return bool(getattr(error, "is_deliberate", is_raised))  # that of an isolated subject's error

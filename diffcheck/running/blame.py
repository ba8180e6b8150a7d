"""Where in a user's code an error was raised."""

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


def place_of(error: BaseException) -> str:
    """The innermost file and line that belong neither to diffcheck nor to a framework."""
    foreign = {*_NOT_THEIRS, *(package for each in backends().values() for package in each.packages)}
    for each in reversed(list(causes(error))):
        for frame, line in reversed(list(traceback.walk_tb(each.__traceback__))):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in foreign:
                path = Path(frame.f_code.co_filename)
                with suppress(ValueError):
                    path = path.relative_to(Path.cwd())
                return f"{path}, line {line}"
    return str(getattr(error, "place", ""))  # that of an isolated subject's error

"""Errors that are the caller's to fix."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """A wrong argument, an unreadable file or a missing requirement. The message names cause and remedy."""


class Refused(UsageError):
    """A reference doesn't take a case. Where its domain was only inferred, or the case is rare, it is left out."""


class Exited(Exception):
    """A user's code called `sys.exit()`."""


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Round a user's code. Its `sys.exit()` would end the whole check, and with the status of a pass."""
    try:
        yield
    except SystemExit as stop:
        raise Exited(f"it called sys.exit({'' if stop.code is None else repr(stop.code)})") from stop


def printable(text: str) -> str:
    """Text from a file, for a terminal, which would obey the control characters in it."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def out_of_memory(error: BaseException, where: str = "this machine") -> str:
    cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    return f"{where} ran out of memory ({cause}). Use fewer workers, or smaller sizes or options."


def require_known(what: str, name: str, known: Iterable[str]) -> str:
    """`name`, if it is one of `known`; otherwise an error that offers the nearest names."""
    names = list(known)
    if name in names:
        return name
    nearest = difflib.get_close_matches(str(name).lower(), names, n=3, cutoff=0.5)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    valid = f" Valid names: {', '.join(sorted(names)) or 'none'}." if len(names) <= 12 or not nearest else ""
    raise UsageError(f"Unknown {what} {name!r}.{hint}{valid}")

"""Errors that are the caller's to fix."""

import difflib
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


def require_known(what: str, name: str, known: Iterable[str]) -> str:
    """`name`, if it is one of `known`; otherwise an error that offers the nearest names."""
    names = list(known)
    if name in names:
        return name
    nearest = difflib.get_close_matches(str(name).lower(), names, n=3, cutoff=0.5)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    valid = f" Valid names: {', '.join(sorted(names)) or 'none'}." if len(names) <= 12 or not nearest else ""
    raise UsageError(f"Unknown {what} {name!r}.{hint}{valid}")

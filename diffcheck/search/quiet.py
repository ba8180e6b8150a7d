"""Silences warnings while a check runs, in any number of threads at once."""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

_IGNORE = ("ignore", re.compile("(?#diffcheck)"), Warning, None, 0)  # equal to no filter of the user's


class _Filters:
    """They are the whole process's. With `catch_warnings`, threads would restore each other's changes."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._original: Any = None
        self._contents: list[Any] = []

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        with self._lock:
            filters: Any = warnings.filters
            if not self._users:
                self._original, self._contents = filters, list(filters)
            self._users += 1
            filters.insert(0, _IGNORE)
        try:
            yield
        finally:
            with self._lock:
                with suppress(ValueError):  # the subject has reset them
                    filters.remove(_IGNORE)
                self._users -= 1
                if not self._users:
                    self._original[:] = self._contents
                    warnings.filters = self._original


_filters = _Filters()


@contextmanager
def quietly() -> Iterator[None]:
    """Overflow is the point of many cases, and a user's warning filters must not turn it into a crash."""
    with _filters.ignoring(), np.errstate(all="ignore"):
        yield

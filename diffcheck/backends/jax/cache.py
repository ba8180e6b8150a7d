"""Keeps the programs that a check compiles in jax's persistent cache, for later runs.

jax finds a program there by its whole text, so an edit of the function can't bring back a stale one.
"""

import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

_LARGEST = 2**28  # bytes
_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


def trim(folder: Path, largest: int) -> None:
    """Removes the oldest programs. jax's own limit would list the folder for each new one."""
    with os.scandir(folder) as entries:
        files = sorted((x.stat().st_mtime, x.stat().st_size, x.path) for x in entries if x.name.endswith("-cache"))
    excess = sum(size for _, size, _ in files) - largest
    for _, size, path in files:
        if excess <= 0:
            return
        Path(path).unlink(missing_ok=True)
        excess -= size


@cache
def own_folder() -> str | None:
    """One for each kind of processor: machines may share a home, and programs are machine code."""
    features = repr(np.show_config("dicts")["SIMD Extensions"].get("found"))
    folder = platformdirs.user_cache_path("diffcheck") / f"jax-{zlib.crc32(features.encode()):08x}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # then each run compiles afresh
        return None
    with suppress(FileNotFoundError):  # another process is at it too
        trim(folder, _LARGEST)
    return str(folder)


class _Settings:
    """They are the whole process's, so the last thread to leave restores them."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._before: dict[str, Any] = {}

    def _set(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)  # type: ignore[no-untyped-call]
        if self._before[_FOLDER] is None:
            compilation_cache.reset_cache()

    @contextmanager
    def caching(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = {name: getattr(jax.config, name) for name in (_FOLDER, _LEAST_SECONDS)}
                is_enabled = getattr(jax.config, "jax_enable_compilation_cache")  # noqa: B009
                self._set({_FOLDER: self._before[_FOLDER] or (own_folder() if is_enabled else None), _LEAST_SECONDS: 0})
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._set(self._before)


caching = _Settings().caching

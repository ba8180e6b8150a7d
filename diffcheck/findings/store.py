"""Writes findings to disk: atomically, and never over a different one."""

import itertools
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from diffcheck.errors import UsageError

from . import fixture


@dataclass(frozen=True)
class Files:
    stem: str
    contents: Mapping[str, bytes]  # by suffix


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror}. Choose another place.") from None


def _holds(path: Path, stem: str) -> bool:
    try:
        return fixture.load(path).name == stem
    except UsageError:
        return False


def save(folder: Path, files: Files) -> Path:
    """The fixture's path. A stem is a digest of the case, so workers that race for one write the same thing."""
    paths = (folder / f"{files.stem}{f'-{count}' if count > 1 else ''}.json" for count in itertools.count(1))
    path = next(path for path in paths if not path.exists() or _holds(path, files.stem))
    # The JSON comes last: until it exists, there is no fixture that lacks a part.
    for suffix in sorted(files.contents, key=".json".__eq__):
        if not path.with_suffix(suffix).exists():
            write_atomically(path.with_suffix(suffix), files.contents[suffix])
    return path


def fixture_paths(path: Path) -> list[Path]:
    return sorted(path.rglob("*.[jJ][sS][oO][nN]")) if path.is_dir() else [path]

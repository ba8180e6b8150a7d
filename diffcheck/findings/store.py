"""Writes findings to disk: atomically, and never over a different one."""

import itertools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from diffcheck.errors import UsageError

from . import fixture

_RESULTS = b'{"format": "diffcheck-results"'


@dataclass(frozen=True)
class Files:
    stem: str
    contents: Mapping[str, bytes]  # by suffix


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror}. Choose another place.") from None


def _is_stream(path: Path) -> bool:
    """A pipe or a device, or whatever a descriptor such as standard output stands for."""
    return path.exists() and (not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")))


def write_atomically(path: Path, content: bytes) -> None:
    """A link is followed, and a stream is written to. Neither is replaced."""
    with _writing(path):
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(content)
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            with suppress(OSError):  # there is no older file, or its file system has no modes
                shutil.copymode(target, partial)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)


def require_writable(path: Path, *, is_folder: bool = False) -> None:
    """Tries it before a long run, and leaves nothing behind."""
    with _writing(path):
        if is_folder or not _is_stream(path):
            target = Path(os.path.realpath(path))
            nearest = next(each for each in ([target] if is_folder else []) + list(target.parents) if each.exists())
            if not nearest.is_dir():
                raise UsageError(f"Can't write {path}: {nearest} is a file. Choose a folder.")
            os.rmdir(tempfile.mkdtemp(".partial", ".", nearest))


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


def may_be_fixture(path: Path) -> bool:
    """False for what else may lie in a folder. A fixture that is damaged must not be passed over."""
    if path.name.startswith("._") or (path.exists() and not path.is_file()):  # macOS keeps attributes in ._NAME
        return False
    try:
        with path.open("rb") as file:
            content = file.read(fixture.MAX_JSON_BYTES)
        if content.startswith(_RESULTS):  # they may be longer than that
            return False
        document = json.loads(content)
    except (OSError, ValueError, RecursionError):
        return True
    return isinstance(document, dict) and (document.get("format") == fixture.FORMAT or "upstream" in document)


def fixture_paths(path: Path) -> list[Path]:
    return sorted(filter(may_be_fixture, path.rglob("*.[jJ][sS][oO][nN]"))) if path.is_dir() else [path]

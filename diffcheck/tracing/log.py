"""Trace logs: versioned JSON Lines. The reader also takes what PaddlePaddle's tensor checker prints."""

import dataclasses
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from diffcheck.errors import UsageError

from . import paddle
from .record import Record, Summary

FORMAT = "diffcheck-trace"
VERSION = 2
_READS = (1, VERSION)  # version 1 lacks the fields for comparing, from `number` on
MAX_LINE = 2**20  # characters; a record has a few hundred
_HEADER_WIDTH = 88  # with room for any count of records

_HEADER = re.compile(rf'\s*\{{.*"format"\s*:\s*"{FORMAT}"', re.DOTALL)
_TYPES: dict[str, tuple[type, ...]] = {
    name: types
    for names, types in (
        ("event op role dtype device", (str,)),
        ("name module file gradient_of rule operand_dtype", (str, type(None))),
        ("elements nan inf", (int,)),
        ("zeros overflow underflow step line number", (int, type(None))),
        ("min max mean scale rms", (float, int, type(None))),
        ("shape inputs sketch", (list, type(None))),
        ("reads", (list,)),
    )
    for name in names.split()
}
_ENTRIES: dict[str, set[type]] = {"shape": {int}, "reads": {int}, "sketch": {float, int}}


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace")


def _entries(file: TextIO) -> Iterator[tuple[int, str]]:
    """Each line that isn't blank, with its number. An object that a formatter has spread over lines is one entry."""
    lines = enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1)
    for number, text in lines:
        depth = int(text.strip() == "{")
        while depth and len(text) < MAX_LINE and (line := next(lines, (0, ""))[1]):
            text += line
            depth += line.rstrip().endswith("{") - line.lstrip().startswith("}")
        if text.strip():
            yield number, text


def fields_of(summary: Summary) -> dict[str, Any]:
    return {field.name: getattr(summary, field.name) for field in dataclasses.fields(summary)}


class LogWriter:
    """Each record is flushed, so that a crash loses at most the last.

    The header's `records` is null until the run has finished, and is then overwritten with their number. A closing
    line would tell as much, but readers rely on every line after the header being a record.
    """

    def __init__(self, path: Path, level: int) -> None:
        self._path, self._written = path, 0
        self._stated: int | None = None
        self._file: TextIO | None = None
        self._header = {"format": FORMAT, "version": VERSION, "level": level}
        try:
            if path.is_file() and path.stat().st_size:
                with _open(path) as old:
                    if not _HEADER.match(next(_entries(old), (0, ""))[1]):
                        raise UsageError(f"{path} exists and is not a trace log. Choose another name for the log.")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._can_state = path.is_file() or not path.exists()  # a pipe can't be written over
            path.write_text((self._header_with(None) if self._can_state else json.dumps(self._header)) + "\n")
        except OSError as error:
            raise UsageError(f"Can't write {path}: {error.strerror}. Choose another place.") from None

    def write(self, record: Record) -> None:
        self.resume()
        self._file = self._file or self._path.open("a", buffering=1)
        self._file.write(json.dumps(fields_of(record), default=fields_of, separators=(",", ":")) + "\n")
        self._written += 1

    def resume(self) -> None:
        """The run goes on, so the log is no longer whole."""
        self._state(None)

    def close(self, *, is_finished: bool = True) -> None:
        """A later record opens the file again."""
        if self._file:
            self._file.close()
            self._file = None
        if is_finished:
            self._state(self._written)

    def _header_with(self, records: int | None) -> str:
        return json.dumps(self._header | {"records": records}).ljust(_HEADER_WIDTH)

    def _state(self, records: int | None) -> None:
        if records == self._stated or not self._can_state:
            return
        self._stated, header = records, self._header_with(records).encode()
        # If the program has moved or replaced its log, that stays unfinished, and the run is not to fail for it.
        with suppress(OSError), self._path.open("r+b") as file:
            if file.read(_HEADER_WIDTH).startswith(header[: header.rindex(b":")]):
                file.seek(0)
                file.write(header)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def _are_numbers(values: list[Any], types: set[type]) -> bool:
    return types.issuperset(map(type, values)) and max(map(abs, values), default=0) <= sys.float_info.max


def _checked(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ValueError("it is not an object")
    fields = {name: value for name, value in document.items() if name in _TYPES}
    for name, value in fields.items():
        kind = type(value)
        is_valid = kind in _TYPES[name] and not (kind in (int, float) and abs(value) > sys.float_info.max)
        if not is_valid or (kind is list and name in _ENTRIES and not _are_numbers(value, _ENTRIES[name])):
            raise ValueError(f'"{name}" can\'t be {value!r:.40}')
    return fields | {name: tuple(fields[name]) for name in _ENTRIES if fields.get(name) is not None}


class LogReader:
    """A log's records, to be gone through once. The attributes then say how much of the run they cover."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_whole = False  # whether its header vouches for that; Paddle's logs and our oldest can't
        self.is_unfinished = False  # by its header
        self.loss: str | None = None  # what is missing from the file, or can't be read
        self.is_damaged = False  # whether reading had to stop before the end of the file

    @property
    def is_partial(self) -> bool:
        return self.is_unfinished or self.loss is not None

    def __iter__(self) -> Iterator[Record]:
        try:
            with _open(self.path) as file:
                first = next(entries := _entries(file), (0, ""))
                if _HEADER.match(first[1]):
                    yield from self._own_records(first, entries)
                else:
                    yield from self._paddle_records(chain([first], entries))
        except OSError as error:
            raise UsageError(f"{self.path}: can't be read: {error.strerror}. Give the path of one log file.") from None

    def _own_records(self, first: tuple[int, str], entries: Iterator[tuple[int, str]]) -> Iterator[Record]:
        (number, line), path, count = first, self.path, 0
        try:
            header = json.loads(line)
            if (version := header.get("version")) not in _READS:
                raise UsageError(
                    f"{path}: format version {version!r}, but this diffcheck reads 1 to {VERSION}. Upgrade diffcheck."
                )
            for number, line in entries:
                if len(line) >= MAX_LINE:
                    raise UsageError(f"{path} line {number}: over the limit of {MAX_LINE:,} characters. Trace again.")
                fields = _checked(_DECODER.decode(line))
                fields["inputs"] = tuple(Summary(**_checked(each)) for each in fields.get("inputs") or ())
                yield Record(**fields)
                count += 1
        except UsageError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            self.is_damaged = line.endswith("\n")  # without it, this is where a crash cut the log short
            cause = f"damaged record: {error}" if self.is_damaged else "the log is cut short here"
            self.loss = f"{path} line {number}: {cause}. Trace again, or copy the whole log."
            return
        stated = header.get("records")
        self.is_whole, self.is_unfinished = stated == count, "records" in header and stated is None
        if stated is not None and not self.is_whole:
            self.loss = f"{path} has {count} records, but its run wrote {stated!r:.20}. Copy the whole log, unedited."

    def _paddle_records(self, entries: Iterator[tuple[int, str]]) -> Iterator[Record]:
        read, unread, first_unread = 0, 0, ""
        for start, text in entries:
            for number, line in enumerate(text.splitlines(keepends=True), start):
                for record in paddle.records_in(line):
                    if record:
                        read += 1
                        yield record
                    else:
                        unread += 1
                        first_unread = first_unread or f"line {number}: {line.strip()[-200:]!r}"
        if unread:
            more = f", and {unread - 1} more" if unread > 1 else ""
            self.loss = (
                f"{self.path}: can't read the PaddlePaddle record in {first_unread}{more}. It is cut short, mixed with "
                "other output or of an unknown form. Save the checker's whole output in a file of its own."
            )
        if not read:
            raise UsageError(
                self.loss
                or f'{self.path}: not a trace log: it has neither "format": "{FORMAT}" in its first line nor '
                "PaddlePaddle's [PRECISION] lines in UTF-8. Write one with `diffcheck trace --level 3 --log FILE`."
            )


def read_trace(path: str | os.PathLike[str]) -> Iterator[Record]:
    """The records of a trace log, or of PaddlePaddle's `[PRECISION]` lines amid other output, one at a time.

    After the last, it warns if some were cut off or couldn't be read.
    """
    yield from (log := LogReader(Path(path)))
    if log.is_damaged:
        raise UsageError(log.loss)
    if log.loss:
        warnings.warn(log.loss, stacklevel=2)

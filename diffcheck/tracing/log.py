"""Trace logs: versioned JSON Lines. The reader also takes what PaddlePaddle's tensor checker prints."""

import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from diffcheck.errors import UsageError

from .names import op_name
from .record import Record, Summary

FORMAT = "diffcheck-trace"
VERSION = 1
MAX_LINE = 2**20  # characters; a record has a few hundred

_HEADER = re.compile(rf'\s*\{{.*"format"\s*:\s*"{FORMAT}"', re.DOTALL)
_TYPES: dict[str, tuple[type, ...]] = {
    name: types
    for names, types in (
        ("event op role dtype device", (str,)),
        ("name module file gradient_of rule", (str, type(None))),
        ("elements nan inf", (int,)),
        ("zeros overflow underflow step line", (int, type(None))),
        ("min max mean scale", (float, int, type(None))),
        ("shape inputs", (list, type(None))),
    )
    for name in names.split()
}
_NUMBER = r"[-+]?(?:\d\.\d+e[-+]\d\d+|inf|nan)"  # printf's %e, so that a number that was cut short doesn't match
_PADDLE = re.compile(
    r"\[PRECISION\] (?:\[ERROR\] )?in \[device=(?P<device>[^,]{1,40}), op=(?P<op>[^,]{0,200}), "
    r"tensor=(?P<name>.{0,500}?), dtype=(?P<dtype>\w*)\], numel=(?P<elements>\d{1,18}), "
    r"(?:num_nan=(?P<nan>\d{1,18}), num_inf=(?P<inf>\d{1,18}), )?(?:num_zero=(?P<zeros>\d{1,18}), )?"
    rf"max=(?P<max>{_NUMBER}), min=(?P<min>{_NUMBER}), mean=(?P<mean>{_NUMBER})"
)
_PADDLE_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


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
    """Each record is flushed, so that a crash loses at most the last."""

    def __init__(self, path: Path, level: int) -> None:
        self._path = path
        try:
            if path.is_file() and path.stat().st_size:
                with _open(path) as old:
                    if not _HEADER.match(next(_entries(old), (0, ""))[1]):
                        raise UsageError(f"{path} exists and is not a trace log. Choose another name for the log.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"format": FORMAT, "version": VERSION, "level": level}) + "\n")
        except OSError as error:
            raise UsageError(f"Can't write {path}: {error.strerror}. Choose another place.") from None
        self._file: TextIO | None = None

    def write(self, record: Record) -> None:
        self._file = self._file or self._path.open("a", buffering=1)
        self._file.write(json.dumps(fields_of(record), default=fields_of, separators=(",", ":")) + "\n")

    def close(self) -> None:
        """A later record opens the file again."""
        if self._file:
            self._file.close()
            self._file = None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def _checked(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ValueError("it is not an object")
    fields = {name: value for name, value in document.items() if name in _TYPES}
    for name, value in fields.items():
        kind = type(value)
        if kind not in _TYPES[name] or (kind in (int, float) and abs(value) > sys.float_info.max):
            raise ValueError(f'"{name}" can\'t be {value!r:.40}')
    if fields.get("shape") is not None:
        fields["shape"] = tuple(fields["shape"])
    return fields


def _own_records(path: Path, header: tuple[int, str], entries: Iterator[tuple[int, str]]) -> Iterator[Record]:
    number, line = header
    try:
        if (version := json.loads(line).get("version")) != VERSION:
            raise UsageError(
                f"{path}: format version {version!r}, but this diffcheck reads {VERSION}. Upgrade diffcheck."
            )
        for number, line in entries:
            if len(line) >= MAX_LINE:
                raise UsageError(f"{path} line {number}: over the limit of {MAX_LINE:,} characters. Trace again.")
            fields = _checked(_DECODER.decode(line))
            fields["inputs"] = tuple(Summary(**_checked(each)) for each in fields.get("inputs") or ())
            yield Record(**fields)
    except UsageError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        if line.endswith("\n"):  # without it, this is where a crash cut the log short
            raise UsageError(f"{path} line {number}: damaged record: {error}. Delete it, or trace again.") from None


def _paddle_record(match: re.Match[str]) -> Record:
    # Paddle's extremes and mean take in the values that aren't finite.
    low, high, mean = (
        float(match[name]) if math.isfinite(float(match[name])) else None for name in ("min", "max", "mean")
    )
    nan, inf, forward_op = int(match["nan"] or 0), int(match["inf"] or 0), match["op"].removesuffix("_grad")
    is_backward = forward_op != match["op"]
    return Record(
        _PADDLE_DTYPES.get(match["dtype"], match["dtype"]),
        None,
        int(match["elements"]),
        nan,
        inf,
        int(match["zeros"]) if match["zeros"] else None,
        low,
        high,
        mean,
        device=match["device"],
        name=match["name"] or None,
        event="tensor",
        op=op_name(forward_op) + "_backward" * is_backward,
        role="backward" if is_backward else "forward",
        step=None,
    )


def read_trace(path: str | os.PathLike[str]) -> Iterator[Record]:
    """The records of a trace log, or of PaddlePaddle's `[PRECISION]` lines amid other output, one at a time."""
    path = Path(path)
    try:
        with _open(path) as file:
            first = next(entries := _entries(file), (0, ""))
            if _HEADER.match(first[1]):
                yield from _own_records(path, first, entries)
                return
            is_paddle = False
            for _, text in chain([first], entries):
                for match in _PADDLE.finditer(text):
                    is_paddle = True
                    yield _paddle_record(match)
    except OSError as error:
        raise UsageError(f"{path}: can't be read: {error.strerror}. Give the path of one log file.") from None
    if not is_paddle:
        raise UsageError(
            f'{path}: not a trace log: it has neither "format": "{FORMAT}" in its first line nor PaddlePaddle\'s '
            "[PRECISION] lines in UTF-8. Write one with `diffcheck trace --level 3 --log FILE`."
        )

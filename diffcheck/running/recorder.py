"""Keeps the case that is running where it outlives the process, as a flight recorder does.

A second process waits for this one to end. If that happens in the middle of a case, it reports the case and saves it.
"""

import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from diffcheck.core.case import Case, Value
from diffcheck.core.pattern import Calling, Pattern
from diffcheck.core.slot import Role, Slot
from diffcheck.strategies.formats import STORED

_SIZE, _HEADER = 2**26, 8  # bytes; the header holds the length of the record, which is 0 between cases
# It imports nothing until it is needed. Ctrl-C ends it without a word.
_WATCHER = """import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.stdin.read()
os.execv(sys.executable, [sys.executable, "-P", "-m", "diffcheck.findings.last_case", *sys.argv[1:]])"""


class _Array(NamedTuple):
    label: str
    dtype: str
    shape: tuple[int, ...]
    layout: str
    is_state: bool
    content: memoryview  # empty if the case is too large


class Record(NamedTuple):
    backend: str
    device: str
    origin: str | None
    path: str
    in_place: tuple[str, ...]
    op: str
    dtype: str
    options: dict[str, Any]
    pattern: tuple[Calling, tuple[str, ...]]
    arrays: list[_Array]
    inputs: int  # how many of them

    @property
    def case(self) -> Case | None:
        """None if it was too large to keep."""
        slots = [Slot.input(each.label) for each in self.arrays[: self.inputs]]
        values = {}
        for slot, each in zip(
            [*slots, *Slot.numbered(Role.UPSTREAM, len(self.arrays) - self.inputs)], self.arrays, strict=True
        ):
            if (array := np.frombuffer(each.content, STORED[each.dtype].dtype)).size != np.prod(each.shape):
                return None
            values[slot] = Value.of(array.reshape(each.shape), each.layout, is_state=each.is_state)
        return Case(self.op, self.dtype, values, self.options, pattern=Pattern(*self.pattern))


def last_record(path: Path) -> Record | None:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_HEADER))
        return msgspec.msgpack.decode(file.read(length), type=Record) if length else None


def _encoded(case: Case, subject: Any) -> bytes:
    fits = sum(each.array.nbytes for each in case.values.values()) < _SIZE // 2
    arrays = [
        (str(slot), x.format.name, x.array.shape, x.layout, x.is_state, x.array.tobytes() if fits else b"")
        for slot, x in case.values.items()
    ]
    who = (subject.backend, subject.device, subject.callee.origin, subject.route.name, sorted(subject.callee.in_place))
    record = (*who, case.op, case.dtype, case.options, case.pattern, arrays, len(case.inputs))
    return msgspec.msgpack.encode(
        record, enc_hook=lambda value: value.item() if hasattr(value, "item") else repr(value)
    )


class _Recorder:
    def __init__(self) -> None:
        # With the process that writes it: a forked child must not write its parent's record.
        self._current = ContextVar[tuple[mmap.mmap, int] | None]("record", default=None)

    @contextmanager
    def watching(self, folder: Path | None, stderr: int | None = None) -> Iterator[None]:
        """The case is saved in this folder, or else in a temporary one."""
        with ExitStack() as undo:
            path = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="diffcheck-")), "running")
            file = undo.enter_context(path.open("w+b"))
            file.truncate(_SIZE)
            memory = undo.enter_context(mmap.mmap(file.fileno(), _SIZE))
            command = [sys.executable, "-S", "-c", _WATCHER, str(path), str(folder or path.parent)]
            watcher = undo.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr))
            undo.callback(watcher.kill)
            undo.callback(self._current.reset, self._current.set((memory, os.getpid())))
            yield

    @contextmanager
    def running(self, case: Case, subject: Any) -> Iterator[None]:
        if (current := self._current.get()) is None or current[1] != os.getpid():
            yield
            return
        memory, record = current[0], _encoded(case, subject)
        memory[: _HEADER + len(record)] = len(record).to_bytes(_HEADER) + record
        try:
            yield
        finally:
            memory[:_HEADER] = bytes(_HEADER)


recorder = _Recorder()

"""Runs a subject in a child process, so that a segfault or a hang is a finding and not the end."""

import faulthandler
import multiprocessing
import pickle
import signal
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from diffcheck.core.case import Case, Outcome, Unsupported
from diffcheck.core.pattern import Calling
from diffcheck.errors import UsageError

from .blame import is_deliberate, place_of
from .gpu_errors import ContextLost, loses_the_context
from .registry import backends
from .signals import end_with_parent
from .subject import Subject

UNASKED_TIMEOUT = 600.0  # seconds, where a subject is isolated although its user didn't ask for that
_STARTUP_SECONDS = 120.0
_LEAST_TIMEOUT = 0.25
_LONGEST_TIMEOUT = 2e6  # 23 days; the system's wait takes milliseconds in 32 bits
_MEANINGFUL: dict[str, type[Exception]] = {each.__name__: each for each in (TypeError, Unsupported, UsageError)}


class ProcessDied(Exception):
    pass


class Hang(Exception):
    pass


def _serve(sent: Subject | bytes, pipe: Any, parents_end: Any) -> None:
    parents_end.close()  # or this process would never learn that its parent is gone
    subject = sent if isinstance(sent, Subject) else pickle.loads(sent)
    faulthandler.disable()
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for backend in backends().values():
        backend.after_fork()
    pipe.send(None)
    while True:
        try:
            case, interleaved = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(subject.run(case, interleaved=interleaved))
        except Exception as error:
            cause = error.error if isinstance(error, ContextLost) else error
            pipe.send(
                (type(cause).__name__, str(cause), {"place": place_of(cause), "is_deliberate": is_deliberate(cause)})
            )


@dataclass(eq=False, kw_only=True)
class Isolated(Subject):
    inner: Subject
    timeout: float
    _child: Any = None
    _pipe: Any = None
    _slowest: float = 0.0
    _has_hung: bool = False

    @classmethod
    def around(cls, inner: Subject, timeout: float) -> "Isolated":
        inner, timeout = inner.inner if isinstance(inner, Isolated) else inner, min(timeout, _LONGEST_TIMEOUT)
        isolated = cls(inner.callee, inner.device, inner.route, tf32=inner.tf32, inner=inner, timeout=timeout)
        vars(isolated)["backend"] = inner.backend
        return isolated

    @property
    def compiles(self) -> bool:
        return self.inner.compiles

    @property
    def has_layouts(self) -> bool:
        return self.inner.has_layouts

    @property
    def callings(self) -> Collection[Calling]:
        return self.inner.callings

    @property
    def left_out(self) -> Sequence[str]:
        return self.inner.left_out

    @property
    def _runs_here(self) -> bool:
        return False

    @property
    def _forks(self) -> bool:
        """A fork takes any function along and is quick, but neither CUDA nor every framework's threads survive one."""
        return self.device == "cpu" and self.inner.survives_a_fork and "fork" in multiprocessing.get_all_start_methods()

    def _answers(self, limit: float) -> bool:
        return bool(self._pipe.poll(limit))

    def _start(self) -> None:
        if multiprocessing.current_process().daemon:
            raise UsageError("A worker of multiprocessing.Pool can't isolate a function. Use a ProcessPoolExecutor.")
        can_fork = self._forks
        context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        self._pipe, childs_end = context.Pipe()
        try:
            sent = self.inner if can_fork else cloudpickle.dumps(self.inner)  # which takes lambdas and closures too
            child = context.Process(target=_serve, args=(sent, childs_end, self._pipe), daemon=True)
            child.start()
            self._child = child
            childs_end.close()
            if not self._pipe.poll(_STARTUP_SECONDS):
                raise EOFError("it didn't start")
            self._pipe.recv()
        except (pickle.PicklingError, AttributeError, TypeError, EOFError) as error:
            self.close()
            raise UsageError(
                f"Can't isolate {self.callee.origin} in a fresh process ({error}). Define it at the top level of a "
                "module, and guard a script's own code with `if __name__ == '__main__':`."
            ) from None

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
        self._child = None

    def _run(self, case: Case, interleaved: bool) -> Outcome:
        if self._child is None:
            self._start()
        # Shrinking a hang meets it again and again, so once one is known, far slower than ever is slow enough.
        limit = min(self.timeout, max(20 * self._slowest, _LEAST_TIMEOUT)) if self._has_hung else self.timeout
        started = time.monotonic()
        try:
            self._pipe.send((case, interleaved))
            if not self._answers(limit):
                self._has_hung = True
                self.close()
                raise Hang("the call didn't return in time")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._child.join(1)
            code = self._child.exitcode or 0
            self.close()
            raise ProcessDied(
                f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
            ) from None
        self._slowest = max(self._slowest, time.monotonic() - started)
        if not isinstance(answer, Outcome):
            name, message, blame = answer  # the exception itself might not survive pickling
            if loses_the_context(message):
                self.close()
            raise type(name, (_MEANINGFUL.get(name, Exception),), blame)(message)
        if answer.side_effects:  # the child's heap may be damaged too
            self.close()
        return answer

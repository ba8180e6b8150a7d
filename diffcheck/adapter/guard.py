"""Isolates a plug-in's subject unasked: nobody knows yet which inputs kill its framework, or keep it for hours."""

import math
import multiprocessing
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import psutil

from diffcheck.core.case import Case, Outcome, Unsupported
from diffcheck.core.verdict import note_once
from diffcheck.running.isolation import Isolated, ProcessDied
from diffcheck.running.subject import Callee

_STILL_SECONDS = 0.5  # without any work done, after which a child is taken to wait for a thread that it lacks
# A framework's own op may work so many seconds on a case of more than so many elements. To be slow is not to be wrong.
_MOST_WORK, _LARGE = 3.0, 1000
_HARMLESS = Case.of("square", "float32", {"x": np.ones(2, np.float32)}, {})
_TOO_SLOW = "the op is too slow at this size"
_DAMAGED = "{}, but not as the first call of a process: this or an earlier call damages memory, so a repro may pass"
_UNGUARDED = (
    "{} doesn't run in a forked process, so it ran in this one, which a crash would have ended. A plug-in's "
    "after_fork() can mend that; isolate=True starts a fresh process."
)


class DamagedEarlier(ProcessDied):
    """A kind of its own, so that shrinking keeps a case that dies by itself apart from one that doesn't."""


class _Stalled(Exception):
    pass


class _TooSlow(Exception):
    pass


def _work_done(pid: int) -> tuple[float, bool]:
    """The seconds that a process has worked, and whether it now sleeps, with no compiler or other child to wait for."""
    with suppress(psutil.Error):
        family = [process := psutil.Process(pid), *process.children(recursive=True)]
        return sum(process.cpu_times()[:2]), all(each.status() == psutil.STATUS_SLEEPING for each in family)
    return 0.0, False


@dataclass(eq=False, kw_only=True)
class Guarded(Isolated):
    """Only a fork takes along all that a user has set up. Where that is to blame, the subject runs in this process."""

    _is_forkable: bool | None = None  # None until a failure raises the question
    _most_work: float = math.inf  # on the case that is running
    _slow_from: float = math.inf  # the length of an axis

    @property
    def _forks(self) -> bool:
        return True

    def _answers(self, limit: float) -> bool:
        deadline, seen = time.monotonic() + limit, list[float]()
        while not self._pipe.poll(min(_STILL_SECONDS, limit)):
            if time.monotonic() > deadline:
                return False
            work, is_asleep = _work_done(self._child.pid)
            # A user's function may wait for what their script has begun. The framework's own op may simply hang.
            if is_asleep and seen[-2:] == [work, work] and (self.is_users or not self._can_fork()):
                raise _Stalled
            seen.append(work)
            if work - seen[0] > self._most_work:
                raise _TooSlow
        return True

    def _can_fork(self) -> bool:
        """Whether a harmless case runs in a child."""
        if self._is_forkable is None:
            self._is_forkable, inner = False, replace(self.inner, callee=Callee(lambda x: x * x, "square"))
            with Guarded.around(inner, self.timeout) as fresh, suppress(Exception):
                self._is_forkable = bool(Isolated._run(fresh, _HARMLESS, False))
        return self._is_forkable

    def _blaming_the_case(self, case: Case, interleaved: bool) -> Outcome:
        """A write out of bounds often kills a later call."""
        is_first = self._child is None
        try:
            return super()._run(case, interleaved)
        except ProcessDied as died:
            if is_first:
                raise
            super()._run(case, interleaved)
            self.close()
            raise DamagedEarlier(_DAMAGED.format(died)) from None

    def _in_a_child(self, case: Case, interleaved: bool) -> Outcome:
        longest = max((size for array in case.args for size in array.shape), default=0)
        self._most_work = _MOST_WORK if case.size > _LARGE and not self.is_users else math.inf
        if case.size > _LARGE and longest >= self._slow_from:
            raise Unsupported(_TOO_SLOW)
        try:
            return self._blaming_the_case(case, interleaved)
        except _TooSlow:
            self._slow_from = longest
            self.close()
            raise Unsupported(_TOO_SLOW) from None

    def _run(self, case: Case, interleaved: bool) -> Outcome:
        if "fork" not in multiprocessing.get_all_start_methods() or multiprocessing.current_process().daemon:
            self._is_forkable = False
        if self._is_forkable is not False:
            try:
                return self._in_a_child(case, interleaved)
            except _Stalled:
                self._is_forkable = False
            except Exception:
                if self._can_fork():
                    raise
            self.close()
        note_once(self.notes, _UNGUARDED.format(self.backend))
        return self.inner.run(case, interleaved=interleaved)

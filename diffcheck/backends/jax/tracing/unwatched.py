"""A block sees no jax op outside `traced`. This notices such code, so that silence isn't taken for health."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from diffcheck.tracing.call import Site
from diffcheck.tracing.measure import Kind, is_inexact, kinds_in, summarise
from diffcheck.tracing.tracer import Tracer

_REMEDY = "Wrap that code in diffcheck.traced, which finds where a NaN or Inf is born."
_watchers: list["JaxWatcher"] = []


def note_checked(arrays: Iterable[Any]) -> None:
    """`traced` or `check_numerics` answers for these."""
    for watcher in tuple(_watchers):
        watcher.note_checked(arrays)


def _has_started() -> bool:
    """Asking jax for its arrays would start its backend, and so take a GPU from a program that doesn't use jax."""
    if not sys.modules.get("jax"):
        return False
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()


def _live_arrays() -> list[Any]:
    return list(sys.modules["jax"].live_arrays()) if _has_started() else []


def _is_spoilt(array: Any) -> bool:
    """A -inf may be a mask."""
    return is_inexact(array) and bool(set(kinds_in(np.asarray(array))) - {Kind.MINUS_INF})


class JaxWatcher:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._known: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._had_started = self._has_compiled = self._has_checked = False

    def note_checked(self, arrays: Iterable[Any]) -> None:
        self._has_checked = True
        self._known.update((id(each), each) for each in arrays if isinstance(each, sys.modules["jax"].Array))

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._known.update((id(each), each) for each in _live_arrays())
        self._had_started = _has_started()
        with ExitStack() as stack:
            if self._had_started:
                monitoring = sys.modules["jax"].monitoring
                monitoring.register_event_duration_secs_listener(self._note_event)
                stack.callback(monitoring.unregister_event_duration_listener, self._note_event)
            _watchers.append(self)
            stack.callback(_watchers.remove, self)
            yield

    def _note_event(self, event: str, duration: float, **_: Any) -> None:
        self._has_compiled |= event.startswith("/jax/core/compile/")

    def end_step(self) -> None:
        pass

    def end_block(self) -> None:
        if not _has_started() or self._tracer.findings:
            return
        has_run = self._has_compiled or not self._had_started
        new = [each for each in _live_arrays() if id(each) not in self._known and each.is_fully_addressable]
        if (spoilt := next(filter(_is_spoilt, new), None)) is not None:
            first = summarise(np.asarray(spoilt)).contents()
            message = f"jax code in this block has made a NaN or Inf where the tracer doesn't see it: {first}."
        elif (new or has_run) and not self._has_checked:
            message = "jax code ran in this block, and none of it was checked."
        else:
            return
        self._tracer.note_unseen("jax", Site("forward"))
        self._tracer.note_unjudged(f"{message} {_REMEDY}")

"""The tracer's public names."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

import numpy as np

from diffcheck.core.backend import Backend
from diffcheck.errors import UsageError
from diffcheck.native.namespace import Tensor
from diffcheck.running.registry import backends

from .call import warn
from .checks import Catcher, check_array
from .error import NonFiniteError, explain
from .hooks import all_hooks
from .log import read_trace
from .measure import namespace
from .native import catalogue_op, known_taint, set_name
from .results import Results
from .settings import Options, read_settings
from .tracer import NOTHING_CHECKED, Tracer, activated, running
from .watched import Watched

__all__ = ["NonFiniteError", "check_numerics", "read_trace", "trace", "traced"]

T = TypeVar("T")
_BACKENDS = backends()  # fetched here, since a compiler that traces `check_numerics` can't follow an import by name


class Trace(Results):
    """A traced block. It can be entered again, and then goes on counting steps and writing its log."""

    def __init__(self, tracer: Tracer, watched: Iterable[Backend] | None = None, *, warns_if_idle: bool = True) -> None:
        super().__init__(tracer)
        self._warns_if_idle = warns_if_idle
        self._entered: ExitStack | None = None
        self._catcher = Catcher(tracer)
        tracer.memories.append(known_taint)
        installed = (each for each in watched or _BACKENDS.values() if each.is_installed)
        self._watchers = [watcher for hooks in all_hooks(installed) if (watcher := hooks.watcher(tracer))]

    def step(self) -> None:
        """Ends a step. From the first call on, steps are counted in no other way."""
        self._tracer.counts_steps = False
        self._settle()
        self._tracer.next_step()

    def watch(self, array: Any, name: str | None = None) -> Any:
        """A view of a NumPy array. Every op on it, and on what is computed from it, is traced."""
        if not isinstance(array, np.ndarray):
            raise UsageError(
                f"watch takes a NumPy array, not {type(array).__name__}. torch tensors are traced as they are; "
                "for jax use diffcheck.traced, and for CuPy the block's op() or check_numerics."
            )
        if name:
            set_name(array, name)
        return array.view(Watched)

    def op(self, name: str, *arrays: Tensor, **options: Any) -> tuple[Any, Callable[..., list[Tensor]]]:
        """Runs a catalogue op on NumPy or CuPy arrays. Returns its output and its vector-Jacobian product."""
        return catalogue_op(name, *arrays, **options)

    def __enter__(self) -> Self:
        if self._entered:
            raise UsageError("This trace is running already. Call diffcheck.trace() again for another block or thread.")
        with ExitStack() as stack:
            self._tracer.resume()
            stack.callback(self._tracer.close)
            stack.enter_context(activated(self._tracer))
            stack.enter_context(running(self._tracer))
            stack.enter_context(self._catcher)
            for watcher in self._watchers:
                stack.enter_context(watcher.watching())
            self._entered = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        stack, self._entered = self._entered, None
        assert stack is not None
        with stack:
            stack.callback(self._tracer.unread.clear)
            if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
                self._settle()
                with activated(None):
                    for watcher in self._watchers:
                        watcher.end_block()
                self._tracer.close(is_finished=True)
                self._tracer.warn_of_skipped_steps()
                self._tracer.warn_of_idle_filters()
                if self._warns_if_idle:
                    self._warn_if_idle()
            elif isinstance(error, Exception) and not isinstance(error, NonFiniteError):
                self._raise_caught()
                if trails := self._tracer.unread_trails():
                    error.add_note("diffcheck: before this, " + "\n".join(explain(trails[-1])))

    def _raise_caught(self) -> None:
        error, self._catcher.error = self._catcher.error, None
        if error:
            raise error from None

    def _settle(self) -> None:
        for hooks in all_hooks():
            hooks.wait_for_callbacks()
        self._raise_caught()
        with activated(None):
            for watcher in self._watchers:
                watcher.end_step()
            if not self._tracer.saw_backward:
                self._tracer.report(self._tracer.unread_trails())


def trace(level: int | None = None, **options: Unpack[Options]) -> Trace:
    """`with trace():` finds where a NaN or Inf is born in this thread's torch and native code."""
    if callable(level):
        raise UsageError("trace takes no function. Write `with diffcheck.trace():`, or for jax diffcheck.traced(fn).")
    return Trace(Tracer(read_settings(level, **options)))


def traced(function: Callable[..., Any] | None = None, /, level: int | None = None, **options: Unpack[Options]) -> Any:
    """A jax function that finds where a NaN or Inf in its outputs was born. Each call is a step."""
    if function is None:
        return partial(traced, level=level, **options)
    if not callable(function):
        raise UsageError(f"traced takes a function, not {type(function).__name__}. Write traced(fn)(*args).")
    tracer, joins_block = Tracer(read_settings(level, **options)), level is None and not options
    return next(found for hooks in all_hooks() if (found := hooks.traced(function, tracer, joins_block)) is not None)


def check_numerics(x: T, op: str = "check_numerics", name: str | None = None) -> T:
    """Returns `x`, an array of any backend, or raises `NonFiniteError` if it holds a NaN or Inf."""
    for backend in _BACKENDS.values():
        if backend.owns(x) and (hooks := backend.tracing()) is not None and hooks.check(x, op, name):
            return x
    if namespace(x) is not np:
        check_array(x, op, name)
    elif isinstance(x, np.ndarray | np.generic | int | float | complex):
        if np.asarray(x).dtype.kind in "OSU" and not isinstance(x, int):
            warn(f"{NOTHING_CHECKED}: check_numerics can't look into objects or strings. Convert them to floats.")
        check_array(np.asarray(x), op, name)
    else:
        raise UsageError(f"check_numerics takes one array or number, not {type(x).__name__}. Check each by itself.")
    return x

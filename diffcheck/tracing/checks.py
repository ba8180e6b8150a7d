"""Checks one concrete array, for `check_numerics`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from diffcheck.native.namespace import Tensor

from .call import Call, calling_site
from .measure import kinds_in
from .settings import read_settings
from .tracer import Tracer, active

# Compiled jax code calls back on any thread, and wraps what is raised there. So these lists take the failed checks.
_waiting: list[list[Callable[[], None]]] = []


def check_array(array: Tensor, op: str, name: str | None, call: Call | None = None) -> None:
    if active.tracer is None and not kinds_in(array):
        return
    tracer, call = active.tracer or Tracer(read_settings()), call or Call(op, calling_site("forward"))
    if tracer.wants(call, name):
        known = next((taint for memory in tracer.memories if (taint := memory(array))), {})
        tracer.arrive(f"check_numerics of {op}", call, array, name, tracer.taint_of(array, known, call, name))


def now_or_later(check: Callable[[], None]) -> None:
    if _waiting:
        _waiting[-1].append(check)
    else:
        check()


@contextmanager
def postponing() -> Iterator[list[Callable[[], None]]]:
    """Collects what is given to `now_or_later`, from any thread."""
    checks: list[Callable[[], None]] = []
    _waiting.append(checks)
    try:
        yield checks
    finally:
        _waiting[:] = [each for each in _waiting if each is not checks]

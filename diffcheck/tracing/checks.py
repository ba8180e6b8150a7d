"""Checks one concrete array, for `check_numerics`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from diffcheck.native.namespace import Tensor

from .call import Call, calling_site, warn
from .error import NonFiniteError
from .measure import kinds_in
from .settings import read_settings
from .tracer import Tracer, activated, active, note_check


def check_array(array: Tensor, op: str, name: str | None, call: Call | None = None) -> None:
    if active.tracer is None and not kinds_in(array):
        note_check()
        return
    tracer, call = active.tracer or Tracer(read_settings()), call or Call(op, calling_site("forward"))
    if tracer.wants(call, name):
        known = next((taint for memory in tracer.memories if (taint := memory(array))), {})
        tracer.arrive(f"check_numerics of {op}", call, array, name, tracer.taint_of(array, known, call, name))
    elif active.tracer is None:
        warn(f"check_numerics let a NaN or Inf pass, since a DIFFCHECK_TRACE_ variable leaves {op} out. Unset it.")


@dataclass(eq=False)
class Catcher:
    """Compiled jax code calls back on any thread, and wraps what is raised there. This keeps the first error."""

    tracer: Tracer | None
    error: NonFiniteError | None = None
    failed_check: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        _catchers.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _catchers.remove(self)


_catchers: list[Catcher] = []


def run_in_callback(check: Callable[[], None]) -> None:
    catcher = next(reversed(_catchers), None)
    try:
        with activated(catcher.tracer if catcher else None):
            check()
    except NonFiniteError as error:
        # A block may last for hours, so there a second failure stops the program.
        if catcher is None or (catcher.error and catcher.tracer):
            raise
        if catcher.error is None:
            catcher.error, catcher.failed_check = error, check

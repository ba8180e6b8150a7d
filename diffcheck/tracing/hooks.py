"""What the tracer asks of a backend."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from diffcheck.core.backend import Backend
from diffcheck.native.namespace import Tensor
from diffcheck.running.registry import backends
from diffcheck.strategies.formats import Array

if TYPE_CHECKING:
    from .tracer import Tracer


class Watcher(Protocol):
    """Sees what it can of the ops that its framework runs in a block."""

    def watching(self) -> AbstractContextManager[None]: ...

    def end_step(self) -> None:
        """The user has ended a step, or the block is about to end."""

    def end_block(self) -> None: ...


class Hooks:
    """These are NumPy's. Making a backend's must not import its framework."""

    package = "numpy"  # whose functions measure the arrays where they are
    libraries: tuple[str, ...] = ()  # besides the backend's packages: their lines are not the user's

    def to_host(self, array: Tensor) -> Array:
        return np.array(array)

    def from_host(self, array: Array, beside: Tensor) -> Tensor:
        return sys.modules[self.package].asarray(array)

    def device_of(self, array: Tensor) -> str:
        return "cpu"

    def extremes(self, array: Tensor) -> tuple[Any, Any]:
        xp = sys.modules[self.package]
        return xp.min(array), xp.max(array)

    def copy(self, array: Tensor) -> Tensor:
        return array.copy()

    def check(self, array: Tensor, op: str, name: str | None) -> bool:
        """`check_numerics`, for arrays that may have no values yet. False leaves it to the plain one."""
        return False

    def watcher(self, tracer: "Tracer") -> Watcher | None:
        return None

    def traced(self, function: Callable[..., Any], tracer: "Tracer", joins_block: bool) -> Callable[..., Any] | None:
        """For a framework whose programs are staged, and can be replayed."""
        return None

    def wait_for_callbacks(self) -> None:
        pass


_by_type: dict[type, Hooks] = {}


def all_hooks(among: Iterable[Backend] | None = None) -> list[Hooks]:
    return [hooks for each in (backends().values() if among is None else among) if (hooks := each.tracing())]


def hooks_of(array: Tensor) -> Hooks:
    if type(array) not in _by_type:
        _by_type[type(array)] = next(iter(all_hooks(each for each in backends().values() if each.owns(array))), Hooks())
    return _by_type[type(array)]

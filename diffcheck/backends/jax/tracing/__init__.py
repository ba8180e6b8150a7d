"""The tracer's hooks into jax."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from diffcheck.errors import UsageError
from diffcheck.native.namespace import Tensor
from diffcheck.tracing.hooks import Hooks, Watcher
from diffcheck.tracing.tracer import Tracer

from .unwatched import JaxWatcher


class JaxHooks(Hooks):
    libraries = ("jaxlib", "flax")

    def check(self, array: Tensor, op: str, name: str | None) -> bool:
        from .check import check_jax_array

        check_jax_array(array, op, name)
        return True

    def watcher(self, tracer: Tracer) -> Watcher:
        return JaxWatcher(tracer)

    def traced(self, function: Callable[..., Any], tracer: Tracer, joins_block: bool) -> Callable[..., Any]:
        try:
            from .function import Traced
        except ModuleNotFoundError as error:
            raise UsageError(
                f"traced needs jax: {error}. Run: pip install jax. For torch, use diffcheck.trace()."
            ) from None
        return Traced(function, tracer, joins_block)

    def wait_for_callbacks(self) -> None:
        if jax := sys.modules.get("jax"):
            with suppress(jax.errors.JaxRuntimeError):  # jax repeats the error of any earlier callback here
                jax.effects_barrier()

"""jax, and optax's optimizers."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from diffcheck.core.backend import Backend
from diffcheck.core.route import Route

if TYPE_CHECKING:
    from diffcheck.findings.deviation import Known
    from diffcheck.findings.script import Dialect
    from diffcheck.models.hooks import ModelHooks
    from diffcheck.ops.declaration import Shadow
    from diffcheck.running.arrays import Arrays
    from diffcheck.running.steps import StepSubject
    from diffcheck.running.subject import Callee, Subject
    from diffcheck.tracing.hooks import Hooks


class JaxBackend(Backend):
    name, packages, optimizers_of, array_type, has_shadow = "jax", ("jax", "optax"), "optax", "Array", True
    install = 'pip install jax optax, or in the checkout: pip install ".[jax]"'
    factories_take_params = False
    modules: ClassVar = {"jax": "jax", "jnp": "jax.numpy", "optax": "optax"}
    routes = (
        Route("jit", "the op and its `vjp` under one `jit`", is_compiled=True),
        Route("eager", "the same without `jit`", is_costly=True),
        Route("vmap", "the same under `vmap`, as the second of a batch of two", True, is_batched=True, is_costly=True),
        Route("forward", "forward mode, with `jvp`", is_compiled=True, derivative="forward", is_costly=True),
        Route("second", "the `vjp` of the `vjp`", is_compiled=True, derivative="second", is_costly=True),
    )

    def subject(self, callee: "Callee", device: str, route: Route) -> "Subject":
        from .subject import JaxSubject

        return JaxSubject(callee, device, route)

    def step_subject(self, callee: "Callee", device: str) -> "StepSubject":
        from .steps import OptaxSteps

        return OptaxSteps(callee, device, self.route())

    def shadow(self, callee: "Callee", notes: list[str]) -> "Shadow":
        from .shadow import JaxShadow

        return JaxShadow(callee, notes)

    def arrays(self) -> "Arrays":
        from .arrays import JaxArrays

        return JaxArrays()

    def dialect(self) -> "Dialect":
        from .dialect import JaxDialect

        return JaxDialect()

    def differentiated(self, function: Callable[..., Any], device: str) -> Callable[..., Any]:
        from .subject import differentiated

        return differentiated(function, device)

    def deviations(self) -> Sequence["Known"]:
        from .deviations import DEVIATIONS

        return DEVIATIONS

    def models(self) -> "ModelHooks":
        from .ports import JaxPorts

        return JaxPorts()

    def tracing(self) -> "Hooks":
        from .tracing import JaxHooks

        return JaxHooks()

    def has_gpu(self) -> bool:
        from .subject import has_gpu

        return has_gpu()

    def clear_caches(self) -> None:
        if "jax" in sys.modules:
            sys.modules["jax"].clear_caches()

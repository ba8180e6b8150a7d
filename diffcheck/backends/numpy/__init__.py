"""NumPy: diffcheck's own implementations, and users' functions that bring their own backward."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from diffcheck.core.backend import Backend
from diffcheck.core.route import Route

if TYPE_CHECKING:
    from diffcheck.findings.script import Dialect
    from diffcheck.native.processors import Processor
    from diffcheck.ops.declaration import Op, Shadow
    from diffcheck.optim.declaration import Optimizer
    from diffcheck.running.arrays import Arrays
    from diffcheck.running.steps import StepSubject
    from diffcheck.running.subject import Callee, Subject


class NumpyBackend(Backend):
    name, packages, native_on, has_shadow = "numpy", ("numpy",), "cpu", True
    routes = (Route("eager", "diffcheck's own implementation"),)

    def subject(self, callee: "Callee", device: str, route: Route) -> "Subject":
        from .subject import NumpySubject

        return NumpySubject(callee, device, route)

    def step_subject(self, callee: "Callee", device: str) -> "StepSubject":
        from .steps import NumpySteps

        return NumpySteps(callee, device, self.route())

    def shadow(self, callee: "Callee", notes: list[str]) -> "Shadow":
        from .shadow import NumpyShadow

        return NumpyShadow(callee, notes)

    def processor(self) -> "Processor":
        from diffcheck.native.processors import HOST

        return HOST

    def arrays(self) -> "Arrays":
        from .arrays import NumpyArrays

        return NumpyArrays()

    def dialect(self) -> "Dialect":
        from .dialect import NumpyDialect

        return NumpyDialect()

    def own_function(self, declared: "Op | Optimizer") -> Callable[..., Any]:
        from diffcheck.ops.kernel import native_kernel
        from diffcheck.optim.declaration import Optimizer

        return (
            declared.step if isinstance(declared, Optimizer) else native_kernel(declared, self.processor().namespace())
        )

"""CuPy: what NumPy runs, on a GPU."""

from typing import TYPE_CHECKING

from diffcheck.backends.numpy import NumpyBackend
from diffcheck.core.route import Route

if TYPE_CHECKING:
    from diffcheck.findings.script import Dialect
    from diffcheck.native.processors import Processor
    from diffcheck.running.arrays import Arrays
    from diffcheck.running.steps import StepSubject
    from diffcheck.running.subject import Callee, Subject
    from diffcheck.tracing.hooks import Hooks


class CupyBackend(NumpyBackend):
    name, packages, native_on, array_type, has_shadow = "cupy", ("cupy",), "cuda", "ndarray", False
    install = 'pip install cupy-cuda12x (or cupy-cuda13x for CUDA 13), or in the checkout: pip install ".[cuda12]"'

    def subject(self, callee: "Callee", device: str, route: Route) -> "Subject":
        from .parts import CupySubject

        return CupySubject(callee, device, route)

    def step_subject(self, callee: "Callee", device: str) -> "StepSubject":
        from .parts import CupySteps

        return CupySteps(callee, device, self.route())

    def processor(self) -> "Processor":
        from .simulator import Gpu

        return Gpu()

    def arrays(self) -> "Arrays":
        from .parts import CupyArrays

        return CupyArrays()

    def dialect(self) -> "Dialect":
        from .parts import CupyDialect

        return CupyDialect()

    def tracing(self) -> "Hooks":
        from .parts import CupyHooks

        return CupyHooks()

    def has_gpu(self) -> bool:
        runtime = self.processor().xp.cuda.runtime
        try:
            return bool(runtime.getDeviceCount())
        except runtime.CUDARuntimeError:
            return False

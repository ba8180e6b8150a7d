"""torch, and its optimizers."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from diffcheck.core.backend import Backend, Described
from diffcheck.core.route import DEVICES, EAGER, Route

if TYPE_CHECKING:
    from diffcheck.findings.deviation import Known
    from diffcheck.findings.script import Dialect
    from diffcheck.models.hooks import ModelHooks
    from diffcheck.ops.declaration import Op, Shadow
    from diffcheck.optim.declaration import Optimizer
    from diffcheck.running.arrays import Arrays
    from diffcheck.running.steps import StepSubject
    from diffcheck.running.subject import Callee, Subject
    from diffcheck.tracing.hooks import Hooks


_FORCED = "attention on the {} back end"
_FUSED_ON_CUDA: dict[str, Any] = {"devices": ("cuda",), "sizes": (("D", range(8, 129, 8)),)}


class TorchBackend(Backend):
    name, packages, optimizers_of, array_type, has_shadow = "torch", ("torch",), "torch", "Tensor", True
    install = 'pip install torch, or in the checkout: pip install ".[torch]"'
    modules: ClassVar = {"torch": "torch", "F": "torch.nn.functional"}
    routes = (
        EAGER,
        Route("compile", "the same under `torch.compile`, with static shapes", is_compiled=True, is_costly=True),
        Route("forward", "forward mode, with dual tensors", derivative="forward"),
        Route("second", "the backward of the backward", derivative="second"),
        Route("sdpa-math", _FORCED.format("math"), kernel="MATH"),
        Route("sdpa-flash", _FORCED.format("flash"), kernel="FLASH_ATTENTION"),
        Route("sdpa-efficient", _FORCED.format("memory-efficient"), kernel="EFFICIENT_ATTENTION", **_FUSED_ON_CUDA),
        Route("sdpa-cudnn", "attention on cuDNN", kernel="CUDNN_ATTENTION", **_FUSED_ON_CUDA),
    )

    def subject(self, callee: "Callee", device: str, route: Route) -> "Subject":
        from .subject import TorchSubject

        return TorchSubject(callee, device, route)

    def step_subject(self, callee: "Callee", device: str) -> "StepSubject":
        from .steps import TorchSteps

        return TorchSteps(callee, device, self.route())

    def shadow(self, callee: "Callee", notes: list[str]) -> "Shadow":
        from .shadow import TorchShadow

        return TorchShadow(callee, notes)

    def arrays(self) -> "Arrays":
        from .arrays import TorchArrays

        return TorchArrays()

    def dialect(self) -> "Dialect":
        from .dialect import TorchDialect

        return TorchDialect()

    def differentiated(self, function: Callable[..., Any], device: str) -> Callable[..., Any]:
        from .subject import differentiated

        return differentiated(function, device)

    def deviations(self) -> Sequence["Known"]:
        from .deviations import DEVIATIONS

        return DEVIATIONS

    def models(self) -> "ModelHooks":
        from .models import TorchModels

        return TorchModels()

    def tracing(self) -> "Hooks":
        from .tracing import TorchHooks

        return TorchHooks()

    def implements(self, declared: "Op | Optimizer", route: Route = EAGER) -> bool:
        if (binding := self.binding(declared)) is None:
            return False
        return route.kernel is None or "scaled_dot_product_attention" in binding.__code__.co_names

    def described(self, fn: Any) -> Described | None:
        import torch

        owner = fn if isinstance(fn, type) else getattr(fn, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            signature, has_context = (
                inspect.signature(owner.forward),
                owner.setup_context is torch.autograd.Function.setup_context,
            )
            parameters = list(signature.parameters.values())[1 if has_context else 0 :]
            return Described(owner.apply, signature.replace(parameters=parameters), takes_keywords=False)
        return Described(fn, inspect.signature(fn.forward)) if isinstance(fn, torch.nn.Module) else None

    def takes_device(self, device: str) -> bool:
        return True

    def has_gpu(self) -> bool:
        import torch

        return torch.cuda.is_available()

    def why_unavailable(self, device: str, route: Route) -> str | None:
        if device not in DEVICES:
            from .devices import why_unusable

            return why_unusable(device)
        if route.is_compiled and device == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "c++"), "cl"))):
            return "torch.compile needs a C++ compiler. Install one, such as g++, or name it in CXX."
        return None

    def require_working(self, device: str, route: Route) -> None:
        if route.is_compiled:
            from .compiler import require_working_compiler

            require_working_compiler(device)

    def after_fork(self) -> None:
        if "torch" in sys.modules:  # its threads didn't survive, and it would wait for them
            sys.modules["torch"].set_num_threads(1)

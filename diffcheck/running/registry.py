"""Which backends exist, whether they can run here, and each one's own version of an op or an optimizer."""

import importlib
import inspect
from functools import cache
from typing import TYPE_CHECKING

from diffcheck.core.backend import Backend
from diffcheck.core.route import DEVICES
from diffcheck.errors import UsageError, require_known

if TYPE_CHECKING:
    from diffcheck.ops.declaration import Op
    from diffcheck.optim.declaration import Optimizer

    from .steps import StepSubject
    from .subject import Subject


@cache
def backends() -> dict[str, Backend]:
    # By name: the backends build on all else, so nothing else may import them.
    return {each.name: each for each in importlib.import_module("diffcheck.backends").BUILT_IN}


def register(backend: Backend) -> None:
    backends()[backend.name] = backend


def find_backend(name: str) -> Backend:
    return backends()[require_known("backend", name, backends())]


def frameworks() -> list[Backend]:
    """Those with ops and derivatives of their own."""
    return [each for each in backends().values() if each.native_on is None]


def native_backend(device: str) -> str:
    return next(name for name, each in backends().items() if each.native_on == require_known("device", device, DEVICES))


def installed_backends(device: str) -> list[str]:
    return [name for name, each in backends().items() if each.native_on in (None, device) and each.is_installed]


def path_names() -> list[str]:
    return list(dict.fromkeys(route.name for each in backends().values() for route in each.routes))


def why_unavailable(name: str, device: str, path: str | None = None) -> str | None:
    backend = find_backend(name)
    if not backend.is_installed:
        return f"{name} is not installed. Run: {backend.install or 'pip install ' + ' '.join(backend.packages)}"
    if backend.native_on not in (None, device):
        return f"{name} doesn't run on {device}. Choose the other device, or {native_backend(device)}."
    if device == "cuda" and not backend.has_gpu():
        return f"{name} sees no CUDA GPU. Check the driver and that {name} is a CUDA build, or use device cpu."
    if device not in backend.route(path).devices:
        return f"The path {path} doesn't exist on {device}. Choose another path, or the other device."
    return backend.why_unavailable(device, backend.route(path))


def require_available(name: str, device: str, path: str | None = None) -> Backend:
    if reason := why_unavailable(name, require_known("device", device, DEVICES), path):
        raise UsageError(reason)
    backend = find_backend(name)
    backend.require_working(device, backend.route(path))
    return backend


def own_subject(op: "Op", name: str, device: str = "cpu", path: str | None = None) -> "Subject | None":
    """The backend's own version of an op, if it has one."""
    from .subject import Callee  # it brings NumPy, which `--help` has no need of

    backend = find_backend(name)
    function = backend.own_function(op)
    return None if function is None else backend.subject(Callee(function), device, backend.route(path))


def own_step_subject(optimizer: "Optimizer", name: str, device: str = "cpu") -> "StepSubject | None":
    """Likewise of an optimizer."""
    from .subject import Callee

    backend = find_backend(name)
    if (factory := backend.own_function(optimizer)) is None:
        return None
    if backend.native_on:
        return backend.step_subject(Callee(factory), device)
    parameters = inspect.signature(factory).parameters
    named = tuple(each for each in optimizer.hyperparameters if each in parameters or "options" in parameters)
    return backend.step_subject(
        Callee(factory, None, named, optimizer.writes, takes_params="params" in parameters), device
    )

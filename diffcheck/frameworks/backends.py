"""Which backends exist, whether they can run here, and each one's own version of an op."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import os
import shutil
from functools import partial
from typing import TYPE_CHECKING, Any

from diffcheck.errors import UsageError, require_known

from .paths import PATHS, chosen_path

if TYPE_CHECKING:
    from diffcheck.ops.declaration import Binding, Op
    from diffcheck.optim.declaration import Optimizer

    from .step_subject import StepSubject
    from .subject import Callee, Subject

DEVICES = ("cpu", "cuda")
# backend: the module that holds its subject, the class, the packages that it needs, and the extra that brings them
_BACKENDS = {
    "numpy": ("native_subject", "NumpySubject", ("numpy",), ""),
    "cupy": ("native_subject", "CupySubject", ("cupy",), "cuda12"),
    "torch": ("torch_subject", "TorchSubject", ("torch",), "torch"),
    "jax": ("jax_subject", "JaxSubject", ("jax", "optax"), "jax"),
}
_STEP_SUBJECTS = {
    "numpy": ("step_subject", "NumpySteps"),
    "cupy": ("step_subject", "CupySteps"),
    "torch": ("torch_steps", "TorchSteps"),
    "jax": ("optax_steps", "OptaxSteps"),
}
BACKENDS = tuple(_BACKENDS)
BINDING_MODULES = {"torch": "torch", "F": "torch.nn.functional", "jax": "jax", "jnp": "jax.numpy", "optax": "optax"}


def is_installed(backend: str) -> bool:
    return all(importlib.util.find_spec(package) is not None for package in _BACKENDS[backend][2])


def _module(backend: str) -> Any:
    # Many workers share a card, and jax would reserve most of it for each.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return importlib.import_module(f"{__package__}.{_BACKENDS[backend][0]}")


def why_unavailable(backend: str, device: str, path: str | None = None) -> str | None:
    _, _, packages, extra = _BACKENDS[backend]
    if not is_installed(backend):
        wanted = "cupy-cuda12x (or cupy-cuda13x for CUDA 13)" if backend == "cupy" else " ".join(packages)
        return f'{backend} is not installed. Run: pip install {wanted}, or in the checkout: pip install ".[{extra}]"'
    if backend == ("cupy" if device == "cpu" else "numpy"):
        return f"{backend} doesn't run on {device}. Choose the other device, or the other of numpy and cupy."
    if device == "cuda" and not _module(backend).has_gpu():
        return f"{backend} sees no CUDA GPU. Check the driver and that {backend} is a CUDA build, or use device cpu."
    if device not in PATHS[backend][chosen_path(backend, path)].devices:
        return f"The path {path} doesn't exist on {device}. Choose another path, or the other device."
    if path == "compile" and device == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "c++"), "cl"))):
        return "torch.compile needs a C++ compiler. Install one, such as g++, or name it in CXX."
    return None


def require_available(backend: str, device: str, path: str | None = None) -> None:
    require_known("device", device, DEVICES)
    if reason := why_unavailable(require_known("backend", backend, BACKENDS), device, path):
        raise UsageError(reason)
    if path == "compile":
        from .torch_compiler import require_working_compiler

        require_working_compiler(device)


def native_backend(device: str) -> str:
    return "numpy" if device == "cpu" else "cupy"


def installed_backends(device: str) -> list[str]:
    return [backend for backend in (native_backend(device), "torch", "jax") if is_installed(backend)]


def version(backend: str) -> str:
    return str(importlib.import_module(backend).__version__)


def make_subject(backend: str, callee: "Callee", device: str, path: str | None = None) -> "Subject":
    subject: Subject = getattr(_module(backend), _BACKENDS[backend][1])(callee, device, chosen_path(backend, path))
    return subject


def module_parameters(binding: "Binding") -> list[str]:
    return list(itertools.takewhile(BINDING_MODULES.__contains__, inspect.signature(binding).parameters))


def bound(binding: "Binding", backend: str) -> "Binding":
    """The binding, given the modules that it asks for."""
    _module(backend)
    return partial(binding, *(importlib.import_module(BINDING_MODULES[name]) for name in module_parameters(binding)))


def own_subject(op: "Op", backend: str, device: str = "cpu", path: str | None = None) -> "Subject | None":
    """The backend's own version of an op, if it has one."""
    from diffcheck.native.namespace import Namespace

    from .native_subject import native_kernel
    from .subject import Callee

    if backend == "numpy":
        function = native_kernel(op, Namespace())
    elif backend == "cupy":
        function = native_kernel(op, Namespace(*map(importlib.import_module, ("cupy", "cupyx.scipy.special"))))
    elif backend in op.bindings:
        function = bound(op.bindings[backend], backend)
    else:
        return None
    return make_subject(backend, Callee(function), device, path)


def make_step_subject(backend: str, callee: "Callee", device: str) -> "StepSubject":
    _module(backend)
    module, name = _STEP_SUBJECTS[backend]
    subject: StepSubject = getattr(importlib.import_module(f"{__package__}.{module}"), name)(callee, device)
    return subject


def own_step_subject(optimizer: "Optimizer", backend: str, device: str = "cpu") -> "StepSubject | None":
    """The backend's own version of an optimizer, if it has one."""
    from .subject import Callee

    if backend in ("numpy", "cupy"):
        return make_step_subject(backend, Callee(optimizer.step), device)
    if backend not in optimizer.bindings:
        return None
    factory = bound(optimizer.bindings[backend], backend)
    parameters = inspect.signature(factory).parameters
    named = tuple(name for name in optimizer.hyperparameters if name in parameters or "options" in parameters)
    callee = Callee(factory, None, named, optimizer.writes, takes_params="params" in parameters)
    return make_step_subject(backend, callee, device)

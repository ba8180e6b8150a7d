"""Which backends exist, whether they can run here, and each one's own version of an op or an optimizer."""

import importlib
import inspect
import sys
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from diffcheck.core.backend import Backend
from diffcheck.core.route import DEVICES, valid_device
from diffcheck.errors import UsageError, exit_as_error, require_known

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from diffcheck.ops.declaration import Op
    from diffcheck.optim.declaration import Optimizer

    from .steps import StepSubject
    from .subject import Subject


GROUP = "diffcheck.backends"  # of entry points


@cache
def backends() -> dict[str, Backend]:
    """The built-in ones, and the plug-ins that have been loaded."""
    # By name: the backends build on all else, so nothing else may import them.
    return {each.name: each for each in importlib.import_module("diffcheck.backends").BUILT_IN}


def register(backend: Backend) -> None:
    backends()[backend.name] = backend


@cache
def _entry_points() -> dict[str, "EntryPoint"]:
    from importlib.metadata import EntryPoint, entry_points  # it is slow to import, and most runs need no plug-in

    bundled = importlib.import_module("diffcheck.backends").BUNDLED
    found = [*(EntryPoint(name, target, GROUP) for name, target in bundled.items()), *entry_points(group=GROUP)]
    return {each.name: each for each in found}


def plugin_names() -> list[str]:
    """Of those that are installed, loaded or not."""
    return list(_entry_points())


def _load(entry: "EntryPoint") -> None:
    """A plug-in registers itself as it is imported."""
    whose = f"{entry.value}, of the package {entry.dist.name}" if entry.dist else entry.value
    try:
        with exit_as_error():
            entry.load()
    except UsageError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == entry.name and entry.dist is None:
            raise UsageError(
                f'{entry.name} is not installed. In the checkout, run: pip install ".[{entry.name}]"'
            ) from None
        raise UsageError(
            f"The plug-in {entry.name} ({whose}) can't be loaded: {type(error).__name__}: {error}. "
            "Install what it lacks, or mend it."
        ) from error
    if entry.name not in backends():
        raise UsageError(
            f"The entry point {entry.name} ({whose}) defines no plug-in of that name. Point it to a subclass of "
            f'diffcheck.plugin.Plugin with name = "{entry.name}".'
        )


def find_backend(name: str, what: str = "backend") -> Backend:
    """A plug-in, and with it its framework, is imported only here."""
    if not isinstance(name, str) or name not in backends():
        _load(_entry_points()[require_known(what, name, backends() | _entry_points())])
    return backends()[name]


def load_plugins_in_use() -> None:
    """Those whose frameworks the user has imported. A broken one fails only who names it."""
    for name in plugin_names():
        if name in sys.modules:
            with suppress(UsageError):
                find_backend(name)


def frameworks() -> list[Backend]:
    """Those with ops and derivatives of their own."""
    return [each for each in backends().values() if each.native_on is None]


def native_backend(device: str) -> str:
    """For a device that has none, that of the CPU."""
    place = device if valid_device(device) in DEVICES else "cpu"
    return next(name for name, each in backends().items() if each.native_on == place)


def installed_backends(device: str) -> list[str]:
    """Those that run unless others are named."""
    return [name for name, x in backends().items() if not x.is_plugin and x.takes_device(device) and x.is_installed]


def path_names() -> list[str]:
    return list(dict.fromkeys(route.name for each in backends().values() for route in each.routes))


def why_unavailable(name: str, device: str, path: str | None = None) -> str | None:
    backend = find_backend(name)
    if not backend.is_installed:
        return f"{name} is not installed. Run: {backend.install or 'pip install ' + ' '.join(backend.packages)}"
    if not backend.takes_device(device):
        others = " or ".join(each.name for each in backends().values() if each.takes_device(device))
        return f"{name} doesn't run on {device}. Choose another device, or {others}."
    if device == "cuda" and not backend.has_gpu():
        return f"{name} sees no CUDA GPU. Check the driver and that {name} is a CUDA build, or use device cpu."
    if not backend.route(path).exists_on(device):
        return f"The path {path} doesn't exist on {device}. Choose another path or device."
    return backend.why_unavailable(device, backend.route(path))


def require_available(name: str, device: str, path: str | None = None) -> Backend:
    if reason := why_unavailable(name, valid_device(device), path):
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

"""All that diffcheck asks of a framework. `subject` and `dialect` are enough to check a function written in it."""

import importlib
import importlib.util
import inspect
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from diffcheck.errors import UsageError, require_known

from .route import DEVICES, EAGER, Route

if TYPE_CHECKING:
    from diffcheck.findings.deviation import Known
    from diffcheck.findings.script import Dialect
    from diffcheck.models.hooks import ModelHooks
    from diffcheck.native.processors import Processor
    from diffcheck.ops.declaration import Op, Shadow
    from diffcheck.optim.declaration import Optimizer
    from diffcheck.running.arrays import Arrays
    from diffcheck.running.steps import StepSubject
    from diffcheck.running.subject import Callee, Subject
    from diffcheck.tracing.hooks import Hooks


class Described(NamedTuple):
    """What to call for a user's callable, and how."""

    function: Callable[..., Any]
    signature: inspect.Signature | None
    takes_keywords: bool = True


class Backend(ABC):
    """Making one must not import its framework: only the methods that run something may."""

    name: ClassVar[str]
    packages: ClassVar[Sequence[str]]  # that it imports; the first has the version
    install: ClassVar[str] = ""  # the command that brings them
    routes: ClassVar[Sequence[Route]] = (EAGER,)  # the usual one first
    modules: ClassVar[Mapping[str, str]] = {}  # what a binding's leading parameters receive, by their names
    native_on: ClassVar[str | None] = None  # the device on which it runs diffcheck's own implementations
    array_type: ClassVar[str] = ""  # in the first package, if the tracer has hooks for it
    optimizers_of: ClassVar[str] = ""  # the library, if it can step a user's optimizer
    factories_take_params: ClassVar[bool] = True  # whether every optimizer is built from its parameters
    has_shadow: ClassVar[bool] = False
    has_gradients: ClassVar[bool] = True
    is_plugin: ClassVar[bool] = False  # a plug-in takes part in a run only if it is named

    @abstractmethod
    def subject(self, callee: "Callee", device: str, route: Route) -> "Subject":
        """What runs cases on a function."""

    @abstractmethod
    def dialect(self) -> "Dialect":
        """The framework's part of a repro script."""

    def shadow(self, callee: "Callee", notes: list[str]) -> "Shadow":
        """A user's reference, run in float64 with simulated rounding. What it can't see into goes in `notes`."""
        raise UsageError(f"A reference can't be written in {self.name}. Write it in another framework.")

    def arrays(self) -> "Arrays | None":
        """What it takes to check a function from an example call."""
        return None

    def step_subject(self, callee: "Callee", device: str) -> "StepSubject":
        """What runs trajectories on an optimizer."""
        raise UsageError(f"{self.name} has no optimizers. Choose another backend.")

    def differentiated(self, function: Callable[..., Any], device: str) -> Callable[..., Any]:
        """For the soak. `function(xp, params, *arrays)` gives a loss and a dict; this gives the dict and gradients."""
        raise UsageError(f"{self.name} can't train the soak's model. Choose another backend.")

    def processor(self) -> "Processor":
        """For a native backend: where diffcheck's own implementations run."""
        raise NotImplementedError

    def deviations(self) -> Sequence["Known"]:
        return ()

    def tracing(self) -> "Hooks | None":
        return None

    def models(self) -> "ModelHooks | None":
        return None

    def described(self, fn: Any) -> Described | None:
        """For one of the framework's own kinds of callable, such as a module."""
        return None

    def binding(self, declared: "Op | Optimizer") -> Callable[..., Any] | None:
        return declared.bindings.get(self.name)

    def implements(self, declared: "Op | Optimizer", route: Route = EAGER) -> bool:
        return self.native_on is not None or self.binding(declared) is not None

    def own_function(self, declared: "Op | Optimizer") -> Callable[..., Any] | None:
        """The binding, given the modules that it asks for."""
        if (binding := self.binding(declared)) is None:
            return None
        return partial(binding, *map(importlib.import_module, self.modules_of(binding).values()))

    def modules_of(self, binding: Callable[..., Any]) -> dict[str, str]:
        leading = itertools.takewhile(self.modules.__contains__, inspect.signature(binding).parameters)
        return {name: self.modules[name] for name in leading}

    def route(self, path: str | None = None) -> Route:
        named = {each.name: each for each in self.routes}
        return self.routes[0] if path is None else named[require_known(f"path of {self.name}", path, named)]

    def owns(self, array: Any) -> bool:
        return isinstance(array, getattr(sys.modules.get(self.packages[0]), self.array_type, ()))

    def left_out(self, chosen: Iterable["Op | Optimizer"]) -> list[str]:
        """What a run of these doesn't check, where the manual can't say so."""
        return []

    def takes_device(self, device: str) -> bool:
        return device == self.native_on if self.native_on else device in DEVICES

    def has_gpu(self) -> bool:
        return False

    def why_unavailable(self, device: str, route: Route) -> str | None:
        """What this machine lacks, besides the packages and the device."""
        return None

    def require_working(self, device: str, route: Route) -> None:  # noqa: B027
        """A slower test than that, before a check begins."""

    def after_fork(self) -> None:  # noqa: B027
        """Called in the process that isolates a subject, of whichever backend."""

    def clear_caches(self) -> None:  # noqa: B027
        """Called now and then in a long run."""

    @property
    def is_installed(self) -> bool:
        return all(importlib.util.find_spec(package) is not None for package in self.packages)

    @property
    def is_loaded(self) -> bool:
        return sys.modules.get(self.packages[0]) is not None

    @property
    def version(self) -> str:
        return str(importlib.import_module(self.packages[0]).__version__)

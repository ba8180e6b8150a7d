"""The backend that stands for a plug-in."""

import importlib
import importlib.metadata
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from diffcheck.core.backend import Backend
from diffcheck.core.case import Case, Outcome, Unsupported
from diffcheck.core.route import Route
from diffcheck.core.slot import Slot
from diffcheck.ops.declaration import Op
from diffcheck.optim.declaration import Optimizer
from diffcheck.oracle.judge import attempt, summary
from diffcheck.running.isolation import UNASKED_TIMEOUT
from diffcheck.running.subject import Callee, Subject
from diffcheck.strategies.domain import Axis, option_value
from diffcheck.strategies.formats import FORMATS

from .arrays import PluggedArrays
from .dialect import PluggedDialect
from .guard import Guarded
from .standard import standard_bindings
from .subject import PluggedSteps, PluggedSubject, broken
from .validation import require_valid, unnamed_options

if TYPE_CHECKING:
    from diffcheck.plugin import Plugin

_OWN_TIMEOUT = 60.0  # seconds, after which a framework's own op hangs


def _at_defaults(binding: Callable[..., Any], op: Op, unnamed: Iterable[str], /, *arrays: Any, **options: Any) -> Any:
    for name in unnamed:
        option: Any = op.domain.options[name]
        if isinstance(option, Axis):
            defaults = [-1, len(arrays[0].shape) - 1]
        else:
            defaults = [option_value(option[0], fmt) for fmt in FORMATS.values()]
        if options.pop(name) not in defaults:
            raise Unsupported(f"the binding has no option {name}")
    return binding(*arrays, **options)


def _by_the_standard(binding: Callable[..., Any], namespace: Any, /, *arrays: Any, **options: Any) -> Any:
    try:
        return binding(namespace, *arrays, **options)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise Unsupported(
            f"it doesn't take the arguments of the array API standard, so bind it in `ops` ({summary(error)})"
        ) from error


class PluggedBackend(Backend):
    is_plugin = True

    def __init__(self, plugin: "type[Plugin]", base: "type[Plugin]") -> None:
        self.plugin, self._has_worked = plugin, False
        given = [name for name, x in vars(base).items() if callable(x) and getattr(plugin, name) is not x.__func__]
        require_valid(plugin, given)
        self._given, package = given, getattr(plugin, "package", plugin.name)
        vars(self).update(name=plugin.name, packages=(package,), has_gradients="vjp" in given)
        vars(self).update(optimizers_of=plugin.name if "step" in given else "")
        self._standard = {name: x for name, x in standard_bindings(plugin.namespace).items() if name not in plugin.ops}

    def subject(self, callee: Callee, device: str, route: Route) -> Subject:
        inner = PluggedSubject(callee, device, route, plugin=self.plugin, has_vjp=self.has_gradients)
        return Guarded.around(inner, UNASKED_TIMEOUT if inner.is_users else _OWN_TIMEOUT)

    def step_subject(self, callee: Callee, device: str) -> PluggedSteps:
        return PluggedSteps(callee, device, plugin=self.plugin)

    def dialect(self) -> PluggedDialect:
        return PluggedDialect(self.plugin, self._given)

    def arrays(self) -> PluggedArrays:
        return PluggedArrays(self.plugin)

    def takes_device(self, device: str) -> bool:
        return device == "cpu"

    def binding(self, declared: Op | Optimizer) -> Callable[..., Any] | None:
        if isinstance(declared, Optimizer):
            return self.plugin.optimizers.get(declared.name)
        return self.plugin.ops.get(declared.name) or self._standard.get(declared.name)

    def modules_of(self, binding: Callable[..., Any]) -> dict[str, str]:
        return {"xp": self.plugin.namespace.__name__} if binding in self._standard.values() else {}

    def own_function(self, declared: Op | Optimizer) -> Callable[..., Any] | None:
        if (binding := self.binding(declared)) is None or isinstance(declared, Optimizer):
            return binding
        if self.modules_of(binding):
            return partial(_by_the_standard, binding, self.plugin.namespace)
        return partial(_at_defaults, binding, declared, unnamed_options(binding, declared))

    def left_out(self, chosen: Iterable[Op | Optimizer]) -> list[str]:
        unbound, fixed = [], []
        for each in chosen:
            if (binding := self.binding(each)) is None:
                unbound.append(each.name)
            elif isinstance(each, Op) and (names := unnamed_options(binding, each)):
                fixed.append(f"{each.name}({', '.join(names)})")
            elif isinstance(each, Optimizer):
                named = inspect.signature(binding).parameters
                names = [name for name in each.hyperparameters if name not in named and "options" not in named]
                fixed += [f"{each.name}({', '.join(names)})"] if names else []
        lines = [f"{self.name} has no binding for {', '.join(unbound)}."] if unbound else []
        lines += [f"On {self.name}, these options kept their defaults: {', '.join(fixed)}."] if fixed else []
        return lines + ([] if self.has_gradients else [f"{self.name} has no vjp, so no gradient was checked."])

    def require_working(self, device: str, route: Route) -> None:
        """Or a wrong `vjp` would be reported as a fault of every op."""
        if self._has_worked:
            return
        x, upstream = np.array([1, 2], np.float32), np.array([3, 5], np.float32)
        case = Case.of("add", "float32", {"x": x}, {}).with_upstream([upstream])
        with self.subject(Callee(lambda x: x + x), device, route) as subject:
            outcome = attempt(subject, case)
        if not isinstance(outcome, Outcome):
            raise broken(self.plugin, f"x + x, with its gradient, raises {summary(outcome)}")
        gradient = outcome.results[Slot.gradient("x")]
        if self.has_gradients and (gradient is None or not np.array_equal(gradient, 2 * upstream)):
            raise broken(self.plugin, f"for x + x and the upstream gradient [3, 5], vjp gives {gradient}, not [6, 10]")
        self._has_worked = True

    @property
    def version(self) -> str:
        package = self.packages[0]
        if stated := getattr(importlib.import_module(package), "__version__", None):
            return str(stated)
        found = importlib.metadata.packages_distributions().get(package)
        return importlib.metadata.version(found[0]) if found else "of unknown version"

"""Finds what is wrong with a plug-in when it is defined, and not once it has a finding to write."""

import importlib.util
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from diffcheck.errors import UsageError, require_known
from diffcheck.ops import CATALOGUE, Op
from diffcheck.optim import OPTIMIZERS, Optimizer
from diffcheck.running.registry import backends
from diffcheck.strategies.domain import FromShape, SizeOf

from .source import copied

if TYPE_CHECKING:
    from diffcheck.plugin import Plugin

_PARAMETERS = {
    "from_numpy": ["values"],
    "to_numpy": ["x"],
    "vjp": ["function", "inputs", "upstream"],
    "parameter": ["x"],
    "step": ["optimizer", "params", "gradients"],
    "after_fork": [],
}


def unnamed_options(binding: Callable[..., Any], op: Op) -> list[str]:
    parameters = inspect.signature(binding).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [] if takes_all else [name for name in op.domain.options if name not in parameters]


def _require_call(function: Any, arrays: Collection[str], options: Collection[str], remedy: str) -> None:
    try:
        inspect.signature(function).bind(*arrays, **dict.fromkeys(options))
    except TypeError as error:
        raise UsageError(f"{error}. {remedy}") from None


def _require_copyable(plugin: "type[Plugin]", function: Any) -> None:
    packages = {each.__module__.partition(".")[0] for each in plugin.__mro__}
    is_own = inspect.isfunction(function) and function.__globals__["__name__"].partition(".")[0] in packages
    if not is_own or hasattr(function, "__wrapped__"):
        raise UsageError("a repro can't copy it. Call it from a lambda, or from a plain static function of your own")
    copied(function, "subject")


def _require_op(binding: Callable[..., Any], op: Op) -> None:
    unnamed, inputs = unnamed_options(binding, op), [each.name for each in op.domain.inputs]
    remedy = f"It takes {', '.join(inputs)} by position, and may name {', '.join(op.domain.options) or 'no option'}"
    _require_call(binding, inputs, [name for name in op.domain.options if name not in unnamed], remedy)
    if needed := [name for name in unnamed if isinstance(op.domain.options[name], SizeOf | FromShape)]:
        raise UsageError(f"{needed[0]} has no default. Name it as a parameter")


def _require_optimizer(binding: Callable[..., Any], optimizer: Optimizer) -> None:
    parameters = inspect.signature(binding).parameters
    remedy = f"It takes params, and may name {', '.join(optimizer.hyperparameters)}"
    if next(iter(parameters), None) != "params":
        raise UsageError(f"its first parameter is not params. {remedy}")
    _require_call(binding, ["params"], [name for name in optimizer.hyperparameters if name in parameters], remedy)


def _require_attributes(plugin: "type[Plugin]", given: Collection[str]) -> None:
    name, types = plugin.name, getattr(plugin, "array_type", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UsageError(f"its name is {name!r}. Use small letters, digits and _")
    if name == "native" or (name in backends() and not backends()[name].is_plugin):
        raise UsageError(f"{name} is a built-in backend. Choose another name")
    if not str(package := getattr(plugin, "package", name)).isidentifier() or not importlib.util.find_spec(package):
        raise UsageError(f'there is no package {package}. Name the framework\'s, as in package = "mlx"')
    if not all(isinstance(each, type) for each in (types if isinstance(types, tuple) else [types])):
        raise UsageError("array_type is no class. Set it to the class of the framework's arrays")
    if plugin.namespace is not None and not inspect.ismodule(plugin.namespace):
        raise UsageError("namespace is no module. Set it to the module with the array API's functions, or leave it out")
    if not isinstance(plugin.refusals, tuple | list) or not all(isinstance(x, str) and x for x in plugin.refusals):
        raise UsageError("refusals is no tuple of texts. Write a single one as ('text',)")
    if not isinstance(plugin.ops, Mapping) or not isinstance(plugin.optimizers, Mapping):
        raise UsageError("ops or optimizers is no dict. Give one from names to functions")
    for needed in ("from_numpy", "to_numpy", *(["step"] if plugin.optimizers else [])):
        if needed not in given:
            raise UsageError(f"it has no {needed}. Define {needed}({', '.join(_PARAMETERS[needed])})")


def require_valid(plugin: "type[Plugin]", given: Collection[str]) -> None:
    """`given` are the functions that it defines."""

    @contextmanager
    def blaming(part: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            where = f"{plugin.__module__}.{plugin.__name__}{part}"
            raise UsageError(f"{where} is no valid plug-in: {str(error).rstrip('.')}.") from None

    with blaming(""):
        _require_attributes(plugin, given)
    for name in given:
        with blaming(f", in {name},"):
            remedy = f"Write it as a @staticmethod, without self: {name}({', '.join(_PARAMETERS[name])})"
            _require_call(getattr(plugin, name), _PARAMETERS[name], (), remedy)
            _require_copyable(plugin, getattr(plugin, name))
    for name, binding in plugin.ops.items():
        with blaming(f", in ops[{name!r}],"):
            op = CATALOGUE[require_known("op", name, CATALOGUE)]
            if binding is not None:
                _require_copyable(plugin, binding)
                _require_op(binding, op)
    for name, factory in plugin.optimizers.items():
        with blaming(f", in optimizers[{name!r}],"):
            _require_copyable(plugin, factory)
            _require_optimizer(factory, OPTIMIZERS[require_known("optimizer", name, OPTIMIZERS)])

"""Fits a user's optimizer factory: the parameters first, and by keyword the hyperparameters that it names."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from diffcheck.errors import UsageError, require_known
from diffcheck.optim.hyperparameters import RATES
from diffcheck.running.registry import find_backend, frameworks, load_plugins_in_use, plugin_names
from diffcheck.running.subject import Callee

from .libraries import backends_seen_by
from .signature import origin_of

_USUAL_NAMES = {"learning_rate": "lr", "epsilon": "eps", "wd": "weight_decay"}
_USUAL_NAMES |= dict.fromkeys(("b1", "b2", "beta1", "beta2"), "betas")


@dataclass(frozen=True)
class Factory:
    callee: Callee
    bound: Mapping[str, Any]  # the hyperparameters that a functools.partial has fixed
    defaults: Mapping[str, Any]  # those that it names with a default, bound or not


def parameters_of(factory: Any) -> Mapping[str, inspect.Parameter]:
    if not callable(factory):
        raise UsageError(
            f"The factory is a {type(factory).__name__}, which can't be called. Give a function that builds the "
            "optimizer, such as lambda params, lr: MyAdam(params, lr), or for optax lambda lr: my_adam(lr)."
        )
    kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {name: each for name, each in inspect.signature(factory).parameters.items() if each.kind not in kinds}


def takes_any_keyword(factory: Any) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(factory).parameters.values())


def is_factory(given: Any) -> bool:
    """As far as its first parameter tells an optimizer's factory from an op."""
    try:
        return callable(given) and next(iter(parameters_of(given)), None) in ("params", "parameters", *RATES)
    except ValueError:  # a built-in
        return False


def _takes_params(factory: Any, hyperparameters: Any) -> bool:
    first = next(iter(parameters_of(factory)), None)
    return first is not None and first not in hyperparameters and first not in _USUAL_NAMES


def frameworks_of(factory: Any, framework: str | None, hyperparameters: Any) -> list[str]:
    """The frameworks that the factory may be written for, the likeliest first."""
    load_plugins_in_use()
    if framework in plugin_names():
        find_backend(framework)
    stepping = [each for each in frameworks() if each.optimizers_of]
    if framework is not None:
        by_library = {each.optimizers_of: each.name for each in stepping}
        return [require_known("framework", by_library.get(framework, framework), by_library.values())]
    if not _takes_params(factory, hyperparameters):
        return [each.name for each in stepping if not each.factories_take_params]
    if seen := [each for each in backends_seen_by(factory)[:1] if each.is_plugin and each in stepping]:
        return [seen[0].name]
    likely = [each for each in stepping if each.is_loaded] or [each for each in stepping if each.is_installed]
    return [each.name for each in likely or stepping[:1]]


def fit_factory(
    factory: Any, framework: str, title: str, hyperparameters: Any, stated: Collection[str] = ()
) -> Factory:
    """Those `stated` are also passed to a factory that takes any keyword."""
    needs_params = find_backend(framework).factories_take_params
    parameters, takes_params = parameters_of(factory), needs_params or _takes_params(factory, hyperparameters)
    named = tuple(
        name for name in hyperparameters if name in parameters or (name in stated and takes_any_keyword(factory))
    )
    signature = inspect.signature(factory)
    try:
        signature.bind(*([None] if takes_params else []), **dict.fromkeys(named))
    except TypeError as error:
        renames = "".join(
            f" Take {each} as {new}." for each in parameters if (new := _USUAL_NAMES.get(each)) in hyperparameters
        )
        first = "takes the parameters first, and " if needs_params else ""
        raise UsageError(
            f"The factory {origin_of(factory)}({', '.join(parameters)}) doesn't fit {title}: {error}. A {framework} "
            f"factory {first}may name {', '.join(hyperparameters) or 'the hyperparameters given'}.{renames} "
            "Give any other a default, or beside your own reference state it: limits=Limits(options={...})."
        ) from None
    defaults = {name: x.default for name, x in parameters.items() if name in named and x.default is not x.empty}
    bound = {name: defaults[name] for name in defaults if isinstance(factory, partial) and name in factory.keywords}
    return Factory(Callee(factory, origin_of(factory), named, takes_params=takes_params), bound, defaults)

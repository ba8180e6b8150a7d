"""Makes a user's plain optimizer the reference of their other one: which hyperparameters and ranks are drawn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np

from diffcheck.errors import Refused, UsageError, require_known
from diffcheck.ops.declaration import CATALOGUE
from diffcheck.optim import OPTIMIZERS
from diffcheck.optim.hyperparameters import conflict
from diffcheck.optim.own import USUAL_VALUES, OwnOptimizer, values_for
from diffcheck.optim.trajectory import COURSE, Track, Trajectory
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.steps import Model, Steps, started_from
from diffcheck.running.registry import require_available
from diffcheck.running.steps import StepSubject
from diffcheck.strategies.formats import FORMATS

from .factory import fit_factory, frameworks_of, parameters_of, takes_any_keyword
from .signature import origin_of


class Reference(NamedTuple):
    optimizer: OwnOptimizer
    subject: StepSubject  # the same, as its author runs it
    notes: list[str]
    undrawn: list[str]  # its numbers that are left at their defaults


def _plain(name: str, value: Any) -> Any:
    """As a fixture stores it."""
    if isinstance(value, list | tuple) and not any(isinstance(each, list | tuple) for each in value):
        return tuple(_plain(name, each) for each in value)
    if value is None or type(value) in (bool, int, str) or (isinstance(value, float) and math.isfinite(value)):
        return float(value) if isinstance(value, float) else value
    raise UsageError(
        f"{name}={value!r} can't be stored with a finding. Give a number, a switch, a word or a tuple of those, or "
        "build it into both factories."
    )


def _is_numeric(value: Any) -> bool:
    numbers = value if isinstance(value, list | tuple) else [value]
    return bool(numbers) and all(type(each) in (int, float) and math.isfinite(each) for each in numbers)


def _shared_values(name: str, factories: Sequence[Any]) -> list[Any]:
    """For a parameter of both. None are passed where each had better keep its own, as for `fused` or `foreach`."""
    bound = [each.keywords[name] for each in factories if isinstance(each, partial) and name in each.keywords]
    defaults = (parameters_of(each)[name].default for each in factories)
    given = [each for each in (*bound, *defaults, *USUAL_VALUES.get(name, ())) if each is not Parameter.empty]
    is_passed = given and len(bound) < 2 and (_is_numeric(given[0]) or (name in USUAL_VALUES and given[0] in (0, 1)))
    if not is_passed or name in COURSE:
        return []
    return [_plain(name, given[0])] if bound else values_for(name, _plain(name, given[0]))


def _hyperparameters(factory: Any, like: Any, stated: Mapping[str, Any]) -> dict[str, list[Any]]:
    theirs, ours = parameters_of(like), parameters_of(factory)
    choices = {name: values for name in theirs if name in ours and (values := _shared_values(name, (like, factory)))}
    for name, given in stated.items():
        if not any(map(takes_any_keyword, (like, factory))):
            require_known("hyperparameter", name, {**theirs, **ours})
        if name in COURSE:
            raise UsageError(f"A hyperparameter can't be called {name}. Give it another name in both factories.")
        is_tuple = isinstance(choices.get(name, [0])[0], tuple) and _is_numeric(given)  # such as betas=[0.9, 0.99]
        is_one = not isinstance(given, list) or not given or is_tuple
        choices[name] = [_plain(name, each) for each in ([given] if is_one else given)]
    if reason := conflict({name: values[0] for name, values in choices.items()}):
        raise UsageError(f"These hyperparameters don't go together: {reason}.")
    return choices


def _refusal(optimizer: OwnOptimizer, dtype: str, rank: int) -> str:
    """Why it takes no two steps on a parameter of this rank, if it doesn't."""
    rng, fmt, shape = np.random.default_rng(0), FORMATS[dtype], (4, 3, 2, 2)[:rank]
    before, gradients = (fmt.round(rng.standard_normal((2, *shape))) for _ in range(2))
    run = Trajectory(optimizer.name, dtype, (Track(before[0, ...], gradients, np.zeros(2, bool)),), optimizer.defaults)
    try:
        evaluate(Steps(Model(optimizer), run, with_updates=False), started_from(run, [before]))
    except Refused as error:
        return str(error)
    return ""


def own_reference(factory: Any, like: Any, stated: Mapping[str, Any], dtype: str, device: str) -> Reference:
    """`stated` are the values of hyperparameters that the user's limits give."""
    if not callable(like):
        raise UsageError(
            f"like is a {type(like).__name__}. Give the name of an optimizer (see `diffcheck list`), or a factory that "
            "builds your reference, such as lambda params, lr: PlainAdam(params, lr)."
        )
    origin, choices, refusals = origin_of(like), _hyperparameters(factory, like, stated), []
    title = (
        f"your {origin}" if origin in OPTIMIZERS or origin in CATALOGUE else origin
    )  # a fixture must tell them apart
    for framework in frameworks_of(like, None, {**USUAL_VALUES, **choices}):
        backend, notes = require_available(framework, "cpu"), list[str]()
        callee = fit_factory(like, framework, origin_of(factory), choices, stated).callee
        subject = backend.step_subject(callee, device if device == "cpu" or backend.has_gpu() else "cpu")
        optimizer = OwnOptimizer(title, hyperparameters=choices, state={}, bindings={}, shadow=subject.shadow(notes))
        by_rank = {rank: _refusal(optimizer, dtype, rank) for rank in set(optimizer.ranks)}
        if not (by_rank[1] and by_rank[2]):
            ranks = tuple(rank for rank in optimizer.ranks if not by_rank[rank])
            defaults = {name: each.default for name, each in parameters_of(like).items() if name not in choices}
            undrawn = [f"{name}={value!r}" for name, value in defaults.items() if _is_numeric(value)]
            return Reference(replace(optimizer, ranks=ranks), subject, notes, undrawn)
        refusals.append(by_rank[2])
    raise UsageError(
        f"{origin} takes no step on a vector or a matrix of {dtype}: {refusals[0].rstrip('.')}. A reference must be a "
        "torch optimizer, or an optax transformation that runs under jit, and must work on the CPU."
    )

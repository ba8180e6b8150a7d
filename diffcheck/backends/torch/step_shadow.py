"""Runs a user's torch optimizer as the reference. A whole trajectory is one function for the shadow executor."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from diffcheck.core.case import Value
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import note_once
from diffcheck.native.scalars import simulated_scalars
from diffcheck.native.simulator import active_rounder
from diffcheck.optim.own import Shadowed, StepCase
from diffcheck.optim.storage import has_8_bit_state, in_8_bits
from diffcheck.running.steps import StepSubject
from diffcheck.running.subject import Callee
from diffcheck.strategies.formats import Array

from .dispatch import without_function_modes
from .driver import Driver
from .host import on_the_host
from .shadow import TorchShadow

_FOREACH = "_foreach_"
_COUNTING = {"add": 1, "add_": 1, "__iadd__": 1, "sub": -1}
_CLAMPS = {"maximum": "clamp_min", "minimum": "clamp_max"}  # which take numbers too, and work in place


def _unrolled(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Callable[..., Any], Any, Any]]:
    """The calls of a tensor's method that a foreach op stands for."""
    stem = name.removesuffix("_")
    method = getattr(torch.Tensor, _CLAMPS.get(stem, stem) + name[len(stem) :])
    for place in range(len(next(each for each in args if isinstance(each, list | tuple)))):
        own = [each[place] if isinstance(each, list | tuple) else each for each in args]
        if stem in ("addcmul", "addcdiv") and len(own) > 3:
            yield method, own[:3], {"value": own[3][place] if isinstance(own[3], torch.Tensor) else own[3]}
        elif stem == "norm":
            yield torch.linalg.vector_norm, own, kwargs
        else:
            yield method if isinstance(own[0], torch.Tensor) else getattr(torch, stem), own, kwargs


def _count(value: Any) -> float | None:
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 and value.is_floating_point() else None
    return value if isinstance(value, int | float) and float(value).is_integer() else None


class _AsOptimizersDo(TorchFunctionMode):
    """A foreach op would hide its rounding from the shadow. And a step count is often a float, but is exact."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.startswith(_FOREACH) and args:
            calls = _unrolled(name.removeprefix(_FOREACH), args, kwargs)
            return [self.__torch_function__(method, types, *given) for method, *given in calls]
        adds_one = name in _COUNTING and len(args) == 2 and kwargs.get("alpha", 1) == 1 and _count(args[1]) == 1
        if adds_one and (count := _count(args[0])) is not None:
            return func(*args, **kwargs).fill_(count + _COUNTING[name])
        return func(*args, **kwargs)


def _wide(tensor: torch.Tensor) -> Array:
    with without_function_modes():  # or the shadow would take it that the reference itself has left torch
        return tensor.detach().double().numpy().copy()


def _quantise_state(optimizer: Any) -> None:
    for param, state in getattr(optimizer, "state", {}).items():
        for each in (x for x in state.values() if isinstance(x, torch.Tensor) and x.is_floating_point() and x.ndim):
            each.copy_(torch.from_numpy(in_8_bits(_wide(each), [_wide(param)])))


def _rounding(value: Any, roundoff: float) -> Any:
    """A hyperparameter whose arithmetic is simulated. A whole number may be a count."""
    is_whole = isinstance(value, float) and value.is_integer()
    return value if is_whole else simulated_scalars(value, active_rounder(), roundoff)


class TorchStepShadow:
    def __init__(self, subject: StepSubject, notes: list[str]) -> None:
        self._subject, self._notes = subject, notes

    def _trajectory(self, shadowed: Shadowed, *arrays: torch.Tensor) -> list[torch.Tensor]:
        run, rounding = shadowed.run, partial(_rounding, roundoff=shadowed.scalars.roundoff)
        before, gradients = arrays[: len(run.tracks)], arrays[len(run.tracks) :]
        params, history = [torch.nn.Parameter(each[0].clone()) for each in before], []
        with on_the_host(arrays), _AsOptimizersDo(), torch.compiler.set_stance("force_eager"):
            given = {name: rounding(value) for name, value in run.hyperparameters.items()}
            driver = Driver(self._subject, replace(run, hyperparameters=given), params)
            for group in getattr(driver.optimizer, "param_groups", ()):  # it has those that the factory built in
                group.update({name: rounding(value) for name, value in group.items() if type(value) in (float, tuple)})
            for step in range(run.steps):
                if run.halve_lr_before == step + 1:
                    driver.halve_lr()
                for param, track, old, new in zip(params, run.tracks, before, gradients, strict=True):
                    if step:
                        param.detach().copy_(old[step])
                    param.grad = None if track.missing[step] else new[step]
                driver.step()
                if has_8_bit_state():
                    with torch.no_grad():
                        _quantise_state(driver.optimizer)
                history.append([param.detach().clone() for param in params])
        return [torch.stack(each) for each in zip(*history, strict=True)]

    def __call__(self, shadowed: Shadowed) -> tuple[list[Array], list[Array]]:
        run, arrays, notes = shadowed.run, [*shadowed.params, *shadowed.gradients], list[str]()
        values = {Slot(Role.INPUT, "array", number): Value(x, run.format) for number, x in enumerate(arrays)}
        case = StepCase(run.optimizer, run.dtype, values, {})
        shadow = TorchShadow(Callee(partial(self._trajectory, shadowed)), notes)
        after = list(map(np.asarray, shadow(case, case.inputs)[0]))
        for note in notes[1:]:  # the first is of forward and backward passes
            note_once(self._notes, note)
        return after, [new - old for new, old in zip(after, shadowed.params, strict=True)]

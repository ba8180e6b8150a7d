"""Builds a torch optimizer from a factory, and drives it through its public interface."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from diffcheck.core.case import Unsupported
from diffcheck.errors import UsageError
from diffcheck.optim.trajectory import Trajectory
from diffcheck.running.steps import StepSubject

_OF_A_GROUP = ("lr", "weight_decay")


class Driver:
    """A factory returns the optimizer, or a tuple of it and its schedulers, which are stepped after it."""

    def __init__(self, subject: StepSubject, run: Trajectory, params: Sequence[torch.Tensor]) -> None:
        self._subject, self._run, self._params = subject, run, params
        self._parts = self._construct()

    @property
    def optimizer(self) -> Any:
        return self._parts[0]

    def _build(self, params: Sequence[Any], **instead: Any) -> list[Any]:
        built = self._subject.construct(self._run, list(params), **instead)
        parts = list(built) if isinstance(built, tuple) and built and not hasattr(built, "init") else [built]
        for part in (each for each in parts if not callable(getattr(each, "step", None))):
            raise UsageError(
                f"The factory returned a {type(part).__name__}, which has no step(). Return a torch optimizer, "
                'or pass framework="jax" for an optax one.'
            )
        return parts

    def _construct(self) -> list[Any]:
        parts = self._build(self._params)
        return self._in_groups(parts[0]) if self._run.grouped else parts

    def _in_groups(self, plain: Any) -> list[Any]:
        """The groups get the real values and the factory others, so that a step that reads the defaults is wrong."""
        if not isinstance(plain, torch.optim.Optimizer) or len(plain.param_groups) > 1:
            raise Unsupported("the optimizer doesn't leave its parameter groups to the caller")
        given = self._subject.keywords(self._run)
        own = {name: given[name] for name in _OF_A_GROUP if name in given and plain.defaults.get(name) == given[name]}
        groups = [{"params": [param], **own} for param in self._params]
        try:
            return self._build(groups, **{name: value * 3 for name, value in own.items()})
        except (TypeError, AttributeError) as error:
            raise Unsupported(f"the factory takes no parameter groups: {error}") from error

    def step(self) -> None:
        for part in self._parts:
            part.step()

    def restore(self) -> None:
        if not all(hasattr(part, "state_dict") for part in self._parts):
            raise Unsupported("the optimizer has no state_dict()")
        saved, self._parts = [part.state_dict() for part in self._parts], self._construct()
        with suppress(NotImplementedError):  # quantised tensors that can be saved needn't know how to clone themselves
            saved = copy.deepcopy(saved)
        for part, state in zip(self._parts, saved, strict=True):
            part.load_state_dict(state)

    def halve_lr(self) -> None:
        groups = getattr(self.optimizer, "param_groups", ())
        if len(self._parts) > 1:
            raise Unsupported("lr is changed by hand, although a scheduler sets it")
        if not groups or not all("lr" in group for group in groups):
            raise Unsupported("the optimizer has no param_groups with an lr")
        for group in groups:
            group["lr"] = group["lr"] / 2

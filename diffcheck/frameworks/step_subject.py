"""An optimizer under test, and what all backends share in stepping one."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from diffcheck.case import Case, Outcome, Unsupported
from diffcheck.native.namespace import Namespace
from diffcheck.optim.trajectory import PARAMETER, UPDATE, Trajectory
from diffcheck.strategies.formats import Array
from diffcheck.strategies.trajectories import DRAWN_STATE, MISSING, NEW_RATE, RESTORED

from .subject import Callee, Subject

Stepped = tuple[list[Array], list[Array]]  # the parameters, and the updates where the backend shows them
_PATHS = {None: {}, "plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
# How a constructor says that it doesn't take some hyperparameters or shapes.
_REFUSALS = (ValueError, NotImplementedError, AssertionError)


def factory_keywords(callee: Callee, run: Trajectory) -> dict[str, Any]:
    return callee.taken(run.hyperparameters) | _PATHS[run.path]


class Stepper(ABC):
    """One optimizer with its parameters, as a trajectory starts them."""

    def __init__(self, subject: "StepSubject", run: Trajectory) -> None:
        self._subject, self._run = subject, run
        self.side_effects: dict[str, str] = {}

    @abstractmethod
    def step(self, gradients: Sequence[Array | None]) -> Stepped: ...

    @abstractmethod
    def restore(self) -> None:
        """Saves the state, and goes on from the saved copy."""

    def halve_lr(self) -> None:
        raise Unsupported("the learning rate is fixed")


@dataclass(eq=False)
class StepSubject(Subject):
    """The callee is a factory: it takes the parameters, if it wants them, and hyperparameters by keyword."""

    stepper: ClassVar[type[Stepper]]
    events: ClassVar[tuple[str, ...]] = (DRAWN_STATE, MISSING, RESTORED, NEW_RATE)

    def start(self, run: Trajectory) -> Stepper:
        return self.stepper(self, run)

    def construct(self, run: Trajectory, *params: Any, **instead: Any) -> Any:
        try:
            return self.callee.function(*params, **factory_keywords(self.callee, run) | instead)
        except _REFUSALS as error:
            raise Unsupported(f"{type(error).__name__}: {error}".splitlines()[0]) from error

    def _run(self, case: Case, interleaved: bool) -> Outcome:
        run = Trajectory.of(case)
        stepper, history = self.start(run), []
        for step in range(run.steps):
            if run.restore_before == step + 1:
                stepper.restore()
            if run.halve_lr_before == step + 1:
                stepper.halve_lr()
            history.append(stepper.step([None if t.missing[step] else t.gradients[step, ...] for t in run.tracks]))
        for param, track in zip(history[-1][0], run.tracks, strict=True):
            if (param.dtype, param.shape) != (track.param.dtype, track.param.shape):
                raise TypeError(f"a step made a parameter {param.dtype.name} of shape {list(param.shape)}")
        results = {
            f"{slot} {number}": np.stack(arrays)
            for slot, steps in zip((PARAMETER, UPDATE), zip(*history, strict=True), strict=True)
            for number, arrays in enumerate(zip(*steps, strict=True))
        }
        return Outcome(results, stepper.side_effects)


class _NativeStepper(Stepper):
    """Our own step. Half types are widened on the way in and rounded on the way out; the state stays wide."""

    def __init__(self, subject: StepSubject, run: Trajectory) -> None:
        super().__init__(subject, run)
        self._module = importlib.import_module(subject.backend)
        self._hyperparameters = dict(run.hyperparameters)
        self._params = [track.param for track in run.tracks]
        self._states = [run.first_state({k: self._wide(v) for k, v in track.state.items()}) for track in run.tracks]

    def _wide(self, array: Array) -> Any:
        return self._module.asarray(array.astype(self._run.format.accumulator.dtype))

    def _on_host(self, array: Any) -> Array:
        return np.asarray(array if self._module is np else array.get())

    def step(self, gradients: Sequence[Array | None]) -> Stepped:
        params, fmt = [self._wide(param) for param in self._params], self._run.format
        wide = [None if gradient is None else self._wide(gradient) for gradient in gradients]
        step = self._subject.callee.function
        updates, self._states = step(Namespace(self._module), params, wide, self._states, self._hyperparameters, fmt)
        self._params = [self._on_host(p + update).astype(fmt.dtype) for p, update in zip(params, updates, strict=True)]
        return self._params, [self._on_host(update).astype(fmt.dtype) for update in updates]

    def restore(self) -> None:
        self._states = [
            {
                name: self._wide(self._on_host(value)) if hasattr(value, "shape") else value
                for name, value in each.items()
            }
            for each in self._states
        ]

    def halve_lr(self) -> None:
        self._hyperparameters["lr"] /= 2


class NumpySteps(StepSubject):
    """The callee is an optimizer's `step`."""

    backend, stepper = "numpy", _NativeStepper

    @property
    def has_layouts(self) -> bool:
        return False


class CupySteps(NumpySteps):
    backend = "cupy"

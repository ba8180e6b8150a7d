"""An optimizer under test, and what all backends share in stepping one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from diffcheck.core.case import Case, Outcome, Unsupported
from diffcheck.core.slot import Role, Slot
from diffcheck.errors import UsageError
from diffcheck.optim.own import StepShadow
from diffcheck.optim.trajectory import Trajectory
from diffcheck.strategies.formats import Array
from diffcheck.strategies.trajectories import DRAWN_STATE, MISSING, NEW_RATE, RESTORED

from .subject import Subject

Stepped = tuple[list[Array], list[Array]]  # the parameters, and the updates where the backend shows them
A_PARAMETER, A_GRADIENT = Slot(Role.CALL, "a parameter"), Slot(Role.CALL, "a gradient")  # of side effects
# How a constructor says that it doesn't take some hyperparameters or shapes.
_REFUSALS = (ValueError, NotImplementedError, AssertionError)


class Stepper(ABC):
    """One optimizer with its parameters, as a trajectory starts them."""

    def __init__(self, subject: "StepSubject", run: Trajectory) -> None:
        self._subject, self._run = subject, run
        self.side_effects: dict[Slot, str] = {}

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
    has_kernels: ClassVar[bool] = False  # whether its own optimizers have the paths that they declare

    def keywords(self, run: Trajectory) -> dict[str, Any]:
        """For the factory."""
        return self.callee.taken(run.hyperparameters)

    def start(self, run: Trajectory) -> Stepper:
        return self.stepper(self, run)

    def shadow(self, notes: list[str]) -> StepShadow:
        """The same optimizer as a reference. What can't be seen into goes in `notes`."""
        raise UsageError(f"A reference optimizer can't be written in {self.backend}. Write it in another framework.")

    def construct(self, run: Trajectory, *params: Any, **instead: Any) -> Any:
        try:
            return self.callee.function(*params, **self.keywords(run) | instead)
        except _REFUSALS as error:
            raise Unsupported(f"{type(error).__name__}: {error}".splitlines()[0]) from error

    def _run(self, case: Case, interleaved: bool) -> Outcome:
        run = Trajectory.of(case)
        stepper, history = self.start(run), []
        for step in range(run.steps):
            if run.restores_before(step + 1):
                stepper.restore()
            if run.halve_lr_before == step + 1:
                stepper.halve_lr()
            history.append(stepper.step([None if t.missing[step] else t.gradients[step, ...] for t in run.tracks]))
        for param, track in zip(history[-1][0], run.tracks, strict=True):
            if (param.dtype, param.shape) != (track.param.dtype, track.param.shape):
                raise TypeError(f"a step made a parameter {param.dtype.name} of shape {list(param.shape)}")
        results = {
            Slot(role, "", number): np.stack(arrays)
            for role, steps in zip((Role.PARAMETER, Role.UPDATE), zip(*history, strict=True), strict=True)
            for number, arrays in enumerate(zip(*steps, strict=True))
        }
        return Outcome(results, stepper.side_effects)

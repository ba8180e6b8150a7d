"""Steps our own optimizers, on NumPy or CuPy."""

from collections.abc import Sequence
from typing import Any

from diffcheck.optim.trajectory import Trajectory
from diffcheck.running.registry import find_backend
from diffcheck.running.steps import Stepped, Stepper, StepSubject
from diffcheck.strategies.formats import Array


class _NativeStepper(Stepper):
    """Our own step. Half types are widened on the way in and rounded on the way out; the state stays wide."""

    def __init__(self, subject: StepSubject, run: Trajectory) -> None:
        super().__init__(subject, run)
        self._on = find_backend(subject.backend).processor()
        self._hyperparameters = dict(run.hyperparameters)
        self._params = [track.param for track in run.tracks]
        self._states = [run.first_state({k: self._wide(v) for k, v in track.state.items()}) for track in run.tracks]

    def _wide(self, array: Array) -> Any:
        return self._on.upload(array.astype(self._run.format.accumulator.dtype))

    def step(self, gradients: Sequence[Array | None]) -> Stepped:
        params, fmt = [self._wide(param) for param in self._params], self._run.format
        wide = [None if gradient is None else self._wide(gradient) for gradient in gradients]
        step = self._subject.callee.function
        updates, self._states = step(self._on.namespace(), params, wide, self._states, self._hyperparameters, fmt)
        self._params = [
            self._on.download(p + update).astype(fmt.dtype) for p, update in zip(params, updates, strict=True)
        ]
        return self._params, [self._on.download(update).astype(fmt.dtype) for update in updates]

    def restore(self) -> None:
        self._states = [
            {
                name: self._wide(self._on.download(value)) if hasattr(value, "shape") else value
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

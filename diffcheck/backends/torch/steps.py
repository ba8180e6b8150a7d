"""Steps a torch optimizer, through its public interface."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from diffcheck.core.case import Case, Outcome
from diffcheck.optim.own import StepShadow
from diffcheck.optim.trajectory import GRADIENTS, PARAMETER, Trajectory
from diffcheck.running.steps import A_GRADIENT, A_PARAMETER, Stepped, Stepper, StepSubject
from diffcheck.running.subject import CHANGED, OUT_OF_BOUNDS
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import BROADCAST, CONTIGUOUS, GUARD, Placed, place
from diffcheck.strategies.trajectories import GROUPS

from .driver import Driver
from .modes import gpu_precision, plain_modes, survives_a_fork
from .step_shadow import TorchStepShadow
from .subject import to_numpy, to_torch

_KERNELS = {None: {}, "plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


class _Guarded:
    """A tensor in a padded buffer."""

    def __init__(self, placed: Placed, device: str) -> None:
        self.placed = placed
        # A kernel that ignores strides of 0 must not read memory that isn't ours.
        self._host = np.concatenate([placed.buffer, np.full(placed.view.size, np.nan, placed.buffer.dtype)])
        self._flat = to_torch(self._host[GUARD:], device)
        self.tensor = self._flat.as_strided(placed.shape, placed.strides, placed.offset)

    def refill(self, placed: Placed) -> None:
        self.placed = placed
        self._flat[: placed.buffer.size - GUARD] = to_torch(placed.buffer[GUARD:])

    def damage(self) -> str | None:
        """What was done to the values that it was given."""
        placed = self.placed
        if self._flat.device.type != "cpu":
            self._host[GUARD:] = to_numpy(self._flat)
        now = Placed(self._host[: placed.buffer.size].copy(), placed.shape, placed.strides, placed.offset)
        if now.buffer.tobytes() == placed.buffer.tobytes():
            return None
        now.view[...] = placed.view
        return CHANGED if now.buffer.tobytes() == placed.buffer.tobytes() else OUT_OF_BOUNDS


class _TorchStepper(Stepper):
    def __init__(self, subject: StepSubject, run: Trajectory) -> None:
        super().__init__(subject, run)
        self._guarded = [_Guarded(place(track.param, track.layout), subject.device) for track in run.tracks]
        self._params = [torch.nn.Parameter(each.tensor) for each in self._guarded]
        self._gradients: dict[int, _Guarded] = {}
        self._driver = Driver(subject, run, self._params)
        if run.steps_before:
            optimizer = self._driver.optimizer
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self._first_state()})

    def _first_state(self) -> dict[int, dict[str, torch.Tensor]]:
        def like(param: torch.Tensor, array: Array) -> torch.Tensor:
            values = to_torch(array.copy())
            return torch.empty_like(param).copy_(values) if array.shape == param.shape else values

        return {
            number: {name: like(param, array) for name, array in track.state.items()}
            | {"step": torch.tensor(float(self._run.steps_before))}
            for number, (param, track) in enumerate(zip(self._params, self._run.tracks, strict=True))
        }

    def _gradient(self, number: int, values: Array) -> torch.Tensor:
        """In the same memory at each step, as after `zero_grad(set_to_none=False)`: state must not alias it."""
        layout = self._run.tracks[number].gradient_layout
        placed = place(values, CONTIGUOUS if layout == BROADCAST and self._may_write else layout)
        if number in self._gradients and self._gradients[number].placed.strides == placed.strides:
            self._gradients[number].refill(placed)
        else:
            self._gradients[number] = _Guarded(placed, self._subject.device)
        return self._gradients[number].tensor

    @property
    def _may_write(self) -> bool:
        return GRADIENTS in self._subject.callee.in_place

    def step(self, gradients: Sequence[Array | None]) -> Stepped:
        for number, (param, values) in enumerate(zip(self._params, gradients, strict=True)):
            param.grad = None if values is None else self._gradient(number, values)
        with gpu_precision(self._subject.device, tf32=self._subject.tf32):
            self._driver.step()
        for name, tensors in ((PARAMETER, self._guarded), (GRADIENTS, self._gradients.values())):
            for damage in filter(None, (each.damage() for each in tensors)):
                if damage == OUT_OF_BOUNDS or (name == GRADIENTS and not self._may_write):
                    self.side_effects.setdefault(A_GRADIENT if name == GRADIENTS else A_PARAMETER, damage)
        return [to_numpy(param) for param in self._params], []

    def restore(self) -> None:
        self._driver.restore()

    def halve_lr(self) -> None:
        self._driver.halve_lr()


class TorchSteps(StepSubject):
    backend, stepper = "torch", _TorchStepper
    events = (*StepSubject.events, GROUPS)
    refusals = ("not implemented for", "Tensors of supported devices", "same dtype, device, and layout")
    has_kernels = True

    @property
    def survives_a_fork(self) -> bool:
        return survives_a_fork()

    def keywords(self, run: Trajectory) -> dict[str, Any]:
        return super().keywords(run) | _KERNELS[run.path]

    def shadow(self, notes: list[str]) -> StepShadow:
        return TorchStepShadow(self, notes)

    @plain_modes()
    def _run(self, case: Case, interleaved: bool) -> Outcome:
        return super()._run(case, interleaved)

"""Simplifies a failing trajectory: in steps, tensors, elements and hyperparameters, then to rounder numbers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from diffcheck.core.slot import Slot
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import GRADIENTS, PARAMETER, Trajectory, state_shapes, with_steps
from diffcheck.optim.variants import varied
from diffcheck.oracle.steps import StepMismatch
from diffcheck.search.probe import Probe
from diffcheck.search.simplify import Simplifier
from diffcheck.strategies.domain import LARGEST_SIZE
from diffcheck.strategies.formats import Array
from diffcheck.strategies.trajectories import Space

_ONE_BY_ONE = 8  # steps


def with_track(run: Trajectory, number: int, **changes: object) -> Trajectory:
    track = replace(run.tracks[number], **changes)  # type: ignore[arg-type]
    return replace(run, tracks=(*run.tracks[:number], track, *run.tracks[number + 1 :]))


def without_state(run: Trajectory) -> Trajectory:
    return replace(run, steps_before=0, tracks=tuple(replace(track, state={}) for track in run.tracks))


def _without_missing(run: Trajectory) -> Trajectory:
    return replace(run, tracks=tuple(replace(track, missing=np.zeros(run.steps, bool)) for track in run.tracks))


# What can happen in a run, each with the run in which it doesn't.
EVENTS: tuple[tuple[str, Callable[[Trajectory], Trajectory]], ...] = (
    ("with a parameter group for each tensor", lambda run: replace(run, grouped=False)),
    ("after the state is saved and restored", lambda run: replace(run, restore_before=0)),
    ("when the state is saved and restored at each step", lambda run: replace(run, restores_always=False)),
    ("after lr is changed", lambda run: replace(run, halve_lr_before=0)),
    ("when a gradient is None", _without_missing),
)


def reshaped(optimizer: Optimizer, run: Trajectory, number: int, change: Callable[[Array], Array]) -> Trajectory | None:
    """With `change` made to each of a tensor's arrays, if its state still fits."""
    track = run.tracks[number]
    state = {name: change(array) if array.ndim == track.param.ndim else array for name, array in track.state.items()}
    param, gradients = change(track.param), np.stack([change(np.asarray(each)) for each in track.gradients])
    fits = state_shapes(varied(optimizer, run.conventions), run, param.shape) == {k: v.shape for k, v in state.items()}
    return with_track(run, number, param=param, gradients=gradients, state=state) if fits else None


def window(axis: int, start: int, length: int) -> Callable[[Array], Array]:
    return lambda array: array.take(range(start, start + length), axis) if array.shape[axis] > 1 else array


class TrajectorySimplifier(Simplifier):
    def __init__(self, optimizer: Optimizer, space: Space, probe: Probe) -> None:
        super().__init__(probe)
        self._optimizer, self._space = optimizer, space

    def _round(self) -> None:
        self._fewer_steps()
        self._fewer_tensors()
        self._plainer_course()
        self._plain_layouts()
        for number in range(len(self._run.tracks)):
            self._fewer_elements(number)
        self._default_hyperparameters()
        for slot in (slot for slot in self._varied_slots if slot.name in (PARAMETER, GRADIENTS)):
            self._plainer_array(slot)
            self._rounder_elements(slot)

    def _constants(self, slot: Slot) -> Sequence[float]:
        return (0.0, 1.0) if slot.name == PARAMETER else (1.0, 0.0, 3.0)  # the first whole number whose products round

    @property
    def _run(self) -> Trajectory:
        return Trajectory.of(self.case)

    def _try(self, candidate: Trajectory | None) -> bool:
        return candidate is not None and self._accept(candidate.case)

    def _where(self) -> tuple[int, ...]:
        return self._probe.mismatch.index if isinstance(self._probe.mismatch, StepMismatch) else ()

    def _fewer_steps(self) -> None:
        passes = self._probe.mismatch.first_step - 1 if isinstance(self._probe.mismatch, StepMismatch) else 0
        if passes + 1 < self._run.steps and not self._try(with_steps(self._run, range(passes + 1))):
            passes += 1
        while self._run.steps - passes > 1:
            middle = (passes + self._run.steps) // 2
            passes = passes if self._try(with_steps(self._run, range(middle))) else middle
        for dropped in reversed(range(self._run.steps - 1) if self._run.steps <= _ONE_BY_ONE else ()):
            self._try(with_steps(self._run, [step for step in range(self._run.steps) if step != dropped]))

    def _fewer_tensors(self) -> None:
        if len(self._run.tracks) > 1 and self._where():
            self._try(replace(self._run, tracks=(self._run.tracks[self._where()[0]],)))
        for dropped in reversed(range(len(self._run.tracks))):
            if len(tracks := self._run.tracks) > 1:
                self._try(replace(self._run, tracks=tracks[:dropped] + tracks[dropped + 1 :]))

    def _plainer_course(self) -> None:
        if self._run.path != self._space.paths[0]:
            self._try(replace(self._run, path=self._space.paths[0]))
        if self._run.steps_before and not self._try(without_state(self._run)):
            any(self._try(replace(self._run, steps_before=n)) for n in (1, 10, 1000) if n < self._run.steps_before)
        for _, plainer in EVENTS:
            if (run := plainer(self._run)).case.signature != self.case.signature:
                self._try(run)

    def _default_hyperparameters(self) -> None:
        for name, (default, *_) in reversed(list(self._space.hyperparameters.items())):
            values = {**self._run.hyperparameters, name: default}
            if values != self._run.hyperparameters and not self._space.conflict(values):
                candidate = replace(self._run, hyperparameters=values)
                for number in range(len(candidate.tracks)):  # some state exists only with some hyperparameters
                    track = candidate.tracks[number]
                    names = state_shapes(varied(self._optimizer, candidate.conventions), candidate, track.param.shape)
                    candidate = with_track(
                        candidate, number, state={k: v for k, v in track.state.items() if k in names}
                    )
                self._try(candidate)

    def _reshape(self, number: int, change: Callable[[Array], Array]) -> bool:
        return self._try(reshaped(self._optimizer, self._run, number, change))

    def _keep_window(self, number: int, axis: int, length: int) -> bool:
        size, where = self._run.tracks[number].param.shape[axis], self._where()
        hints = where[2 + axis : 3 + axis] if where[:1] == (number,) else ()
        starts = dict.fromkeys(min(start, size - length) for start in (*hints, 0, size))
        return any(self._reshape(number, window(axis, start, length)) for start in starts)

    def _fewer_elements(self, number: int) -> None:
        def shape() -> tuple[int, ...]:
            return self._run.tracks[number].param.shape

        has_vectors = 1 in self._space.ranks
        if len(shape()) > 1 and has_vectors:
            self._reshape(number, lambda array: array.reshape(-1))
        for axis in range(len(shape())):
            self._shorten(shape()[axis], range(1, LARGEST_SIZE), partial(self._keep_window, number, axis))
        for axis in reversed(range(len(shape()))):
            if shape()[axis] == 1 and len(shape()) > 1 and len(shape()) - 1 in self._space.ranks:
                self._reshape(number, lambda array, axis=axis: array.squeeze(axis))  # type: ignore[misc]

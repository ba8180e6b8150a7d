"""Shrinks a failing trajectory: in steps, tensors, elements and hyperparameters, then to rounder numbers."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from diffcheck.case import Case
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Trajectory, state_shapes, with_steps
from diffcheck.optim.variants import varied
from diffcheck.oracle.steps import StepMismatch
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import CONTIGUOUS
from diffcheck.strategies.trajectories import Space

from .shrink import OutOfBudget, Probe, confirmed
from .simplify import SIZES, simpler_numbers, to_digits
from .step_triage import StepTriage
from .triage import Assessment

_BUDGET = 400
_STEPS_PER_EVALUATION = 16
_ONE_BY_ONE = 8


def cost_in_steps(case: Case) -> int:
    return 1 + Trajectory.of(case).steps // _STEPS_PER_EVALUATION


def with_track(run: Trajectory, number: int, **changes: object) -> Trajectory:
    track = replace(run.tracks[number], **changes)  # type: ignore[arg-type]
    return replace(run, tracks=(*run.tracks[:number], track, *run.tracks[number + 1 :]))


def without_state(run: Trajectory) -> Trajectory:
    return replace(run, steps_before=0, tracks=tuple(replace(track, state={}) for track in run.tracks))


def without_missing(run: Trajectory) -> Trajectory:
    return replace(run, tracks=tuple(replace(track, missing=np.zeros(run.steps, bool)) for track in run.tracks))


def reshaped(optimizer: Optimizer, run: Trajectory, number: int, change: Callable[[Array], Array]) -> Trajectory | None:
    """With `change` made to each of a tensor's arrays, if its state still fits."""
    track = run.tracks[number]
    state = {name: change(array) if array.ndim == track.param.ndim else array for name, array in track.state.items()}
    param, gradients = change(track.param), np.stack([change(np.asarray(each)) for each in track.gradients])
    fits = state_shapes(varied(optimizer, run.conventions), run, param.shape) == {k: v.shape for k, v in state.items()}
    return with_track(run, number, param=param, gradients=gradients, state=state) if fits else None


def window(axis: int, start: int, length: int) -> Callable[[Array], Array]:
    return lambda array: array.take(range(start, start + length), axis) if array.shape[axis] > 1 else array


class _Simplifier:
    def __init__(self, optimizer: Optimizer, space: Space, found: Assessment, probe: Probe) -> None:
        self._optimizer, self._space, self._probe = optimizer, space, probe
        self._run, self._mismatch = Trajectory.of(found.case), found.errors[0]

    def simplify(self) -> None:
        for _ in range(3):
            before = self._run
            self._fewer_steps()
            self._fewer_tensors()
            self._plainer_course()
            for number in range(len(self._run.tracks)):
                self._fewer_elements(number)
            self._default_hyperparameters()
            for number in range(len(self._run.tracks)):
                self._plainer_values(number)
            if self._run is before:
                return

    def _accept(self, candidate: Trajectory | None) -> bool:
        if candidate is None or (mismatch := self._probe.fails(candidate.case)) is None:
            return False
        self._run, self._mismatch = candidate, mismatch
        return True

    def _where(self) -> tuple[int, ...]:
        return self._mismatch.index if isinstance(self._mismatch, StepMismatch) else ()

    def _fewer_steps(self) -> None:
        passes = self._mismatch.first_step - 1 if isinstance(self._mismatch, StepMismatch) else 0
        if passes + 1 < self._run.steps and not self._accept(with_steps(self._run, range(passes + 1))):
            passes += 1
        while self._run.steps - passes > 1:
            middle = (passes + self._run.steps) // 2
            passes = passes if self._accept(with_steps(self._run, range(middle))) else middle
        for dropped in reversed(range(self._run.steps - 1) if self._run.steps <= _ONE_BY_ONE else ()):
            self._accept(with_steps(self._run, [step for step in range(self._run.steps) if step != dropped]))

    def _fewer_tensors(self) -> None:
        if len(self._run.tracks) > 1 and self._where():
            self._accept(replace(self._run, tracks=(self._run.tracks[self._where()[0]],)))
        for dropped in reversed(range(len(self._run.tracks))):
            if len(tracks := self._run.tracks) > 1:
                self._accept(replace(self._run, tracks=tracks[:dropped] + tracks[dropped + 1 :]))

    def _plainer_course(self) -> None:
        if self._run.path != self._space.paths[0]:
            self._accept(replace(self._run, path=self._space.paths[0]))
        if self._run.steps_before and not self._accept(without_state(self._run)):
            any(self._accept(replace(self._run, steps_before=n)) for n in (1, 10, 1000) if n < self._run.steps_before)
        if self._run.grouped:
            self._accept(replace(self._run, grouped=False))
        if self._run.restore_before:
            self._accept(replace(self._run, restore_before=0))
        if self._run.halve_lr_before:
            self._accept(replace(self._run, halve_lr_before=0))
        if any(track.missing.any() for track in self._run.tracks):
            self._accept(without_missing(self._run))
        for number, track in enumerate(self._run.tracks):
            for name in ("layout", "gradient_layout"):
                if getattr(track, name) != CONTIGUOUS:
                    self._accept(with_track(self._run, number, **{name: CONTIGUOUS}))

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
                self._accept(candidate)

    def _reshape(self, number: int, change: Callable[[Array], Array]) -> bool:
        return self._accept(reshaped(self._optimizer, self._run, number, change))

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
            passes = 0
            for length in (length for length in SIZES if length < shape()[axis]):
                if self._keep_window(number, axis, length):
                    break
                passes = length
            while passes and shape()[axis] - passes > 1:
                middle = (passes + shape()[axis]) // 2
                passes = passes if self._keep_window(number, axis, middle) else middle
        for axis in reversed(range(len(shape()))):
            if shape()[axis] == 1 and len(shape()) > 1 and len(shape()) - 1 in self._space.ranks:
                self._reshape(number, lambda array, axis=axis: array.squeeze(axis))  # type: ignore[misc]

    def _try_values(self, number: int, name: str, values: Array) -> bool:
        rounded = self._run.format.round(values)
        is_same = rounded.tobytes() == getattr(self._run.tracks[number], name).tobytes()
        return is_same or self._accept(with_track(self._run, number, **{name: rounded}))

    def _plainer_values(self, number: int) -> None:
        def current(name: str) -> Array:
            return np.asarray(getattr(self._run.tracks[number], name), np.float64)

        for name in ("param", "gradients") if self._run.tracks[number].param.size else ():
            if any(self._try_values(number, name, each) for each in _constants(current(name), name)):
                continue
            any(self._try_values(number, name, to_digits(current(name), digits)) for digits in (1, 2, 3))
            for position in range(current(name).size) if current(name).size <= _ONE_BY_ONE else ():
                values = current(name).copy()
                for simpler in simpler_numbers(float(values.flat[position])):
                    values.flat[position] = simpler
                    if self._try_values(number, name, values):
                        break


def _constants(values: Array, name: str) -> Iterator[Array]:
    largest = float(values.flat[np.argmax(np.abs(values))])
    numbers = [0.0, 1.0] if name == "param" else [1.0, 0.0, 3.0]  # the first whole number whose products round
    return (np.full(values.shape, each) for each in dict.fromkeys([*numbers, *list(simpler_numbers(largest))[4:]]))


def shrink_steps(triage: StepTriage, space: Space, found: Assessment) -> Assessment:
    """The simplest trajectory that fails as the first error of `found` does, confirmed with every sample."""
    probe = Probe(triage, found.errors[0], _BUDGET, cost_in_steps)
    with suppress(OutOfBudget):
        _Simplifier(triage.optimizer, space, found, probe).simplify()
    return confirmed(triage, found, probe)

"""An optimizer's case, taken apart. The call is a run of steps, and its parameters are the state that it updates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from diffcheck.core.case import Case, Focus, Value
from diffcheck.core.slot import Role, Slot
from diffcheck.native.namespace import Namespace
from diffcheck.strategies.formats import FORMATS, Array, Format, Shape
from diffcheck.strategies.layouts import CONTIGUOUS

from .declaration import Optimizer
from .hyperparameters import RATES
from .parts import State

PARAMETER, GRADIENTS, MISSING = "parameter", "gradients", "missing"  # the names of each tensor's inputs
# The options of a case that are no hyperparameters, with the values at which they are left out.
COURSE: dict[str, Any] = {"path": None, "conventions": (), "grouped": False, "restores_always": False, "summed": False}
COURSE |= dict.fromkeys(("steps_before", "restore_before", "halve_lr_before"), 0)


@dataclass(frozen=True, eq=False)
class Track:
    """One tensor's part."""

    param: Array
    gradients: Array  # one for each step
    missing: Array  # for each step, whether it has none after all
    state: Mapping[str, Array] = field(default_factory=dict)  # to start from
    layout: str = CONTIGUOUS
    gradient_layout: str = CONTIGUOUS


@dataclass(frozen=True, eq=False)
class Trajectory:
    optimizer: str
    dtype: str
    tracks: tuple[Track, ...]
    hyperparameters: Mapping[str, Any]
    path: str | None = None  # of torch
    steps_before: int = 0  # that led to the state
    restore_before: int = 0  # the step, counted from 1, before which the state moves to a new optimizer
    halve_lr_before: int = 0
    conventions: tuple[str, ...] = ()  # that the subject is known to follow
    grouped: bool = False  # each tensor is in a parameter group of its own, which overrides the defaults
    restores_always: bool = False  # before every step but the first
    summed: bool = False  # the accuracy test judges the sum of its updates, and not each one
    tight: bool = False  # these two are as in a `Case`
    focus: Focus | None = None

    @property
    def steps(self) -> int:
        return len(self.tracks[0].gradients)

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    def restores_before(self, step: int) -> bool:
        return step == self.restore_before or (self.restores_always and step > 1)

    def hyperparameters_at(self, step: int) -> Mapping[str, Any]:
        is_halved = 0 < self.halve_lr_before <= step
        return {**self.hyperparameters, "lr": self.hyperparameters["lr"] / 2} if is_halved else self.hyperparameters

    def first_state(self, arrays: Mapping[str, Any]) -> State:
        return {**arrays, "step": self.steps_before} if self.steps_before else {}

    @property
    def case(self) -> Case:
        values: dict[Slot, Value] = {}
        for number, track in enumerate(self.tracks):
            own = {
                PARAMETER: Value.of(track.param, track.layout),
                GRADIENTS: Value.of(track.gradients, track.gradient_layout),
            }
            own |= {name: Value.of(array) for name, array in track.state.items()}
            if track.missing.any():
                own[MISSING] = Value.of(track.missing)
            values |= {Slot(Role.INPUT, name, number): value for name, value in own.items()}
        course = {name: getattr(self, name) for name, usual in COURSE.items() if getattr(self, name) != usual}
        return Case(self.optimizer, self.dtype, values, {**self.hyperparameters, **course}, self.tight, self.focus)

    @classmethod
    def of(cls, case: Case) -> "Trajectory":
        tracks = []
        for own in by_tensor(case.values):
            param, gradients = own.pop(PARAMETER), own.pop(GRADIENTS)
            state = {name: value.array for name, value in own.items()}
            missing = state.pop(MISSING, np.zeros(gradients.array.shape[:1], bool))
            tracks.append(Track(param.array, gradients.array, missing, state, param.layout, gradients.layout))
        hyperparameters = {name: value for name, value in case.options.items() if name not in COURSE}
        course = {name: value for name, value in case.options.items() if name in COURSE}
        return cls(case.op, case.dtype, tuple(tracks), hyperparameters, **course, tight=case.tight, focus=case.focus)


def rate_name(run: Trajectory) -> str | None:
    return next((name for name in RATES if name in run.hyperparameters), None)


def is_trajectory(case: Case) -> bool:
    return Slot(Role.INPUT, GRADIENTS, 0) in case.values


def by_tensor(inputs: Mapping[Slot, Any]) -> list[dict[str, Any]]:
    """Each tensor's inputs, by name."""
    groups: dict[int | None, dict[str, Any]] = {}
    for slot, each in inputs.items():
        groups.setdefault(slot.number, {})[slot.name] = each
    return list(groups.values())


def with_steps(run: Trajectory, kept: Sequence[int]) -> Trajectory:
    def moved(before: int) -> int:
        position = sum(step + 1 < before for step in kept) + 1
        return position if before and position <= len(kept) else 0

    tracks = tuple(replace(t, gradients=t.gradients[list(kept)], missing=t.missing[list(kept)]) for t in run.tracks)
    events = {"restore_before": moved(run.restore_before), "halve_lr_before": moved(run.halve_lr_before)}
    return replace(run, tracks=tracks, **events)  # type: ignore[arg-type]


def state_after(
    optimizer: Optimizer, gradients: Array, hyperparameters: Mapping[str, Any], fmt: Format, steps_before: int = 0
) -> dict[str, Array]:
    """The declared state that these float64 gradients leave, for a parameter of zeros."""
    states: list[State] = [{"step": steps_before}]
    for gradient in gradients:
        _, states = optimizer.step(Namespace(), [np.zeros_like(gradient)], [gradient], states, hyperparameters, fmt)
    return {name: np.asarray(value, np.float64) for name, value in states[0].items() if name in optimizer.state}


def state_shapes(optimizer: Optimizer, run: Trajectory, shape: Shape) -> dict[str, Shape]:
    state = state_after(optimizer, np.ones((1, *shape)), run.hyperparameters, run.format) if run.steps_before else {}
    return {name: array.shape for name, array in state.items()}

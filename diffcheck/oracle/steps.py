"""Compares an optimizer's trajectory with the reference, step by step.

Each step of the reference starts from the subject's own parameters, while its state runs free. So the parameters'
rounding doesn't pile up, and each update is judged by itself.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Kind, Mismatch, Verdict
from diffcheck.errors import Refused
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.precision import STRICT, Precision
from diffcheck.native.scalars import simulated_scalars
from diffcheck.native.simulator import active_rounder, simulated
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.own import OwnOptimizer, Shadowed
from diffcheck.optim.parts import State
from diffcheck.optim.storage import adds_up, has_8_bit_state, in_8_bits
from diffcheck.optim.trajectory import GRADIENTS, PARAMETER, Trajectory, by_tensor
from diffcheck.strategies.formats import FORMATS, Array

from .allowance import CONSTANT, FAILS_AT, Results, widen
from .expectation import Excuser, Expectation, no_excuse
from .judge import Returned, summary

_UPDATE = Slot(Role.UPDATE)


@dataclass(frozen=True)
class Model:
    """An algorithm, and the arithmetic that it may use."""

    optimizer: Optimizer
    precision: Precision = STRICT
    scalars: str = "float64"  # the format of bias corrections and the like


@dataclass(frozen=True, eq=False)
class StepMismatch(Mismatch):
    """`index` is that of the tensor, the step, then the element."""

    before: float = 0.0  # the parameter before that step; 0 for an update

    @property
    def first_step(self) -> int:
        """The earliest at which this tensor fails, counted from 1."""
        return int(np.nonzero(self.failing)[0].min()) + 1


class _Signs(Namespace):
    """A sign may flip wherever its argument is within its own allowed error of 0. Samples alone miss that."""

    def __init__(self, truths: list[Array]) -> None:
        super().__init__()
        self._truths = truths
        self._rounder, self._replayed = active_rounder(), iter(truths)

    def sign(self, values: Tensor) -> Tensor:
        plain = np.asarray(values)
        if self._rounder is None:
            self._truths.append(plain)
            return np.sign(plain)
        if self._rounder.is_real:
            return np.sign(values)
        truth = next(self._replayed)
        is_in_doubt = (CONSTANT * FAILS_AT * np.abs(plain - truth) > np.abs(truth)) & (np.sign(plain) == np.sign(truth))
        return simulated(np.where(is_in_doubt, -np.sign(truth), np.sign(plain)))


def _stored(state: State, param: Tensor) -> State:
    arrays = {name: np.asarray(value) for name, value in state.items() if isinstance(value, np.ndarray)}
    return state | {name: simulated(in_8_bits(value, [np.asarray(param)])) for name, value in arrays.items()}


def _updates(model: Model, run: Trajectory, xp: Namespace, tracks: list[dict[str, Tensor]]) -> list[Tensor]:
    """Each tensor's updates at all steps. A track has the parameters before each step, the gradients and the state."""
    params, gradients = ([track.pop(name) for track in tracks] for name in (PARAMETER, GRADIENTS))
    states, history, rounder = [run.first_state(track) for track in tracks], [], active_rounder()
    settings: Mapping[str, Any] = {}
    for step in range(run.steps):
        if step in (0, run.halve_lr_before - 1):
            settings, roundoff = run.hyperparameters_at(step + 1), FORMATS[model.scalars].roundoff
            settings = {name: simulated_scalars(value, rounder, roundoff) for name, value in settings.items()}
        present = [None if t.missing[step] else each[step] for t, each in zip(run.tracks, gradients, strict=False)]
        now = [p[step] for p in params]
        updates, states = model.optimizer.step(xp, now, present, states, settings, run.format)
        if has_8_bit_state():
            states = list(map(_stored, states, now))
        history.append(updates)
    return [xp.stack(updates) for updates in zip(*history, strict=True)]


def _updates_at_once(model: Model, run: Trajectory, xp: Namespace, tracks: list[dict[str, Tensor]]) -> list[Tensor]:
    """The same, with the tensors joined into one: the simulator's cost is by the operation."""
    shapes = [track.param.shape for track in run.tracks]

    def joined(name: str) -> Tensor:
        steps = (run.steps,) if name in (PARAMETER, GRADIENTS) else ()
        full = (xp.broadcast_to(each[name], steps + shape) for each, shape in zip(tracks, shapes, strict=True))
        return xp.concatenate([array.reshape(*steps, -1) for array in full], axis=-1)

    (updates,) = _updates(model, run, xp, [{name: joined(name) for name in tracks[0]}])
    parts = xp.split(updates, np.cumsum([track.param.size for track in run.tracks[:-1]]), axis=1)
    return [part.reshape(run.steps, *shape) for part, shape in zip(parts, shapes, strict=True)]


class Steps(Formula):
    """A whole trajectory. Its case has each tensor's parameters before every step, in the place of the first ones."""

    def __init__(self, model: Model, run: Trajectory, with_updates: bool) -> None:
        self._model, self._run, self._with_updates = model, run, with_updates
        self._signs: list[Array] = []

    def _by_its_rule(self, tracks: list[dict[str, Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
        model, run, xp = self._model, self._run, _Signs(self._signs)
        params = [track[PARAMETER] for track in tracks]
        # State of 8 bits is scaled by its own tensor's largest element.
        is_apart = not model.optimizer.is_elementwise or has_8_bit_state()
        can_join = len(tracks) > 1 and not is_apart and not any(t.missing.any() for t in run.tracks)
        updates = (_updates_at_once if can_join else _updates)(model, run, xp, tracks)
        return [p + each for p, each in zip(params, updates, strict=True)], updates

    def _in_shadow(self, optimizer: OwnOptimizer, tracks: list[dict[str, Tensor]]) -> tuple[list[Array], list[Array]]:
        params, gradients = ([np.asarray(track[name]) for track in tracks] for name in (PARAMETER, GRADIENTS))
        try:
            return optimizer.shadow(Shadowed(self._run, params, gradients, FORMATS[self._model.scalars]))
        except Exception as error:
            raise Refused(f"the reference raises {summary(error).removeprefix('Unsupported: ')}") from error

    def results(self, xp: Namespace, case: Case, arrays: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        optimizer, tracks = self._model.optimizer, by_tensor(arrays)
        # Even where the update doesn't depend on the parameter: a decay of 0 times NaN is NaN.
        is_lost = [np.isnan(track[PARAMETER]) for track in tracks]
        stepped = (
            self._in_shadow(optimizer, tracks) if isinstance(optimizer, OwnOptimizer) else self._by_its_rule(tracks)
        )
        return {
            Slot(role, "", number): np.where(is_lost[number], np.nan, each)
            for role, results in zip((Role.PARAMETER, Role.UPDATE), stepped[: 1 + self._with_updates], strict=False)
            for number, each in enumerate(results)
        }


def started_from(run: Trajectory, before: list[Array]) -> Case:
    """The case for `Steps`, given each tensor's parameters before every step."""
    none_missing = np.zeros(run.steps, bool)
    tracks = (replace(track, param=old, missing=none_missing) for track, old in zip(run.tracks, before, strict=True))
    return replace(run, tracks=tuple(tracks)).case


def _undefined(truth: Results, results: Mapping[Slot, Array], starts: Mapping[Slot, Array]) -> Iterator[Mismatch]:
    # The earliest step at which any parameter was not finite. From there on, a NaN says nothing about the reference.
    end = min((int(np.nonzero(np.isnan(old))[0].min(initial=len(old))) for old in starts.values()), default=0)
    for slot in starts:
        if (is_nan := np.isnan(truth[slot][:end])).any():
            index = tuple(map(int, np.argwhere(is_nan)[0]))
            failing = np.isnan(truth[slot])
            yield Mismatch(Kind.NON_FINITE, slot, "", index, float(results[slot][index]), failing=failing)


class StepExpectation:
    def __init__(self, model: Model, run: Trajectory, samples: int) -> None:
        self._model, self._run = model, run
        self.samples = samples
        self.excuser: Excuser = no_excuse
        self.undefined: Mismatch | None = None  # where the reference made a NaN, in the last comparison
        self._known: dict[int, tuple[object, Expectation]] = {}  # by the results that they start from

    def _judged(self, results: Returned) -> Returned:
        """Where small updates are kept elsewhere, the one that is returned is only what the parameter takes."""
        has_updates = not adds_up(self._model.precision)
        return {slot: each for slot, each in results.items() if has_updates or slot.role is Role.PARAMETER}

    def _expectation(self, results: Returned, before: list[Array]) -> Expectation:
        if id(results) not in self._known:
            steps = Steps(self._model, self._run, len(self._judged(results)) > len(before))
            case = started_from(self._run, before)
            self._known[id(results)] = results, Expectation(steps, case, self._model.precision)
        expectation = self._known[id(results)][1]
        expectation.samples, expectation.excuser = self.samples, self.excuser
        return expectation

    def compare(self, results: Mapping[Slot, Any]) -> Verdict:
        before = [
            np.concatenate([track.param[None], results[Slot(Role.PARAMETER, "", number)][:-1]])
            for number, track in enumerate(self._run.tracks)
        ]
        # Nothing can be said of what follows a parameter that isn't finite.
        before = [np.where(np.isfinite(old), old, np.asarray(np.nan, old.dtype)) for old in before]
        expectation = self._expectation(results, before)
        verdict = expectation.compare(self._judged(results))
        starts = {slot: before[slot.number or 0] for slot in results if slot.role is Role.PARAMETER}

        def located(each: Mismatch) -> Mismatch:
            old = float(starts[each.slot][each.index]) if each.slot in starts else 0.0
            index = (each.slot.number or 0, *each.index)
            found = replace(StepMismatch(**vars(each), before=old), slot=Slot(each.slot.role), index=index)
            if np.isfinite(each.got):
                return found
            return replace(found, kind=Kind.NON_FINITE, failing=each.failing & ~np.isfinite(results[each.slot]))

        verdict.excused = [(excuse, located(each)) for excuse, each in verdict.excused]
        self.undefined = next(map(located, _undefined(expectation.truth, results, starts)), None)
        # One tensor stands for all, and a wrong update explains a wrong parameter.
        found = map(located, verdict.mismatches)
        verdict.mismatches = sorted(found, key=lambda each: (each.kind is Kind.VALUE, each.slot != _UPDATE))[:1]
        has_moved = any(
            (np.abs(truth - widen(starts.get(slot, 0))) > FAILS_AT * expectation.allowance.bounds[slot]).any()
            for slot, truth in expectation.truth.items()
        )
        verdict.compared, verdict.exercised = {_UPDATE}, {_UPDATE} if has_moved else set()
        return verdict

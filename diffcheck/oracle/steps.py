"""Compares an optimizer's trajectory with the reference, step by step.

Each step of the reference starts from the subject's own parameters, while its state runs free. So the parameters'
rounding doesn't pile up, and each update is judged by itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Kind, Mismatch, Verdict
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.precision import STRICT, Precision
from diffcheck.native.scalars import simulated_scalars
from diffcheck.native.simulator import active_rounder, simulated
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import GRADIENTS, PARAMETER, Trajectory, by_tensor
from diffcheck.strategies.formats import FORMATS, Array

from .allowance import CONSTANT, FAILS_AT, widen
from .expectation import Excuser, Expectation, no_excuse
from .judge import Returned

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
        updates, states = model.optimizer.step(xp, [p[step] for p in params], present, states, settings, run.format)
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

    def results(self, xp: Namespace, case: Case, arrays: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        run, tracks = self._run, by_tensor(arrays)
        params = [track[PARAMETER] for track in tracks]
        can_join = (
            self._model.optimizer.is_elementwise and len(tracks) > 1 and not any(t.missing.any() for t in run.tracks)
        )
        updates = (_updates_at_once if can_join else _updates)(self._model, run, _Signs(self._signs), tracks)
        # Even where the update doesn't depend on the parameter: a decay of 0 times NaN is NaN.
        updates = [np.where(np.isnan(p), np.nan, update) for p, update in zip(params, updates, strict=True)]
        results = {Slot(Role.PARAMETER, "", n): param + updates[n] for n, param in enumerate(params)}
        return results | {Slot(Role.UPDATE, "", n): each for n, each in enumerate(updates) if self._with_updates}


def started_from(run: Trajectory, before: list[Array]) -> Case:
    """The case for `Steps`, given each tensor's parameters before every step."""
    none_missing = np.zeros(run.steps, bool)
    tracks = (replace(track, param=old, missing=none_missing) for track, old in zip(run.tracks, before, strict=True))
    return replace(run, tracks=tuple(tracks)).case


class StepExpectation:
    def __init__(self, model: Model, run: Trajectory, samples: int) -> None:
        self._model, self._run = model, run
        self.samples = samples
        self.excuser: Excuser = no_excuse
        self._known: dict[int, tuple[object, Expectation]] = {}  # by the results that they start from

    def _expectation(self, results: Returned, before: list[Array]) -> Expectation:
        if id(results) not in self._known:
            steps, case = Steps(self._model, self._run, len(results) > len(before)), started_from(self._run, before)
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
        verdict = expectation.compare(results)
        starts = {slot: before[slot.number or 0] for slot in results if slot.role is Role.PARAMETER}

        def located(each: Mismatch) -> Mismatch:
            old = float(starts[each.slot][each.index]) if each.slot in starts else 0.0
            index = (each.slot.number or 0, *each.index)
            found = replace(StepMismatch(**vars(each), before=old), slot=Slot(each.slot.role), index=index)
            if np.isfinite(each.got):
                return found
            return replace(found, kind=Kind.NON_FINITE, failing=each.failing & ~np.isfinite(results[each.slot]))

        verdict.excused = [(excuse, located(each)) for excuse, each in verdict.excused]
        # One tensor stands for all, and a wrong update explains a wrong parameter.
        found = map(located, verdict.mismatches)
        verdict.mismatches = sorted(found, key=lambda each: (each.kind is Kind.VALUE, each.slot != _UPDATE))[:1]
        has_moved = any(
            (np.abs(truth - widen(starts.get(slot, 0))) > FAILS_AT * expectation.allowance.bounds[slot]).any()
            for slot, truth in expectation.truth.items()
        )
        verdict.compared, verdict.exercised = {_UPDATE}, {_UPDATE} if has_moved else set()
        return verdict

"""Compares an optimizer's trajectory with the reference, step by step.

Each step of the reference starts from the subject's own parameters, while its state runs free. So the parameters'
rounding doesn't pile up, and each update is judged by itself.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diffcheck.case import Case, output_slot
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.precision import STRICT, Precision
from diffcheck.native.scalars import simulated_scalars
from diffcheck.native.simulator import active_rounder, simulated
from diffcheck.ops.declaration import Op, Rule
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import PARAMETER, UPDATE, Trajectory
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import FORMATS, Array

from .allowance import CONSTANT, FAILS_AT, widen
from .expectation import Excuser, Expectation, no_excuse
from .verdict import Kind, Mismatch, Verdict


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
        self._replayed: Iterator[Array] | None = None if active_rounder() is None else iter(truths)

    def sign(self, values: Tensor) -> Tensor:
        plain = np.asarray(values)
        if self._replayed is None:
            self._truths.append(plain)
            return np.sign(plain)
        truth = next(self._replayed)
        is_in_doubt = (CONSTANT * FAILS_AT * np.abs(plain - truth) > np.abs(truth)) & (np.sign(plain) == np.sign(truth))
        return simulated(np.where(is_in_doubt, -np.sign(truth), np.sign(plain)))


def _updates(model: Model, run: Trajectory, xp: Namespace, tracks: list[dict[str, Tensor]]) -> list[Tensor]:
    """Each tensor's updates at all steps. A track has the parameters before each step, the gradients and the state."""
    params, gradients = ([track.pop(name) for track in tracks] for name in ("before", "gradients"))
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
        steps = (run.steps,) if name in ("before", "gradients") else ()
        full = (xp.broadcast_to(each[name], steps + shape) for each, shape in zip(tracks, shapes, strict=True))
        return xp.concatenate([array.reshape(*steps, -1) for array in full], axis=-1)

    (updates,) = _updates(model, run, xp, [{name: joined(name) for name in tracks[0]}])
    parts = xp.split(updates, np.cumsum([track.param.size for track in run.tracks[:-1]]), axis=1)
    return [part.reshape(run.steps, *shape) for part, shape in zip(parts, shapes, strict=True)]


def _as_case(run: Trajectory, before: list[Array]) -> Case:
    groups = [{"before": old, "gradients": t.gradients, **t.state} for old, t in zip(before, run.tracks, strict=True)]
    inputs = {f"{name} {number}": array for number, group in enumerate(groups) for name, array in group.items()}
    return Case(run.optimizer, run.dtype, inputs, {}, (), tight=run.tight)


def as_op(model: Model, run: Trajectory, with_updates: bool) -> Op:
    """The whole trajectory as one forward call. Its outputs are each tensor's parameters, then each one's updates."""
    groups = [("before", "gradients", *track.state) for track in run.tracks]
    can_join = model.optimizer.is_elementwise and len(groups) > 1 and not any(t.missing.any() for t in run.tracks)
    truths: list[Array] = []

    def reference(_: Namespace, *arrays: Tensor) -> Rule:
        given = iter(arrays)
        tracks = [{name: next(given) for name in group} for group in groups]
        params = [track["before"] for track in tracks]
        updates = (_updates_at_once if can_join else _updates)(model, run, _Signs(truths), tracks)
        # Even where the update doesn't depend on the parameter: a decay of 0 times NaN is NaN.
        updates = [np.where(np.isnan(p), np.nan, update) for p, update in zip(params, updates, strict=True)]
        return [p + update for p, update in zip(params, updates, strict=True)] + updates * with_updates, None

    return Op(run.optimizer, Domain(()), reference)


class StepExpectation:
    def __init__(self, model: Model, run: Trajectory, samples: int) -> None:
        self._model, self._run = model, run
        self.samples = samples
        self.excuser: Excuser = no_excuse
        self._known: dict[int, tuple[object, Expectation]] = {}  # by the results that they start from

    def _expectation(self, results: Mapping[str, Any], before: list[Array], with_updates: bool) -> Expectation:
        if id(results) not in self._known:
            op, case = as_op(self._model, self._run, with_updates), _as_case(self._run, before)
            self._known[id(results)] = results, Expectation(op, case, self._model.precision)
        expectation = self._known[id(results)][1]
        expectation.samples, expectation.excuser = self.samples, self.excuser
        return expectation

    def compare(self, results: Mapping[str, Any]) -> Verdict:
        run, count = self._run, len(self._run.tracks)
        names = [
            (slot, number) for slot in (PARAMETER, UPDATE) for number in range(count) if f"{slot} {number}" in results
        ]
        got = [results[f"{slot} {number}"] for slot, number in names]
        before = [
            np.concatenate([track.param[None], after[:-1]]) for track, after in zip(run.tracks, got, strict=False)
        ]
        # Nothing can be said of what follows a parameter that isn't finite.
        before = [np.where(np.isfinite(old), old, np.asarray(np.nan, old.dtype)) for old in before]
        expectation = self._expectation(results, before, len(got) > count)
        slots = {output_slot(position, len(got)): name for position, name in enumerate(names)}
        outputs = dict(zip(slots, got, strict=True))
        verdict = expectation.compare(outputs)

        def located(each: Mismatch) -> Mismatch:
            return _located(each, *slots[each.slot], before, outputs[each.slot])

        found = map(located, verdict.mismatches)
        verdict.excused = [(excuse, located(each)) for excuse, each in verdict.excused]
        # One tensor stands for all, and a wrong update explains a wrong parameter.
        verdict.mismatches = sorted(found, key=lambda each: (each.kind is Kind.VALUE, each.slot != UPDATE))[:1]
        moves = (
            (
                expectation.truth[key] - (widen(before[number]) if slot == PARAMETER else 0),
                expectation.allowance.bounds[key],
            )
            for key, (slot, number) in slots.items()
        )
        verdict.compared = {UPDATE}
        verdict.exercised = {UPDATE} if any((np.abs(move) > FAILS_AT * bound).any() for move, bound in moves) else set()
        return verdict


def _located(mismatch: Mismatch, slot: str, number: int, before: list[Array], got: Array) -> StepMismatch:
    old = float(before[number][mismatch.index]) if slot == PARAMETER else 0.0
    located = replace(StepMismatch(**vars(mismatch)), slot=slot, index=(number, *mismatch.index), before=old)
    if np.isfinite(mismatch.got):
        return located
    return replace(located, kind=Kind.NON_FINITE, failing=mismatch.failing & ~np.isfinite(got))

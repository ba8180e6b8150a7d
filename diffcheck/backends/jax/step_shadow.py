"""Runs a user's optax transformation as the reference. The shadow executor runs its `init` and its step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from diffcheck.core.case import Value
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import note_once
from diffcheck.optim.own import Shadowed, StepCase
from diffcheck.optim.storage import has_8_bit_state, in_8_bits
from diffcheck.optim.trajectory import Trajectory
from diffcheck.running.subject import Callee
from diffcheck.strategies.formats import Array, format_of

from .float64 import typed
from .shadow import JaxShadow
from .subject import kept


def program_key(run: Trajectory) -> str:
    return repr((run.dtype, [track.param.shape for track in run.tracks], run.hyperparameters, run.halve_lr_before))


class _Function:
    """Of flat arrays, with these real shapes and dtypes."""

    def __init__(self, function: Callable[..., Any], run: Trajectory, types: Sequence[Any]) -> None:
        values = (Value(np.broadcast_to(0.0, each.shape), format_of(each.dtype)) for each in types)
        self._case = StepCase("", run.dtype, {Slot(Role.INPUT, "array", n): x for n, x in enumerate(values)}, {})
        self.notes: list[str] = []
        self._shadow = JaxShadow(Callee(function), self.notes)
        self.notes.clear()  # the first is of forward and backward passes

    def __call__(self, *arrays: Array) -> list[Array]:
        return list(self._shadow(self._case, dict(zip(self._case.inputs, arrays, strict=True)))[0])


class JaxStepShadow:
    def __init__(self, build: Callable[[Trajectory], Any], notes: list[str]) -> None:
        self._build, self._notes = build, notes
        self._programs: dict[str, tuple[_Function, _Function]] = {}

    def _functions(self, run: Trajectory) -> tuple[_Function, _Function]:
        types, count = [typed(track.param.shape, track.param.dtype) for track in run.tracks], len(run.tracks)
        with jax.enable_x64(run.dtype == "float64"):
            transformation = self._build(run)
            leaves, structure = jax.tree.flatten(jax.eval_shape(transformation.init, types))

        def init(*params: Any) -> Any:
            return jax.tree.leaves(transformation.init(list(params)))

        def step(*arrays: Any) -> Any:
            params, gradients = list(arrays[:count]), list(arrays[count : 2 * count])
            updates, state = transformation.update(
                gradients, jax.tree.unflatten(structure, arrays[2 * count :]), params
            )
            return [*optax.apply_updates(params, updates), *updates, *jax.tree.leaves(state)]

        return _Function(init, run, types), _Function(step, run, [*types, *types, *leaves])

    def __call__(self, shadowed: Shadowed) -> tuple[list[Array], list[Array]]:
        run, count, history = shadowed.run, len(shadowed.params), []
        init, advance = kept(self._programs, program_key(run), partial(self._functions, run))
        state = init(*(each[0] for each in shadowed.params))
        for step in range(run.steps):
            results = advance(*(each[step] for each in (*shadowed.params, *shadowed.gradients)), *state)
            params, state = results[:count], results[2 * count :]
            state = [in_8_bits(each, params) for each in state] if has_8_bit_state() else state
            history.append(results[: 2 * count])
        for note in advance.notes:
            note_once(self._notes, note)
        stacked = [np.stack(each) for each in zip(*history, strict=True)]
        return stacked[:count], stacked[count:]

"""Steps an optax transformation under jit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from diffcheck.core.case import Unsupported
from diffcheck.errors import UsageError
from diffcheck.optim import OPTIMIZERS
from diffcheck.optim.own import StepShadow
from diffcheck.optim.trajectory import Trajectory, rate_name
from diffcheck.running.steps import Stepped, Stepper, StepSubject
from diffcheck.strategies.formats import Array
from diffcheck.strategies.trajectories import DRAWN_STATE, RESTORED

from .step_shadow import JaxStepShadow, program_key
from .subject import NEEDS_VALUES, NO_JIT, configured, is_eager, kept

_EPS_REFUSED = "is smaller than the smallest normal"


def _takes_no_schedule(error: TypeError) -> Unsupported:
    return Unsupported(f"the learning rate can't be a schedule: {error}".splitlines()[0])


@dataclass
class _Program:
    init: Callable[..., Any]
    step: Callable[..., Any]
    refusal: str = ""


class _OptaxStepper(Stepper):
    _subject: "OptaxSteps"

    def __init__(self, subject: "OptaxSteps", run: Trajectory) -> None:
        super().__init__(subject, run)
        self._params: Any = [track.param for track in run.tracks]
        self._program = subject.program(run)
        with self._running():
            self._state = self._program.init(self._params)
        if run.steps_before:
            self._state = jax.tree_util.tree_map_with_path(self._drawn, self._state)

    @contextmanager
    def _running(self) -> Iterator[None]:
        if self._program.refusal:
            raise Unsupported(self._program.refusal)
        with configured(self._subject, x64=self._run.dtype == "float64"):
            try:
                yield
            except ValueError as error:
                if _EPS_REFUSED not in str(error):
                    raise
                self._program.refusal = str(error)
                raise Unsupported(str(error)) from error
            except TypeError as error:
                if not self._run.halve_lr_before or isinstance(error, NEEDS_VALUES):
                    raise
                raise _takes_no_schedule(error) from error

    def _drawn(self, path: tuple[Any, ...], leaf: Any) -> Any:
        if getattr(path[-1], "name", None) == "count":
            return np.asarray(self._run.steps_before, leaf.dtype)
        ours = {theirs: name for name, theirs in OPTIMIZERS[self._run.optimizer].state.items()}
        name = ours.get(getattr(path[-2], "name", "")) if hasattr(path[-1], "idx") else None
        state = self._run.tracks[path[-1].idx].state if name else {}
        return state[name].reshape(leaf.shape).astype(leaf.dtype) if name in state else leaf

    def step(self, gradients: Sequence[Array | None]) -> Stepped:
        try:
            with self._running():
                self._params, updates, self._state = self._program.step(self._params, list(gradients), self._state)
        except NEEDS_VALUES:
            if not self._subject.give_up_jit():
                raise
            self._program = self._subject.program(self._run)
            return self.step(gradients)
        # An update may be wider than its parameter.
        return [np.asarray(p) for p in self._params], [np.asarray(u).astype(self._run.format.dtype) for u in updates]

    def restore(self) -> None:
        self._state = jax.device_get(self._state)

    def halve_lr(self) -> None:
        """The schedule that the factory was given does so."""


@dataclass(eq=False)
class OptaxSteps(StepSubject):
    _programs: dict[str, _Program] = field(default_factory=dict)

    backend, stepper, survives_a_fork = "jax", _OptaxStepper, False
    events = (DRAWN_STATE, RESTORED)

    def give_up_jit(self) -> bool:
        """False if that was done already."""
        if is_eager(self):
            return False
        self.notes.append(NO_JIT)
        self._programs.clear()
        return True

    def shadow(self, notes: list[str]) -> StepShadow:
        return JaxStepShadow(self._transformation, notes)

    def program(self, run: Trajectory) -> _Program:
        with configured(self, x64=run.dtype == "float64"):
            return kept(self._programs, program_key(run), partial(self._build, run))

    def _scheduled(self, run: Trajectory, *params: Any) -> Any:
        if (name := rate_name(run)) is None or name not in self.keywords(run):
            raise Unsupported("the learning rate can't be a schedule, since a factory doesn't name it")
        rate, before = run.hyperparameters[name], run.halve_lr_before
        try:
            return self.construct(run, *params, **{name: lambda count: rate * jnp.where(count + 1 < before, 1.0, 0.5)})
        except TypeError as error:
            raise _takes_no_schedule(error) from error

    def _transformation(self, run: Trajectory) -> Any:
        params = [[jnp.asarray(track.param) for track in run.tracks]] if self.callee.takes_params else []
        transformation = self._scheduled(run, *params) if run.halve_lr_before else self.construct(run, *params)
        if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
            raise UsageError(
                f"The factory returned a {type(transformation).__name__}, which has no init() and update(). Return an "
                'optax.GradientTransformation, or pass framework="torch".'
            )
        return transformation

    def _build(self, run: Trajectory) -> _Program:
        transformation = self._transformation(run)

        def step(params: Any, gradients: Any, state: Any) -> Any:
            params, gradients = jax.tree.map(jnp.asarray, (params, gradients))
            updates, state = transformation.update(gradients, state, params)
            return optax.apply_updates(params, updates), updates, state

        def init(params: Any) -> Any:
            return transformation.init(jax.tree.map(jnp.asarray, params))

        return _Program(init, step) if is_eager(self) else _Program(jax.jit(init), jax.jit(step))

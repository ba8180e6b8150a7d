"""Says what an optimizer's failure depends on, by varying its minimal trajectory one thing at a time."""

from collections.abc import Iterator
from dataclasses import replace

from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.hyperparameters import RATES, conflict
from diffcheck.optim.trajectory import Trajectory, with_steps
from diffcheck.oracle.steps import StepMismatch
from diffcheck.search.probe import Probe
from diffcheck.strategies.trajectories import Space

from .simplify import EVENTS, reshaped, window, without_state


class Conditions:
    def __init__(self, optimizer: Optimizer, space: Space, probe: Probe) -> None:
        self._optimizer, self._space, self._probe = optimizer, space, probe
        self._run, self._mismatch = Trajectory.of(probe.case), probe.mismatch

    def _passes(self, run: Trajectory | None) -> bool:
        return run is not None and run.case.signature != self._probe.case.signature and self._probe.passes(run.case)

    def course(self) -> Iterator[str]:
        run = self._run
        changes = {f"on the {run.path} path": replace(run, path=self._space.paths[0])}
        changes |= {says: plainer(run) for says, plainer in EVENTS}
        changes[f"from a loaded state, here after {run.steps_before:,} steps"] = without_state(run)
        yield from (f"only {says}" for says, other in changes.items() if self._passes(other))
        step = self._mismatch.first_step if isinstance(self._mismatch, StepMismatch) else run.steps
        if step > 1 and self._passes(with_steps(run, range(step - 1))):
            yield f"right until step {step}"

    def hyperparameters(self) -> Iterator[str]:
        run = self._run
        for name, choices in self._space.hyperparameters.items() if not run.steps_before else ():
            default = min(choices) if name == "weight_decay" else choices[0]
            values = {**run.hyperparameters, name: default}
            # A small lr only hides a fault.
            is_other = name not in RATES and values != run.hyperparameters and not conflict(values)
            if is_other and self._passes(replace(run, hyperparameters=values)):
                yield f"only with {name}={run.hyperparameters[name]!r}; passes with {default!r}"

    def tensors(self) -> Iterator[str]:
        run = self._run
        if len(run.tracks) > 1:
            yield f"only with {len(run.tracks)} tensors or more"
        for number, track in enumerate(run.tracks):
            if not track.param.size:
                yield f"parameter {number} is empty"
            for axis, size in enumerate(track.param.shape):
                if size > 3 and self._passes(reshaped(self._optimizer, run, number, window(axis, 0, size - 1))):
                    where = f" on axis {axis}" if track.param.ndim > 1 else ""
                    yield f"passes at {size - 1} elements{where}, fails at {size}"

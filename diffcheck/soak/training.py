"""The soak's loop. Every backend starts each step from the same state, so that drift is not taken for a fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from diffcheck.core.slot import Slot
from diffcheck.core.verdict import JUDGED, Kind, Mismatch, Status
from diffcheck.findings.wording import describe_mismatch
from diffcheck.native.namespace import Namespace
from diffcheck.optim import find_optimizer
from diffcheck.optim.hyperparameters import completed
from diffcheck.optim.parts import State
from diffcheck.optim.trajectory import Track, Trajectory
from diffcheck.running.registry import native_backend
from diffcheck.search.replay import own_search
from diffcheck.search.trajectories.source import TrajectorySource
from diffcheck.strategies.formats import FORMATS, Array
from diffcheck.tracing.measure import first_index, kinds_in

from .model import LOGITS, LOSS, Tensors, Widths, initial_parameters, stages
from .passes import find_origin, make_pass
from .reference import PassExpectation

_BATCHES = 8  # they come round again, so that there is something to learn and the logits grow
_STEPPED_ELEMENTS = 32  # of each parameter, drawn anew at each step, on which the optimizers are compared


class SoakFailure(Exception):
    def __init__(self, step: int, backend: str, stage: str, detail: str) -> None:
        super().__init__(f"Failed at step {step} on {backend}, stage {stage}: {detail}")


@dataclass(frozen=True)
class Plan:
    widths: Widths
    backends: Sequence[str]  # the first one's gradients move the common state
    device: str
    batch: int
    tokens: int
    optimizer: str
    lr: float
    seed: int


@dataclass(frozen=True)
class Progress:
    step: int
    loss: float
    logits: tuple[float, float]


def _non_finite(name: object, array: Array) -> str | None:
    if not kinds_in(array):
        return None
    index = first_index(array)
    return f"{name}{f' at {list(index)}' if index else ''} is {array[index]}"


class Soak:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._random = plan, np.random.default_rng(plan.seed)
        self._optimizer = find_optimizer(plan.optimizer)
        self._hyperparameters = completed(self._optimizer, {"lr": plan.lr})
        self._params = initial_parameters(plan.widths, self._random)
        self._states: dict[str, State] = {name: {} for name in self._params}
        self._batches = self._random.integers(plan.widths.vocabulary, size=(_BATCHES, plan.batch, plan.tokens + 1))
        self._passes = {backend: make_pass(backend, plan.device) for backend in plan.backends}
        self._steppers = {backend: own_search(plan.optimizer, backend, plan.device) for backend in plan.backends}
        self.verdicts: Counter[Status] = Counter()  # of the passes, one for each backend and step
        # What no comparison has decided so far. One backend's pass says nothing of another, or of its optimizer.
        self.undecided = {(backend, part) for backend in plan.backends for part in ("model", "optimizer")}

    def run(self, steps: int) -> Iterator[Progress]:
        for step in range(steps):
            with np.errstate(all="ignore"):
                progress, gradients = self._differentiate(step)
                self._compare_optimizers(step, gradients)
                self._update(step, gradients)
            del gradients
            yield progress

    def _differentiate(self, step: int) -> tuple[Progress, dict[str, Array]]:
        batch = self._batches[step % _BATCHES]
        inputs = (self._params, batch[:, :-1].ravel(), batch[:, 1:].ravel())
        stage_of, everyones = stages(self._params), dict[str, Tensors]()
        for backend, run in self._passes.items():
            everyones[backend] = results = {name: np.asarray(each) for name, each in run(*inputs).items()}
            for name, stage in stage_of.items():
                if detail := _non_finite(name, results[name]):
                    origin = find_origin(backend, run, *inputs)
                    born = f"; born in {replace(origin, file=None, step=None).place()}" if origin else ""
                    raise SoakFailure(step, backend, stage, detail + born)

        expectation = PassExpectation(*inputs, self._random)
        for backend, results in everyones.items():
            verdict = expectation.compare(results)
            if mismatch := next(iter(verdict.mismatches), None):
                raise SoakFailure(step, backend, stage_of[mismatch.slot], describe_mismatch(mismatch))
            # A pass counts only if the allowance was tight enough to reject zeros for each result.
            is_empty = verdict.status is Status.PASSED and verdict.exercised != stage_of.keys()
            self.verdicts[Status.UNDECIDED if is_empty else verdict.status] += 1
            if verdict.status is Status.PASSED and not is_empty:
                self.undecided.discard((backend, "model"))
        first = everyones[self._plan.backends[0]]
        progress = Progress(step, float(first[LOSS]), (first[LOGITS].min(), first[LOGITS].max()))
        return progress, {name: first[Slot.gradient(name)] for name in self._params}

    def _compare_optimizers(self, step: int, gradients: dict[str, Array]) -> None:
        """On the same gradients: Adam would blow up the rounding errors of those that are nearly zero."""
        chosen = {name: self._random.integers(each.size, size=_STEPPED_ELEMENTS) for name, each in self._params.items()}

        def sample(arrays: dict[str, Array]) -> Array:
            return np.concatenate([arrays[name].flat[positions] for name, positions in chosen.items()])

        kept = self._optimizer.state.keys() & next(iter(self._states.values())).keys()
        state = {key: sample({name: each[key] for name, each in self._states.items()}) for key in sorted(kept)}
        track = Track(sample(self._params), sample(gradients)[None], np.zeros(1, bool), state)
        run = Trajectory(
            self._optimizer.name, "float32", (track,), self._hyperparameters, steps_before=step if state else 0
        )
        for backend, (source, oracle) in self._steppers.items():
            assessment = oracle.assess(replace(run, conventions=cast(TrajectorySource, source).conventions).case)
            if assessment.verdict.status in JUDGED:
                self.undecided.discard((backend, "optimizer"))
            if mismatch := next(iter(assessment.errors), None):
                if mismatch.index:
                    which, position = divmod(mismatch.index[-1], _STEPPED_ELEMENTS)
                    name = list(chosen)[which]
                    index = tuple(map(int, np.unravel_index(chosen[name][position], self._params[name].shape)))
                    numbers = (mismatch.got, mismatch.expected, mismatch.allowed)
                    mismatch = Mismatch(
                        Kind.VALUE, Slot(mismatch.slot.role, f"{mismatch.slot} {name}"), "", index, *numbers
                    )
                raise SoakFailure(step, backend, "optimizer", describe_mismatch(mismatch))

    def _update(self, step: int, gradients: dict[str, Array]) -> None:
        for name, param in self._params.items():
            (update,), (self._states[name],) = self._optimizer.step(
                Namespace(), [param], [gradients[name]], [self._states[name]], self._hyperparameters, FORMATS["float32"]
            )
            self._params[name] = param + update
            if detail := _non_finite(f"parameter {name}", self._params[name]):
                raise SoakFailure(step, native_backend("cpu"), "optimizer", detail)

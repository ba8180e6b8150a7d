"""Runs cases and trajectories on a plug-in's framework."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from diffcheck.core.case import Case, Outcome, Unsupported
from diffcheck.core.pattern import Calling
from diffcheck.core.verdict import BACKWARD_TWICE, FRESH_OUTPUTS
from diffcheck.errors import UsageError
from diffcheck.optim.trajectory import Trajectory
from diffcheck.oracle.judge import summary
from diffcheck.running.steps import Stepped, Stepper, StepSubject
from diffcheck.running.subject import CHANGED, Subject, by_slot, split
from diffcheck.strategies.formats import Array, is_float

from .passes import both_passes, stepping

if TYPE_CHECKING:
    from diffcheck.plugin import Plugin

_SAMPLE = [[1, 0, 3], [2, 96, 0.5]]  # every format holds these, or their whole parts


def broken(plugin: "type[Plugin]", problem: str) -> UsageError:
    return UsageError(f"The plug-in {plugin.name} is broken: {problem}. Mend it in {plugin.__module__}.")


@dataclass(eq=False, kw_only=True)
class _OfAPlugin(Subject):
    plugin: "type[Plugin]"
    _pid: int = field(default_factory=os.getpid)
    _held_dtypes: set[np.dtype[Any]] = field(default_factory=set)

    def __post_init__(self) -> None:
        vars(self).update(backend=self.plugin.name, refusals=tuple(self.plugin.refusals))

    @property
    def has_layouts(self) -> bool:
        return False

    @property
    def survives_a_fork(self) -> bool:
        return False  # nobody has promised it

    def _prepare(self, dtypes: Iterable[np.dtype[Any]]) -> None:
        """Or a fault of the plug-in, or a silent change of dtype, would be reported as one of every op."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self.plugin.after_fork()
        for dtype in sorted(set(dtypes) - self._held_dtypes, key=str):
            given = np.array(_SAMPLE).astype(dtype)
            try:
                back = np.asarray(self.plugin.to_numpy(self.plugin.from_numpy(given.copy())))
                lack = f"comes back as {back.dtype}" if is_float(given) and back.dtype != dtype else ""
            except Exception as error:
                lack = f"raises {summary(error)}"
            if lack and dtype == np.float32:
                raise broken(self.plugin, f"through from_numpy and to_numpy, float32 {lack}")
            if lack:
                raise Unsupported(f"through the plug-in's from_numpy and to_numpy, {dtype} {lack}")
            if not np.array_equal(back, given):
                raise broken(self.plugin, f"from_numpy and to_numpy turn {given.tolist()} into {back.tolist()}")
            self._held_dtypes.add(dtype)


@dataclass(eq=False, kw_only=True)
class PluggedSubject(_OfAPlugin):
    has_vjp: bool

    @property
    def callings(self) -> Collection[Calling]:
        return (Calling.FROZEN, Calling.NO_GRAD, Calling.POISONED)

    @property
    def left_out(self) -> Sequence[str]:
        return ("other layouts than contiguous", BACKWARD_TWICE, FRESH_OUTPUTS)

    def _output(self, y: Any) -> Array:
        is_scalar = isinstance(y, np.generic) and issubclass(np.ndarray, self.plugin.array_type)
        if not (is_scalar or isinstance(y, self.plugin.array_type)):
            kind = f"{type(y).__module__}.{type(y).__name__}".removeprefix("builtins.")
            raise TypeError(f"the function returned {kind}, not an array of {self.backend}")
        return np.array(self.plugin.to_numpy(y))

    def _vjp(self, function: Callable[..., list[Any]], inputs: list[Any], upstream: list[Any]) -> Any:
        result = self.plugin.vjp(function, inputs, upstream)
        lengths = [len(x) for x in result if isinstance(x, tuple | list)] if isinstance(result, tuple | list) else []
        if lengths != [len(upstream), len(inputs)]:
            raise broken(self.plugin, "vjp must return two lists: the outputs, and a gradient for each input")
        return result

    def _run(self, case: Case, interleaved: bool) -> Outcome:
        self._prepare(each.array.dtype for each in case.values.values())
        arrays = {slot: each.array.copy() for slot, each in case.values.items()}
        inputs, upstream = split(case, arrays.values())
        plugin = SimpleNamespace(
            from_numpy=self.plugin.from_numpy, to_numpy=self.plugin.to_numpy, output=self._output, vjp=self._vjp
        )
        function, asked = partial(self.callee, **case.options), case.asked if self.has_vjp else ()
        decoy = self.callee.decoy(case) if interleaved else None
        try:
            outputs, gradients = both_passes(plugin, function, inputs, upstream, asked, self.callee.in_place, decoy)
        except NotImplementedError as error:
            if self.is_users:
                raise
            raise Unsupported(summary(error)) from error
        found = None if gradients is None else list(gradients.values())
        changed = {
            slot: CHANGED
            for slot, each in case.values.items()
            if not (self.callee.may_write(slot) or each.is_state)
            and not np.array_equal(arrays[slot], each.array, equal_nan=True)
        }
        found = found if self.has_vjp or not case.asked else [None] * len(case.asked)
        return Outcome(by_slot(case, (outputs, found)) | case.state(inputs), changed, self.has_vjp)


class _PluggedStepper(Stepper):
    def __init__(self, subject: StepSubject, run: Trajectory) -> None:
        super().__init__(subject, run)
        assert isinstance(subject, PluggedSteps)
        if run.steps_before or run.grouped:
            raise Unsupported("a plug-in's optimizer starts from no state, and has no groups")
        subject._prepare([run.format.dtype])
        self._advance = stepping(subject.plugin, partial(subject.construct, run), [t.param for t in run.tracks])

    def step(self, gradients: Sequence[Array | None]) -> Stepped:
        if any(each is None for each in gradients):
            raise Unsupported("a plug-in's optimizer gets every gradient")
        return self._advance(gradients), []

    def restore(self) -> None:
        raise Unsupported("a plug-in can't save an optimizer's state")


@dataclass(eq=False, kw_only=True)
class PluggedSteps(_OfAPlugin, StepSubject):
    stepper, events = _PluggedStepper, ()

    @property
    def left_out(self) -> Sequence[str]:
        return ("other layouts than contiguous", "missing gradients, saved states, parameter groups and a changing lr")

    def construct(self, run: Trajectory, *params: Any, **instead: Any) -> Any:
        return super().construct(run, *(params if self.callee.takes_params else ()), **instead)

"""A function under test, and what all backends share in running one."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import psutil

from diffcheck.core.case import Case, Outcome, Unsupported, Value
from diffcheck.core.pattern import Calling
from diffcheck.core.route import EAGER, Route
from diffcheck.core.slot import Role, Slot
from diffcheck.errors import UsageError, exit_as_error
from diffcheck.strategies.formats import Array, fingerprint
from diffcheck.strategies.layouts import BROADCAST, CONTIGUOUS, FAR_APART, Placed, place, span

from .flat_call import FlatCall
from .gpu_errors import ContextLost, context, loses_the_context
from .recorder import recorder

CHANGED = "was changed"
OUT_OF_BOUNDS = "had memory round it overwritten"
_HELD_CALLS, _LARGEST_HELD = 2048, 2048  # elements

Passes: TypeAlias = tuple[Sequence[Any], Sequence[Any] | None]  # the outputs, and the gradients if there are any


@dataclass(frozen=True)
class Callee:
    """A function, and how it wants to be called: arrays by position, then the options that it takes by keyword."""

    function: Callable[..., Any]
    origin: str | None = None  # "module:name" or a description for a user's function; None for the backend's own op
    options: tuple[str, ...] | None = None  # None means all
    in_place: frozenset[str] = frozenset()  # arrays that it may overwrite
    backward: Callable[..., Any] | None = None  # for NumPy and CuPy: (upstream..., arrays..., **options) -> gradients
    positional_options: bool = False  # for an autograd.Function's apply, which takes no keywords
    takes_params: bool = True  # for an optimizer's factory; optax's has no need of them
    structured: frozenset[str] = frozenset()  # inputs that would be invalid in another order

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Passes on those of `options` that the function takes."""
        taken = self.taken(options)
        return self.function(*args, *taken.values()) if self.positional_options else self.function(*args, **taken)

    def taken(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options) if self.options is None else {name: options[name] for name in self.options}

    def on(self, case: Case, inputs: Mapping[str, Any]) -> Any:
        """One that works in place and returns nothing has the arrays that it wrote as its outputs."""
        result = self(*inputs.values(), **case.options)
        written = tuple(array for name, array in inputs.items() if name in self.in_place)
        return written if result is None and written else result

    def going_back(self, case: Case, inputs: Mapping[str, Any]) -> AbstractContextManager[None]:
        """Round the backward pass of a call on these arrays."""
        function = self.function
        return (
            function.going_back(list(inputs.values()), case.options)
            if isinstance(function, FlatCall)
            else nullcontext()
        )

    def decoy(self, case: Case) -> dict[str, Array]:
        """Other valid inputs of the same shapes."""
        return {
            name: np.array(x if name in self.structured else np.flip(x), order="C") for name, x in case.inputs.items()
        }

    def may_write(self, slot: Slot) -> bool:
        return (slot.name or slot.role) in self.in_place  # "upstream" means them all

    def placed(self, slot: Slot, value: Value) -> Placed:
        """What may be written to can't share its elements."""
        is_written = value.is_state or self.may_write(slot)
        return place(value.array, CONTIGUOUS if value.layout == BROADCAST and is_written else value.layout)


class Buffers:
    """A case's arrays in their layouts, with what it takes to notice writes to them."""

    def __init__(self, case: Case, callee: Callee) -> None:
        self._case, self._callee = case, callee
        far = [span(x.array, x.layout) * x.array.itemsize for x in case.values.values() if x.layout == FAR_APART]
        if far and 2 * sum(far) > psutil.virtual_memory().total:  # a kernel may well touch all of it
            raise Unsupported("offsets beyond 2^31 need more memory than this machine has")
        self.placed = {slot: callee.placed(slot, value) for slot, value in case.values.items()}
        self._before = {slot: self._watched(slot) for slot in self.placed}

    def _watched(self, slot: Slot) -> bytes | int:
        placed = self.placed[slot]
        return fingerprint(placed.view if self._case.values[slot].layout == FAR_APART else placed.buffer)

    def side_effects(self) -> dict[Slot, str]:
        effects = {}
        for slot, placed in self.placed.items():
            if self._watched(slot) == self._before[slot]:
                continue
            placed.view[...] = self._case.values[slot].array
            if self._watched(slot) != self._before[slot]:
                effects[slot] = OUT_OF_BOUNDS
            elif not (self._callee.may_write(slot) or self._case.values[slot].is_state):
                effects[slot] = CHANGED
        return effects


@dataclass(eq=False)
class Subject(ABC):
    callee: Callee
    device: str = "cpu"
    route: Route = EAGER
    notes: list[str] = field(default_factory=list)  # what had to be done differently, for the report
    tf32: bool = False  # whether the framework's float32 matmuls may use it on a GPU
    pending: ContextLost | None = None  # met before the search began, which raises it again
    _held: deque[Any] = field(default_factory=lambda: deque(maxlen=_HELD_CALLS), init=False)

    backend: ClassVar[str]
    refusals: ClassVar[tuple[str, ...]] = ()  # how the framework's own ops say that they don't take an input

    @property
    def is_users(self) -> bool:
        return self.callee.origin is not None

    @property
    def survives_a_fork(self) -> bool:
        return True

    @property
    def compiles(self) -> bool:
        """Whether a new shape is expensive."""
        return self.route.is_compiled

    @property
    def has_layouts(self) -> bool:
        # To a compiler each layout is another signature, and a dual tensor can't have stride 0.
        return not self.compiles and self.route.derivative != "forward"

    @property
    def callings(self) -> Collection[Calling]:
        """Those that make a difference in its framework."""
        return ()

    @property
    def left_out(self) -> Sequence[str]:
        """What its backend can't test, for the report. A property stands there by its name."""
        return ()

    @property
    def _runs_here(self) -> bool:
        return True

    @property
    def _shares_the_gpu_context(self) -> bool:
        return self._runs_here and self.device != "cpu"

    def _hold(self, case: Case, inputs: Any) -> None:
        """So that no later case has these addresses by chance: a failure must not depend on the cases before it."""
        if self.is_users and case.size <= _LARGEST_HELD:
            self._held.append(inputs)

    def run(self, case: Case, *, interleaved: bool = False) -> Outcome:
        """With `interleaved`, another forward call comes between this one and its backward, as in a deeper model."""
        if (pending := self.pending) is not None:
            self.pending = None
            raise pending
        if self._shares_the_gpu_context and context.is_lost:
            raise UsageError("An earlier kernel destroyed this process's GPU context. Run this in another process.")
        try:
            with exit_as_error(), recorder.running(case, self) if self._runs_here else nullcontext():
                return self._run(case, interleaved)
        except Exception as error:
            if self._shares_the_gpu_context and loses_the_context(str(error)):
                context.is_lost = True
                raise ContextLost(case, error) from error
            if not self.is_users and any(refusal in str(error) for refusal in self.refusals):
                raise Unsupported(str(error).splitlines()[0]) from error
            raise

    @abstractmethod
    def _run(self, case: Case, interleaved: bool) -> Outcome: ...

    def run_with_exact_transforms(self, case: Case) -> Outcome | None:
        """With the framework's own FFT in float64. None if it calls none, or if that can't be arranged."""
        return None

    def may_convolve(self, case: Case) -> bool:
        """Whether it calls its framework's convolution, whose known faults could then be its own."""
        return True

    def close(self) -> None:
        """Releases what running took. The subject can still be run again."""
        self._held.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def fits_upstream(case: Case, shapes: Iterable[Iterable[int]]) -> bool:
    """Whether the backward pass can run. If not, the outputs' shapes are the finding."""
    return bool(case.asked) and [tuple(shape) for shape in shapes] == [each.shape for each in case.upstream]


def split(case: Case, arrays: Iterable[Any]) -> tuple[dict[str, Any], list[Any]]:
    """An array for each of a case's values, as the inputs and the upstream gradients."""
    listed = list(arrays)
    inputs = dict(zip(case.inputs, listed, strict=False))
    return {name: inputs[case.twins[0] if name in case.twins else name] for name in inputs}, listed[len(inputs) :]


def by_slot(case: Case, *passes: Passes) -> dict[Slot, Any]:
    """`passes` holds the outputs and gradients and, on the routes that take tangents, then theirs.

    There is a gradient for each input that has one, or else for those that are asked for.
    """
    results: dict[Slot, Any] = {}
    for is_tangent, (outputs, gradients) in enumerate(passes):
        found = dict(zip(Slot.numbered(Role.OUTPUT, len(outputs)), outputs, strict=True))
        if gradients is not None and len(gradients) == len(case.asked):
            found |= zip(map(Slot.gradient, case.asked), gradients, strict=True)
        elif gradients is not None:
            found |= case.of_asked(dict(zip(case.differentiable, gradients, strict=True)))
        results |= {slot.tangent if is_tangent else slot: each for slot, each in found.items()}
    return results


def read_all(results: Mapping[Slot, Any], read: Callable[[Any], Array]) -> dict[Slot, Array | None]:
    return {slot: None if each is None else read(each) for slot, each in results.items()}

"""A function under test, and what all backends share in running one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from diffcheck.case import Case, Outcome, Unsupported, gradient_slot, output_slot, tangent_slot
from diffcheck.errors import UsageError, exit_as_error
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import BROADCAST, CONTIGUOUS, Placed, place

from .gpu_errors import ContextLost, context, loses_the_context
from .paths import FORWARD, usual_path

CHANGED = "was changed"
OUT_OF_BOUNDS = "had memory round it overwritten"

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

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Passes on those of `options` that the function takes."""
        taken = self.taken(options)
        return self.function(*args, *taken.values()) if self.positional_options else self.function(*args, **taken)

    def taken(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options) if self.options is None else {name: options[name] for name in self.options}


class Buffers:
    """A case's arrays in their layouts, with what it takes to notice writes to them."""

    def __init__(self, case: Case, in_place: frozenset[str]) -> None:
        self._arrays = case.arrays
        self._in_place = {name for name in self._arrays if name.split()[0] in in_place}  # "upstream" means them all
        self.placed: dict[str, Placed] = {}
        for name, array in self._arrays.items():
            layout = case.layout(name)
            self.placed[name] = place(array, CONTIGUOUS if layout == BROADCAST and name in self._in_place else layout)
        self._before = {name: placed.buffer.tobytes() for name, placed in self.placed.items()}

    def side_effects(self) -> dict[str, str]:
        effects = {}
        for name, placed in self.placed.items():
            if placed.buffer.tobytes() == self._before[name]:
                continue
            placed.view[...] = self._arrays[name]
            if placed.buffer.tobytes() != self._before[name]:
                effects[name] = OUT_OF_BOUNDS
            elif name not in self._in_place:
                effects[name] = CHANGED
        return effects


@dataclass(eq=False)
class Subject(ABC):
    callee: Callee
    device: str = "cpu"
    path: str = ""  # by default the backend's usual one
    notes: list[str] = field(default_factory=list)  # what had to be done differently, for the report
    tf32: bool = False  # whether the framework's float32 matmuls may use it on a GPU
    pending: ContextLost | None = None  # met before the search began, which raises it again

    backend: ClassVar[str]
    refusals: ClassVar[tuple[str, ...]] = ()  # how the framework's own ops say that they don't take an input

    def __post_init__(self) -> None:
        self.path = self.path or usual_path(self.backend)

    @property
    def compiles(self) -> bool:
        """Whether a new shape is expensive."""
        return self.backend == "jax" or self.path == "compile"

    @property
    def has_layouts(self) -> bool:
        # To a compiler each layout is another signature, and a dual tensor can't have stride 0.
        return not self.compiles and self.path != FORWARD

    @property
    def _shares_the_gpu_context(self) -> bool:
        return self.device != "cpu"

    def run(self, case: Case, *, interleaved: bool = False) -> Outcome:
        """With `interleaved`, another forward call comes between this one and its backward, as in a deeper model."""
        if (pending := self.pending) is not None:
            self.pending = None
            raise pending
        if self._shares_the_gpu_context and context.is_lost:
            raise UsageError("An earlier kernel destroyed this process's GPU context. Run this in another process.")
        try:
            with exit_as_error():
                return self._run(case, interleaved)
        except Exception as error:
            if self._shares_the_gpu_context and loses_the_context(str(error)):
                context.is_lost = True
                raise ContextLost(case, error) from error
            if self.callee.origin is None and any(refusal in str(error) for refusal in self.refusals):
                raise Unsupported(str(error).splitlines()[0]) from error
            raise

    @abstractmethod
    def _run(self, case: Case, interleaved: bool) -> Outcome: ...

    def close(self) -> None:  # noqa: B027  # most subjects hold nothing
        """Releases what running took. The subject can still be run again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def returned(self, result: Any, args: Mapping[str, Any]) -> Any:
        """A function that works in place and returns nothing has the array that it wrote as its output."""
        written = [array for name, array in args.items() if name in self.callee.in_place]
        return tuple(written) if result is None and written else result


def decoy(case: Case) -> dict[str, Array]:
    """Other valid inputs of the same shapes."""
    return {name: np.array(np.flip(array), order="C") for name, array in case.inputs.items()}


def fits_upstream(case: Case, shapes: Iterable[Iterable[int]]) -> bool:
    """Whether the backward pass can run. If not, the outputs' shapes are the finding."""
    return bool(case.upstream) and [tuple(shape) for shape in shapes] == [each.shape for each in case.upstream]


def by_slot(case: Case, outputs: Iterable[Array], gradients: Iterable[Array | None] | None) -> dict[str, Array | None]:
    listed = list(outputs)
    results: dict[str, Array | None] = {output_slot(index, len(listed)): each for index, each in enumerate(listed)}
    if gradients is not None:
        results |= zip(map(gradient_slot, case.differentiable), gradients, strict=True)
    return results


def by_slot_with_tangents(
    case: Case, passes: Sequence[Passes], read: Callable[[Any], Array]
) -> dict[str, Array | None]:
    """`passes` holds the outputs and gradients and, on the paths that take tangents, then theirs."""
    results: dict[str, Array | None] = {}
    for is_tangent, (outputs, gradients) in enumerate(passes):
        returned = None if gradients is None else [None if each is None else read(each) for each in gradients]
        for slot, each in by_slot(case, map(read, outputs), returned).items():
            results[tangent_slot(slot) if is_tangent else slot] = each
    return results

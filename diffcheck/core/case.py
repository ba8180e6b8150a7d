"""A case is one call, and an outcome is what a subject made of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from diffcheck.strategies.formats import FORMATS, Array, Format, coarsest, format_of
from diffcheck.strategies.layouts import CONTIGUOUS

from .pattern import USUAL, Calling, Pattern
from .slot import Role, Slot

# Part of the fixture format, which stores no tangents. Uneven, of prime length, and exact in every dtype.
_TANGENT_PATTERN = (0.75, -0.5, 1.0, 0.25, -1.25, 0.625, -0.875, 1.5, -0.375, 0.5, -1.0, 1.125, -0.625)


@dataclass(frozen=True, eq=False)
class Value:
    array: Array  # on the host; where only the oracle will see it, it may be wider than its format
    format: Format
    layout: str = CONTIGUOUS
    needs_gradient: bool = False
    is_state: bool = False  # the call is meant to update it, so its new value is a result

    @classmethod
    def of(
        cls, array: Array, layout: str = CONTIGUOUS, *, needs_gradient: bool = False, is_state: bool = False
    ) -> "Value":
        fmt = format_of(array.dtype)
        return cls(array, fmt, layout, needs_gradient and fmt.is_computed, is_state)


class Focus(NamedTuple):
    """What the accuracy test found wrong in many cases, and so asks of one of them alone."""

    slot: Slot
    statistic: str
    part: str  # of the result
    baseline: str


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    dtype: str  # the one under test; a value may have another
    values: Mapping[Slot, Value]  # the inputs, then an upstream gradient for each output if the backward is checked
    options: Mapping[str, Any]  # passed by keyword
    tight: bool = False  # cases like it keep landing outside the allowance, so here that is a failure
    focus: Focus | None = None  # with one, the case is judged by that statistic, and not element by element
    choices: tuple[Array, ...] = ()  # indices that a subject returned: among ties, its reference chooses as they do
    pattern: Pattern = USUAL

    @classmethod
    def of(
        cls, op: str, dtype: str, inputs: Mapping[str, Array], options: Mapping[str, Any], fixed: Collection[str] = ()
    ) -> "Case":
        """A forward call on contiguous arrays. All floating-point ones need a gradient, but those named `fixed`."""
        values = {Slot.input(name): Value.of(x, needs_gradient=name not in fixed) for name, x in inputs.items()}
        return cls(op, dtype, values, options)

    @cached_property
    def inputs(self) -> dict[str, Array]:
        return {str(slot): value.array for slot, value in self.values.items() if slot.role is Role.INPUT}

    @cached_property
    def upstream(self) -> tuple[Array, ...]:
        return tuple(value.array for slot, value in self.values.items() if slot.role is Role.UPSTREAM)

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(str(slot) for slot, value in self.values.items() if value.needs_gradient)

    @cached_property
    def twins(self) -> tuple[str, ...]:
        """The inputs that are one tensor. Once a change has parted their values, they no longer are."""
        names = self.pattern.inputs if self.pattern.calling is Calling.ONE_TENSOR else ()
        return names if len({(self.inputs[x].shape, self.inputs[x].tobytes()) for x in names}) == 1 else ()

    @cached_property
    def asked(self) -> tuple[str, ...]:
        """The inputs whose gradients are results."""
        if not self.upstream or self.pattern.calling in (Calling.NO_GRAD, Calling.INFERENCE):
            return ()
        spared = self.pattern.inputs if self.pattern.calling is Calling.FROZEN else self.twins[1:]
        return tuple(name for name in self.differentiable if name not in spared)

    def of_asked(self, gradients: Mapping[str, Any]) -> dict[Slot, Any]:
        """From the gradient of each input. One tensor gets the sum of those of all its places."""
        results = {Slot.gradient(name): gradients[name] for name in self.asked}
        for name in self.twins[1:] if results else ():
            results[Slot.gradient(self.twins[0])] = results[Slot.gradient(self.twins[0])] + gradients[name]
        return results

    @cached_property
    def arithmetic(self) -> Format:
        """The coarsest format in which a sound kernel might compute a step."""
        return coarsest(self.format, *(value.format for value in self.values.values()))

    @property
    def args(self) -> tuple[Array, ...]:
        return tuple(self.inputs.values())

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def size(self) -> int:
        return sum(array.size for array in self.args)

    @property
    def layouts(self) -> dict[Slot, str]:
        """Those that aren't contiguous."""
        return {slot: value.layout for slot, value in self.values.items() if value.layout != CONTIGUOUS}

    @property
    def signature(self) -> str:
        """All that a compiler specialises on."""
        return repr(([(each.array.shape, each.format.name) for each in self.values.values()], self.options, self.asked))

    @property
    def tangents(self) -> dict[str, Array]:
        """The direction in which forward mode and second derivatives move each input. A symmetric one stays so."""
        tangents = {}
        for index, name in enumerate(self.differentiable):
            x = self.inputs[name]
            tangent = np.resize(np.roll(_TANGENT_PATTERN, -5 * index), x.size).reshape(x.shape)
            is_symmetric = x.ndim > 1 and np.array_equal(x, x.mT)
            tangents[name] = self.input(name).format.round((tangent + tangent.mT) / 2 if is_symmetric else tangent)
        return tangents

    def input(self, name: str) -> Value:
        return self.values[Slot.input(name)]

    def state(self, inputs: Mapping[str, Any]) -> dict[Slot, Any]:
        """Those of these arrays that are results once the call has run."""
        return {Slot(Role.STATE, str(slot)): inputs[str(slot)] for slot, each in self.values.items() if each.is_state}

    def with_value(self, slot: Slot, **changes: Any) -> "Case":
        return replace(self, values={**self.values, slot: replace(self.values[slot], **changes)})

    def with_inputs(self, arrays: Mapping[str, Array]) -> "Case":
        changed = {Slot.input(name): replace(self.input(name), array=array) for name, array in arrays.items()}
        return replace(self, values={**self.values, **changed})

    def with_upstream(self, arrays: Sequence[Array] = ()) -> "Case":
        """Without any, only the forward pass is checked. Those that it had keep their formats and layouts."""
        if not arrays and not self.upstream:
            return self
        values = {slot: value for slot, value in self.values.items() if slot.role is Role.INPUT}
        for slot, array in zip(Slot.numbered(Role.UPSTREAM, len(arrays)), arrays, strict=True):
            values[slot] = replace(self.values[slot], array=array) if slot in self.values else Value.of(array)
        return replace(self, values=values)

    def contiguous(self) -> "Case":
        return replace(self, values={slot: replace(each, layout=CONTIGUOUS) for slot, each in self.values.items()})

    def converted(self, fmt: Format, *, rounds: bool = True) -> "Case":
        """The same call with all its arithmetic in one format."""
        changed = {
            slot: replace(each, array=fmt.round(each.array) if rounds else each.array, format=fmt)
            for slot, each in self.values.items()
            if each.format.is_computed
        }
        return replace(self, dtype=fmt.name, values={**self.values, **changed})


@dataclass(frozen=True)
class Outcome:
    results: Mapping[Slot, Array | None]  # None is a gradient that doesn't exist
    side_effects: Mapping[Slot, str] = field(default_factory=dict)  # what was done to which array
    has_backward: bool = True  # False for a function that brings none, on a backend that can't derive one
    shared: Mapping[Slot, str] = field(default_factory=dict)  # with what an output shares its memory


class Unsupported(Exception):
    """A framework explicitly refuses this case."""

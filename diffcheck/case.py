"""The plain data that flows from the strategies to the subjects and the oracle."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from diffcheck.strategies.formats import FORMATS, Array, Format, is_float
from diffcheck.strategies.layouts import CONTIGUOUS


def output_slot(index: int, count: int) -> str:
    return "output" if count == 1 else f"output {index}"


def upstream_slot(index: int, count: int) -> str:
    return "upstream" if count == 1 else f"upstream {index}"


def gradient_slot(name: str) -> str:
    return f"gradient of {name}"


def is_gradient(slot: str) -> bool:
    return slot.startswith("gradient of ")


@dataclass(frozen=True, eq=False)
class Case:
    """One call of an op, with concrete arrays."""

    op: str
    dtype: str
    inputs: Mapping[str, Array]
    options: Mapping[str, Any]
    upstream: tuple[Array, ...]  # the gradient that arrives at each output; none when only the forward is checked
    layouts: Mapping[str, str] = field(default_factory=dict)  # by the keys of `arrays`; absent means contiguous

    @property
    def args(self) -> tuple[Array, ...]:
        return tuple(self.inputs.values())

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def floats(self) -> tuple[str, ...]:
        """The names of the inputs that have a gradient."""
        return tuple(name for name, array in self.inputs.items() if is_float(array))

    @property
    def arrays(self) -> dict[str, Array]:
        """The inputs, then the upstream gradients."""
        count = len(self.upstream)
        return {**self.inputs, **{upstream_slot(index, count): array for index, array in enumerate(self.upstream)}}

    def layout(self, name: str) -> str:
        return self.layouts.get(name, CONTIGUOUS)

    def with_array(self, name: str, array: Array) -> "Case":
        arrays = list((self.arrays | {name: array}).values())
        inputs = dict(zip(self.inputs, arrays, strict=False))
        return Case(self.op, self.dtype, inputs, self.options, tuple(arrays[len(inputs) :]), self.layouts)


@dataclass(frozen=True)
class Outcome:
    """What a subject made of a case."""

    results: Mapping[str, Array | None]  # outputs and gradients, by slot; None is a gradient that doesn't exist
    side_effects: Mapping[str, str] = field(default_factory=dict)  # what was done to which array


class Unsupported(Exception):
    """A framework explicitly refuses this case."""

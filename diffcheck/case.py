"""The plain data that flows from the strategies to the subjects and the oracle."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from diffcheck.strategies.formats import FORMATS, Array, Format, is_float
from diffcheck.strategies.layouts import CONTIGUOUS

TANGENT = "tangent of "
# Part of the fixture format, which stores no tangents. Uneven, of prime length, and exact in every dtype.
_TANGENT_PATTERN = (0.75, -0.5, 1.0, 0.25, -1.25, 0.625, -0.875, 1.5, -0.375, 0.5, -1.0, 1.125, -0.625)


def output_slot(index: int, count: int) -> str:
    return "output" if count == 1 else f"output {index}"


def upstream_slot(index: int, count: int) -> str:
    return "upstream" if count == 1 else f"upstream {index}"


def gradient_slot(name: str) -> str:
    return f"gradient of {name}"


def tangent_slot(slot: str) -> str:
    return TANGENT + slot


def is_tangent(slot: str) -> bool:
    return slot.startswith(TANGENT)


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
    fixed: frozenset[str] = frozenset()  # floating-point inputs that have no gradient
    tight: bool = False  # cases like it keep landing outside the allowance, so here that is a failure

    @property
    def args(self) -> tuple[Array, ...]:
        return tuple(self.inputs.values())

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name, array in self.inputs.items() if is_float(array) and name not in self.fixed)

    @property
    def arrays(self) -> dict[str, Array]:
        """The inputs, then the upstream gradients."""
        count = len(self.upstream)
        return {**self.inputs, **{upstream_slot(index, count): array for index, array in enumerate(self.upstream)}}

    @property
    def tangents(self) -> dict[str, Array]:
        """The direction in which forward mode and second derivatives move each input. A symmetric one stays so."""
        tangents = {}
        for index, name in enumerate(self.differentiable):
            x = self.inputs[name]
            tangent = np.resize(np.roll(_TANGENT_PATTERN, -5 * index), x.size).reshape(x.shape)
            is_symmetric = x.ndim > 1 and np.array_equal(x, x.mT)
            tangents[name] = self.format.round((tangent + tangent.mT) / 2 if is_symmetric else tangent)
        return tangents

    def layout(self, name: str) -> str:
        return self.layouts.get(name, CONTIGUOUS)

    def with_array(self, name: str, array: Array) -> "Case":
        arrays = list((self.arrays | {name: array}).values())
        inputs = dict(zip(self.inputs, arrays, strict=False))
        return replace(self, inputs=inputs, upstream=tuple(arrays[len(inputs) :]))


@dataclass(frozen=True)
class Outcome:
    """What a subject made of a case."""

    results: Mapping[str, Array | None]  # outputs and gradients, by slot; None is a gradient that doesn't exist
    side_effects: Mapping[str, str] = field(default_factory=dict)  # what was done to which array
    has_backward: bool = True  # False for a NumPy or CuPy function that brings none


class Unsupported(Exception):
    """A framework explicitly refuses this case."""

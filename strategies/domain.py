"""Everything that an op accepts: its inputs, their sizes and its options."""

import bisect
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from .formats import Format, Shape
from .spec import BATCH, BROADCAST_BATCH, Dim, Input, SpecError, dimension_names

LARGEST_SIZE = 2**31


@dataclass(frozen=True)
class Axis:
    """An option that says where the spec's last dimension stands. `fixed` pins it."""

    fixed: int | None = None


@dataclass(frozen=True)
class SizeOf:
    """An option that equals the size of a dimension."""

    dim: str


@dataclass(frozen=True)
class FromShape:
    """An option whose valid values, the default first, depend on the first input's shape."""

    choices: Callable[[Shape], Sequence[Any]]


@dataclass(frozen=True)
class ByDtype:
    """One of an option's listed values, which depends on the dtype under test."""

    value: Callable[[Format], Any]


@dataclass(frozen=True)
class Rare:
    """Last in an option's list: values that the op takes, but that a sound kernel may refuse."""

    values: tuple[Any, ...]


def option_value(listed: Any, fmt: Format) -> Any:
    return listed.value(fmt) if isinstance(listed, ByDtype) else listed


Option: TypeAlias = Sequence[Any] | Axis | SizeOf | FromShape  # a sequence lists the values, the default first


def batch_label(position: int) -> str:
    """The name of a batch axis. They are counted from the right, as broadcasting aligns them."""
    return f"{BATCH}{position}"


def is_batch(label: str) -> bool:
    return label.startswith(BATCH)


@dataclass(frozen=True)
class Domain:
    inputs: tuple[Input, ...]
    options: Mapping[str, Option] = field(default_factory=dict)
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # ascending; absent means any
    batch_ranks: Sequence[int] = range(4)
    reduces: tuple[str, ...] = ()  # dimensions worth testing at lengths that float16 can't count
    passed: frozenset[str] | None = None  # the options that the subject takes; None means all
    contiguous: bool = False
    requires: Callable[..., bool] = lambda: True  # of the dimensions and options that it names
    quick_sizes: Mapping[str, float] = field(default_factory=dict)  # beyond these, the reference is slow
    floors: tuple[tuple[str | int, Dim], ...] = ()  # each of these sizes is at least that product
    rare: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # further values of options
    may_be_empty: tuple[str, ...] = ()  # named dimensions that are 0 in a rare case
    other_ids: bool = True  # whether ids may come in the other of int32 and int64 too

    @cached_property
    def dims(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*dimension_names(self.inputs), *(i.bound for i in self.inputs if i.bound)]))

    @cached_property
    def constrained(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.requires).parameters)

    @cached_property
    def fixed(self) -> frozenset[str]:
        return frozenset(each.name for each in self.inputs if each.is_fixed)

    @property
    def is_mixed(self) -> bool:
        """Whether some floating-point input has a dtype of its own."""
        return any(each.dtype for each in self.inputs if each.is_float)

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name in self.floats if name not in self.fixed)

    @cached_property
    def floats(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.inputs if each.is_float)

    @cached_property
    def targets(self) -> tuple[str, ...]:
        """The inputs that get hard values together."""
        return tuple(each.name for each in self.inputs if each.is_float and not each.is_parameter) or self.floats

    @cached_property
    def axis_option(self) -> str | None:
        return next((name for name, option in self.options.items() if isinstance(option, Axis)), None)

    def allowed(self, label: str) -> Sequence[int]:
        """The sizes that a dimension may take. Only batch axes may be empty."""
        if is_batch(label):
            return self.sizes.get(BATCH, range(LARGEST_SIZE))
        return self.sizes.get(label, range(1, LARGEST_SIZE))

    def nearest(self, label: str, wanted: int) -> int:
        """The least allowed size from `wanted` up, or else the largest."""
        allowed = self.allowed(label)
        return allowed[min(bisect.bisect_left(allowed, wanted), len(allowed) - 1)]

    def accepts(self, sizes: Mapping[str, int], options: Mapping[str, Any]) -> bool:
        """Whether these sizes and options go together."""
        return self.requires(*({**sizes, **options}[name] for name in self.constrained))

    def has_room(self, sizes: Mapping[str, int]) -> bool:
        return all(product((size,), sizes) >= product(dim, sizes) for size, dim in self.floors)

    def takes(self, option: str) -> bool:
        return self.passed is None or option in self.passed

    def axes(self, each: Input, rank: int, options: Mapping[str, Any]) -> tuple[Dim, ...]:
        """What each axis of an input of this rank stands for."""
        batch_rank = rank - each.fixed_rank
        if batch_rank < 0 or (batch_rank and each.batch is None):
            raise SpecError(f"{each.name} can't have {rank} axes")
        axes: list[Dim] = []
        for dim in each.dims:
            if dim in ((BATCH,), (BROADCAST_BATCH,)):
                axes.extend((batch_label(position),) for position in reversed(range(batch_rank)))
            else:
                axes.append(dim)
        if self.moves_axis(each):
            axis = options[self.axis_option or ""]
            if not -rank <= axis < rank:
                raise SpecError(f"{each.name} has no axis {axis}")
            axes.insert(axis % rank, axes.pop())
        return tuple(axes)

    def moves_axis(self, each: Input) -> bool:
        """Whether the axis option applies to this input: but for the last, it has the first input's dimensions."""
        first = self.inputs[0].dims
        return self.axis_option is not None and len(each.dims) == len(first) and each.dims[:-1] == first[:-1]

    def solve(self, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> dict[str, int]:
        """The size of each dimension, given the shapes. Raises `SpecError` if they don't fit the spec."""
        sizes = {option.dim: options[name] for name, option in self.options.items() if isinstance(option, SizeOf)}
        equations = [
            (dim, size, each)
            for each in self.inputs
            for dim, size in zip(self.axes(each, len(shapes[each.name]), options), shapes[each.name], strict=True)
        ]
        # Plain dimensions first, so that products have one unknown; a 1 that may broadcast last.
        for dim, size, each in sorted(equations, key=lambda row: (len(row[0]), row[1] == 1)):
            unknown = [factor for factor in dim if isinstance(factor, str) and factor not in sizes]
            if unknown:
                sizes |= dict.fromkeys(unknown, 1)
                sizes[unknown[0]] = size // max(product(dim, sizes), 1)
            stretched = size == 1 and each.batch == BROADCAST_BATCH and is_batch(str(dim[0]))
            if product(dim, sizes) != size and not stretched:
                raise SpecError(f"{each.name} has shape {list(shapes[each.name])}, which doesn't fit the other inputs")
        return sizes


def product(dim: Dim, sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[factor] if isinstance(factor, str) else factor for factor in dim)

"""Smaller cases that are still valid calls: a dimension is cut in every array that has it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from diffcheck.core.case import Case
from diffcheck.errors import Refused
from diffcheck.ops.declaration import Op
from diffcheck.strategies.domain import Axis, Domain, FromShape, SizeOf, batch_label, is_batch
from diffcheck.strategies.formats import Array, Shape
from diffcheck.strategies.spec import BATCH, Dim, Input

from .generate import output_shapes


def dimension_sizes(domain: Domain, case: Case) -> dict[str, int]:
    return domain.solve({name: array.shape for name, array in case.inputs.items()}, case.options)


def _axes(domain: Domain, each: Input, case: Case) -> tuple[Dim, ...]:
    return domain.axes(each, case.inputs[each.name].ndim, case.options)


def _cut(array: Array, axes: Sequence[Dim], sizes: Mapping[str, int], label: str, kept: Array) -> Array:
    for axis, dim in enumerate(axes):
        if label in dim and array.shape[axis] > 1:  # at 1 it broadcasts
            factors = [sizes[factor] if isinstance(factor, str) else factor for factor in dim]
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            split = array.reshape(*before, *factors, *after)
            for position in (place for place, factor in enumerate(dim) if factor == label):
                split, factors[position] = split.take(kept, axis + position), len(kept)
            array = split.reshape(*before, int(np.prod(factors)), *after)
    return array


def _refit(array: Array, shape: Shape, size: int, kept: Array) -> Array:
    """An upstream gradient for a smaller output. An axis that shrank as the dimension did keeps the same elements."""
    if array.ndim != len(shape) or not array.size:
        return np.resize(array, shape) if array.size else np.ones(shape, array.dtype)
    for axis, (old, new) in enumerate(zip(array.shape, shape, strict=True)):
        if old != new:
            array = array.take(kept if (old, new) == (size, len(kept)) else np.arange(new) % old, axis)
    return array


def rebuilt(
    op: Op, case: Case, inputs: Mapping[str, Array], options: Mapping[str, Any], size: int = 0, kept: Any = ()
) -> Case | None:
    """`case` with other inputs and options, and whatever depends on them brought into line. None if they clash."""
    options = dict(options)
    first = op.domain.inputs[0].name
    for name, option in op.domain.options.items():
        if isinstance(option, FromShape) and options[name] not in (valid := option.choices(inputs[first].shape)):
            earlier = list(option.choices(case.inputs[first].shape))
            options[name] = valid[min(earlier.index(options[name]) if options[name] in earlier else 0, len(valid) - 1)]
    case = replace(case.with_inputs(inputs), options=options)
    if not op.domain.accepts(sizes := dimension_sizes(op.domain, case), options) or not op.domain.has_room(sizes):
        return None
    try:
        shapes = output_shapes(op, case).values() if case.upstream else ()
    except Refused:
        return None
    return case.with_upstream(
        [_refit(array, shape, size, kept) for array, shape in zip(case.upstream, shapes, strict=False)]
    )


def take(op: Op, case: Case, label: str, indices: Sequence[int]) -> Case | None:
    """The case with only these positions of one dimension."""
    domain, kept = op.domain, np.asarray(indices, np.intp)
    sizes = dimension_sizes(domain, case)
    inputs = {}
    for each in domain.inputs:
        array = _cut(case.inputs[each.name], _axes(domain, each, case), sizes, label, kept)
        ignored = case.options.get(each.ignored, each.padding)
        is_ignored = False if ignored is None else array == ignored
        if each.bound == label:
            renumbered = np.zeros(sizes[label], array.dtype)
            renumbered[kept] = np.arange(len(kept))
            renumbered = (
                np.searchsorted(kept, array).clip(max=len(kept) - 1)
                if each.traits
                else renumbered.take(array, mode="clip")
            )
            array = np.where(is_ignored, array, renumbered).astype(array.dtype)
        elif each.kind == "distribution":
            wide = array.astype(np.float64) + case.input(each.name).format.tiny
            array = case.input(each.name).format.round(wide / wide.sum(-1, keepdims=True))
        if each.traits:
            shaped = each.with_traits(
                np.where(is_ignored, 0, array) if each.padding else array, sizes | {label: len(kept)}
            )
            array = np.where(is_ignored, array, shaped.astype(array.dtype))
        inputs[each.name] = array
    counts = {name: len(kept) for name, option in domain.options.items() if option == SizeOf(label)}
    return rebuilt(op, case, inputs, {**case.options, **counts}, sizes[label], kept)


def without_axis(op: Op, case: Case, label: str) -> Case | None:
    """The case without a batch axis of size 1, if its domain allows that."""
    domain = op.domain
    if sum(map(is_batch, dimension_sizes(domain, case))) - 1 not in domain.batch_ranks:
        return None
    inputs, options = dict(case.inputs), dict(case.options)
    for each in domain.inputs:
        axes = _axes(domain, each, case)
        if (label,) not in axes:
            continue
        dropped = axes.index((label,))
        inputs[each.name] = inputs[each.name].squeeze(dropped)
        if (name := domain.axis_option) and each is domain.inputs[0]:
            axis = case.options[name]
            options[name] = axis - (axis > dropped) if axis >= 0 else axis + (axis % len(axes) < dropped)
            if domain.options[name] != Axis() and options[name] != axis:
                return None
    return rebuilt(op, case, inputs, options)


def with_one_batch_axis(op: Op, case: Case) -> Case | None:
    """The same elements with the batch axes merged, so that their total can shrink one by one."""
    domain, sizes = op.domain, dimension_sizes(op.domain, case)
    batch = tuple(sizes[label] for label in batch_labels(sizes))
    has_rows_last = domain.axis_option is None or case.options[domain.axis_option] == -1
    if (
        len(batch) < 2
        or 1 not in domain.batch_ranks
        or math.prod(batch) not in domain.allowed(BATCH)
        or not has_rows_last
    ):
        return None
    inputs = dict(case.inputs)
    for each in (each for each in domain.inputs if each.batch):
        start, shape = each.dims.index((each.batch or "",)), inputs[each.name].shape
        if shape[start : start + len(batch)] != batch or len(shape) != each.fixed_rank + len(batch):
            return None
        inputs[each.name] = inputs[each.name].reshape(*shape[:start], math.prod(batch), *shape[start + len(batch) :])
    return rebuilt(op, case, inputs, case.options)


def with_last_axis(op: Op, case: Case) -> Case | None:
    """The same call with its rows along the default axis."""
    domain, name = op.domain, op.domain.axis_option
    if name is None or domain.options[name] != Axis() or (axis := case.options[name]) == -1:
        return None
    rank = case.args[0].ndim
    moved = {each.name for each in domain.inputs if domain.moves_axis(each)}
    inputs = {key: np.moveaxis(array, axis, -1).copy() if key in moved else array for key, array in case.inputs.items()}
    upstream = tuple(np.moveaxis(array, axis, -1).copy() if array.ndim == rank else array for array in case.upstream)
    return rebuilt(op, case.with_upstream(upstream), inputs, {**case.options, name: -1})


def describe_dimension(domain: Domain, case: Case, label: str) -> str:
    """A dimension's name, or for a batch axis where to find it."""
    if is_batch(label):
        for each in domain.inputs:
            if (label,) in (axes := _axes(domain, each, case)):
                return f"{each.name}.shape[{axes.index((label,))}]"
    return label


def batch_labels(sizes: Mapping[str, int]) -> list[str]:
    return [batch_label(position) for position in reversed(range(sum(map(is_batch, sizes))))]

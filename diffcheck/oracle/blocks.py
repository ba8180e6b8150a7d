"""Cuts a large case into blocks of rows, so that its reference needs no more memory than one block's."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import OUTPUT, Slot
from diffcheck.native.processors import HOST, Processor
from diffcheck.ops.declaration import Op
from diffcheck.strategies.domain import is_batch
from diffcheck.strategies.formats import Shape
from diffcheck.strategies.spec import BATCH

from .allowance import evaluate, widen

BLOCK_ELEMENTS = 2**22  # the simulator holds some forty float64 arrays of this size
_ON_HOST = 2**17  # elements; such blocks stay in the processor's cache, while a GPU wants large ones
_HELD_BLOCKS = 16
Index: TypeAlias = tuple[slice, ...]


@dataclass(frozen=True)
class Block:
    case: Case
    places: dict[Slot, Index]  # where its results lie in the whole case's, by slot


def block_size(processor: Processor) -> int:
    return min(BLOCK_ELEMENTS, _ON_HOST) if processor is HOST else BLOCK_ELEMENTS


def is_row(op: Op, label: str) -> bool:
    return (BATCH if is_batch(label) else label) in op.rows


def footprint(op: Op, case: Case) -> int:
    """About how many elements the reference's largest array has. Attention's is larger than any input."""
    sizes = op.domain.solve({name: array.shape for name, array in case.inputs.items()}, case.options)
    within = [size for label, size in sizes.items() if not is_row(op, label)]
    largest = max(array.size for array in case.args)
    return max(largest, math.prod(sizes.values()) // min(within)) if op.rows and within and largest else largest


def is_large(op: Op, case: Case) -> bool:
    largest = max((array.size for array in case.args), default=0)
    return largest**2 > BLOCK_ELEMENTS and footprint(op, case) > BLOCK_ELEMENTS  # the first is far quicker to tell


def is_held(op: Op, case: Case) -> bool:
    """Whether its whole reference fits in some gigabytes."""
    return not is_large(op, case) or footprint(op, case) <= _HELD_BLOCKS * BLOCK_ELEMENTS


def is_huge(op: Op, case: Case) -> bool:
    """Whether it can be judged only in blocks."""
    return bool(op.rows) and not is_held(op, case)


class Blocks:
    """Those of a case, along the op's independent rows. They are views, made when they are wanted."""

    def __init__(self, op: Op, case: Case, processor: Processor = HOST) -> None:
        self._op, self._case = op, case
        most = block_size(processor)
        self._axes = {i.name: op.domain.axes(i, case.inputs[i.name].ndim, case.options) for i in op.domain.inputs}
        leading = zip(self._axes[op.domain.inputs[0].name], case.args[0].shape, strict=True)
        rows = itertools.takewhile(lambda row: len(row[0]) == 1 and is_row(op, str(row[0][0])), leading)
        self._sizes: dict[object, int] = dict(rows)
        self._steps, left = dict[object, int](), footprint(op, case)
        for dim, size in self._sizes.items():
            left //= size
            self._steps[dim] = min(max(most // left, 1), size)
        # A mean is the sum of the blocks' sums, over the count of the whole.
        self.reduction = case.options.get("reduction", "none")

    def __len__(self) -> int:
        return math.prod(math.ceil(size / self._steps[dim]) for dim, size in self._sizes.items())

    @property
    def rows(self) -> int:
        return math.prod(self._sizes.values())

    @cached_property
    def divisor(self) -> np.float64:
        """What the sum of the blocks' outputs is divided by."""
        if self.reduction != "mean":
            return np.float64(1)
        case, ignoring = self._case, [each for each in self._op.domain.inputs if each.ignored]
        return np.float64(next(((case.inputs[i.name] != case.options[i.ignored]).sum() for i in ignoring), self.rows))

    @cached_property
    def summed(self) -> frozenset[Slot]:
        """The results to which several blocks add, such as a loss or the gradient of a weight."""
        cut = {dim for dim, size in self._sizes.items() if self._steps[dim] < size}
        shared = [name for name in self._case.differentiable if not cut <= set(self._axes[name])]
        gradients = frozenset(map(Slot.gradient, shared if self._case.upstream else ()))
        return gradients | {OUTPUT} if self._is_reduced else gradients

    @property
    def _is_reduced(self) -> bool:
        return bool(self.reduction != "none")

    def output_shape(self) -> Shape:
        block = next(iter(self)).case.with_upstream()
        no_rows = {name: tuple(slice(0 if dim in self._sizes else None) for dim in x) for name, x in self._axes.items()}
        try:  # one row may take seconds, as a head of attention does
            output = evaluate(self._op, block.with_inputs({name: x[no_rows[name]] for name, x in block.inputs.items()}))
        except (ValueError, IndexError, ZeroDivisionError):  # a reference need not take empty arrays
            output = evaluate(self._op, block)
        return () if self._is_reduced else (*self._sizes.values(), *output[OUTPUT].shape[len(self._sizes) :])

    def __iter__(self) -> Iterator[Block]:
        case, divisor = self._case, self.divisor
        options = {**case.options, "reduction": "sum"} if self._is_reduced else case.options
        for starts in itertools.product(*(range(0, size, self._steps[dim]) for dim, size in self._sizes.items())):
            cuts = {dim: slice(start, start + self._steps[dim]) for dim, start in zip(self._sizes, starts, strict=True)}
            places = {
                name: tuple(
                    cuts.get(dim, slice(None)) if size > 1 else slice(None)
                    for dim, size in zip(self._axes[name], array.shape, strict=True)
                )
                for name, array in case.inputs.items()
            }
            output: Index = () if self._is_reduced else tuple(cuts.values())
            upstream = tuple(np.asarray(widen(g) / divisor) if self._is_reduced else g[output] for g in case.upstream)
            inputs = {name: array[places[name]] for name, array in case.inputs.items()}
            block = replace(case.contiguous().with_inputs(inputs).with_upstream(upstream), options=options)
            yield Block(block, {OUTPUT: output} | {Slot.gradient(name): places[name] for name in case.differentiable})

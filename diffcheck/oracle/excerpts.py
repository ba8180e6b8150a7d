"""Cuts one row, or one head, out of a case that is too large to simulate, so that it can be simulated alone."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Mismatch
from diffcheck.ops.declaration import Op
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import Array, Shape

from .allowance import own_roundoff, widen
from .judge import Returned, Run

_LARGEST, _WITH_PARAMETERS = 2**22, 2**25  # elements of its inputs
_FEWEST = 16  # elements of a result; fewer may be the same by chance, as saturated ones are


class Excerpt(NamedTuple):
    op: Op  # it takes these sizes alone
    case: Case
    results: Returned  # the subject's, but the reference's where other rows add to a result


class _Row(NamedTuple):
    sizes: Shape  # of the leading axes
    place: tuple[int, ...]

    def of(self, array: Array) -> Array:
        """Cut along the leading axes that it shares. At 1 an axis broadcasts."""
        places: list[Any] = []
        for size, wanted, place in zip(array.shape, self.sizes, self.place, strict=False):
            if size not in (wanted, 1):
                break
            places.append(slice(place, place + 1) if size > 1 else slice(None))
        return np.asarray(array[tuple(places)])

    def cases(self, op: Op, case: Case) -> Iterator[Case]:
        """A vector may have the length of the rows by chance, as a weight of 4,096 does beside 4,096 tokens."""
        values, depth = case.contiguous().values, len(self.sizes)
        parameters = frozenset(Slot.input(each.name) for each in op.domain.inputs if each.is_parameter)
        vectors = {slot for slot, x in values.items() if x.array.ndim <= depth and x.format.is_computed}
        for whole in dict.fromkeys((parameters, parameters | vectors)):
            cut = {slot: x if slot in whole else replace(x, array=self.of(x.array)) for slot, x in values.items()}
            smaller, spared = replace(case, values=cut), sum(values[slot].array.size for slot in parameters)
            if smaller.size <= min(_LARGEST + spared, _WITH_PARAMETERS, case.size - 1):
                yield smaller


@lru_cache(maxsize=8)  # so that what is learnt of an op is learnt once
def _at(
    op: Op, shapes: tuple[Shape, ...], sizes: tuple[tuple[str, int], ...], options: tuple[tuple[str, Any], ...]
) -> Op:
    pairs = zip(op.domain.inputs, shapes, strict=True)
    inputs = tuple(replace(each, dims=tuple((size,) for size in shape)) for each, shape in pairs)
    domain = Domain(inputs, {name: (x,) for name, x in options}, {label: (size,) for label, size in sizes})
    return replace(op, domain=domain, most_work=math.inf, intended=None)


def _is_mostly_same(got: Array | None, like: Array, case: Case) -> bool:
    if got is None or got.shape != like.shape:
        return False
    expected = widen(like)
    differing = np.abs(widen(got) - expected) > own_roundoff(expected, case.arithmetic)
    return bool(2 * np.count_nonzero(differing) <= np.count_nonzero(expected))


def _pinned(op: Op, whole: Case, smaller: Case) -> Op:
    """The sizes that ids index are still those of the whole."""
    sizes = op.domain.solve({name: x.shape for name, x in whole.inputs.items()}, whole.options)
    return _at(op, tuple(x.shape for x in smaller.args), tuple(sizes.items()), tuple(whole.options.items()))


def excerpts_at(
    op: Op, case: Case, wrong: Mismatch, ours: Returned, theirs: Returned, reference: Run
) -> Iterator[Excerpt]:
    """Those with the worst element, the smallest first, whose outputs by the reference are as in the whole case."""
    outputs = {slot: y for slot, y in theirs.items() if y is not None and not slot.is_gradient}
    for depth in range(len(shape := wrong.failing.shape), 0, -1):
        row, is_too_fine = _Row(shape[:depth], wrong.index[:depth]), depth > 1 and math.prod(shape[depth:]) < _FEWEST
        if is_too_fine or any(y.shape[:depth] != row.sizes for y in outputs.values()):
            continue
        for smaller in row.cases(op, case):
            count, pairs = math.prod(row.sizes), zip(case.inputs.items(), smaller.args, strict=True)
            shared = {Slot.gradient(name) for (name, x), part in pairs if x.size < count * part.size}
            results = {} if wrong.slot in shared else reference(smaller)
            if results and all(_is_mostly_same(results.get(slot), row.of(y), case) for slot, y in outputs.items()):
                own = {slot: x if x is None else row.of(x) for slot, x in ours.items() if slot not in shared}
                yield Excerpt(_pinned(op, case, smaller), smaller, {**results, **own})

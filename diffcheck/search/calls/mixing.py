"""Tells an imprecise result from a wrong one.

An FFT convolution or a chunked scan rounds at the size of all that it mixes, not at that of each element. Which results
mix elements is found by probing the reference on a small case.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Role, Slot
from diffcheck.errors import UsageError
from diffcheck.native.rounding import error_growth
from diffcheck.ops.declaration import CATALOGUE, Op
from diffcheck.oracle.allowance import FAILS_AT, Results, evaluate, widen
from diffcheck.oracle.blocks import is_large, is_row
from diffcheck.strategies.domain import is_batch
from diffcheck.strategies.formats import Array, is_float
from diffcheck.strategies.spec import SpecError
from diffcheck.strategies.triggers import Extent, Trigger

from .generate import ordinary_case

_GROUPS = 8  # of an array's elements, nudged in turn
_MOST_PARAMETERS = 2  # of a module's, that are probed
_NUDGE, _VISIBLE = 1e-6, 1e-12


# For each result in which an element depends on several of one array: the arrays that it mixes so, and is linear in.
_Mixing = dict[Slot, set[Slot]]


def _differs(first: Array, second: Array) -> Array:
    return np.asarray(np.abs(first - second) > _VISIBLE * np.abs(first).max(initial=0, where=np.isfinite(first)))


def _is_linear(run: Callable[[Array], Results], values: Array) -> bool:
    other = -1.7 * np.flip(values) + 0.3
    ends, middle = (run(values), run(other)), run((values + other) / 2)
    halfway = {slot: (ends[0][slot] + ends[1][slot]) / 2 for slot in middle if not slot.is_gradient}
    return all(np.isfinite(each).all() and not _differs(each, middle[slot]).any() for slot, each in halfway.items())


def _probe(op: Op, case: Case) -> _Mixing:
    rng, usual = np.random.default_rng(0), evaluate(op, case)
    mixing: _Mixing = {}
    spared = [each.name for each in op.domain.inputs if each.is_parameter][_MOST_PARAMETERS:]
    floats = {name: each.array for name, each in case.values.items() if is_float(each.array)}
    for name, values in (each for each in floats.items() if each[0].name not in spared):

        def run(changed: Array, name: Slot = name) -> Results:
            return evaluate(op, case.with_value(name, array=np.asarray(changed)))

        groups = rng.permutation(values.size).reshape(values.shape) % _GROUPS
        nudged = [run(values * (1 - _NUDGE * (groups == group) * rng.random(values.shape))) for group in range(_GROUPS)]
        sources = {slot: np.max(sum(_differs(usual[slot], each[slot]) for each in nudged), initial=0) for slot in usual}
        is_linear = name.role is Role.UPSTREAM or _is_linear(run, values)
        # A gated activation reads two halves of one array, and is elementwise all the same.
        mixed = [slot for slot, count in sources.items() if count >= (2 if is_linear else 3)]
        for slot in mixed:
            mixing.setdefault(slot, set()).update([name] if is_linear else [])
        if is_linear and case.values[name].needs_gradient and not all(slot.is_gradient for slot in mixed):
            # The backward of a linear map is the same kernel transposed, even where each window has its own elements.
            mixing.setdefault(Slot.gradient(name.name), set()).update(Slot.numbered(Role.UPSTREAM, len(case.upstream)))
    return mixing


@lru_cache(maxsize=256)
def _mixing(op: Op, options: tuple[tuple[str, Any], ...]) -> _Mixing:
    # An FFT mixes a whole row even where a limit leaves the kernel a single tap.
    declared = CATALOGUE.get(op.name)
    domain = declared.domain if declared is not None and declared.reference is op.reference else op.domain
    fixed = {name: (value,) for name, value in options if isinstance(domain.options[name], Sequence)}
    op = replace(op, domain=replace(domain, options={**domain.options, **fixed}))
    try:
        trigger = Trigger(Extent("square"), ids="same")
        case = ordinary_case(
            op, "float64", gradients=op.knows == "gradients" and bool(domain.differentiable), trigger=trigger
        )
        return _probe(op, case.converted(case.format))
    except (UsageError, SpecError):  # the reference refuses the probe, so nothing is known to mix
        return {}


def _row_shapes(op: Op, case: Case) -> Mapping[str, tuple[int, ...]]:
    """The leading sizes of each input along which its slices don't affect each other."""
    shapes = {}
    for each in op.domain.inputs:
        shape = case.inputs[each.name].shape
        labels = (str(dim[0]) for dim in op.domain.axes(each, len(shape), case.options))
        shapes[each.name] = shape[: len(list(itertools.takewhile(lambda x: is_batch(x) or is_row(op, x), labels)))]
    return shapes


def _largest_by_row(values: Array, rows: tuple[int, ...]) -> Array:
    sizes = np.abs(np.asarray(widen(values), np.float64))
    axes = tuple(range(len(rows) if values.shape[: len(rows)] == rows else 0, values.ndim))
    return np.array(np.broadcast_to(sizes.max(axes, keepdims=True, initial=0, where=np.isfinite(sizes)), values.shape))


def mixed_magnitudes(op: Op, case: Case, slot: Slot, expected: Array) -> Array | None:
    """For each element of a result, how large the numbers are that its row mixes. None if it mixes none."""
    mixing = _mixing(op, tuple(case.options.items()))
    if slot not in mixing:
        return None
    rows = _row_shapes(op, case)
    leading = rows[op.domain.inputs[0].name]
    own_rows = next((shape for name, shape in rows.items() if Slot.gradient(name) == slot), leading)
    magnitudes = _largest_by_row(expected, own_rows)
    # A mask of -1e9 is not mixed in.
    masked = {Slot.input(each.name) for each in op.domain.inputs if each.kind == "logits"}
    names = sorted(mixing[slot].intersection(case.values) - masked)
    if not names or is_large(op, case):
        return magnitudes

    def with_all(fill: Callable[[Slot], Array]) -> Array:
        changed = reduce(lambda case, name: case.with_value(name, array=fill(name)), names, case)
        return evaluate(op, changed)[slot]

    largest = {name: _largest_by_row(case.values[name].array, rows.get(name.name, leading)) for name in names}
    most, none = with_all(largest.__getitem__), with_all(lambda name: np.zeros(largest[name].shape))
    terms = np.asarray(min(each.size for each in largest.values()))  # in one sum, at most
    if np.array_equal(most, none):  # no term reaches the result, as where every window lies in the padding
        magnitudes = magnitudes + terms * math.prod(each.max(initial=0) for each in largest.values())
    else:
        counted = with_all(lambda name: np.ones(largest[name].shape)) - none
        terms = np.minimum(terms, _largest_by_row(counted, own_rows))
    # A long sum that doesn't cancel has more than a few roundoffs of error, and a transform spreads them over its row.
    magnitudes = magnitudes * np.maximum(error_growth(np, terms) / FAILS_AT, 1)
    return np.asarray(np.maximum(magnitudes, _largest_by_row(most, own_rows)))

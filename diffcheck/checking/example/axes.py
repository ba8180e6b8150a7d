"""Finds which axes of an example must agree, and which sizes they may have, by running it at other sizes."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from diffcheck.core.case import Case
from diffcheck.strategies.domain import LARGEST_SIZE, Domain
from diffcheck.strategies.formats import Array, Shape
from diffcheck.strategies.spec import Dim, Input

from .integers import Ties

Axis = tuple[str, int]  # an input, and one of its axes
Unit = tuple[Axis, ...]  # axes that are known to agree
Group = tuple[Unit, ...]
Shapes = Callable[[Case], list[Shape] | None]

_MOST_SUBSETS = 300  # of the axes of one size, that are tried in one pass
_QUICK_TO_PROBE = 2**15  # elements
_SMALL_BASES = (8, 16, 32, 64, 128, 256, 9, 17)
_LARGE = 257
_LEAST_NAMED = 3  # a smaller number in a call is an axis or a flag rather than a size


@dataclass
class _Found:
    group: Group
    size: int  # in the example; each unit's is a multiple
    allowed: Sequence[int] = ()


def _up_to(each: Input, bound: int) -> Input:
    """For ids into an axis that keeps its size."""
    return replace(each, kind="whole", low=0, high=bound - 1, looser=each.looser and ("whole", each.looser[1]))


class Axes:
    def __init__(self, example: Case, inputs: Sequence[Input], ties: Ties, pairs: Iterable[str]) -> None:
        """`pairs` are the inputs whose last axis holds the parts of complex numbers."""
        self._example, self._inputs, self._ties = example, inputs, ties
        self._size = {(name, axis): size for name, x in example.inputs.items() for axis, size in enumerate(x.shape)}
        self._units = self._joined()
        self._even = {(x.name, self._rank(x.name) - 1) for x in inputs if any(trait.is_even for trait in x.traits)}
        pinned = {axis for axis in self._size if axis[0] in ties.pinned}
        pinned |= {(each.name, axis) for each in inputs if each.is_parameter for axis in range(self._rank(each.name))}
        pinned |= {(name, self._rank(name) - 1) for name in pairs}
        named = {number for number in ties.numbers if number >= _LEAST_NAMED} | {0}
        self._free = [unit for unit in self._units if not pinned & set(unit) and self._size[unit[0]] not in named]
        self._free = [
            unit for unit in self._free if self._size[unit[0]] > 1 or len(unit) > 1 or unit == self._batch_of_one()
        ]
        self._base = {unit: self._size[unit[0]] for unit in self._units}
        self._found: list[_Found] = []
        self._shapes_of: Shapes = lambda case: None
        self._is_taken: Callable[[Case], bool] = lambda case: False
        self._tried: dict[tuple[int, ...], bool] = {}

    def _rank(self, name: str) -> int:
        return self._example.inputs[name].ndim

    def _batch_of_one(self) -> Unit:
        """Any other axis of size 1 may be there to broadcast."""
        shapes = {
            x.name: shape
            for x in self._inputs
            if not x.is_parameter and len(shape := self._example.inputs[x.name].shape) > 1
        }
        leading = {name: shape for name, shape in shapes.items() if shape[0] == 1}
        is_plain = len(leading) == len(shapes) and len(set(leading.values())) == 1 and not self._ties.roomy
        return tuple((name, 0) for name in leading) if is_plain else ()

    def _joined(self) -> list[Unit]:
        together: list[Iterable[Axis]] = [self._batch_of_one()]
        for each in self._inputs:
            rank, bound = self._rank(each.name), self._ties.bounds.get(each.name)
            if each.kind == "definite" or any(trait.is_square for trait in each.traits):
                together.append([(each.name, rank - 2), (each.name, rank - 1)])
            # Nothing tells which axis of that size is indexed, so they all stay equal.
            is_own = each.name in self._ties.permutations
            together.append(
                [axis for axis, size in self._size.items() if size == bound and (is_own or axis[0] != each.name)]
            )
        units = [{axis} for axis in self._size]
        for axes in map(set, together):
            joined = set().union(*(unit for unit in units if unit & axes))
            units = [unit for unit in units if not unit & axes] + ([joined] if joined else [])
        order = list(self._size)
        return sorted((tuple(sorted(unit, key=order.index)) for unit in units), key=lambda unit: order.index(unit[0]))

    def _indexed_by(self, name: str) -> Unit | None:
        bound = self._ties.bounds.get(name)
        return next(
            (unit for unit in self._units if self._size[unit[0]] == bound and {x for x, _ in unit} != {name}), None
        )

    def _resized(self, each: Input, sizes: Mapping[Unit, int]) -> Array:
        array = original = self._example.inputs[each.name]
        for unit, size in sizes.items():
            for axis in (axis for name, axis in unit if name == each.name and size != original.shape[axis]):
                array = array.take(np.arange(size) % original.shape[axis], axis)
        bound = sizes[indexed] if (indexed := self._indexed_by(each.name)) else self._ties.bounds.get(each.name, 0)
        if array is original and bound == self._ties.bounds.get(each.name, 0):
            return array
        if each.kind == "definite":
            return np.broadcast_to(np.eye(array.shape[-1], dtype=array.dtype), array.shape).copy()
        values = array if each.padding is None else np.where(array == each.padding, 0, array)
        values = values.astype(np.int64) % bound if bound else values
        shaped = replace(each, bound="bound" if bound else "").with_traits(values, {"bound": bound})
        return np.asarray(shaped.astype(array.dtype))

    def _takes(self, changed: Mapping[Unit, int]) -> bool:
        sizes = self._base | dict(changed)
        if any(sizes[unit] < self._least(unit) or (sizes[unit] % 2 and self._even & set(unit)) for unit in changed):
            return False
        if (key := tuple(sizes.values())) not in self._tried:
            self._tried[key] = self._shapes_of(case := self._case(sizes)) is not None and self._is_taken(case)
        return self._tried[key]

    def _least(self, unit: Unit) -> int:
        """Integers that index nothing that we can find may index anything."""
        needs = (least for name, least in self._ties.least.items() if name not in {each for each, _ in unit})
        return max(min(max(needs, default=1), self._size[unit[0]]), 1)

    def _start_small(self) -> None:
        for size in sorted({self._base[unit] for unit in self._free}, reverse=True):
            units = [unit for unit in self._free if self._size[unit[0]] == size]
            smaller = (each for each in _SMALL_BASES if each < size and (size % each == 0 or each % 2))
            for base in smaller:  # with room below, or the axes would seem unable to shrink
                if all(self._takes(dict.fromkeys(units, each)) for each in (base, base - 1 if base % 2 else base // 2)):
                    self._base |= dict.fromkeys(units, base)
                    break

    def _moves(self, group: Group, *, both_ways: bool) -> bool:
        """An axis that can only grow may be a table that is longer than needed. Then it moves with the others."""
        size = self._base[group[0]]

        def takes(*sizes: int) -> bool:
            return any(self._takes(dict.fromkeys(group, each)) for each in sizes if each > 0)

        smaller = (size - 1, *([size // 2] if size % 2 == 0 else []))
        if both_ways:
            if any(size <= self._least(unit) for unit in group):  # no smaller case may reach the subject
                cuts = (self._case(self._base | dict.fromkeys(group, each)) for each in smaller if each > 0)
                return takes(2 * size) and (size == 1 or any(self._shapes_of(case) is not None for case in cuts))
            return takes(2 * size) and takes(*smaller)
        return (takes(2 * size) and takes(3 * size)) or takes(*(each for each in smaller if each > 1))

    def _scales(self, group: Group) -> bool:
        is_uneven = len({self._base[unit] for unit in group}) > 1
        is_indexed = any(self._indexed_by(name) in group for name in self._ties.bounds)
        return (
            is_uneven
            and not is_indexed
            and all(self._takes({unit: times * self._base[unit] for unit in group}) for times in (2, 3))
        )

    def _claim(self, units: list[Unit], test: Callable[[Group], bool], *, whole_first: bool = False) -> None:
        """The smallest groups of these that pass the test become dimensions."""
        subsets = (group for count in range(1, len(units)) for group in itertools.combinations(units, count))
        tries = _MOST_SUBSETS
        for group in itertools.chain([tuple(units)] if whole_first and units else [], subsets):
            if not tries or not set(units) & set(self._free):
                break
            if set(group) <= set(self._free):
                tries -= 1
                self._add(group, test)
        self._add(tuple(unit for unit in units if unit in self._free), test)

    def _add(self, group: Group, test: Callable[[Group], bool]) -> None:
        if group and test(group):
            self._free = [unit for unit in self._free if unit not in group]
            self._found.append(_Found(group, math.gcd(*(self._size[unit[0]] for unit in group))))

    def _of_each_size(self) -> list[list[Unit]]:
        sizes = dict.fromkeys(self._size[unit[0]] for unit in self._free)
        return [[unit for unit in self._free if self._size[unit[0]] == size] for size in sizes]

    def _at(self, found: _Found, size: int) -> dict[Unit, int]:
        return {unit: self._size[unit[0]] // found.size * size for unit in found.group}

    def _allowed(self, found: _Found) -> Sequence[int]:
        base = self._base[found.group[0]] * found.size // self._size[found.group[0][0]]

        def takes(size: int) -> bool:
            return self._takes(self._at(found, size))

        def is_step(step: int) -> bool:
            return (takes(base + step) and takes(base + 2 * step)) or (
                base > 2 * step and takes(base - step) and takes(base - 2 * step)
            )

        steps = (each for each in range(1, base + 1) if base % each == 0 and found.size % each == 0)
        if (step := next(filter(is_step, steps), None)) is None:
            doubles = (int(base * 2.0**power) for power in range(-8, 9) if base * 2.0**power % 1 == 0)
            return tuple(sorted({found.size, *(size for size in doubles if size <= 16 * _LARGE and takes(size))}))
        below = range(step, base, step)
        is_any = all(map(takes, below[:2]))  # a size of 1 alone may only broadcast
        least = step if is_any else step * (1 + bisect.bisect_left(below, True, lo=1, key=takes))
        self._base |= self._at(found, min(base, max(least, -(-3 // step) * step)))
        return range(min(least, base), LARGEST_SIZE, step)

    def _capped(self, found: _Found) -> Sequence[int]:
        allowed = found.allowed
        above = allowed[bisect.bisect_right(allowed, found.size) : bisect.bisect_left(allowed, _LARGE) + 1]
        if isinstance(allowed, tuple) or not above or self._takes(self._at(found, above[-1])):
            return allowed
        refused = above[bisect.bisect_left(above, True, key=lambda size: not self._takes(self._at(found, size)))]
        return allowed[: allowed.index(refused)]

    def _case(self, sizes: Mapping[Unit, int]) -> Case:
        return self._example.with_inputs({each.name: self._resized(each, sizes) for each in self._inputs})

    def _join_separable(self) -> None:
        """Nothing checks that q and k have one batch size where they never meet, as in a rotary embedding. Yet every
        kernel takes that for granted. So equal axes stay equal if they shape different results, or both none."""
        usual, reached = self._shapes_of(self._case(self._base)) or [], {}
        alike: dict[tuple[int, int, bool], list[Unit]] = {}
        for unit in (unit for units in self._of_each_size() if units[1:] for unit in units):
            if (shapes := self._shapes_of(self._case(self._base | {unit: 2 * self._base[unit]}))) is not None:
                reached[unit] = {place for place, (a, b) in enumerate(zip(usual, shapes, strict=False)) if a != b}
                alike.setdefault((self._size[unit[0]], unit[0][1], bool(reached[unit])), []).append(unit)
        for units in alike.values():
            if units[1:] and not any(reached[a] & reached[b] for a, b in itertools.combinations(units, 2)):
                joined = tuple(axis for unit in units for axis in unit)
                self._units, self._free = (
                    [joined if x == units[0] else x for x in each if x not in units[1:]]
                    for each in (self._units, self._free)
                )
                self._base = {unit: self._base[units[0] if unit == joined else unit] for unit in self._units}
        self._tried.clear()

    def probe(self, shapes_of: Shapes, is_taken: Callable[[Case], bool]) -> None:
        """`shapes_of` gives those of the reference's results, or None if it refuses. `is_taken` asks the subject."""
        self._shapes_of, self._is_taken = shapes_of, is_taken
        if self._example.size > _QUICK_TO_PROBE:
            self._start_small()
        self._join_separable()
        for units in self._of_each_size():
            self._claim(units, lambda group: self._moves(group, both_ways=True))
        self._claim(list(self._free), self._scales)
        for units in self._of_each_size():
            self._claim(units, lambda group: self._moves(group, both_ways=False), whole_first=True)
        for found in self._found:
            found.allowed = self._allowed(found)
        for found in self._found:
            found.allowed = self._capped(found)

    def _label(self, found: _Found) -> str:
        name, axis = min((axis for unit in found.group for axis in unit), key=self._size.__getitem__)
        parts = self._size[name, axis] // found.size
        return f"{name}.shape[{axis}]" + (f"/{parts}" if parts > 1 else "")

    def domain(self, options: Mapping[str, Sequence[object]]) -> Domain:
        """Axes that no probe has moved keep their sizes."""
        dims: dict[Axis, Dim] = {axis: (size,) for axis, size in self._size.items()}
        self._found.sort(key=lambda found: self._units.index(found.group[0]))
        for found in self._found:
            for axis in (axis for unit in found.group for axis in unit):
                times = self._size[axis] // found.size
                dims[axis] = (self._label(found),) if times == 1 else (times, self._label(found))
        inputs, floors = [], []
        sizes = {self._label(found): found.allowed for found in self._found}
        for each in self._inputs:
            each = replace(each, dims=tuple(dims[each.name, axis] for axis in range(self._rank(each.name))))
            if each.name in self._ties.bounds:
                unit, bound = self._indexed_by(each.name), self._ties.bounds[each.name]
                label = dims[unit[0]][0] if unit else None
                each = replace(each, bound=label) if isinstance(label, str) else _up_to(each, bound)
                if each.name in self._ties.roomy:
                    count = tuple(factor for dim in each.dims[-self._ties.roomy[each.name] :] for factor in dim)
                    floors.append((each.bound or bound, count))
            inputs.append(each)
        reduces = tuple(sizes)
        return Domain(tuple(inputs), options, sizes, reduces=reduces, floors=tuple(floors))

"""The domain of an example's integer and boolean arrays: ids, lengths, offsets, masks or plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from diffcheck.oracle.allowance import widen
from diffcheck.strategies import traits
from diffcheck.strategies.formats import Array, is_float
from diffcheck.strategies.spec import Input

from .bench import Bench, are_same

_PACKED_FROM = 2**24  # larger numbers are bits, and index nothing
_MOST_TRIED = 6  # sizes, as the bound of some ids
_BY_CHANCE = 0.02


@dataclass
class Ties:
    """What the integers ask of the sizes."""

    numbers: set[int]  # that the call names; an axis of such a size may be tied to one
    bounds: dict[str, int] = field(default_factory=dict)  # by input: the size that it indexes, on any axis that has it
    pinned: set[str] = field(default_factory=set)  # the inputs whose shapes stay
    roomy: dict[str, int] = field(default_factory=dict)  # so many last axes of these must fit into their bound
    permutations: set[str] = field(default_factory=set)
    least: dict[str, int] = field(default_factory=dict)  # by input: what all other arrays' axes may need to hold


class Integers:
    def __init__(self, bench: Bench, numbers: set[int]) -> None:
        """`numbers` are the call's other whole arguments."""
        self._bench, self.ties = bench, Ties(numbers=set(numbers))
        arrays = bench.example.inputs
        self.ties.numbers |= {int(x.item()) for x in arrays.values() if x.size == 1 and x.dtype.kind in "iu"}
        tables = [x for x in arrays.values() if _is_padded_table(x)]
        # Its lengths say how much of a table is used, so neither can be drawn without the other.
        beside = {
            name for name, x in arrays.items() if x.dtype.kind == "i" and any(x.shape == t.shape[:1] for t in tables)
        }
        self._kept = beside | {name for name, x in arrays.items() if beside and _is_padded_table(x)}

    def domain_of(self, each: Input) -> Input:
        array = self._bench.example.inputs[each.name]
        values = array.astype(np.int64)
        if array.dtype == bool and array.ndim and not each.is_parameter:
            return replace(each, kind="mask", traits=tuple(traits.of_mask(array)))
        low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
        each = replace(each, kind="whole", low=low, high=high)
        if values.size < 2 or each.is_parameter or each.name in self._kept:
            self.ties.pinned.add(each.name)
            self.ties.least[each.name] = 0 if each.is_parameter else high + 1
            return replace(each, traits=(traits.given(array),))
        if (array.itemsize == 1 and high > 1) or max(high, -low) > _PACKED_FROM:
            return each
        return self._offsets(each, values) or self._counts(each, values) or self._indices(each, values)

    def _offsets(self, each: Input, values: Array) -> Input | None:
        others = {size for name, x in self._bench.example.inputs.items() if name != each.name for size in x.shape}
        steps, end = np.diff(values), int(each.high)
        if values.ndim != 1 or values[0] or (steps < 0).any() or end not in others or end < len(values):
            return None
        if any(steps.max() <= number <= end for number in self.ties.numbers):  # such as max_seqlen
            self.ties.pinned |= {each.name}
            self.ties.numbers.add(end)
            return replace(each, traits=(traits.reordered_offsets(values),))
        self.ties.bounds[each.name], self.ties.roomy[each.name] = end, 1
        return _in_parts(each, traits.offsets, has_empty_parts=not steps.all())

    def _counts(self, each: Input, values: Array) -> Input | None:
        """Those of groups of rows, such as each expert's tokens."""
        leading = {x.shape[0] for name, x in self._bench.example.inputs.items() if name != each.name and x.ndim}
        if values.ndim != 1 or each.low < 0 or (total := int(values.sum())) not in leading or total <= len(values):
            return None
        self.ties.bounds[each.name], self.ties.roomy[each.name] = total, 1
        return _in_parts(each, traits.counts, has_empty_parts=not values.all())

    def _with_first(self, each: Input, values: Array, value: int) -> object:
        """What the reference gives with one element changed; None if it refuses."""
        changed = values.copy()
        changed.flat[np.argmax(values != each.padding)] = value
        outcome = self._bench.outcome({each.name: changed})
        return outcome and [None if x is None else x.tobytes() for x in outcome.results.values()]

    def _bound(self, each: Input, values: Array, high: int) -> tuple[int, bool] | None:
        """The size beyond which the reference refuses a value, or takes all alike; and whether these are lengths."""
        for size in sorted(size for size in self._bench.sizes | self.ties.numbers if size >= max(high, 2))[
            :_MOST_TRIED
        ]:
            last, full = (self._with_first(each, values, value) for value in (size - 1, size))
            if last is not None and full is None and size > high:
                return size, False
            if None not in (last, full) and self._with_first(each, values, size + 1) in (full, None):
                if last != full:
                    return size, True
                if size > high and last != self._with_first(each, values, size - 2):  # jax clamps an index
                    return size, False
        return None

    def _padding(self, each: Input, values: Array) -> int | None:
        levels = np.unique(values)
        if levels[0] < 0 and (levels[1:] >= 0).all():
            return int(levels[0])
        is_apart = len(levels) > 1 and levels[-1] > levels[-2] + 1 and levels[-1] not in self._bench.sizes
        return int(levels[-1]) if is_apart and self._with_first(each, values, levels[-1] - 1) is None else None

    def _indices(self, each: Input, values: Array) -> Input:
        each = replace(each, padding=self._padding(each, values))
        real = values[values != each.padding]
        low, high = (int(real.min()), int(real.max())) if real.size else (0, 0)
        each, rows = replace(each, low=low, high=high), values.reshape(-1, values.shape[-1])
        size, are_lengths = (self._bound(each, values, high) if low >= 0 else None) or (0, False)
        if size:
            self.ties.bounds[each.name] = size
            each = replace(each, kind="ids", low=0, high=size - 1)
        if values.shape[-1] > 2 and (rows == low + np.arange(values.shape[-1])).all():
            self.ties.roomy |= {each.name: 1} if size and not low else {}
            self.ties.pinned |= {each.name} if size and low else set()
            self.ties.least |= {each.name: high + 1} if low else {}
            return replace(each, traits=(traits.counting(low),))
        if not size and low >= 0 and high <= 1 and each.padding is None:
            return replace(each, kind="mask", traits=tuple(traits.of_mask(values.astype(bool))))
        if not size:
            self.ties.least[each.name] = high + 1
        found = [traits.lengths(may_be_full=high == size)] if are_lengths and (low > 0 or high == size) else []
        found += self._distinct(each, values, real) if low >= 0 and not are_lengths else []
        order = traits.order_of(values, odds=100) if each.padding is None else []
        starts = [traits.starting_at(0)] if order and not rows[:, 0].any() else []
        each = replace(each, low=0 if found and not are_lengths else each.low, traits=(*found, *order, *starts))
        is_needed = are_lengths or each.padding is not None or each.name in self.ties.permutations
        if found and not is_needed and not self._overwrites(each, values):
            return replace(each, looser=(each.kind, (*order, *starts)))
        return each

    def _distinct(self, each: Input, values: Array, real: Array) -> list[traits.Trait]:
        """Only if chance doesn't explain it, or the reference needs it: repeated ids are what shows most faults."""
        bound, width = int(each.high) + 1, values.shape[-1]

        def chance(count: int) -> float:
            return float(np.prod(np.maximum(1 - np.arange(count) / bound, 0)))

        if len(np.unique(real)) == real.size and (
            chance(real.size) < _BY_CHANCE or real.size == bound or self._overwrites(each, values)
        ):
            trait, axes = traits.DISTINCT, values.ndim
        elif (np.diff(np.sort(values)) > 0).all() and chance(width) ** (values.size // width) < _BY_CHANCE * 5:
            trait, axes = traits.DISTINCT_IN_ROWS, 1
        else:
            return []
        if each.name not in self.ties.bounds or np.prod(values.shape[-axes:]) > bound:
            self.ties.pinned.add(each.name)
        self.ties.roomy[each.name] = axes
        self.ties.permutations |= {each.name} if width == bound else set()
        return [trait]

    def _overwrites(self, each: Input, values: Array) -> bool:
        """Whether, with equal ids, the reference drops what belongs to the first one, as a scatter does."""
        bench, same = self._bench, {each.name: np.full(values.shape, values.max())}
        for name, array in bench.example.inputs.items():
            if is_float(array) and array.shape[: values.ndim] == values.shape:
                moved = widen(array).copy()
                moved[(0,) * values.ndim] += 1
                apart, before, after = map(bench.outcome, ({name: moved}, same, same | {name: moved}))
                if (
                    apart
                    and not are_same(apart, bench.usual)
                    and (before is None or (after and are_same(before, after)))
                ):
                    return True
        return False


def _in_parts(each: Input, trait: Callable[..., traits.Trait], *, has_empty_parts: bool) -> Input:
    looser = None if has_empty_parts else ("ids", (trait(has_empty_parts=True),))
    return replace(each, kind="ids", traits=(trait(has_empty_parts=has_empty_parts),), looser=looser)


def _is_padded_table(array: Array) -> bool:
    is_unused = array == -1
    return (
        array.ndim == 2
        and array.dtype.kind == "i"
        and is_unused.any()
        and bool((np.sort(is_unused) == is_unused).all())
    )

"""Makes from an ordinary case the other ways of calling it, and those with rare integer types, strides or NaNs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from diffcheck.core.case import Case, Value
from diffcheck.core.pattern import Calling, Pattern
from diffcheck.core.slot import Role, Slot
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.blocks import is_large
from diffcheck.running.subject import Subject
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import FAR_APART
from diffcheck.strategies.recipes import is_within
from diffcheck.strategies.spec import Input

from .rare import OTHER_IDS

Named = Iterator[tuple[str, Case]]  # each with its trigger

_MOST_SUBSETS, _MOST_INPUTS = 16, 4
# A bounded input is often asserted to be so, and on a GPU such an assert destroys the context.
_TAKES_NAN = ("real", "logits", "weight", "positive", "nonnegative", "negative", "base")


def _subsets(names: tuple[str, ...]) -> list[tuple[str, ...]]:
    """All but the empty one. Of many names: each alone, and all but each."""
    counts = dict.fromkeys((len(names), 1, len(names) - 1, *range(2, len(names) - 1)))
    subsets = (each for count in counts if count > 0 for each in itertools.combinations(names, count))
    return list(itertools.islice(subsets, _MOST_SUBSETS))


class Patterns:
    def __init__(self, op: Op, subject: Subject, rng: np.random.Generator) -> None:
        self._op, self._subject, self._rng = op, subject, rng
        self._written = {*subject.callee.in_place, *(each.name for each in op.domain.inputs if each.is_state)}

    def _some(self, inputs: list[Input]) -> list[Input]:
        """The first, and a few of the others."""
        others = self._rng.permutation(len(inputs[1:]))[: _MOST_INPUTS - 1]
        return inputs[:1] + [inputs[1 + place] for place in sorted(others)]

    def _called(self, case: Case, trigger: str, calling: Calling, inputs: tuple[str, ...] = ()) -> Named:
        if calling in self._subject.callings:
            yield trigger, replace(case, pattern=Pattern(calling, inputs))

    def without_gradients(self, case: Case) -> Named:
        yield from self._called(case, "no_grad", Calling.NO_GRAD)
        yield from self._called(case, "no_grad", Calling.INFERENCE)
        if case.upstream:
            yield from self._called(case, "frozen inputs", Calling.FROZEN, case.differentiable)

    def with_some_gradients(self, case: Case) -> Named:
        names = tuple(map(str, self._rng.permutation(case.asked))) if len(case.asked) > _MOST_INPUTS else case.asked
        for frozen in _subsets(names)[1:]:
            yield from self._called(case, "frozen inputs", Calling.FROZEN, frozen)

    def with_unused_outputs(self, case: Case) -> Named:
        slots = tuple(slot for slot, x in case.values.items() if slot.role is Role.UPSTREAM and x.format.is_computed)
        for unused in _subsets(tuple(map(str, slots)))[1:]:
            zeros = {x: np.zeros_like(case.values[x].array) for x in slots if str(x) in unused}
            values = {slot: replace(x, array=zeros.get(slot, x.array)) for slot, x in case.values.items()}
            yield from self._called(replace(case, values=values), "unused outputs", Calling.UNUSED)

    def with_one_tensor(self, case: Case) -> Named:
        """The sum of two gradients can be told from a reference's, but not from finite differences of one input."""
        free = [x for x in self._op.domain.inputs if x.is_free and not x.is_parameter and x.name not in self._written]
        groups = (group for count in range(2, len(free) + 1) for group in itertools.combinations(free, count))
        for group in itertools.islice(groups, 4 * _MOST_SUBSETS):
            names, first = tuple(each.name for each in group), case.input(group[0].name)
            is_alike = len({(case.inputs[name].shape, case.inputs[name].dtype) for name in names}) == 1
            if is_alike and all(is_within(each, case.format, first.array) for each in group):
                shared = replace(
                    case,
                    values={**case.values, **{Slot.input(x): replace(case.input(x), array=first.array) for x in names}},
                )
                has_sum = self._op.knows == "gradients" and set(names) <= set(case.differentiable)
                yield from self._called(
                    shared if has_sum else shared.with_upstream(), "one tensor twice", Calling.ONE_TENSOR, names
                )

    def again(self, case: Case) -> Named:
        yield from self._called(case, "same memory", Calling.SAME_MEMORY)
        if case.upstream and not self._subject.callee.in_place:
            yield from self._called(case, Calling.TWICE, Calling.TWICE)

    def with_other_ids(self, case: Case) -> Named:
        """One input at a time, and all at once."""
        domain = self._op.domain
        ids = (x.name for x in domain.inputs if x.kind in ("ids", "whole") and not (x.is_parameter or x.is_state))
        fitting = tuple(
            name for name in ids if case.inputs[name].dtype.name in OTHER_IDS and (abs(case.inputs[name]) < 2**31).all()
        )
        for names in _subsets(fitting)[: _MOST_INPUTS + 1] if domain.other_ids and not self._subject.compiles else ():
            arrays = {x: case.inputs[x].astype(OTHER_IDS[case.inputs[x].dtype.name]) for x in names}
            changed = {Slot.input(name): Value.of(x, case.input(name).layout) for name, x in arrays.items()}
            yield "other integer type", replace(case, values={**case.values, **changed})

    def far_apart(self, case: Case) -> Named:
        if self._subject.has_layouts and self._subject.device == "cpu" and not self._op.domain.contiguous:
            inputs = self._some([each for each in self._op.domain.inputs if each.is_float and not each.is_parameter])
            for slot in (
                *(Slot.input(each.name) for each in inputs),
                *Slot.numbered(Role.UPSTREAM, len(case.upstream))[:1],
            ):
                if case.values[slot].array.size > 1:
                    yield "offsets beyond 2^31", case.with_value(slot, layout=FAR_APART)

    def _planted(self, case: Case, slot: Slot, number: float, among: Array | None = None) -> Named:
        array = case.values[slot].array.copy()
        places = range(array.size) if among is None else np.flatnonzero(among)
        if len(places):
            array.flat[places[self._rng.choice(len(places))]] = number
            yield from self._called(case.with_value(slot, array=array), Calling.POISONED, Calling.POISONED)

    def poisoned(self, case: Case) -> Named:
        """One element at a time: anywhere, and where no result depends on it."""
        op = self._op
        if op.knows == "shapes" or Calling.POISONED not in self._subject.callings:
            return
        has_slopes = op.knows == "gradients" and case.upstream and not is_large(op, case)
        truth = evaluate(op, case) if has_slopes else {}
        unbounded = (x for x in op.domain.inputs if x.kind in _TAKES_NAN and x.is_free and x.high == -x.low == np.inf)
        for each in self._some([x for x in unbounded if case.input(x.name).format.is_computed]):
            slot = Slot.input(each.name)
            yield from self._planted(case, slot, np.nan)
            yield from self._planted(case, slot, np.inf if each.high == np.inf and each.kind != "negative" else np.nan)
            if (gradient := truth.get(Slot.gradient(each.name))) is not None:
                yield from self._planted(case, slot, np.nan, gradient == 0)
        for slot in [x for x, value in case.values.items() if x.role is Role.UPSTREAM and value.format.is_computed][:2]:
            yield from self._planted(case, slot, np.inf)
            yield from self._planted(case, slot, np.nan)

"""Simplifies a failing call: to default options and fewer elements, within the op's domain."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.pattern import USUAL, Calling
from diffcheck.core.slot import Role, Slot
from diffcheck.ops.declaration import Op
from diffcheck.search.probe import Probe
from diffcheck.search.simplify import Simplifier
from diffcheck.strategies.domain import Axis, FromShape, SizeOf, option_value
from diffcheck.strategies.formats import Array, is_float
from diffcheck.strategies.recipes import is_within

from .rare import with_usual_ids
from .slicing import batch_labels, dimension_sizes, rebuilt, take, with_last_axis, with_one_batch_axis, without_axis


class CallSimplifier(Simplifier):
    def __init__(self, op: Op, probe: Probe) -> None:
        super().__init__(probe)
        self._op, self._accept = op, self._accept_with_twins

    def _accept_with_twins(self, case: Case | None) -> bool:
        """What is done to the first of some inputs that are one tensor is done to all."""
        if case is not None and (twins := self.case.twins) and case.pattern != USUAL:
            first = case.input(twins[0])
            if any(case.inputs[name].shape != first.array.shape for name in twins):
                return False
            for name in twins[1:]:
                case = case.with_value(Slot.input(name), array=first.array, layout=first.layout)
        return self._probe.accept(case)

    def _usual_call(self) -> None:
        if self.case.pattern.calling not in (Calling.USUAL, Calling.POISONED):
            self._accept(replace(self.case, pattern=USUAL))
        for name in self.case.pattern.inputs:
            fewer = self.case.pattern._replace(inputs=tuple(x for x in self.case.pattern.inputs if x != name))
            if len(fewer.inputs) > bool(self.case.twins):
                self._probe.accept(replace(self.case, pattern=fewer))
        self._accept(with_usual_ids(self._op.domain, self.case))

    def _shorten_twins(self) -> None:
        """Their axes can only shrink together."""
        for length in (1, 2) if self.case.twins else ():
            case: Case | None = self.case
            for label, size in self._sizes().items():
                if case is not None and size > length and length in self._op.domain.allowed(label):
                    case = take(self._op, case, label, range(length))
            if self._accept(case):
                return

    def _round(self) -> None:
        self._usual_call()
        self._shorten_twins()
        self._default_options()
        self._plain_layouts()
        for simplify in (self._plainer_array, self._rounder_elements):
            self._fewer_elements()
            for slot in (each for each in reversed(self._varied_slots) if each.name not in self.case.twins[1:]):
                simplify(slot)

    def _constants(self, slot: Slot) -> Sequence[float]:
        array = self._array(slot)
        constants = (1.0, 0.0) if slot.role is Role.UPSTREAM or array.dtype == bool else (0.0, 1.0)
        return constants if is_float(array) else constants[:1]

    def _allows(self, slot: Slot, values: Array) -> bool:
        each = next((each for each in self._op.domain.inputs if each.name == slot.name), None)
        if each is None:
            return True
        if not each.is_float:
            return not each.traits and (
                each.kind != "whole" or bool(((values >= each.low) & (values <= each.high)).all())
            )
        has_traits = np.array_equal(each.with_traits(values, {}).astype(values.dtype), values)
        return has_traits and not replace(each, traits=()).is_coupled and is_within(each, self.case.format, values)

    def _default_options(self) -> None:
        self._accept(with_last_axis(self._op, self.case))
        ignoring = {each.ignored: each.name for each in self._op.domain.inputs if each.ignored}
        for name, option in self._op.domain.options.items():
            if isinstance(option, Axis | SizeOf):
                continue
            case, inputs = self.case, dict(self.case.inputs)
            choices = option.choices(case.args[0].shape) if isinstance(option, FromShape) else option
            if (default := option_value(choices[0], case.format)) != case.options[name]:
                if ids := ignoring.get(name):
                    inputs[ids] = np.where(inputs[ids] == case.options[name], default, inputs[ids])
                self._accept(rebuilt(self._op, case, inputs, {**case.options, name: default}))

    def _sizes(self) -> dict[str, int]:
        return dimension_sizes(self._op.domain, self.case)

    def _fewer_elements(self) -> None:
        self._accept(with_one_batch_axis(self._op, self.case))
        for label in sorted(self._sizes(), key=self._sizes().__getitem__):  # small ones first: each cut is then cheaper
            self._shorten(self._sizes()[label], self._op.domain.allowed(label), partial(self._keep_window, label))
            self._cut_out_middles(label)
        for label in batch_labels(self._sizes()):
            if self._sizes().get(label) == 1:
                self._accept(without_axis(self._op, self.case, label))

    def _keep(self, label: str, indices: Sequence[int]) -> bool:
        allowed = len(indices) in self._op.domain.allowed(label)
        return allowed and self._accept(take(self._op, self.case, label, indices))

    def _keep_window(self, label: str, length: int) -> bool:
        size = self._sizes()[label]
        hints = [position for position in self._probe.mismatch.index if position < size]
        hints += [
            int(self.case.inputs[i.name].flat[0])
            for i in self._op.domain.inputs
            if i.bound == label and self.case.inputs[i.name].size
        ]
        starts = range(size - length + 1) if size <= 6 else [0, size - length, *hints]
        return any(
            self._keep(label, range(start, start + length))
            for start in dict.fromkeys(min(max(start, 0), size - length) for start in starts)
        )

    def _cut_out_middles(self, label: str) -> None:
        """For failures that need elements far apart."""
        while (size := self._sizes()[label]) > 2:
            chunk = max(size // 4, 1)
            cuts = ([*range(start), *range(start + chunk, size)] for start in range(1, size - chunk, chunk))
            if not any(self._keep(label, kept) for kept in cuts):
                return

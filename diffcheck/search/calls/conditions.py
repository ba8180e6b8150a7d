"""Says what a failure depends on, by varying its minimal case one thing at a time."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.pattern import USUAL, Calling
from diffcheck.core.verdict import Kind
from diffcheck.findings.wording import number
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import widen
from diffcheck.search.probe import Probe
from diffcheck.strategies.domain import Axis, FromShape, SizeOf, option_value
from diffcheck.strategies.formats import Array
from diffcheck.strategies.recipes import bounds
from diffcheck.strategies.spec import Input

from .rare import with_usual_ids
from .slicing import describe_dimension, dimension_sizes, rebuilt, take

_BISECTIONS = 18
_LARGEST_VARIED = 2**25  # elements; varying an input takes some five copies of it in float64


class Conditions:
    def __init__(self, op: Op, probe: Probe) -> None:
        self._op, self._case, self._mismatch, self._passes = op, probe.case, probe.mismatch, probe.passes

    def _with_values(self, each: Input, values: Array) -> Case:
        fmt = self._case.input(each.name).format
        return self._case.with_inputs({each.name: fmt.round(np.clip(values, *bounds(each, fmt)))})

    def calling(self) -> Iterator[str]:
        case = self._case
        if case.pattern.calling not in (Calling.USUAL, Calling.POISONED) and self._passes(replace(case, pattern=USUAL)):
            yield f"only when {case.pattern}"
        if (usual := with_usual_ids(self._op.domain, case)) is not case and self._passes(usual):
            other = (f"{name} is {x.dtype}" for name, x in case.inputs.items() if x.dtype != usual.inputs[name].dtype)
            yield f"only when {' and '.join(other)}; to refuse that, raise an error or pass Limits(other_ids=False)"

    def sizes(self) -> Iterator[str]:
        for label, size in dimension_sizes(self._op.domain, self._case).items():
            allowed, name = self._op.domain.allowed(label), describe_dimension(self._op.domain, self._case, label)
            place = bisect.bisect_left(allowed, size)
            if place and (less := allowed[place - 1]) and self._passes(take(self._op, self._case, label, range(less))):
                yield f"passes at {name} = {less}, fails at {size}"
            elif size == 0:
                yield f"{name} is 0: the input is empty"

    def options(self) -> Iterator[str]:
        case, ignoring = self._case, {each.ignored for each in self._op.domain.inputs}
        for name, option in self._op.domain.options.items():
            if isinstance(option, Axis):
                if option.fixed is None and case.options[name] not in (-1, case.args[0].ndim - 1):
                    yield f"only when {name} is not the last one"
            elif not isinstance(option, SizeOf | FromShape) and name not in ignoring:
                default = option_value(option[0], case.format)
                if case.options[name] != default and self._passes(
                    rebuilt(self._op, case, case.inputs, {**case.options, name: default})
                ):
                    yield f"only with {name}={case.options[name]!r}; passes with {default!r}"

    def _threshold(self, each: Input, values: Array) -> str | None:
        """Where the failure sets in as an input grows or shrinks from an ordinary size."""
        sizes = np.abs(values[np.isfinite(values)])
        largest = float(sizes.max(initial=0))
        if not largest or 0.5 <= largest <= 2 or not self._passes(self._with_values(each, values / largest)):
            return None
        passes, fails = 0.0, math.log(largest)
        for _ in range(_BISECTIONS):
            middle = (passes + fails) / 2
            is_sound = self._passes(self._with_values(each, values / largest * math.exp(middle)))
            passes, fails = (middle, fails) if is_sound else (passes, middle)
        edge, side = math.exp(fails), "above" if largest > 1 else "below"
        if abs(edge / largest - 1) < 1e-3 and len(self._op.domain.floats) > 1:  # a tie with another operand, not a size
            return None
        if largest > 1 and values.size == 1 and self._passes(self._with_values(each, -values)):
            return f"only when {each.name} is {'above ' if values.item() > 0 else 'below -'}{edge:.3g}"
        return f"only when the largest |{each.name}| is {side} {edge:.3g}"

    def values(self) -> Iterator[str]:
        for each in self._op.domain.inputs if self._mismatch.kind is not Kind.SIDE_EFFECT else ():
            array = self._case.inputs[each.name]
            if each.kind == "ids" and len(np.unique(array)) < array.size:
                yield f"{each.name} repeats an id {np.unique(array, return_counts=True)[1].max()} times"
            if not each.is_free or not 0 < array.size <= _LARGEST_VARIED:
                continue
            values = widen(array)
            centre, is_finite = values.mean(), np.isfinite(values).all()
            if not is_finite and self._passes(self._with_values(each, np.where(np.isinf(values), -3, values))):
                yield f"only with -inf in {each.name}"
            elif 0 < np.ptp(values) < abs(centre) / 20 and self._passes(
                self._with_values(each, values - values.min() + 0.5)
            ):
                yield f"only with a common offset in {each.name}, here {number(float(f'{centre:.3g}'))}"
            elif threshold := self._threshold(each, values):
                yield threshold
            elif (
                values.size <= 4
                and (values == 0).any()
                and self._passes(self._with_values(each, values + 0.01 * (values == 0)))
            ):
                yield f"only where {each.name} is exactly 0"

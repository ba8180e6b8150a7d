"""Says what a failure depends on, by varying its minimal case one thing at a time."""

import bisect
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from diffcheck.case import Case, Outcome, is_gradient
from diffcheck.findings.wording import number
from diffcheck.native.precision import Precision
from diffcheck.oracle.allowance import widen
from diffcheck.oracle.blocks import is_large
from diffcheck.oracle.judge import Trial
from diffcheck.oracle.verdict import Kind, Status
from diffcheck.strategies.domain import Axis, FromShape, SizeOf, option_value
from diffcheck.strategies.formats import FORMATS, Array, is_float
from diffcheck.strategies.recipes import bounds
from diffcheck.strategies.spec import Input

from .shrink import OutOfBudget, Probe
from .slicing import describe_dimension, dimension_sizes, rebuilt, take
from .triage import Assessment, Triage

_BUDGET = 150
_BISECTIONS = 18
_USUAL_EPS = (0.0, 1e-12, 1e-7, 1e-4)  # besides the declared ones
_NUMERIC = (Kind.VALUE, Kind.INVARIANT, Kind.SLOPE)


class _Diagnosis:
    def __init__(self, triage: Triage, shrunk: Assessment, first_found: Assessment) -> None:
        self._triage, self._op, self._case = triage, triage.op, shrunk.case
        self._shrunk, self._first_found, self._mismatch = shrunk, first_found, shrunk.errors[0]
        self._probe = Probe(triage, self._mismatch, _BUDGET)

    def _passes(self, case: Case | None) -> bool:
        return case is not None and self._probe.assess(case).verdict.status in (Status.PASSED, Status.KNOWN)

    def _with_values(self, each: Input, values: Array) -> Case:
        return self._case.with_array(
            each.name, self._case.format.round(np.clip(values, *bounds(each, self._case.format)))
        )

    def results(self) -> Iterator[str]:
        wrong = {each.slot for assessment in (self._shrunk, self._first_found) for each in assessment.errors}
        slots = self._first_found.verdict.compared
        if self._mismatch.kind in (Kind.VALUE, Kind.SLOPE) and wrong < slots and not self._first_found.excused:
            forward = (
                "; the forward pass is right" if all(map(is_gradient, wrong)) and self._op.knows != "shapes" else ""
            )
            yield f"{', '.join(sorted(wrong))} only{forward}"
        got, expected = self._mismatch.got, self._mismatch.expected
        ratio = got / expected if expected and math.isfinite(got) and math.isfinite(expected) else 0
        for factor in (-1, 2, 0.5):
            if abs(ratio / factor - 1) < 1e-3 and self._mismatch.kind in _NUMERIC:
                yield f"it is {factor} times the right value"

    def remedy(self) -> Iterator[str]:
        if self._mismatch.kind is Kind.CRASH and self._triage.subject.callee.origin is not None:
            yield "if the function isn't meant to take such input, say so with dtypes=, device= or limits="

    def sizes(self) -> Iterator[str]:
        for label, size in dimension_sizes(self._op.domain, self._case).items():
            allowed, name = self._op.domain.allowed(label), describe_dimension(self._op.domain, self._case, label)
            place = bisect.bisect_left(allowed, size)
            if place and (less := allowed[place - 1]) and self._passes(take(self._op, self._case, label, range(less))):
                yield f"passes at {name} = {less}, fails at {size}"
            elif size == 0:
                yield f"{name} is 0: the input is empty"

    def layouts(self) -> Iterator[str]:
        for name, layout in self._case.layouts.items():
            if self._passes(replace(self._case, layouts={k: v for k, v in self._case.layouts.items() if k != name})):
                yield (
                    f"only when {name} is transposed"
                    if layout == "transposed"
                    else f'only when {name} has the layout "{layout}"'
                )

    def options(self) -> Iterator[str]:
        case, ignoring = self._case, {each.ignored for each in self._op.domain.inputs}
        for name, option in self._op.domain.options.items():
            if isinstance(option, Axis):
                is_last = case.options[name] in (-1, case.args[0].ndim - 1)
                yield from [f"only when {name} is not the last one"] * (not is_last and option.fixed is None)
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
            if not each.is_float or each.is_coupled or not array.size:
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

    def dtypes(self) -> Iterator[str]:
        case, fmt = self._case, FORMATS["float32"]
        if case.format.roundoff > fmt.roundoff and fmt.name in self._triage.dtypes:
            inputs = {name: fmt.round(array) if is_float(array) else array for name, array in case.inputs.items()}
            if self._passes(
                replace(case, dtype=fmt.name, inputs=inputs, upstream=tuple(map(fmt.round, case.upstream)))
            ):
                yield "the same numbers pass in float32"

    def _explains(self) -> Callable[[Precision, dict[str, Any]], bool]:
        """Whether other arithmetic or options account for the minimal case, and for the one first found."""
        runs = [(each.case, Trial(self._triage.subject, each.case).first) for each in (self._shrunk, self._first_found)]

        def explains(precision: Precision, options: dict[str, Any]) -> bool:
            for case, outcome in runs:
                other = replace(case, options={**case.options, **options})
                fitted = rebuilt(self._op, case, case.inputs, other.options)
                if not isinstance(outcome, Outcome) or fitted is None:
                    return False
                if [array.shape for array in fitted.upstream] != [array.shape for array in case.upstream]:
                    return False
                judged = other if self._op.knows == "gradients" else replace(other, upstream=())
                expectation = self._triage.expectation_of(self._op, precision, judged)
                verdict = expectation.compare(outcome.results, {self._mismatch.slot} if options else None)
                overflows = precision.narrow_range and verdict.status is Status.OUT_OF_RANGE
                is_telling = self._mismatch.slot in verdict.exercised or not options or case is self._case
                if not (verdict.status is Status.PASSED and is_telling) and not overflows:
                    return False
            return True

        return explains

    def explanations(self) -> Iterator[str]:
        if self._mismatch.kind not in (Kind.VALUE, Kind.INVARIANT) or self._op.knows == "shapes":
            return
        if is_large(self._op, self._first_found.case):  # each guess would cost as much as the check
            return
        explains, given, case = self._explains(), self._triage.precision, self._case
        for name, option in (self._op.declared_options or self._op.domain.options).items():
            if isinstance(option, Axis | SizeOf | FromShape) or any(
                each.ignored == name for each in self._op.domain.inputs
            ):
                continue
            for value in dict.fromkeys(
                option_value(each, case.format) for each in (*option, *_USUAL_EPS * (name == "eps"))
            ):
                if value != case.options[name] and explains(given, {name: value}):
                    is_gelu_form = (self._op.name, name) == ("gelu", "approximate")
                    form = (
                        f"the {'erf' if value == 'none' else value} form of gelu"
                        if is_gelu_form
                        else f"{self._op.name} with {name}={value!r}"
                    )
                    yield f"equals {form}"
                    return
        models = {
            'consistent with TF32; precision="tf32" accepts it': replace(given, tf32=True),
            'consistent with fast math; precision="fast-math" accepts it': replace(given, fast_math=True),
            f"consistent with sums that accumulate in {case.dtype}": replace(given, narrow_sums=True),
            f"consistent with an intermediate that leaves the range of {case.dtype}": replace(given, narrow_range=True),
        }
        if case.dtype == "float64":
            models = {"consistent with arithmetic in float32": replace(given, computed_in="float32")}
        yield from next(
            ([says] for says, precision in models.items() if precision != given and explains(precision, {})), []
        )


def diagnose(triage: Triage, shrunk: Assessment, first_found: Assessment) -> tuple[str, ...]:
    diagnosis, notes = _Diagnosis(triage, shrunk, first_found), list[str]()
    steps = (diagnosis.results, diagnosis.explanations, diagnosis.layouts, diagnosis.options, diagnosis.sizes)
    with suppress(OutOfBudget):
        for step in (*steps, diagnosis.dtypes, diagnosis.values, diagnosis.remedy):
            for note in step():
                notes.append(note)  # one by one: the budget may end at any of them
    return tuple(notes)

"""Says which results of a call are wrong, and which other options or arithmetic would give them."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.verdict import Assessment, Kind, Status
from diffcheck.errors import Refused
from diffcheck.native.precision import Precision
from diffcheck.oracle.blocks import is_large
from diffcheck.oracle.judge import Trial
from diffcheck.strategies.domain import Axis, FromShape, SizeOf, option_value

from .generate import ordinary_case
from .slicing import rebuilt
from .steering import varied

if TYPE_CHECKING:
    from .oracle import CallOracle

_USUAL_EPS = (0.0, 1e-12, 1e-7, 1e-4)  # besides the declared ones
_FURTHER_CASES = 4
_AS_COARSE = 0.002  # of its allowance: what real rounding reaches in some element
_NUMERIC = (Kind.VALUE, Kind.INVARIANT, Kind.SLOPE)


class Explanation:
    def __init__(self, oracle: "CallOracle", shrunk: Assessment, first_found: Assessment) -> None:
        self._oracle, self._op, self._case = oracle, oracle.declared, shrunk.case
        self._shrunk, self._first_found, self._mismatch = shrunk, first_found, shrunk.errors[0]

    def results(self) -> Iterator[str]:
        wrong = {each.slot for assessment in (self._shrunk, self._first_found) for each in assessment.errors}
        slots = self._first_found.verdict.compared
        if self._mismatch.kind in (Kind.VALUE, Kind.SLOPE) and wrong < slots and not self._first_found.excused:
            is_backward = all(slot.is_gradient for slot in wrong) and self._op.knows != "shapes"
            yield f"{', '.join(sorted(map(str, wrong)))} only{'; the forward pass is right' if is_backward else ''}"
        got, expected = self._mismatch.got, self._mismatch.expected
        ratio = got / expected if expected and math.isfinite(got) and math.isfinite(expected) else 0
        for factor in (-1, 2, 0.5):
            if abs(ratio / factor - 1) < 1e-3 and self._mismatch.kind in _NUMERIC:
                yield f"it is {factor} times the right value"

    def _explains(self) -> Callable[[Precision, dict[str, Any]], bool]:
        """Whether other arithmetic or options account for the minimal case, and for the one first found."""
        cases = [each.case for each in (self._shrunk, self._first_found) if not self._op.is_slow_on(each.case)]
        runs = [(case, Trial(self._oracle.subject, case).first) for case in cases]

        def explains(precision: Precision, options: dict[str, Any]) -> bool:
            for case, outcome in runs:
                other = replace(case, options={**case.options, **options})
                fitted = rebuilt(self._op, case, case.inputs, other.options)
                if not isinstance(outcome, Outcome) or fitted is None:
                    return False
                if [array.shape for array in fitted.upstream] != [array.shape for array in case.upstream]:
                    return False
                judged = other if self._op.knows == "gradients" else other.with_upstream()
                expectation = self._oracle.expectation_of(self._op, precision, judged)
                verdict = expectation.compare(outcome.results, {self._mismatch.slot} if options else None)
                overflows = precision.narrow_range and verdict.status is Status.OUT_OF_RANGE
                is_telling = self._mismatch.slot in verdict.exercised or not options or case is self._case
                if not (verdict.status is Status.PASSED and is_telling) and not overflows:
                    return False
            return True

        return explains

    def _further_cases(self, precision: Precision) -> Iterator[Case]:
        """The first failure with other values. For coarser arithmetic, last an ordinary case."""
        first, rng = self._first_found.case, np.random.default_rng(0)
        free = [each for each in self._op.domain.inputs if each.is_free]
        yield from (varied(first, free[number % len(free)], rng) for number in range(_FURTHER_CASES if free else 0))
        if precision.computed_in is not None:
            yield ordinary_case(self._op, first.dtype, gradients=bool(first.upstream))

    def _holds(self, precision: Precision, options: dict[str, Any]) -> bool:
        """Whether further cases bear a guess out. Coarse arithmetic would explain any small error, but then it shows
        on ordinary values too."""
        shows = False
        for case in (each for each in self._further_cases(precision) if not self._op.is_slow_on(each)):
            judged = case if self._op.knows == "gradients" else case.with_upstream()
            if not isinstance(outcome := Trial(self._oracle.subject, case).first, Outcome):
                continue
            with suppress(Refused):
                guessed = replace(judged, options={**case.options, **options})
                only = {self._mismatch.slot}
                verdict = self._oracle.expectation_of(self._op, precision, guessed).compare(outcome.results, only)
                if verdict.mismatches:
                    return False
                shows = verdict.closeness > _AS_COARSE
        return shows or precision.computed_in is None

    def matches(self) -> Iterator[str]:
        if self._mismatch.kind not in (Kind.VALUE, Kind.INVARIANT) or self._op.knows == "shapes":
            return
        first = self._first_found.case
        if is_large(self._op, first) or self._op.is_slow_on(self._case):  # each guess would cost as much as the check
            return
        explains, given, case = self._explains(), self._oracle.precision, self._case
        for name, option in (self._op.declared_options or self._op.domain.options).items():
            if isinstance(option, Axis | SizeOf | FromShape) or any(
                each.ignored == name for each in self._op.domain.inputs
            ):
                continue
            for value in dict.fromkeys(
                option_value(each, case.format) for each in (*option, *_USUAL_EPS * (name == "eps"))
            ):
                if value != case.options[name] and explains(given, {name: value}) and self._holds(given, {name: value}):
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
        for says, precision in models.items():
            if precision != given and explains(precision, {}) and self._holds(precision, {}):
                yield says
                return

"""A check whose calls all come from a user's Hypothesis strategy."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

from diffcheck.checking.prepare import Prepared, Request
from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget, Draw, Series
from diffcheck.core.slot import Slot
from diffcheck.errors import UsageError
from diffcheck.oracle.allowance import widen
from diffcheck.running.flat_call import TRAINING
from diffcheck.search.calls.examples import GivenSource
from diffcheck.search.calls.source import CallSource
from diffcheck.search.dealer import drawn_from, shrink_drawn
from diffcheck.search.explore import Search
from diffcheck.search.probe import OutOfBudget, Probe
from diffcheck.strategies.formats import Array, is_float
from diffcheck.strategies.realistic import STEPWISE

from .call import Call, arguments_of
from .example import Example
from .search import only_given

Shrinker = Callable[[Callable[[Any], bool | None]], None]  # takes the test of whether a drawn call fails

_MOST_KINDS = 12  # of call, that differ in more than their shapes, values and numbers
_SHRINKING_BUDGET = 300
_FOR_ACCURACY, _LEAST_ELEMENTS = 8, 8  # cases, and elements in the largest input of each
_NO_ACCURACY = "accuracy as a whole: too few of the strategy's cases have varied values of a moderate size"


def _kind(call: Call) -> str:
    """All that the cases of one search must share."""
    arrays = [(name, x.array.dtype.name, x.array.ndim, x.wants_gradient, x.is_complex) for name, x in call.seen.items()]
    return repr((arrays, list(call.options), call.constants))


def _is_realistic(case: Case) -> bool:
    """Equal values round alike, and would give a sound kernel a bias."""

    def is_varied(x: Array) -> bool:
        sizes = np.abs(x[x != 0])
        return (
            sizes.size > 0
            and np.median(sizes) > 1e-3
            and sizes.max() < 30
            and len(np.unique(x)) >= min(x.size / 3, 100)
        )

    floats = [widen(x) for x in case.args if is_float(x)]
    return any(x.size >= _LEAST_ELEMENTS and is_varied(x) for x in floats) and all(
        np.abs(x).max(initial=0) < 30 for x in floats
    )


@dataclass(kw_only=True)
class _DrawnSource(GivenSource):
    shrinkers: Sequence[Shrinker]  # for each example
    example: Example
    kind: str

    def draws(self, dtype: str, budget: Budget) -> Iterator[Draw]:
        for number, (each, shrinker) in enumerate(zip(self.examples, self.shrinkers, strict=True)):
            yield Draw(
                self.completed(each, dtype, number), ("the strategy",), shrink_recipe=partial(self._shrink, shrinker)
            )

    def _shrink(self, shrinker: Shrinker, probe: Probe) -> None:
        dtype, kind, probe.budget = probe.case.dtype, self.kind, _SHRINKING_BUDGET

        def fails(drawn: Any) -> bool | None:
            call = self.example.sides.taken_apart(arguments_of(drawn))
            if _kind(call) != kind:
                return False
            case = self.completed(_case(self.example, call, probe.case.options), dtype)
            try:
                return probe.accept(case) if case.size <= probe.case.size else probe.fails(case) is not None
            except OutOfBudget:
                return None

        shrinker(fails)

    def series(self, dtype: str, budget: Budget) -> Iterator[Series]:
        if (
            len(cases := list(filter(_is_realistic, self.examples))) >= _FOR_ACCURACY
            and not self.subject.route.has_tangents
        ):
            yield Series(
                "the strategy's cases",
                lambda number: self.completed(cases[number % len(cases)], dtype, number),
                (STEPWISE,),
                shows_resolution=True,
            )

    def admitted(self, case: Case) -> Case | None:
        usual = self.examples[0]
        is_alike = [(name, x.ndim) for name, x in case.inputs.items()] == [
            (name, x.ndim) for name, x in usual.inputs.items()
        ]
        return self.validated(case) if is_alike and case.options.keys() == usual.options.keys() else None

    def validated(self, case: Case) -> Case:
        for name in case.inputs:
            case = case.with_value(Slot.input(name), needs_gradient=name in self.op.domain.differentiable)
        return case if self.gradients else case.with_upstream()


def _case(example: Example, call: Call, options: Mapping[str, Any]) -> Case:
    """The modules' own arrays are those of the first call."""
    usual = example.case
    values = {
        Slot.input(name): replace(usual.input(name), array=x.array, layout=x.layout) for name, x in call.seen.items()
    }
    return replace(usual, values={**usual.values, **values}, options={**usual.options, **options, **call.options})


def from_strategy(request: Request, strategy: st.SearchStrategy[Any], budget: Budget) -> list[Prepared]:
    drawn = list(map(arguments_of, drawn_from(strategy, budget.examples, budget.seed)))
    reader, kinds = Example(request, drawn[0]).sides, dict[str, list[int]]()
    calls = [reader.taken_apart(each) for each in drawn]
    for number, call in enumerate(calls):
        kinds.setdefault(_kind(call), []).append(number)
    if len(kinds) > _MOST_KINDS:
        raise UsageError(
            f"The strategy gives more than {_MOST_KINDS} kinds of call. Let it vary shapes, values and plain numbers "
            "freely, but only a few dtypes, ranks, nestings and other objects."
        )
    searches = []
    for kind, numbers in kinds.items():
        # Hypothesis starts with the simplest call, whose zeros would hide which inputs have gradients.
        telling = max(
            numbers, key=lambda number: min(sum(len(np.unique(x.array)) for x in calls[number].seen.values()), 200)
        )
        example = Example(request, drawn[telling])
        prepared = only_given(example)
        source, oracle = prepared.search
        assert isinstance(source, CallSource)
        modes = itertools.cycle([{TRAINING: mode} for mode in example.modes] or [{}])
        cases = [_case(example, calls[number], mode) for number, mode in zip(numbers, modes, strict=False)]
        shrinkers = [partial(shrink_drawn, strategy, budget.examples, budget.seed, number) for number in numbers]
        given = _DrawnSource(
            source.op, source.subject, source.gradients, examples=cases, shrinkers=shrinkers, example=example, kind=kind
        )
        coarse = [] if sum(map(_is_realistic, cases)) >= _FOR_ACCURACY else [_NO_ACCURACY]
        not_tested = ["all that the strategy doesn't draw", *prepared.not_tested, *coarse]
        searches.append(replace(prepared, search=Search(given, oracle), not_tested=not_tested, examples=len(cases)))
    return searches

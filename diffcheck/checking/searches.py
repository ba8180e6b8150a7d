"""The searches that a request asks for: one, or one for each kind of call among its inputs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hypothesis.strategies import SearchStrategy

from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget, Oracle
from diffcheck.errors import UsageError, require_known
from diffcheck.findings import fixture
from diffcheck.running.registry import find_backend, load_plugins_in_use, path_names
from diffcheck.search.dealer import drawn_from
from diffcheck.search.replay import blaming

from .example.call import arguments_of, calls_in
from .example.drawn import from_strategy
from .example.example import Example
from .example.given import with_examples
from .example.problem import from_files
from .example.search import around, only_given
from .limits import Limits
from .prepare import Prepared, Request, prepare
from .spec import Spec

MOST_CALLS = 1000  # in a list of examples
_MOST_INFERRED = 4  # of those start a search of their own; the others only run as they are


def searches(request: Request, budget: Budget) -> list[Prepared]:
    like, inputs = request.like, request.inputs
    if not isinstance(request.limits, Limits):
        raise UsageError(f"limits is {request.limits!r}. Give a diffcheck.Limits(...).")
    if request.path is not None:
        require_known("path", request.path, path_names())
    if request.framework is not None:
        find_backend(request.framework, "framework")
    load_plugins_in_use()
    if isinstance(like, Path):
        return from_files(request)
    is_declared = isinstance(like, str | Spec)
    if not is_declared and not callable(like):
        raise UsageError(
            f"like is {like!r}. Give your reference with inputs=, the name of an op (see `diffcheck list`), or a "
            "diffcheck.Spec."
        )
    if inputs is None:
        if not is_declared:
            raise UsageError(
                "A reference needs an example call: inputs=(x, weight), say. "
                "Or give like= the name of an op, or a diffcheck.Spec."
            )
        return [prepare(request)]
    if isinstance(inputs, SearchStrategy):
        if not is_declared:
            return from_strategy(request, inputs, budget)
        return [
            with_examples(request, list(map(arguments_of, drawn_from(inputs, budget.examples // 4 + 1, budget.seed))))
        ]
    if len(calls := calls_in(inputs)) > MOST_CALLS:
        raise UsageError(f"inputs has {len(calls):,} calls; the limit is {MOST_CALLS:,}. Give fewer, or a strategy.")
    if is_declared:
        return [with_examples(request, calls)]
    inferred = [around(Example(request, each)) for each in calls[:_MOST_INFERRED]]
    given = [only_given(Example(request, each)) for each in calls[_MOST_INFERRED:]]
    return [replace(each, share=each.share / len(inferred) ** 0.5) for each in inferred] + given


def fitting(planned: Sequence[Prepared], stored: fixture.Fixture, path: Path) -> tuple[Oracle, Case] | None:
    """The oracle that can judge a stored case, and that case completed."""
    for prepared in planned:
        with blaming(path):
            case = prepared.search.source.admitted(stored.case)
        if case is not None and case.dtype in prepared.dtypes and (case.upstream or not stored.needs_backward):
            return prepared.search.oracle, case
    return None

"""From an example and its domain to a search."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from diffcheck.checking.growth import OF_AN_EXAMPLE, affordable, guessed
from diffcheck.checking.interpreter import without_long_grids
from diffcheck.checking.limits import Limits, as_list, exemptions, in_place_names, restricted, untested
from diffcheck.checking.prepare import (
    Prepared,
    chosen_dtypes,
    left_unknown,
    reference_as_baseline,
    require_judgeable,
)
from diffcheck.checking.spec import shadowed, with_plain_shapes
from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import required
from diffcheck.errors import Refused, UsageError
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.judge import Trial, summary
from diffcheck.search.calls.example_oracle import ExampleOracle
from diffcheck.search.calls.examples import ExampleSource, GivenSource, in_dtype
from diffcheck.search.explore import Search
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import Format, format_of

from .example import Example
from .gradients import Gradients
from .inferred import inferred_domain
from .pairing import listed
from .summary import assumptions

_DROPOUT = "Dropout was turned off in both modules."
_SHARES = {12: 1.0, 17: 0.5, 40: 0.3, 300: 0.15, 30_000: 0.08}  # by steps of the reference
_LARGEST_TRIED_IN_SHADOW = 2**16  # elements


def _share(work: float) -> float:
    """Of the examples, by what the cheapest case costs. The first ones are the most telling."""
    return float(np.interp(np.log(max(work, 1)), np.log(list(_SHARES)), list(_SHARES.values())).round(2))


def _dtypes(example: Example) -> list[str]:
    given, route = example.request.dtypes, example.side.backend.route(example.request.path)
    dtypes = [example.case.dtype] if given is None and not route.has_tangents else chosen_dtypes(given, "", route)
    if not example.sides.main and dtypes != [example.case.dtype]:
        raise UsageError("dtypes= replaces the example's main floating-point dtype, but it has none. Leave it out.")
    return dtypes


def _limits(example: Example, gradients: Collection[str]) -> Limits:
    limits = example.request.limits
    return replace(limits, sizes={} if limits.sizes == "example" else limits.sizes, forward_only=not gradients)


def _output_formats(example: Example, domain: Domain) -> dict[str, list[Format]]:
    formats = {}
    for dtype in _dtypes(example):
        if isinstance(outcome := Trial(example.reference, in_dtype(domain, example.case, dtype)).first, Outcome):
            outputs = (y for slot, y in outcome.results.items() if y is not None and slot.role is Role.OUTPUT)
            formats[dtype] = [format_of(y.dtype) for y in outputs]
    return formats


def _shadowed(
    example: Example, domain: Domain, gradients: Gradients, formats: Mapping[str, Sequence[Format]] | None = None
) -> tuple[Op, list[str]]:
    side, limits = example.sides.reference, _limits(example, gradients.names)
    domain = restricted(domain, limits, list(domain.options), _dtypes(example))

    def refusal(case: Case, error: Exception) -> UsageError:
        return Refused(f"the reference raises {summary(error)}")

    op, notes = shadowed(example.case.op, domain, side.callee(), side.backend, refusal)
    op = replace(op, output_formats=formats or _output_formats(example, domain), intended=exemptions(op, limits))
    return replace(op, knows="gradients" if gradients.has_reference else "outputs"), notes


def _in_float64(example: Example, op: Op, *, at_any_size: bool = False) -> Op:
    """The op, if its reference can run so."""
    try:
        if at_any_size or example.case.size <= _LARGEST_TRIED_IN_SHADOW:
            evaluate(op, example.case)
    except Refused as refused:
        raise UsageError(
            f"The reference {example.reference.callee.origin} can't run in float64: {refused}. It runs in float64 to "
            "give the true results, so write it with the framework's plain ops, and without a compiled kernel."
        ) from refused
    return op


def _prepared(example: Example, op: Op, notes: list[str], *, is_inferred: bool) -> Prepared:
    request, case, domain, dtypes = example.request, example.case, op.domain, _dtypes(example)
    route, limits = example.side.backend.route(request.path), _limits(example, domain.differentiable)
    if route.has_tangents and (state := listed(sorted(example.sides.state))):
        raise UsageError(
            f"The path {route.name} can't judge {state}, which the reference updates. Choose another path."
        )
    require = required(as_list(request.require, str))
    require_judgeable(op, route, limits, require)
    for name in domain.differentiable:
        case = case.with_value(Slot.input(name), needs_gradient=True)
    structured = [each.name for each in domain.inputs if each.is_coupled or not (is_inferred or each.is_float)]
    example.name_outputs()
    example.subject.close()
    subject = example.runner(example.side, request.path, in_place_names(domain, limits), structured)
    op, settings = with_plain_shapes(op, example.reference), (example.precision, request.strict, dtypes)
    reference = example.sides.reference
    baseline = reference_as_baseline(reference.backend, reference.callee(), subject)
    baseline.tf32 = subject.tf32
    oracle = ExampleOracle(
        op,
        subject,
        *settings,
        baseline=baseline,
        require=require,
        example=case if is_inferred else None,
        is_refusal=example.side.call.arrays.is_refusal,
    )
    source = (ExampleSource if is_inferred else GivenSource)(op, subject, not limits.forward_only, examples=[case])
    left_out = [*untested(op, limits), *example.not_tested, *_unchanged(example)]
    left_out += left_unknown(op, route, limits, dtypes, example.precision)
    notes[:0] = [*example.notes, *([_DROPOUT] if example.sides.has_dropout else [])]
    return Prepared(Search(source, oracle), dtypes, left_out, notes, example.problems, example.refusals)


def _unchanged(example: Example) -> list[str]:
    arrays, constants = example.side.call.arrays, example.sides.call.constants
    kept = [name for name, each in constants.items() if arrays.owns(each) or arrays.owner(each) is not None]
    said = [f"other values and the gradients of {listed(kept)}, which no case can hold"] if kept else []
    return [*example.sides.paired.not_tested, *said]


def around(example: Example) -> Prepared:
    """The example, and all that it stands for."""
    domain, gradients = inferred_domain(example)
    op, notes = _shadowed(example, domain, gradients)
    try:
        op, too_large = affordable(_in_float64(example, op), example.case.dtype, OF_AN_EXAMPLE)
    except Refused:  # the smallest case, which the search will then leave out too
        op, too_large = guessed(_in_float64(example, op, at_any_size=True), example.case), []
    op, too_slow = without_long_grids(op, example.subject, example.case.dtype)
    example.not_tested += [*too_large, *too_slow, *([] if domain.dims else ["sizes other than the example's"])]
    example.notes[:0] = assumptions(op.domain)
    return replace(_prepared(example, op, notes, is_inferred=True), share=_share(op.work({})))


def only_given(example: Example, smaller: Op | None = None) -> Prepared:
    """With a domain in which each axis is free, and from which nothing is drawn.

    What the op of the same call at `smaller` sizes knows is taken over, to spare runs.
    """
    inputs, case = example.plain_inputs(), example.case
    if smaller is None:
        gradients = example.gradients(inputs, example.reference.run(case))
    else:
        gradients = Gradients(frozenset(() if example.request.limits.forward_only else smaller.domain.differentiable))
    marked = []
    for name, each in inputs.items():
        dims = tuple((f"{name}.shape[{axis}]",) for axis in range(case.inputs[name].ndim))
        each = each if each.is_float else replace(each, low=0, high=0)  # for the probes that tell which results mix
        marked.append(replace(each, dims=dims, is_fixed=name not in gradients.names))
    op, notes = _shadowed(
        example, Domain(tuple(marked), example.options), gradients, smaller.output_formats if smaller else None
    )
    op = guessed(_in_float64(example, op), case)
    prepared = _prepared(example, replace(op, jumps=smaller.jumps) if smaller else op, notes, is_inferred=False)
    return replace(prepared, examples=1)

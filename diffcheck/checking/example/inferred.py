"""From an example call and a reference to a search."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from diffcheck.checking.growth import OF_AN_EXAMPLE, affordable, guessed
from diffcheck.checking.interpreter import WRONG_IN_BFLOAT16, is_interpreted, without_long_grids
from diffcheck.checking.limits import as_list, exemptions, in_place_names, restricted, untested
from diffcheck.checking.prepare import (
    FORWARD_REFERENCE,
    Prepared,
    Request,
    chosen_dtypes,
    equipped,
    left_unknown,
    probe,
    require_judgeable,
)
from diffcheck.checking.spec import shadowed, with_plain_shapes
from diffcheck.core.case import Case, Outcome
from diffcheck.core.route import Route
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import required
from diffcheck.errors import Refused, UsageError
from diffcheck.native.precision import Precision
from diffcheck.native.rounding import Jump
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.judge import Trial, summary
from diffcheck.running.blame import causes
from diffcheck.running.flat_call import TRAINING
from diffcheck.running.registry import require_available
from diffcheck.running.subject import Subject
from diffcheck.search.calls.example_oracle import ExampleOracle
from diffcheck.search.calls.examples import ExampleSource, GivenSource, in_dtype
from diffcheck.search.explore import Search
from diffcheck.strategies import traits
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import format_of, is_float
from diffcheck.strategies.spec import Input

from . import floats
from .axes import Axes
from .bench import Bench
from .call import Arguments
from .gradients import Gradients, gradients_to_check
from .integers import Integers
from .pairing import listed
from .sides import Side, Sides
from .summary import assumptions

_DROPOUT = "Dropout was turned off in both modules."
_SHARES = {12: 1.0, 17: 0.5, 40: 0.3, 300: 0.15, 30_000: 0.08}  # by steps of the reference
_LARGEST_TRIED_IN_SHADOW = 2**16  # elements


def _share(work: float) -> float:
    """Of the examples, by what the cheapest case costs. The first ones are the most telling."""
    return float(np.interp(np.log(max(work, 1)), np.log(list(_SHARES)), list(_SHARES.values())).round(2))


class Example:
    """One call, with all that a first few runs of both functions show."""

    def __init__(self, request: Request, arguments: Arguments) -> None:
        self.request, self.sides = request, Sides(request, arguments)
        self.modes, self.not_tested = self.sides.modes()
        self.sides.find_state(self.modes)
        self.notes, self.problems = list(self.sides.paired.notes), list[str]()
        self.refusals = Counter[str]()  # of the subject, while its sizes were probed
        self.jumps: frozenset[Jump] | None = None  # the reference's, if a smaller example has shown them
        self.precision = Precision.named(as_list(request.precision, str))
        self.side, self.subject = self._subject()
        self._avoid_interpreted_bfloat16()
        self.reference = self.sides.reference.on_cpu()
        self.case = self.sides.example

    def _runner(self, side: Side, in_place: frozenset[str] = frozenset(), structured: Sequence[str] = ()) -> Subject:
        device, path = self.sides.device if not side.backend.native_on else side.backend.native_on, self.request.path
        route = require_available(side.backend.name, device, path).route(path)
        subject = side.backend.subject(side.callee(in_place, structured), device, route)
        return equipped(subject, self.precision, self.request.timeout)

    def _subject(self) -> tuple[Side, Subject]:
        """In the first framework in which it runs."""
        candidates = self.sides.subjects()
        for side in candidates if len(candidates) > 1 else ():
            with self._runner(side) as subject:
                if isinstance(probe(subject, self.sides.example), Outcome):
                    return side, subject
        return candidates[0], self._runner(candidates[0])

    def _avoid_interpreted_bfloat16(self) -> None:
        seen = self.sides.call.seen
        narrow = [name for name, each in seen.items() if each.array.dtype.name == "bfloat16"]
        if narrow and is_interpreted(self.subject, self.sides.example):
            seen |= {name: seen[name]._replace(array=seen[name].array.astype("float32")) for name in narrow}
            self.problems.append(f"{WRONG_IN_BFLOAT16} The example was checked in float32 instead.")

    def _is_parameter(self, name: str) -> bool:
        """In jax, parameters are arguments: the floating-point leaves of a pytree that stands beside other arrays."""
        call, paired = self.sides.call, self.sides.paired
        is_leaf = name in call.nested and is_float(call.seen[name].array) and bool(call.seen.keys() - call.nested)
        return name in paired.theirs.values() or (is_leaf and self.side.call.arrays.passes_parameters)

    def plain_inputs(self) -> dict[str, Input]:
        """With neither dimensions nor structure."""
        inputs = {}
        for name, seen in self.sides.call.seen.items():
            stored = seen.array.dtype.name
            inputs[name] = Input(
                name,
                (),
                "real" if is_float(seen.array) else "whole",
                dtype="" if stored == self.case.dtype and not seen.is_complex else stored,
                layout=seen.layout,
                is_parameter=self._is_parameter(name),
                is_state=name in self.sides.state,
            )
        return inputs

    def gradients(self, inputs: Mapping[str, Input], forward: Outcome) -> Gradients:
        seen, paired = self.sides.call.seen, self.sides.paired
        if self.request.limits.forward_only:
            return Gradients()
        floating = [
            name for name in inputs if format_of(seen[name].array.dtype).is_computed and name not in paired.buffers
        ]
        asked = [name for name in floating if seen[name].wants_gradient and name not in paired.parameters]
        marked = [name for name in floating if seen[name].wants_gradient]

        def is_implied(each: Input) -> bool:
            is_frozen = each.name in paired.parameters and self.side.call.arrays.marks_gradients
            return not (asked or is_frozen or each.is_state or any(trait.is_discrete for trait in each.traits))

        candidates = [name for name in floating if name in marked or is_implied(inputs[name])]
        sides = ((self.subject, self.side.call.arrays), (self.reference, self.sides.reference.call.arrays))
        found = gradients_to_check(sides, self.case, forward, candidates, asked)
        self.notes += [f"{found.why_none}, so only the forward pass was checked."] if found.why_none else []
        self.notes += [FORWARD_REFERENCE] if not found.has_reference else []
        if found.names and (others := [name for name in floating if name not in found.names]):
            self.not_tested.append(f"the gradients of {listed(others)}")
        return found

    def _probed_domain(self, axes: Axes) -> Domain:
        def accepts(case: Case) -> bool:
            """A crash of the subject is for the search to meet."""
            with self.sides.reference.call.arrays.checking_shapes():
                if not isinstance(Trial(self.reference, case).first, Outcome):
                    return False
            outcome = (
                probe(self.subject, case) if self.subject.pending is None and not self.subject.route.is_costly else None
            )
            if isinstance(outcome, Exception) and any(map(self.side.call.arrays.is_refusal, causes(outcome))):
                self.refusals[f"the function raises {summary(outcome)}"] += 1
                return False
            return True

        if self.request.limits.sizes != "example" and isinstance(probe(self.subject, self.case), Outcome):
            axes.probe(accepts)
        return axes.domain(self.options)

    @property
    def options(self) -> dict[str, Sequence[Any]]:
        return {name: self.modes if name == TRAINING else [value] for name, value in self.case.options.items()}

    def inferred_domain(self) -> tuple[Domain, Gradients]:
        bench, inputs, buffers = Bench(self.reference, self.case), self.plain_inputs(), self.sides.paired.buffers
        integers = Integers(bench, self.sides.call.numbers)
        for name, each in inputs.items():
            array = self.case.inputs[name]
            is_table = name in buffers and not each.is_state and array.size and (array != array.flat[0]).any()
            if not each.is_float:
                inputs[name] = integers.domain_of(each)
            else:
                inputs[name] = replace(each, traits=(traits.given(array),)) if is_table else floats.shown(each, array)
        inputs = floats.narrowed(bench, inputs)
        gradients = self.gradients(inputs, bench.usual)
        integers.ties.pinned |= {
            name for name, each in inputs.items() if any(x.says == traits.GIVEN for x in each.traits)
        }
        marked = [replace(each, is_fixed=name not in gradients.names) for name, each in inputs.items()]
        return self._probed_domain(Axes(self.case, marked, integers.ties, self.side.call.complex)), gradients

    def dtypes(self, route: Route) -> list[str]:
        if self.request.dtypes is None and not route.has_tangents:
            return [self.case.dtype]
        dtypes = chosen_dtypes(
            self.request.dtypes or ["float32"] if route.has_tangents else self.request.dtypes, "", route
        )
        if not self.sides.main and dtypes != [self.case.dtype]:
            raise UsageError("dtypes= replaces the example's main floating-point dtype, but it has none. Leave it out.")
        return dtypes

    def _op(
        self, domain: Domain, gradients: Gradients, dtypes: Sequence[str], *, is_inferred: bool
    ) -> tuple[Op, list[str]]:
        side, example = self.sides.reference, self.case

        def refusal(case: Case, error: Exception) -> UsageError:
            return Refused(f"the reference raises {summary(error)}")

        op, notes = shadowed(example.op, domain, side.callee(), side.backend, refusal)
        outcomes = {dtype: Trial(self.reference, in_dtype(domain, example, dtype)).first for dtype in dtypes}
        formats = {
            dtype: [
                format_of(y.dtype) for slot, y in each.results.items() if y is not None and slot.role is Role.OUTPUT
            ]
            for dtype, each in outcomes.items()
            if isinstance(each, Outcome)
        }
        op = replace(op, output_formats=formats, knows="gradients" if gradients.has_reference else "outputs")
        try:
            if example.size <= _LARGEST_TRIED_IN_SHADOW:
                evaluate(op, example)
        except Refused as refused:
            raise UsageError(
                f"The reference {side.origin} can't run in float64: {refused}. It runs in float64 to "
                "give the true results, so write it with the framework's plain ops, and without a compiled kernel."
            ) from refused
        op, left_out = affordable(op, example.dtype, OF_AN_EXAMPLE) if is_inferred else (guessed(op, example), [])
        op, too_slow = without_long_grids(op, self.subject, example.dtype) if is_inferred else (op, [])
        self.not_tested += left_out + too_slow
        return with_plain_shapes(op if self.jumps is None else replace(op, jumps=self.jumps), self.reference), notes

    def prepared(self, domain: Domain, gradients: Gradients, *, is_inferred: bool) -> Prepared:
        request, route = self.request, self.subject.route
        limits = replace(request.limits, sizes={}) if request.limits.sizes == "example" else request.limits
        limits, dtypes = replace(limits, forward_only=not gradients.names), self.dtypes(route)
        domain = restricted(domain, limits, list(domain.options), dtypes)
        for name in domain.differentiable:
            self.case = self.case.with_value(Slot.input(name), needs_gradient=True)
        op, notes = self._op(domain, gradients, dtypes, is_inferred=is_inferred)
        op = replace(op, intended=exemptions(op, limits))
        require = required(as_list(request.require, str))
        require_judgeable(op, route, limits, require)
        structured = [each.name for each in domain.inputs if each.is_coupled or not (is_inferred or each.is_float)]
        self.subject.close()
        subject = self._runner(self.side, in_place_names(domain, limits), structured)
        oracle = ExampleOracle(
            op,
            subject,
            self.precision,
            request.strict,
            dtypes,
            (),
            self._baseline(subject),
            require=require,
            example=self.case if is_inferred else None,
            is_refusal=self.side.call.arrays.is_refusal,
        )
        source = (ExampleSource if is_inferred else GivenSource)(
            op, subject, not limits.forward_only, examples=[self.case]
        )
        sizes = ["sizes other than the example's"] if is_inferred and not domain.dims else []
        not_tested = [
            *untested(op, limits),
            *sizes,
            *self.not_tested,
            *self._unchanged(),
            *left_unknown(op, route, limits, dtypes, self.precision),
        ]
        notes[:0] = [
            *(assumptions(op.domain) if is_inferred else ()),
            *self.notes,
            *([_DROPOUT] if self.sides.has_dropout else []),
        ]
        share = _share(op.work({})) if is_inferred else 1
        if share < 1:
            notes.append(f"For the cost of this reference, {share:.0%} of the examples were run.")
        return Prepared(Search(source, oracle), dtypes, not_tested, notes, self.problems, self.refusals, share)

    def _baseline(self, subject: Subject) -> Subject:
        side = self.sides.reference
        route = next((x for x in side.backend.routes if x.derivative == subject.route.derivative), side.backend.route())
        callee = replace(side.callee(subject.callee.in_place), origin=None)
        baseline = side.backend.subject(
            callee, subject.device if side.backend.name == subject.backend else "cpu", route
        )
        baseline.tf32 = subject.tf32
        return baseline

    def _unchanged(self) -> list[str]:
        arrays, constants = self.side.call.arrays, self.sides.call.constants
        kept = [name for name, each in constants.items() if arrays.owns(each) or arrays.owner(each) is not None]
        said = [f"other values and the gradients of {listed(kept)}, which no case can hold"] if kept else []
        return [*self.sides.paired.not_tested, *said]


def from_example(request: Request, arguments: Arguments) -> Prepared:
    example = Example(request, arguments)
    return example.prepared(*example.inferred_domain(), is_inferred=True)

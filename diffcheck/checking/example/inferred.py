"""The domain that an example call stands for."""

from dataclasses import replace

from diffcheck.checking.prepare import (
    probe,
)
from diffcheck.core.case import Case, Outcome
from diffcheck.oracle.judge import Trial, summary
from diffcheck.running.blame import causes
from diffcheck.strategies import traits
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import Shape

from . import floats
from .axes import Axes
from .bench import Bench
from .example import Example
from .gradients import Gradients
from .integers import Integers

_EPS = 1e-3


def _probed_domain(example: Example, axes: Axes) -> Domain:
    def shapes_of(case: Case) -> list[Shape] | None:
        with example.sides.reference.call.arrays.checking_shapes():
            outcome = Trial(example.reference, case).first
        return [x.shape for x in outcome.results.values() if x is not None] if isinstance(outcome, Outcome) else None

    def is_taken(case: Case) -> bool:
        """A crash of the subject is for the search to meet."""
        outcome = probe(example.subject, case) if example.subject.pending is None else None
        if isinstance(outcome, Exception) and any(map(example.side.call.arrays.is_refusal, causes(outcome))):
            example.refusals[f"the function raises {summary(outcome)}"] += 1
            return False
        return True

    if example.request.limits.sizes != "example" and isinstance(probe(example.subject, example.case), Outcome):
        axes.probe(shapes_of, is_taken)
    # A smaller number is an eps, whose sign means nothing.
    rare = {name: (-x, 0.0) for name, x in example.case.options.items() if type(x) is float and abs(x) > _EPS}
    return replace(axes.domain(example.options), rare=rare)


def inferred_domain(example: Example) -> tuple[Domain, Gradients]:
    bench, inputs, buffers = (
        Bench(example.reference, example.case),
        example.plain_inputs(),
        example.sides.paired.buffers,
    )
    integers = Integers(bench, example.sides.call.numbers)
    for name, each in inputs.items():
        array = example.case.inputs[name]
        is_table = name in buffers and not each.is_state and array.size and (array != array.flat[0]).any()
        if not each.is_float:
            inputs[name] = integers.domain_of(each)
        else:
            inputs[name] = replace(each, traits=(traits.given(array),)) if is_table else floats.shown(each, array)
    inputs = floats.narrowed(bench, inputs)
    gradients = example.gradients(inputs, bench.usual)
    integers.ties.pinned |= {name for name, each in inputs.items() if any(x.says == traits.GIVEN for x in each.traits)}
    marked = [replace(each, is_fixed=name not in gradients.names) for name, each in inputs.items()]
    return _probed_domain(example, Axes(example.case, marked, integers.ties, example.side.call.complex)), gradients

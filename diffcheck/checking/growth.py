"""Measures how the cost of a user's reference grows with each dimension, before a long case meets it."""

import bisect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from diffcheck.core.case import Case
from diffcheck.errors import UsageError
from diffcheck.native.precision import STRICT
from diffcheck.native.rounding import Jump, Rounder
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import simulate
from diffcheck.search.calls.generate import build_case, first_recipe
from diffcheck.strategies.domain import Domain, is_batch
from diffcheck.strategies.spec import BATCH
from diffcheck.strategies.triggers import VERY_LONG, Extent, Trigger, elements

_MOST_ELEMENTS = 2**25  # in one of the reference's arrays, of which a simulated run holds several in float64
_QUICK_ELEMENTS, _QUICK_STEPS = 2**19, 600
_MEASURED_AT, _MANY_STEPS, _THEN_AT = 32, 100, 8  # and at twice that
_TOO_LARGE_TO_MEASURE, _TOO_LARGE_TO_WATCH = 2**21, 2**24  # elements; the second, even for a single run
_FEW_STEPS = 8
_LONG_TIMES = 2.5  # a costly case: what a long one of the accuracy test may take
_FASTER_THAN_LINEAR = 1.25  # as an exponent
_CHEAP_TIMES, _ALWAYS_COSTLY = 4, 3000  # the cheapest case; steps


class Pricing(NamedTuple):
    costly_from: float  # steps
    per_element: float  # what one element of one step costs, in steps


# Whoever writes a spec chooses its sizes, and only a loop over them is a surprise. An example may have any size.
OF_A_SPEC, OF_AN_EXAMPLE = Pricing(600, 0), Pricing(80, 1 / 2000)


class _Cost(NamedTuple):
    sizes: Mapping[str, int]
    steps: int
    elements: int  # of all steps
    largest: int
    jumps: frozenset[Jump]


def _watched(op: Op, case: Case) -> Rounder:
    rounder = Rounder(case.arithmetic, STRICT, 0)
    simulate(op, case, rounder, jitter_inputs=False)
    return rounder


def _cost(op: Op, dtype: str, sizes: Mapping[str, int]) -> _Cost:
    recipe = first_recipe(op.domain, dtype, Trigger(Extent("long", tuple(sizes.items()))))
    case = build_case(op, recipe, gradients=False)
    rounder = _watched(op, case)
    varying = sum(case.inputs[each.name].size for each in op.domain.inputs if not each.is_parameter)
    counts = (rounder.steps + 1, rounder.elements + varying + 1, max(rounder.largest, 1))
    return _Cost(_by_dimension(recipe.signature.sizes), *counts, frozenset(rounder.jumps))


def _by_dimension(sizes: Mapping[str, int]) -> dict[str, int]:
    """With all batch axes as one."""
    batch = [size for label, size in sizes.items() if is_batch(label)]
    return {label: size for label, size in sizes.items() if not is_batch(label)} | (
        {BATCH: math.prod(batch)} if batch else {}
    )


@dataclass(frozen=True)
class _Curve:
    """By what factor a count grows from the smallest case on, along one dimension."""

    start: int
    far: int
    gain: float = 0.0  # at `far`
    exponent: float = 1.0

    @classmethod
    def through(cls, sizes: tuple[int, int, int], counts: tuple[int, int, int]) -> "_Curve":
        (start, near, far), (least, middle, most) = sizes, counts
        if not start < near < far or not least < middle < most:
            return cls(start, max(far, start + 1), max(most / least - 1, 0))
        exponent = math.log((most - least) / (middle - least)) / math.log((far - start) / (near - start))
        return cls(start, far, most / least - 1, min(max(exponent, 1), 3))

    def at(self, size: int) -> float:
        return float(1 + self.gain * (max(size - self.start, 0) / (self.far - self.start)) ** self.exponent)


@dataclass(frozen=True)
class _Work:
    least: _Cost
    constant: float  # elements of the arrays that no size changes
    per_element: float  # in steps
    steps: Mapping[str, _Curve]
    elements: Mapping[str, _Curve]

    def __call__(self, sizes: Mapping[str, int]) -> float:
        sizes = _by_dimension(sizes)
        steps, count = (
            math.prod(curve.at(sizes.get(dim, 0)) for dim, curve in each.items())
            for each in (self.steps, self.elements)
        )
        return self.least.steps * steps + (self.least.elements * count + self.constant) * self.per_element

    def longest(self, dim: str, most: float) -> int:
        return bisect.bisect(range(VERY_LONG), most, key=lambda size: self({**self.least.sizes, dim: size}))


def _longest(small: _Cost, large: _Cost, near: int, far: int) -> tuple[float, float]:
    """At which one case still fits the memory, and at which dozens are still quick."""
    exponent = math.log(large.largest / small.largest) / math.log(far / near)

    def reaching(count: int) -> float:
        is_steep = exponent > _FASTER_THAN_LINEAR
        return max(far * (count / large.largest) ** (1 / exponent), far) if is_steep else math.inf

    is_loop = large.steps > _FASTER_THAN_LINEAR * small.steps
    looping = max(far * _QUICK_STEPS / large.steps, far) if is_loop else math.inf
    return reaching(_MOST_ELEMENTS), min(reaching(_QUICK_ELEMENTS), looping)


def _work_by_size(domain: Domain, sizes: Mapping[str, int]) -> float:
    """A guess: a few steps over each input."""
    return (
        _FEW_STEPS
        * OF_AN_EXAMPLE.per_element
        * sum(elements(replace(domain, inputs=(each,)), dict(sizes)) for each in domain.inputs)
    )


def guessed(op: Op, example: Case) -> Op:
    """The op with its cost, for a domain from which no case may be drawn to measure that."""
    jumps = set(Jump)
    with suppress(UsageError):  # rounding may take the example out of what the reference asserts
        jumps = _watched(op, example).jumps if example.size <= _QUICK_ELEMENTS else jumps
    return replace(op, work=partial(_work_by_size, op.domain), most_work=_ALWAYS_COSTLY, jumps=frozenset(jumps))


def affordable(op: Op, dtype: str, pricing: Pricing) -> tuple[Op, list[str]]:
    """The op with its cost, and without the sizes at which it would run out of memory; and what that leaves out."""
    domain, sizes, quick, left_out = op.domain, dict(op.domain.sizes), {}, []
    constant = sum(elements(replace(domain, inputs=(each,)), {}) for each in domain.inputs if each.is_parameter)
    if pricing.per_element and (size := elements(domain, {}) + constant) > _TOO_LARGE_TO_MEASURE:
        jumps = frozenset(Jump) if size > _TOO_LARGE_TO_WATCH else _cost(op, dtype, {}).jumps
        work: Callable[[Mapping[str, int]], float] = partial(_work_by_size, domain)
        return replace(op, work=work, plain_work=work, most_work=0, jumps=jumps), []
    least, steps, counts = _cost(op, dtype, {}), {}, {}
    for dim in (dim for dim in domain.dims if dim != BATCH or max(domain.batch_ranks)):
        start, allowed = least.sizes.get(dim, 1), domain.allowed(dim)
        near = domain.nearest(dim, _THEN_AT if least.steps > _MANY_STEPS else _MEASURED_AT)
        far = domain.nearest(dim, 2 * near)
        counts[dim] = _Curve(start, 2 * start, gain=1)  # unless it is measured
        try:
            if elements(domain, {dim: far}) > _TOO_LARGE_TO_MEASURE and not isinstance(allowed, range):
                continue
            small, large = _cost(op, dtype, {dim: near}), _cost(op, dtype, {dim: far})
        except UsageError:  # if the search draws such a size, it will say so
            continue
        at = (start, small.sizes[dim], large.sizes[dim])
        steps[dim] = _Curve.through(at, (least.steps, small.steps, large.steps))
        counts[dim] = _Curve.through(at, (least.elements, small.elements, large.elements))
        if far > near and isinstance(allowed, range):  # sizes that were listed one by one are each meant
            longest, quick[dim] = _longest(small, large, near, far)
            if longest < min(allowed[-1], VERY_LONG):
                sizes[dim] = allowed[: bisect.bisect_right(allowed, longest)]
                left_out.append(
                    f"sizes of {dim} above {sizes[dim][-1]:,}, for which the reference needs too much memory"
                )
    measured = _Work(least, constant, pricing.per_element, steps, counts)
    most = min(max(pricing.costly_from, _CHEAP_TIMES * measured({})), _ALWAYS_COSTLY)
    for dim in quick if pricing.per_element else ():
        quick[dim] = min(quick[dim], measured.longest(dim, _LONG_TIMES * most))
    domain = replace(domain, sizes=sizes, quick_sizes=quick)
    plain = replace(measured, per_element=OF_AN_EXAMPLE.per_element)
    return replace(op, domain=domain, work=measured, plain_work=plain, most_work=most, jumps=least.jumps), left_out

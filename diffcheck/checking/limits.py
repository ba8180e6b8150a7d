"""What a real kernel doesn't take or doesn't promise, and what is therefore not tested."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import OUTPUT, Role, Slot
from diffcheck.errors import UsageError, require_known
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import widen
from diffcheck.strategies.domain import Axis, ByDtype, Domain, FromShape, Option, SizeOf
from diffcheck.strategies.formats import FORMATS, Array
from diffcheck.strategies.recipes import bounds
from diffcheck.strategies.spec import BATCH, BROADCAST_BATCH, Input
from diffcheck.strategies.triggers import elements

MAX_STATED_ELEMENTS = 2**30  # in one input
MAX_RANK = 8


@dataclass(frozen=True)
class Intended:
    """A deliberate deviation in one result, `of`: "output" or "gradient of x".

    `where` takes the arrays, as float64 NumPy, and the options that it names. It returns a bool, or a mask of that
    result's shape. Any finite value passes there.
    """

    reason: str
    of: str
    where: Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Limits:
    # By dimension, where "..." is every batch axis. Or "example", for the shapes of `inputs=`.
    sizes: Mapping[str, int | Collection[int]] | Literal["example"] = field(default_factory=dict)
    ranks: int | Collection[int] | None = None  # of the first input
    broadcast: bool = True
    contiguous: bool = False
    other_ids: bool = True  # whether int64 ids are tried as int32 too, and the other way round
    options: Mapping[str, Any] = field(default_factory=dict)  # a fixed value, or a list of those to draw from
    values: tuple[float, float] | Mapping[str, tuple[float, float]] | None = None  # for all inputs, or by name
    forward_only: bool = False
    in_place: str | Collection[str] = ()  # inputs, or "upstream", that the kernel may overwrite
    intended: Intended | Sequence[Intended] = ()


def stated_sizes(limits: Limits) -> Mapping[str, int | Collection[int]]:
    if not isinstance(limits.sizes, Mapping):
        raise UsageError(f'sizes is {limits.sizes!r}. Give sizes by dimension or, together with inputs=, "example".')
    return limits.sizes


def as_list(value: Any, single: type | tuple[type, ...]) -> list[Any]:
    return [value] if isinstance(value, single) or not isinstance(value, Iterable) else list(value)


def _whole_numbers(what: str, given: Any, least: int) -> Sequence[int]:
    if isinstance(given, range):
        numbers: Sequence[int] = given if given.step > 0 else given[::-1]
        numbers = numbers[1:] if numbers[:1] and numbers[0] == least - 1 else numbers  # range(0, n, 8) for "multiples"
    else:
        listed = as_list(given, str)
        numbers = tuple(sorted(map(int, set(listed)))) if all(isinstance(each, Integral) for each in listed) else ()
    if not numbers[:1] or numbers[0] < least:
        raise UsageError(f"{what} is {given!r}. Give whole numbers from {least} up: one, a list, or range(8, 4097, 8).")
    return numbers


def _with_values(each: Input, given: Any) -> Input:
    if not (isinstance(given, tuple | list) and len(given) == 2 and all(isinstance(end, Real) for end in given)):
        raise UsageError(f"The value range of {each.name} is {given!r}. Give (low, high).")
    if each.is_coupled:
        raise UsageError(f"The elements of {each} depend on each other. Give ranges for the other inputs by name.")
    each = each.loosened
    return replace(each, low=max(float(given[0]), each.low), high=min(float(given[1]), each.high))


def _inputs(domain: Domain, limits: Limits) -> tuple[Input, ...]:
    ranges = limits.values
    if not isinstance(ranges, Mapping):
        ranges = (
            {}
            if ranges is None
            else dict.fromkeys((i.name for i in domain.inputs if i.name in domain.targets and not i.traits), ranges)
        )
    for name in ranges:
        require_known("floating-point input", name, domain.floats)
    inputs = [_with_values(each, ranges[each.name]) if each.name in ranges else each for each in domain.inputs]
    if not limits.broadcast:
        inputs = [
            replace(i, dims=tuple((BATCH,) if dim == (BROADCAST_BATCH,) else dim for dim in i.dims)) for i in inputs
        ]
    return tuple(inputs)


def _fixed_option(name: str, option: Option, values: list[Any]) -> Option:
    if isinstance(option, Axis):
        if len(values) > 1 or not isinstance(values[0], Integral):
            raise UsageError(f"The option {name} can be fixed to one whole number, not {values!r}.")
        return Axis(int(values[0]))
    if isinstance(option, FromShape):
        return FromShape(lambda shape: values)
    if isinstance(option, SizeOf):
        return option
    declared = [value for value in option if not isinstance(value, ByDtype)]
    for value in values:
        if isinstance(declared[0], str):
            require_known(f"value of {name}", value, dict.fromkeys(declared))
        elif isinstance(declared[0], Real) and not (isinstance(value, Real) and math.isfinite(value)):
            raise UsageError(f"{value!r} is no valid {name}. Give a value such as {declared[0]!r}.")
    return [value.item() if isinstance(value, np.generic) else value for value in values]


def _default_only(option: FromShape) -> FromShape:
    return FromShape(lambda shape: option.choices(shape)[:1])


def _batch_ranks(domain: Domain, limits: Limits, options: Mapping[str, Option], least_size: int) -> Sequence[int]:
    # Several batch axes of a large stated size would multiply into far more than anyone meant.
    first, ranks = domain.inputs[0], [rank for rank in domain.batch_ranks if rank < 2 or least_size**rank <= 64]
    if limits.ranks is not None:
        stated = [rank - first.fixed_rank for rank in _whole_numbers("ranks", limits.ranks, 0)[: MAX_RANK + 2]]
        if not all(0 <= rank <= (MAX_RANK - first.fixed_rank if first.batch else 0) for rank in stated):
            most = f"{first.fixed_rank} to {MAX_RANK}" if first.batch else first.fixed_rank
            raise UsageError(f"ranks is {limits.ranks!r}, but {first} has {most} axes.")
        ranks = stated if first.batch else ranks
    for name, option in options.items():
        if isinstance(option, Axis) and (axis := option.fixed) is not None:
            ranks = [rank for rank in ranks if -rank - first.fixed_rank <= axis < rank + first.fixed_rank]
            if not ranks:
                raise UsageError(f"{name}={axis} exists at none of the allowed ranks of {first}. Change either.")
    return ranks


def restricted(domain: Domain, limits: Limits, named: Collection[str], dtypes: Sequence[str]) -> Domain:
    """The domain within the limits. Options that are neither `named` by the subject nor fixed keep their defaults."""
    sizes = dict(domain.sizes)
    for dim, given in stated_sizes(limits).items():
        sizes[require_known("dimension", dim, domain.dims)] = _whole_numbers(
            f"The size of {dim}", given, int(dim != BATCH)
        )
    for name in limits.options:
        require_known("option", name, domain.options)
    options = dict(domain.options)
    for name, option in domain.options.items():
        if name in limits.options:
            given = limits.options[name]
            if not (values := given if isinstance(given, list) else [given]):
                raise UsageError(f"The option {name} has no value to draw from. Give one, or a list.")
            options[name] = _fixed_option(name, option, values)
            if isinstance(option, SizeOf):
                sizes[option.dim] = _whole_numbers(name, values, 1)
        elif name not in named:
            if isinstance(option, SizeOf):
                # A function can read the size off a shape, unless it is only a factor or a bound, as groups are.
                if not any((option.dim,) in each.dims for each in domain.inputs):
                    sizes[option.dim] = (1,)
            elif isinstance(option, FromShape):
                options[name] = _default_only(option)
            else:
                options[name] = Axis(-1) if isinstance(option, Axis) else option[:1]
    rare = {name: values for name, values in domain.rare.items() if name in named and name not in limits.options}
    least_batch = max(sizes.get(BATCH, (1,))[0], 1)
    ranks, passed = _batch_ranks(domain, limits, options, least_batch), frozenset({*named, *limits.options})
    domain = replace(domain, inputs=_inputs(domain, limits), options=options, sizes=sizes, batch_ranks=ranks)
    domain = replace(domain, passed=passed, contiguous=limits.contiguous, other_ids=limits.other_ids, rare=rare)
    for each, fmt in ((each, FORMATS[dtype]) for each in domain.inputs if each.is_float for dtype in dtypes):
        low, high = bounds(each, fmt)
        if not max(low, -fmt.max) < min(high, fmt.max):
            raise UsageError(f"The range ({each.low}, {each.high}) leaves {each} no values in {fmt.name}. Widen it.")
    for stated in (
        {BATCH: least_batch ** max(ranks)},
        *({dim: allowed[-1]} for dim, allowed in sizes.items() if isinstance(allowed, tuple)),
    ):
        if (count := elements(domain, stated)) > MAX_STATED_ELEMENTS:
            raise UsageError(f"These sizes need {count:,} elements in one input; the limit is {MAX_STATED_ELEMENTS:,}.")
    return domain


def in_place_names(domain: Domain, limits: Limits) -> frozenset[str]:
    names = [each.name for each in domain.inputs]
    chosen = {require_known("array", name, [*names, "upstream"]) for name in as_list(limits.in_place, str)}
    return frozenset(chosen)


def exemptions(op: Op, limits: Limits) -> Callable[[Case, Slot, tuple[int, ...]], Array] | None:
    """Gives, for a result of a case, the elements where a deviation is intended."""
    declared: list[Intended] = as_list(limits.intended, Intended)
    for each in declared:
        if not isinstance(each, Intended) or not callable(each.where):
            raise UsageError(f"intended has {each!r}. Give Intended(reason, of='gradient of x', where=function).")
        if (slot := Slot.parse(each.of)) is None or slot.role not in (Role.OUTPUT, Role.STATE) or slot.is_tangent:
            require_known("result", each.of, map(str, [OUTPUT, *map(Slot.gradient, op.domain.differentiable)]))

    def exempt(case: Case, slot: Slot, shape: tuple[int, ...]) -> Array:
        mask = np.zeros(shape, bool)
        for each in (each for each in declared if Slot.parse(each.of) == slot):
            options = {k: v for k, v in case.options.items() if k in inspect.signature(each.where).parameters}
            try:
                mask |= np.asarray(each.where(*map(widen, case.args), **options), bool)
            except Exception as error:
                takes = ", ".join(case.inputs)
                problem = f"must take ({takes}) and return a bool or a mask of shape {list(shape)}"
                raise UsageError(f"`where` of the intended deviation {each.reason!r} {problem}: {error}") from error
        return mask

    return exempt if declared else None


def those_that_hold(conditions: Mapping[str, object]) -> list[str]:
    return [text for text, holds in conditions.items() if holds]


def _described(allowed: Any) -> str:
    if isinstance(allowed, range):
        return f"{allowed[0]} to {allowed[-1]}" + ("" if allowed.step == 1 else f" in steps of {allowed.step}")
    return ", ".join(map(str, as_list(allowed, str)))


def untested(op: Op, limits: Limits) -> list[str]:
    """What the limits, and the options that the subject doesn't name, leave out."""
    left = [f"sizes of {dim} other than {_described(op.domain.sizes[dim])}" for dim in stated_sizes(limits)]
    left += those_that_hold(
        {
            f"ranks other than {_described(limits.ranks)}": limits.ranks is not None,
            "broadcasting": not limits.broadcast,
            "non-contiguous layouts": limits.contiguous,
            "ids of another integer type": not limits.other_ids,
            f"values outside {limits.values}": limits.values is not None,
            "gradients": limits.forward_only,
        }
    )
    left += [f"{name} other than {given!r}" for name, given in limits.options.items()]
    left += [f"{name}, which the function doesn't name" for name in op.domain.options if not op.domain.takes(name)]
    left += [f"whether {name} is changed" for name in as_list(limits.in_place, str)]
    return left + [
        f"the {each.of} where this is intended: {each.reason}" for each in as_list(limits.intended, Intended)
    ]

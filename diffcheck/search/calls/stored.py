"""Whether a stored case is a valid call of an op, and within its limits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from diffcheck.core.case import Case
from diffcheck.core.slot import Role, Slot
from diffcheck.errors import require_known
from diffcheck.ops.declaration import Op
from diffcheck.strategies.domain import Axis, Domain, FromShape, SizeOf, is_batch, option_value
from diffcheck.strategies.recipes import is_within

from .generate import output_shapes
from .rare import with_usual_ids
from .slicing import dimension_sizes


def _options(op: Op, case: Case) -> Mapping[str, Any]:
    """The stored options, with defaults for those that the op has gained since."""
    for name in case.options:
        require_known("option", name, op.domain.options)
    options = dict(case.options)
    for name, option in op.domain.options.items():
        if isinstance(option, Axis | SizeOf):
            choices: Any = [-1 if isinstance(option, Axis) else 1]
        else:
            choices = option.choices(case.args[0].shape) if isinstance(option, FromShape) else option
        values = [option_value(choice, case.format) for choice in (*choices, *op.domain.rare.get(name, ()))]
        value = options.setdefault(name, values[0])
        same_type = {type(each) for each in values} | ({int} if any(type(v) is float for v in values) else set())
        if type(value) not in same_type or (isinstance(value, str) and value not in values):
            raise ValueError(f"{value!r} is no valid {name}")
    return options


def validated(op: Op, case: Case) -> Case:
    """Raises ValueError, or what the reference does."""
    if list(case.inputs) != (names := [each.name for each in op.domain.inputs]):
        raise ValueError(f"{op.name} takes {', '.join(names)}")
    case = replace(case, options=_options(op, case))
    for name in names:
        case = case.with_value(Slot.input(name), needs_gradient=name in op.domain.differentiable)
    sizes = dimension_sizes(op.domain, case)
    if not op.domain.accepts(sizes, case.options):
        raise ValueError(f"its {', '.join(op.domain.constrained)} don't go together")
    for each in op.domain.inputs:
        array = with_usual_ids(op.domain, case).inputs[each.name]
        if array.dtype.name != (each.dtype or {"mask": "bool", "ids": "int64"}.get(each.kind, case.dtype)):
            raise ValueError(f"{each.name} can't have dtype {array.dtype.name}")
        if each.bound:
            ids = array[array != case.options.get(each.ignored, each.padding)]
            if ((ids < 0) | (ids >= sizes[each.bound] + bool(each.traits))).any():  # an offset may be the size itself
                raise ValueError(f"{each.name} is out of range")
    shapes = list(output_shapes(op, case).values())
    dtypes = [op.format_of(case, slot).name for slot in Slot.numbered(Role.OUTPUT, len(case.upstream))]
    has_shapes = op.knows == "shapes" or shapes == [each.shape for each in case.upstream]
    if case.upstream and not (has_shapes and dtypes == [each.dtype.name for each in case.upstream]):
        raise ValueError(f"the upstream gradients must be {', '.join(dict.fromkeys(dtypes))}, of shapes {shapes}")
    return case


def admits(domain: Domain, case: Case) -> bool:
    """Whether a valid call of the op lies within a domain that limits have narrowed."""
    sizes = dimension_sizes(domain, case)
    for name, option in domain.options.items():
        value = case.options[name]
        if isinstance(option, Axis):
            allowed = option.fixed in (None, value)
        elif isinstance(option, FromShape):
            allowed = value in option.choices(case.args[0].shape)
        else:
            allowed = isinstance(option, SizeOf) or value in [
                option_value(each, case.format) for each in (*option, *domain.rare.get(name, ()))
            ]
        if not allowed:
            return False
    if not all(is_within(each, case.format, case.inputs[each.name]) for each in domain.inputs if each.is_float):
        return False
    has_rank = not any(each.batch for each in domain.inputs) or sum(map(is_batch, sizes)) in domain.batch_ranks
    has_sizes = all(
        size in domain.allowed(label) or (not size and label in domain.may_be_empty) for label, size in sizes.items()
    )
    has_ids = domain.other_ids or with_usual_ids(domain, case) is case
    return has_rank and has_sizes and has_ids and not (domain.contiguous and case.layouts)

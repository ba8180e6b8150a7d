"""How an op is declared: its domain, reference, bindings and invariants in one place."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, cast

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Role, Slot
from diffcheck.errors import UsageError, require_known
from diffcheck.native.formula import Formula
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.rounding import Jump
from diffcheck.strategies.domain import Axis, ByDtype, Domain, FromShape, Option, Rare, SizeOf
from diffcheck.strategies.formats import Format, Shape
from diffcheck.strategies.spec import BATCH, SpecError, parse_spec

Rule: TypeAlias = tuple[Tensor, Any]  # the outputs, and their vector-Jacobian product
Reference: TypeAlias = Callable[..., Rule]
Binding: TypeAlias = Callable[..., Any]  # leading parameters named torch, F, jax, jnp or optax receive that module
Shadow: TypeAlias = Callable[[Case, Mapping[str, Tensor]], Rule]  # a user's reference, on a case's inputs in float64

NO_RULE = "the framework has no such derivative rule"


@dataclass(frozen=True)
class Invariant:
    """A sum of results that stays well conditioned when the results themselves are not."""

    says: str
    slots: tuple[str, ...]
    axis: int | tuple[int, ...] | str | None = "axis"  # axes, the option that holds one, or None for all elements

    @cached_property
    def slot(self) -> Slot:
        return Slot(Role.INVARIANT, self.says)

    @cached_property
    def parts(self) -> tuple[Slot, ...]:
        return tuple(Slot.parse(label) or Slot(Role.CALL, label) for label in self.slots)

    def summed_axes(self, options: Mapping[str, Any]) -> Any:
        return options[self.axis] if isinstance(self.axis, str) else self.axis


@dataclass(frozen=True, eq=False)
class Op(Formula):
    name: str
    domain: Domain
    reference: Reference
    bindings: Mapping[str, Binding] = field(default_factory=dict)
    invariants: tuple[Invariant, ...] = ()
    declared_options: Mapping[str, Option] = field(default_factory=dict)  # before a user's limits narrowed them
    # What the reference can vouch for. With "shapes" it is the subject itself, and only tells the outputs' shapes.
    knows: Literal["gradients", "outputs", "shapes"] = "gradients"
    shadow: Shadow | None = None  # how a user's reference is run
    # For a user's reference: what a forward pass costs at some sizes, in steps on small arrays.
    work: Callable[[Mapping[str, int]], float] = lambda sizes: 0.0
    plain_work: Callable[[Mapping[str, int]], float] = lambda sizes: 0.0  # the same, with each element counted
    most_work: float = math.inf  # on a case that takes more, it is slow
    shapes: Callable[[Case], dict[Slot, Shape] | None] = lambda case: None  # of its outputs, by a quicker way
    jumps: frozenset[Jump] = frozenset()
    intended: Callable[[Case, Slot, Shape], Any] | None = None  # the elements where a user's deviation is
    # By the dtype under test, where inputs have dtypes of their own. Otherwise all outputs have that one.
    output_formats: Mapping[str, Sequence[Format]] = field(default_factory=dict)
    alters_gradient: tuple[str, ...] = ()  # options that, unless None or False, make it differ from the derivative
    gaps: Mapping[str, str] = field(default_factory=dict)  # why a path, such as "torch forward", refuses it
    rows: tuple[str, ...] = ()  # leading dimensions along which a large case can be judged in blocks

    def work_of(self, case: Case) -> float:
        if self.most_work == math.inf:
            return 0.0
        return self.work(self.domain.solve({name: x.shape for name, x in case.inputs.items()}, case.options))

    def is_slow_on(self, case: Case) -> bool:
        return self.work_of(case) > self.most_work

    def is_derivative(self, options: Mapping[str, Any]) -> bool:
        return all(options[name] is None or options[name] is False for name in self.alters_gradient)

    def results(self, xp: Namespace, case: Case, arrays: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        tensors = list(arrays.values())
        inputs, upstream = dict(zip(case.inputs, tensors, strict=False)), tensors[len(case.inputs) :]
        if self.shadow is None:
            outputs, vjp = self.reference(xp, *inputs.values(), **case.options)
        else:
            outputs, vjp = self.shadow(case, inputs)
        outputs = as_tuple(outputs)
        results = dict(zip(Slot.numbered(Role.OUTPUT, len(outputs)), outputs, strict=True)) | case.state(inputs)
        if upstream and case.asked:
            # A user's reference may take a branch in which no output depends on an input.
            gradients = (
                as_tuple(vjp(*upstream)) if vjp else [xp.zeros_like(inputs[name]) for name in case.differentiable]
            )
            pairs = zip(case.differentiable, gradients, strict=True)
            results |= case.of_asked({name: unbroadcast(xp, each, inputs[name].shape) for name, each in pairs})
        return results

    def totals(self, results: Mapping[Slot, Tensor], options: Mapping[str, Any]) -> dict[Slot, Tensor]:
        return {
            each.slot: sum(results[part].sum(axis=each.summed_axes(options)) for part in each.parts)
            for each in self.invariants
            if all(part in results for part in each.parts)
        }

    def parts_of(self, slot: Slot) -> tuple[Slot, ...]:
        """The results that an invariant sums. Any other result is its own only part."""
        return next((each.parts for each in self.invariants if each.slot == slot), (slot,))

    def exempt(self, case: Case, slot: Slot, shape: Shape) -> Any:
        return np.False_ if self.intended is None else self.intended(case, slot, shape)

    def format_of(self, case: Case, slot: Slot) -> Format:
        stated = self.output_formats.get(case.dtype, ())
        if slot.role is Role.OUTPUT and (slot.number or 0) < len(stated) and stated[slot.number or 0].roundoff:
            return stated[slot.number or 0]
        return super().format_of(case, slot)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def split_rule(result: Any) -> tuple[Any, Callable[..., Any] | None]:
    """A function's outputs, and its backward if it returned one with them."""
    is_rule = isinstance(result, tuple) and len(result) == 2 and callable(result[1])
    return result if is_rule else (result, None)


def unbroadcast(xp: Namespace, gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Sums a gradient over the axes along which its input was broadcast."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1 and gradient.shape[axis : axis + 1] != (1,))
    if axes and len(padded) == gradient.ndim:
        gradient = xp.sum(gradient, axis=axes, keepdims=True)
    return xp.broadcast_to(gradient, padded).reshape(shape)


CATALOGUE: dict[str, Op] = {}


def find_op(name: str) -> Op:
    return CATALOGUE[require_known("op", name, CATALOGUE)]


def _is_storable(value: Any) -> bool:
    return (
        all(map(_is_storable, value)) if type(value) is tuple else isinstance(value, int | float | str | ByDtype | None)
    )


def make_domain(
    spec: str,
    options: Mapping[str, Option],
    sizes: Mapping[str, Sequence[int]] | None = None,
    batch_ranks: Sequence[int] = range(5),
    reduces: str | None = None,
    requires: Callable[..., bool] = lambda: True,
) -> Domain:
    rare = {name: x.values for name, each in options.items() if type(each) is tuple for x in each if type(x) is Rare}
    options = {name: cast(Sequence[Any], each)[:-1] if name in rare else each for name, each in options.items()}
    try:
        inputs = parse_spec(spec, [option.dim for option in options.values() if isinstance(option, SizeOf)])
    except SpecError as error:
        raise UsageError(str(error)) from None
    dims = Domain(inputs).dims
    for name, option in options.items():
        if isinstance(option, SizeOf):
            require_known("dimension", option.dim, dims)
        elif not isinstance(option, Axis | FromShape) and not (isinstance(option, list | tuple) and option):
            raise UsageError(f"Option {name} must list its values, the default first, such as {name}=[{option!r}].")
        elif isinstance(option, list | tuple) and not all(map(_is_storable, option)):
            raise UsageError(f"Option {name} has a value that no fixture can hold. Use numbers, strings or tuples.")
    for each in inputs:
        if each.ignored:
            require_known("option", each.ignored, options)
    reduced = tuple(dim for dim in dims if dim != BATCH) if reduces is None else tuple(reduces.split())
    domain = Domain(inputs, dict(options), dict(sizes or {}), batch_ranks, reduced, requires=requires, rare=rare)
    for name in domain.constrained:
        require_known("dimension or option", name, [*dims, *options])
        if isinstance(options.get(name), FromShape):
            raise UsageError(f"requires can't name {name}, which is chosen after the shapes. Narrow its choices.")
    return domain


def op(
    spec: str,
    *,
    torch: Binding | None = None,
    jax: Binding | None = None,
    invariants: Sequence[Invariant] = (),
    name: str | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
    batch_ranks: Sequence[int] = range(5),
    reduces: str | None = None,
    requires: Callable[..., bool] = lambda: True,
    alters_gradient: Sequence[str] = (),
    gaps: Mapping[str, str] | None = None,
    rows: str = "",
    **options: Option,
) -> Callable[[Reference], Reference]:
    """Adds the decorated reference to the catalogue.

    The reference takes `xp`, the arrays of `spec` and the options, and returns its outputs with a function from
    their upstream gradients to the gradient of each input that has one. Broadcast axes are summed for it.
    `reduces` names the dimensions that are summed over, by default all named ones.
    `requires` takes dimensions and options by name, and says whether they go together.
    `alters_gradient` names the options, such as a padding id, that make the gradient differ from the derivative.
    `gaps` says why an execution path refuses the op: {"torch forward": "no forward-mode rule"}.
    `rows` names leading dimensions of the first input and the one output whose slices don't affect each other.
    """
    domain = make_domain(spec, options, sizes, batch_ranks, reduces, requires)
    altering = tuple(require_known("option", each, options) for each in alters_gradient)
    independent = tuple(require_known("dimension", each, domain.dims) for each in rows.split())
    bindings = {backend: binding for backend, binding in (("torch", torch), ("jax", jax)) if binding is not None}

    def register(reference: Reference) -> Reference:
        key = name or reference.__name__
        if key in CATALOGUE and CATALOGUE[key].reference.__module__ != reference.__module__:
            owner = CATALOGUE[key].reference.__module__
            raise UsageError(f"An op named {key} is already declared in {owner}. Pass another name=.")
        declared = Op(key, domain, reference, bindings, tuple(invariants), alters_gradient=altering, rows=independent)
        CATALOGUE[key] = replace(declared, gaps=gaps or {})
        return reference

    return register

"""Runs a jaxpr one equation at a time, and shows each to the tracer. Calls, loops and branches are entered."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives

from diffcheck.backends.jax.jaxprs import POINTWISE, Equation, Interpreter, bind, scanned, scanned_groups
from diffcheck.strategies.formats import Array, format_name
from diffcheck.tracing.call import Call, Operand, Rerun, Script, Site, Sources, Taint
from diffcheck.tracing.measure import is_inexact, kinds_in
from diffcheck.tracing.names import FROM_OUTSIDE, op_name
from diffcheck.tracing.repro import arguments
from diffcheck.tracing.tracer import Tracer, activated, active

from .sites import CHECK_SCOPE, Place, Planned, Sites, plan

_PRINTS = frozenset({"debug_callback", "debug_print"})
_SCRIPT = Script(
    f"import jax\nimport jax.extend\n{Script().imports}", f'jax.config.update("jax_enable_x64", True)\n{Script().load}'
)


@dataclass
class Value:
    array: Any
    taint: Taint = field(default_factory=dict)
    name: str | None = None
    follows_gradient: bool = False
    is_literal: bool = False
    sources: Sources = ()
    is_filled: bool = False  # it comes of literals alone, and so is no state
    is_applied: bool = False  # a gradient's NaN or Inf has been added to a parameter or an optimizer's state


def on_host(array: Any) -> Array | None:
    """None for what holds no numbers: a key, a token or a reference."""
    is_array = isinstance(array, jax.Array | np.ndarray | np.generic | int | float | complex) or hasattr(array, "val")
    dtype = getattr(array, "dtype", np.float64)
    return np.asarray(array) if is_array and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_) else None


def device_of(array: Any) -> str:
    device = min(array.devices(), key=lambda each: each.id) if isinstance(array, jax.Array) else None
    return "cpu" if device is None or device.platform == "cpu" else str(device)


def _bind(equation: Equation, arrays: Sequence[Any]) -> list[Any]:
    with equation.ctx.manager:
        return bind(equation.primitive, equation.params, arrays)


def _spelt(value: Any) -> str | None:
    """One of jax's enums or named tuples."""
    if not type(value).__module__.startswith("jax"):
        return None
    if isinstance(value, enum.Enum):
        return f"jax.lax.{type(value).__name__}.{value.name}"
    return f"jax.lax.{type(value).__name__}({arguments(value, {}, _spelt)})" if hasattr(value, "_fields") else None


def _rerun(equation: Equation, inputs: Sequence[Value], position: int) -> Rerun:
    public = [name for name, each in vars(primitives).items() if each is equation.primitive]
    literals = [
        np.asarray(v.array, x.aval.dtype) if v.is_literal else None
        for v, x in zip(inputs, equation.invars, strict=True)
    ]

    def filled(arrays: Sequence[Any]) -> list[Any]:
        given = iter(arrays)
        return [next(given) if each is None else each for each in literals]

    index = f"[{position}]" if equation.primitive.multiple_results else ""
    function = f"jax.extend.core.primitives.{public[0]}.bind" if public else "FILL_IN"
    return Rerun(
        _SCRIPT,
        lambda arrays: np.asarray(_bind(equation, filled(arrays))[position]),
        lambda names: f"{function}({arguments(filled(names), equation.params, _spelt)}){index}",
    )


def _merged(values: Sequence[Value], array: Any) -> Value:
    taint = {kind: trail for each in reversed(values) for kind, trail in each.taint.items()}
    sources = tuple(number for each in values for number in each.sources)
    follows_gradient, is_applied = any(x.follows_gradient for x in values), any(x.is_applied for x in values)
    return Value(array, taint, None, follows_gradient, sources=sources, is_applied=is_applied)


def _is_applied(op: str, site: Site, inputs: Sequence[Value]) -> bool:
    meets_state = any(not (each.follows_gradient or each.is_filled) and np.ndim(each.array) for each in inputs)
    is_update = op in ("add", "subtract") and site.role == "optimizer" and meets_state
    return is_update or any(each.is_applied for each in inputs)


class Replay(Interpreter[Value]):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._sites = tracer, Sites()
        self._has_scale = False
        self._plans: dict[tuple[Any, ...], list[Planned]] = {}

    def _constant(self, array: Any, *, is_literal: bool) -> Value:
        return Value(array, is_literal=is_literal)

    def _plan(self, jaxpr: Any, *context: Any) -> list[Planned]:
        """The context is the place, and the outputs that only the backward pass needs."""
        if (key := (id(jaxpr), *context)) not in self._plans:  # a loop's body is planned once
            self._plans[key] = plan(jaxpr, *context)
        return self._plans[key]

    def taint_of(self, value: Value, site: Site) -> Taint:
        """What the value holds. A slice may hold less than its array, and an input has not been looked at yet."""
        if (array := on_host(value.array)) is not None:
            outside = Call(FROM_OUTSIDE, site, device=device_of(value.array))
            value.taint = self._tracer.taint_of(array, value.taint, outside, value.name)
        return value.taint

    def _equation(self, equation: Equation, inputs: list[Value], *context: Any) -> list[Value]:
        (place, residual), name, params = context, equation.primitive.name, equation.params
        if name == "cond":
            branches = params["branches"]
            return self.run(branches[np.clip(int(inputs[0].array), 0, len(branches) - 1)], inputs[1:], place, residual)
        if name == "scan" and params["length"]:
            return self._scan(equation, inputs, place, residual)
        if name == "while":
            return self._while(params, inputs, place)
        if name not in _PRINTS:
            return self._primitive(equation, inputs, place)
        if CHECK_SCOPE in place.stack:  # any other has printed already, in the real call
            self._tracer.memories.append(lambda _: inputs[0].taint)
            active.is_replaying = True
            try:
                with activated(self._tracer):
                    _bind(equation, [each.array for each in inputs])
            finally:
                self._tracer.memories.pop()
                active.is_replaying = False
        return []

    def _scan(self, equation: Equation, inputs: list[Value], place: Place, residual: frozenset[int]) -> list[Value]:
        body, (carried, _) = equation.params["jaxpr"], scanned_groups(equation)
        residual = frozenset(position for position in residual if position >= carried)

        def take(value: Value, step: int) -> Value:
            return replace(
                value, array=jax.lax.dynamic_index_in_dim(value.array, step, keepdims=False), is_literal=False
            )

        carry, columns = scanned(equation, inputs, take, lambda operands: self.run(body, operands, place, residual))
        order = -1 if equation.params["reverse"] else 1  # the first taint to arise is the one that is kept
        return carry + [
            _merged(column[::order], jnp.stack([jnp.asarray(each.array, aval.dtype) for each in column]))
            for column, aval in zip(columns, body.out_avals[carried:], strict=True)
        ]

    def _while(self, params: dict[str, Any], inputs: list[Value], place: Place) -> list[Value]:
        test, body = params["cond_jaxpr"], params["body_jaxpr"]
        start, tested = len(inputs) - len(body.out_avals), len(test.in_avals) - len(body.out_avals)
        carry = inputs[start:]
        while (goes_on := np.asarray(self.run(test, [*inputs[:tested], *carry], place)[0].array)).any():
            results = self.run(body, [*inputs[tested:start], *carry], place)
            if not goes_on.all():  # under vmap, the rows that are done keep their values
                for position, (new, old) in enumerate(zip(results, carry, strict=True)):
                    rows = goes_on.reshape(goes_on.shape + (1,) * (np.ndim(new.array) - goes_on.ndim))
                    results[position] = _merged([old, new], jnp.where(rows, new.array, old.array))
            carry = results
        return carry

    def _primitive(self, equation: Equation, inputs: list[Value], place: Place) -> list[Value]:
        tracer, op = self._tracer, op_name(equation.primitive.name)
        follows_gradient = any(each.follows_gradient for each in inputs)
        site = self._sites.of(place, op, follows_gradient)
        if place.scaler:
            site = self._follow_scaler(op, site, inputs, place.scaler)
        is_filled = all(each.is_literal or each.is_filled for each in inputs)
        results = [
            Value(array, follows_gradient=follows_gradient or site.role == "backward", is_filled=is_filled)
            for array in _bind(equation, [each.array for each in inputs])
        ]
        for position, result in enumerate(results):
            if (array := on_host(result.array)) is None:
                continue
            tracer.counts[op, site.role, format_name(array.dtype)] += not position
            if op != "empty" and (tracer.sees_finite_results or kinds_in(array)):
                operands = [self._operand(each, site) for each in inputs]
                rerun = _rerun(equation, inputs, position) if tracer.settings.repro else None
                is_pointwise = equation.primitive.name in POINTWISE
                call = Call(op, site, operands, is_pointwise, rerun, device_of(result.array), takes_false_first=True)
                result.taint, result.sources = tracer.observe(call, array)
                result.is_applied = bool(result.taint) and _is_applied(op, site, inputs)
            elif not tracer.has_checked and is_inexact(array):
                tracer.wants(Call(op, site), None)  # finite is a verdict too
        return results

    def _follow_scaler(self, op: str, site: Site, inputs: list[Value], function: str) -> Site:
        """flax's DynamicScale multiplies the loss by its scale, and later tests each gradient."""
        tracer, first = self._tracer, inputs[0] if inputs else Value(None)
        if function == "loss_wrapper" and op in ("cast", "multiply") and not np.ndim(first.array):
            if not self._has_scale:
                tracer.scale, self._has_scale = float(first.array), True
            return site._replace(role="backward")
        if op == "is_finite" and first.taint and not all(map(tracer.scaler.handles, first.taint.values())):
            call = Call("gradient", site._replace(role="backward"), device=device_of(first.array))
            tracer.arrive(tracer.scaler.place_of_harm("a gradient"), call, np.asarray(first.array), None, first.taint)
        return site

    def _operand(self, value: Value, site: Site) -> Operand:
        array = on_host(value.array)
        if value.is_literal:
            return Operand(array, is_constant=True)
        return Operand(array, value.name, self.taint_of(value, site), sources=value.sources)

"""The one traversal of jaxprs, for the shadow executor and the tracer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from jax.extend.core import Literal

Equation: TypeAlias = Any  # jax's JaxprEqn, whose parts are untyped
V = TypeVar("V")

_CALLS = frozenset("closed_call core_call checkpoint custom_jvp_call custom_vjp_call jit remat2".split())
EXACT_POINTWISE = frozenset(
    """abs and ceil clamp convert_element_type copy eq floor ge gt is_finite le lt max min ne neg not or rem round
    select_n sign stop_gradient xor""".split()
)
POINTWISE = EXACT_POINTWISE | frozenset(
    """acos acosh add add_any asin asinh atan atan2 atanh cbrt cos cosh digamma div erf erf_inv erfc exp exp2 expm1
    integer_pow lgamma log log1p logistic mul one_minus_square pow rsqrt sin sinh sqrt square sub tan tanh""".split()
)


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def bind(primitive: Any, params: Mapping[str, Any], arrays: Sequence[Any]) -> list[Any]:
    result = primitive.bind(*arrays, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def scanned_groups(equation: Equation) -> tuple[int, int]:
    """How many operands of a scan are carried, and how many are not scanned over.

    jax's versions name these groups differently, but only what is scanned has an extra axis.
    """
    body = equation.params["jaxpr"]
    carried = sum(x.aval.ndim == inner.ndim for x, inner in zip(equation.outvars, body.out_avals, strict=True))
    return carried, sum(x.aval.ndim == inner.ndim for x, inner in zip(equation.invars, body.in_avals, strict=True))


def scanned(
    equation: Equation, inputs: list[V], take: Callable[[V, int], V], body: Callable[[list[V]], list[V]]
) -> tuple[list[V], list[tuple[V, ...]]]:
    """Runs a scan step by step. Gives the last carry, and the rows of each result that is to be stacked."""
    carried, whole = scanned_groups(equation)
    constants, carry, rows = inputs[: whole - carried], inputs[whole - carried : whole], []
    order = -1 if equation.params["reverse"] else 1
    for step in range(equation.params["length"])[::order]:
        results = body([*constants, *carry, *(take(each, step) for each in inputs[whole:])])
        carry = results[:carried]
        rows.append(results[carried:])
    return carry, list(zip(*rows[::order], strict=True))


class Interpreter(ABC, Generic[V]):
    """Runs a jaxpr one equation at a time, on values of any kind. Calls are entered."""

    @abstractmethod
    def _constant(self, array: Any, *, is_literal: bool) -> V: ...

    @abstractmethod
    def _equation(self, equation: Equation, inputs: list[V], *context: Any) -> list[V]: ...

    def _plan(self, jaxpr: Any, *context: Any) -> Iterable[tuple[Any, ...]]:
        """Each equation, followed by its own context."""
        return zip(jaxpr.eqns)

    def run(self, program: Any, inputs: Sequence[V], *context: Any) -> list[V]:
        jaxpr, constants = opened(program)
        values = {x: self._constant(each, is_literal=False) for x, each in zip(jaxpr.constvars, constants, strict=True)}
        values.update(zip(jaxpr.invars, inputs, strict=True))
        last_uses = {x: each for each in jaxpr.eqns for x in each.invars if not isinstance(x, Literal)}
        last_uses |= dict.fromkeys(x for x in jaxpr.outvars if not isinstance(x, Literal))

        def read(x: Any) -> V:
            return self._constant(x.val, is_literal=True) if isinstance(x, Literal) else values[x]

        for equation, *inner in self._plan(jaxpr, *context):
            operands = list(map(read, equation.invars))
            if equation.primitive.name in _CALLS:
                results = self.run(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands, *inner)
            else:
                results = self._equation(equation, operands, *inner)
            values.update(zip(equation.outvars, results, strict=False))
            for x in equation.invars:
                if not isinstance(x, Literal) and last_uses[x] is equation:
                    values.pop(x, None)
        return list(map(read, jaxpr.outvars))

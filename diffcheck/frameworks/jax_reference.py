"""A user's jax function as a reference: its jaxpr is interpreted in NumPy, on the rounding simulator.

That also spares a compilation for each shape. Primitives without a NumPy form here run in jax, in float64.
"""

import string
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.extend import core

from diffcheck.native.namespace import Tensor
from diffcheck.native.simulator import active_rounder, opaque, simulated
from diffcheck.ops.declaration import Rule, as_tuple
from diffcheck.strategies.formats import Shape

from .jax_subject import cotangent

_SIMULATED = "The allowance simulates rounding in each primitive of the reference's jaxpr, forward and backward."
_SAME_NAME = (
    "abs acos add asin atan atan2 ceil cos cosh exp exp2 expm1 floor log log1p sign sin sinh sqrt square tan tanh"
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "is_finite": np.isfinite,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "stop_gradient": lambda x: x,
    "copy": lambda x: x,
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
    "erfc": lambda x: 1 - scipy.special.erf(x),
    "select_n": lambda which, *cases: np.where(which, *cases[::-1]) if len(cases) == 2 else np.choose(which, cases),
}
_EXACT = frozenset(
    {"gather", "scatter", "pad", "dynamic_slice", "dynamic_update_slice", "sort", "top_k", "cummax", "cummin"}
)
_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"})


def _dot_general(a: Tensor, b: Tensor, p: Any) -> Tensor:
    (a_summed, b_summed), (a_batch, b_batch) = p["dimension_numbers"]
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for i, j in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True):
        right[j] = left[i]
    free = [letter for letter in left if letter not in right] + [letter for letter in right if letter not in left]
    return np.einsum(f"{''.join(left)},{''.join(right)}->{''.join([left[i] for i in a_batch] + free)}", a, b)


def _broadcast(x: Tensor, p: Any) -> Tensor:
    sizes = dict(zip(p["broadcast_dimensions"], x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(p["shape"]))]), p["shape"])


def _cumsum(x: Tensor, p: Any) -> Tensor:
    return np.flip(np.cumsum(np.flip(x, p["axis"]), p["axis"]), p["axis"]) if p["reverse"] else np.cumsum(x, p["axis"])


_WITH_PARAMETERS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot_general,
    "cumsum": _cumsum,
    "concatenate": lambda *args: np.concatenate(args[:-1], args[-1]["dimension"]),
    "convert_element_type": lambda x, p: x.astype(
        np.float64 if jnp.issubdtype(p["new_dtype"], jnp.floating) else p["new_dtype"]
    ),
    "integer_pow": lambda x, p: x ** p["y"],
    "reduce_max": lambda x, p: np.max(
        x, tuple(p["axes"]), initial=-np.inf if x.dtype.kind == "f" else x.min(initial=0)
    ),
    "reduce_min": lambda x, p: np.min(x, tuple(p["axes"]), initial=np.inf if x.dtype.kind == "f" else x.max(initial=0)),
    "reduce_prod": lambda x, p: np.prod(x, tuple(p["axes"])),
    "reduce_sum": lambda x, p: np.sum(x, tuple(p["axes"])),
    "reshape": lambda x, p: (np.transpose(x, p["dimensions"]) if p["dimensions"] else x).reshape(p["new_sizes"]),
    "rev": lambda x, p: np.flip(x, p["dimensions"]),
    "slice": lambda x, p: x[tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))],
    "split": lambda x, p: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda x, p: np.squeeze(x, tuple(p["dimensions"])),
    "transpose": lambda x, p: np.transpose(x, p["permutation"]),
}


def _array(value: Any) -> Tensor:
    array = np.asanyarray(value)
    array = array.astype(np.float64, copy=False) if jnp.issubdtype(array.dtype, jnp.floating) else array
    return array if active_rounder() is None else simulated(array)


def _in_jax(equation: Any, args: list[Tensor], notes: list[str]) -> Sequence[Tensor]:
    primitive, rounder = equation.primitive, active_rounder()
    narrowed = [
        jnp.asarray(np.asarray(arg), variable.aval.dtype) for arg, variable in zip(args, equation.invars, strict=True)
    ]
    results = [
        np.asarray(_array(each))
        for each in as_tuple(primitive.bind(*narrowed, **primitive.get_bind_params(equation.params)))
    ]
    if rounder is None or primitive.name in _EXACT or not any(each.dtype.kind == "f" for each in results):
        return results
    note = f"The steps of {primitive.name} are hidden, so its error is taken relative to its largest element."
    notes += [note] * (note not in notes)
    terms = max((max(arg.shape, default=1) for arg in args), default=1)
    return [opaque(rounder, each, terms) if each.dtype.kind == "f" else each for each in results]


def _interpret(program: Any, args: Sequence[Tensor], notes: list[str]) -> list[Tensor]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], map(_array, [*constants, *args]), strict=True))

    def read(variable: Any) -> Tensor:
        return _array(variable.val) if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name in _ELEMENTWISE or (name == "div" and operands[0].dtype.kind == "f"):
            results = _ELEMENTWISE.get(name, np.divide)(*operands)
        elif name in _WITH_PARAMETERS:
            results = _WITH_PARAMETERS[name](*operands, equation.params)
        elif name in _CALLS:
            results = _interpret(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands, notes)
        else:
            results = _in_jax(equation, operands, notes)
        values |= zip(equation.outvars, map(_array, as_tuple(results)), strict=True)
    return list(map(read, jaxpr.outvars))


def adapt(function: Callable[..., Any], differentiable: Collection[int], notes: list[str]) -> Callable[..., Rule]:
    notes.append(_SIMULATED)

    @lru_cache(maxsize=16)
    def traced(types: tuple[tuple[Shape, Any], ...], count: int, options: tuple[tuple[str, Any], ...]) -> Any:
        """The forward pass for `count` arrays or, if upstream gradients follow them, the backward."""

        def program(*arrays: jax.Array) -> Any:
            def forward(*varied: jax.Array) -> tuple[Any, ...]:
                args = dict(enumerate(arrays[:count])) | dict(zip(differentiable, varied, strict=True))
                return as_tuple(function(*args.values(), **dict(options)))

            if len(arrays) == count:
                return forward(*(arrays[position] for position in differentiable))
            outputs, vjp = jax.vjp(forward, *(arrays[position] for position in differentiable))
            return vjp(tuple(map(cotangent, outputs, arrays[count:])))

        return jax.make_jaxpr(program)(*(np.empty(*each) for each in types))

    def reference(*args: Tensor, **options: Any) -> Rule:
        def run(*upstream: Tensor) -> list[Tensor]:
            types = tuple((each.shape, each.dtype) for each in (*args, *upstream))
            with jax.enable_x64(True):
                return _interpret(traced(types, len(args), tuple(options.items())), (*args, *upstream), notes)

        return run(), run

    return reference

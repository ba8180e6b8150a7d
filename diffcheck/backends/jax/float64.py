"""Runs the equations of a jaxpr in jax, in float64, whatever dtypes it was traced with."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from diffcheck.native.shadowing import is_quantised, require_room
from diffcheck.strategies.formats import Array, Shape, format_of

from .jaxprs import POINTWISE, Equation, Interpreter, bind, opened

# What they give depends on the real bits, or they call code that was built for the real dtypes.
_NEEDS_REAL_DTYPES = frozenset("bitcast_convert_type ffi_call io_callback nextafter pallas_call pure_callback".split())
# jax compiles a primitive for each shape, in about 20 ms. These give the same on arrays that are padded with this.
_NEUTRAL = {"dot_general": 0, "reduce_sum": 0, "reduce_max": -np.inf, "reduce_min": np.inf}
_MOST_PADDED = 2**14  # elements
_KEPT_STEPS = 256
typed: Any = jax.ShapeDtypeStruct


def widest(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)
    return dtype


def _broadcast(x: Array, p: Any) -> Array:
    sizes = dict(zip(p["broadcast_dimensions"], x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(p["shape"]))]), p["shape"])


# These compute nothing, and so need no compiling.
VIEWS: dict[str, Callable[[Array, Any], Array]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, p: (x.transpose(p["dimensions"]) if p["dimensions"] else x).reshape(p["new_sizes"]),
    "slice": lambda x, p: np.asarray(
        x[tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))]
    ),
    "squeeze": lambda x, p: x.squeeze(tuple(p["dimensions"])),
    "transpose": lambda x, p: x.transpose(p["permutation"]),
}


class _Step(NamedTuple):
    primitive: Any
    params: tuple[tuple[str, Any], ...]
    real_inputs: tuple[Any, ...] | None  # their dtypes, if it must have them

    def __call__(self, *arrays: Any) -> list[Any]:
        if self.real_inputs is not None:
            arrays = tuple(map(jnp.asarray, arrays, self.real_inputs))
        return [
            each.astype(widest(each.dtype)) if jnp.issubdtype(each.dtype, jnp.inexact) else each
            for each in bind(self.primitive, dict(self.params), arrays)
        ]


@lru_cache(maxsize=_KEPT_STEPS)
def _compiled(step: _Step, types: tuple[Any, ...]) -> Any:
    return jax.jit(lambda *arrays: step(*arrays)).lower(*(typed(*each) for each in types)).compile()


def _run(step: _Step, arrays: Sequence[Any]) -> list[Any]:
    results = _compiled(step, tuple((each.shape, each.dtype) for each in arrays))(*arrays)
    return [each if jnp.issubdtype(each.dtype, jax.dtypes.extended) else np.asarray(each) for each in results]


def _padded(array: Array, shape: Sequence[int], fill: float) -> Array:
    padded = np.full(shape, fill, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _rounded_up(size: int, least: int) -> int:
    return max(least, 4 ** math.ceil(math.log(max(size, 1), 4)))


def _constants(value: Any) -> Iterator[tuple[str, Any]]:
    """Those of a program and of all inside it, each with where it is used."""
    if isinstance(value, tuple | list):
        yield from itertools.chain.from_iterable(map(_constants, value))
    elif isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr, closed_over = opened(value)
        yield from (("", each) for each in closed_over)
        for equation in jaxpr.eqns:
            yield from ((equation.primitive.name, x.val) for x in equation.invars if isinstance(x, Literal))
            yield from _constants(list(equation.params.values()))


def _unrounded(program: Any, twin: Any) -> dict[int, Array]:
    """jax rounds constants as it traces, so that 70,000 is inf in float16. A twin traced in float64 has them whole."""
    whole: dict[tuple[str, Shape], list[Array]] = {}
    for place, each in _constants(twin):
        if _is_real_number(each):
            whole.setdefault((place, np.shape(each)), []).append(np.asarray(each))
    found = {}
    for place, each in (pair for pair in _constants(program) if _is_real_number(pair[1])):
        rounded, candidates = np.asarray(each), whole.get((place, np.shape(each)), [])
        for position, candidate in enumerate(candidates):
            if np.array_equal(candidate.astype(rounded.dtype), rounded):
                found[id(each)] = candidates.pop(position)
                break
    return found


def _is_real_number(value: Any) -> bool:
    return isinstance(value, float) or bool(jnp.issubdtype(getattr(value, "dtype", bool), jnp.floating))


class Widened(Interpreter[Any]):
    """A program. As an interpreter, it stages the jaxprs inside its loops and branches again, in float64."""

    def __init__(self, program: Any, twin: Any) -> None:
        self.program, self._whole = program, _unrounded(program, twin)
        self._steps: dict[int, _Step] = {}

    def constant(self, array: Any) -> Any:
        if jnp.issubdtype(getattr(array, "dtype", bool), jax.dtypes.extended):
            return array
        whole = np.asarray(
            self._whole.get(id(array), array), None if id(array) in self._whole else getattr(array, "dtype", None)
        )
        return whole.astype(widest(whole.dtype))

    def _constant(self, array: Any, *, is_literal: bool) -> Any:
        return self.constant(array)

    def _equation(self, equation: Equation, inputs: list[Any], *context: Any) -> list[Any]:
        return self._step(equation)(*inputs)

    def _param(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return value if is_quantised(format_of(value)) else widest(value)
        if isinstance(value, ClosedJaxpr | Jaxpr):
            types = (typed(x.aval.shape, widest(x.aval.dtype)) for x in opened(value)[0].invars)
            staged = jax.make_jaxpr(lambda *arrays: self.run(value, arrays))(*types)
            return staged if isinstance(value, ClosedJaxpr) else staged.jaxpr
        if isinstance(value, tuple) and any(isinstance(each, ClosedJaxpr | Jaxpr) for each in value):
            return getattr(value, "_make", tuple)(map(self._param, value))
        return value

    def _step(self, equation: Equation) -> _Step:
        if id(equation) not in self._steps:
            if equation.primitive.name in _NEEDS_REAL_DTYPES:
                params, real = tuple(equation.params.items()), tuple(x.aval.dtype for x in equation.invars)
            else:
                params, real = tuple((name, self._param(each)) for name, each in equation.params.items()), None
            self._steps[id(equation)] = _Step(equation.primitive, params, real)
        return self._steps[id(equation)]

    def apply(self, equation: Equation, *arrays: Any) -> list[Any]:
        """On NumPy arrays. Most are padded, so that many shapes share one compiled step."""
        name, step = equation.primitive.name, self._step(equation)
        if not all(isinstance(each, np.ndarray) for each in arrays):  # a random key
            return _run(step, arrays)
        if name in VIEWS:
            return [VIEWS[name](arrays[0], equation.params)]
        require_room(8 * sum(math.prod(each.aval.shape) for each in equation.outvars))
        if name in POINTWISE and max(each.size for each in arrays) <= _MOST_PADDED:
            shape = equation.outvars[0].aval.shape
            size = _rounded_up(math.prod(shape), 256)
            (flat,) = _run(step, [_padded(np.broadcast_to(each, shape).ravel(), [size], 1) for each in arrays])
            return [flat[: math.prod(shape)].reshape(shape)]
        if name in _NEUTRAL and all(each.dtype.kind == "f" for each in arrays):
            shapes = [[_rounded_up(size, 8) for size in each.shape] for each in arrays]
            if max(map(math.prod, shapes)) <= _MOST_PADDED:
                (padded,) = _run(step, [_padded(*each, _NEUTRAL[name]) for each in zip(arrays, shapes, strict=True)])
                return [padded[(*map(slice, equation.outvars[0].aval.shape), ...)]]
        return _run(step, arrays)

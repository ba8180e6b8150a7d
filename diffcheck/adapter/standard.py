"""The ops of the catalogue that the array API standard has, bound by its names and keywords."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple


class Standard(NamedTuple):
    function: str  # that the namespace must have
    binding: Callable[..., Any]


_SAME_NAME: dict[str, Callable[..., Any]] = {
    "exp": lambda xp, x: xp.exp(x),
    "log": lambda xp, x: xp.log(x),
    "expm1": lambda xp, x: xp.expm1(x),
    "log1p": lambda xp, x: xp.log1p(x),
    "abs": lambda xp, x: xp.abs(x),
    "square": lambda xp, x: xp.square(x),
    "sqrt": lambda xp, x: xp.sqrt(x),
    "reciprocal": lambda xp, x: xp.reciprocal(x),
    "sin": lambda xp, x: xp.sin(x),
    "cos": lambda xp, x: xp.cos(x),
    "atan": lambda xp, x: xp.atan(x),
    "asinh": lambda xp, x: xp.asinh(x),
    "atanh": lambda xp, x: xp.atanh(x),
    "tanh": lambda xp, x: xp.tanh(x),
    "clip": lambda xp, x, min, max: xp.clip(x, min, max),
    "add": lambda xp, a, b: xp.add(a, b),
    "subtract": lambda xp, a, b: xp.subtract(a, b),
    "multiply": lambda xp, a, b: xp.multiply(a, b),
    "divide": lambda xp, a, b: xp.divide(a, b),
    "pow": lambda xp, a, b: xp.pow(a, b),
    "logaddexp": lambda xp, a, b: xp.logaddexp(a, b),
    "hypot": lambda xp, a, b: xp.hypot(a, b),
    "maximum": lambda xp, a, b: xp.maximum(a, b),
    "minimum": lambda xp, a, b: xp.minimum(a, b),
    "atan2": lambda xp, a, b: xp.atan2(a, b),
    "where": lambda xp, condition, a, b: xp.where(condition, a, b),
    "sum": lambda xp, x, axis, keepdims: xp.sum(x, axis=axis, keepdims=keepdims),
    "mean": lambda xp, x, axis, keepdims: xp.mean(x, axis=axis, keepdims=keepdims),
    "prod": lambda xp, x, axis, keepdims: xp.prod(x, axis=axis, keepdims=keepdims),
    "var": lambda xp, x, axis, correction, keepdims: xp.var(x, axis=axis, correction=correction, keepdims=keepdims),
    "std": lambda xp, x, axis, correction, keepdims: xp.std(x, axis=axis, correction=correction, keepdims=keepdims),
    "sort": lambda xp, x, axis, descending: xp.sort(x, axis=axis, descending=descending),
    "take": lambda xp, x, ids, axis: xp.take(x, ids, axis=axis),
    "matmul": lambda xp, a, b: xp.matmul(a, b),
    "reshape": lambda xp, x, shape: xp.reshape(x, shape),
    "concat": lambda xp, a, b, axis: xp.concat([a, b], axis=axis),
    "stack": lambda xp, a, b, axis: xp.stack([a, b], axis=axis),
    "flip": lambda xp, x, axis: xp.flip(x, axis=axis),
    "roll": lambda xp, x, shift, axis: xp.roll(x, shift, axis=axis),
    "tile": lambda xp, x, repetitions: xp.tile(x, repetitions),
    "repeat": lambda xp, x, repeats, axis: xp.repeat(x, repeats, axis=axis),
    "broadcast_to": lambda xp, x, shape: xp.broadcast_to(x, shape),
    "tril": lambda xp, x, k: xp.tril(x, k=k),
}
STANDARD = {name: Standard(name, binding) for name, binding in _SAME_NAME.items()} | {
    "amax": Standard("max", lambda xp, x, axis, keepdims: xp.max(x, axis=axis, keepdims=keepdims)),
    "amin": Standard("min", lambda xp, x, axis, keepdims: xp.min(x, axis=axis, keepdims=keepdims)),
    "cumsum": Standard("cumulative_sum", lambda xp, x, axis: xp.cumulative_sum(x, axis=axis)),
    "cumprod": Standard("cumulative_prod", lambda xp, x, axis: xp.cumulative_prod(x, axis=axis)),
    "gather": Standard("take_along_axis", lambda xp, x, ids, axis: xp.take_along_axis(x, ids, axis=axis)),
    "transpose": Standard("permute_dims", lambda xp, x, axes: xp.permute_dims(x, axes)),
    "vector_norm": Standard(
        "linalg.vector_norm",
        lambda xp, x, axis, ord, keepdims: xp.linalg.vector_norm(x, axis=axis, ord=ord, keepdims=keepdims),
    ),
    "solve": Standard("linalg.solve", lambda xp, a, b: xp.linalg.solve(a, b)),
    "slogdet": Standard("linalg.slogdet", lambda xp, a: tuple(xp.linalg.slogdet(a))),
    "cholesky": Standard("linalg.cholesky", lambda xp, a, upper: xp.linalg.cholesky(a, upper=upper)),
}


def standard_bindings(namespace: Any) -> dict[str, Callable[..., Any]]:
    """Those whose function it has."""
    return {
        name: each.binding
        for name, each in STANDARD.items()
        if callable(reduce(lambda found, part: getattr(found, part, None), each.function.split("."), namespace))
    }

"""Sums, products, norms and moments along one axis."""

import math
from collections.abc import Callable
from typing import TypeAlias

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Axis

from .declaration import Invariant, Rule, op

KEEPDIMS = (False, True)
SUMS_TO_UPSTREAM = Invariant("the gradient sums to the upstream gradient", ("gradient of x",))


def reduced(xp: Namespace, kept: Tensor, axis: int, keepdims: bool, slope: Tensor) -> Rule:
    """The rule of a reduction, from its result with the axis kept and its derivative by each element."""
    return kept if keepdims else xp.squeeze(kept, axis), lambda g: g.reshape(kept.shape) * slope


def scan_steps(count: int) -> list[int]:
    """The distances of a doubling scan. CuPy's ufuncs other than add and multiply have no accumulate."""
    return [2**power for power in range((count - 1).bit_length())]


def running_maximum(xp: Namespace, rows: Tensor) -> Tensor:
    """Along axis 0."""
    for step in scan_steps(len(rows)):
        rows = xp.concatenate([rows[:step], xp.maximum(rows[step:], rows[:-step])])
    return rows


def reverse_cumsum(xp: Namespace, x: Tensor, axis: int) -> Tensor:
    return xp.flip(xp.cumsum(xp.flip(x, axis), axis), axis)


@op(
    "x[..., N]",
    name="sum",
    axis=Axis(),
    keepdims=KEEPDIMS,
    torch=lambda torch, x, axis, keepdims: torch.sum(x, axis, keepdim=keepdims),
    jax=lambda jnp, x, axis, keepdims: jnp.sum(x, axis, keepdims=keepdims),
)
def total(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    return reduced(xp, xp.sum(x, axis, keepdims=True), axis, keepdims, 1.0)


@op(
    "x[..., N]",
    axis=Axis(),
    keepdims=KEEPDIMS,
    torch=lambda torch, x, axis, keepdims: torch.mean(x, axis, keepdim=keepdims),
    jax=lambda jnp, x, axis, keepdims: jnp.mean(x, axis, keepdims=keepdims),
)
def mean(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    return reduced(xp, xp.mean(x, axis, keepdims=True), axis, keepdims, 1 / x.shape[axis])


@op(
    "x[..., N]",
    axis=Axis(),
    correction=(1, 0, 2),
    keepdims=KEEPDIMS,
    torch=lambda torch, x, axis, correction, keepdims: torch.var(x, axis, correction=correction, keepdim=keepdims),
    jax=lambda jnp, x, axis, correction, keepdims: jnp.var(x, axis, correction=correction, keepdims=keepdims),
)
def var(xp: Namespace, x: Tensor, axis: int, correction: int, keepdims: bool) -> Rule:
    freedom = x.shape[axis] - correction if x.shape[axis] > correction else math.nan
    centred = x - xp.mean(x, axis, keepdims=True)
    variance = xp.sum(centred * centred, axis, keepdims=True) / freedom
    return reduced(xp, variance, axis, keepdims, centred * (2 / freedom))


def length(xp: Namespace, x: Tensor, axis: int, power: float = 2) -> tuple[Tensor, Tensor]:
    """The norm along an axis, which is kept, and its derivative. Scaling first keeps the powers in range."""
    largest = xp.max(xp.abs(x), axis, keepdims=True)
    sizes = xp.abs(x) / xp.where(largest > 0, largest, 1)
    root = xp.sum(sizes**power, axis, keepdims=True) ** (1 / power)
    slope = xp.sign(x) * (sizes / xp.where(largest > 0, root, 1)) ** (power - 1)
    return largest * root, slope


Length: TypeAlias = Callable[..., tuple[Tensor, Tensor]]


@op(
    "x[..., N]",
    axis=Axis(),
    ord=(2, 1, 2, 3),
    keepdims=KEEPDIMS,
    torch=lambda torch, x, axis, ord, keepdims: torch.linalg.vector_norm(x, ord, axis, keepdims),
    jax=lambda jnp, x, axis, ord, keepdims: jnp.linalg.vector_norm(x, axis=axis, ord=ord, keepdims=keepdims),
)
def vector_norm(xp: Namespace, x: Tensor, axis: int, ord: float, keepdims: bool, length: Length = length) -> Rule:
    y, slope = length(xp, x, axis, ord)
    is_kink = x == 0 if ord == 1 else xp.all(x == 0, axis, keepdims=True)
    return reduced(xp, y, axis, keepdims, xp.subgradient(is_kink, -1, 1, slope))


@op(
    "x[..., N]",
    axis=Axis(),
    correction=(1, 0, 2),
    keepdims=KEEPDIMS,
    torch=lambda torch, x, axis, correction, keepdims: torch.std(x, axis, correction=correction, keepdim=keepdims),
    jax=lambda jnp, x, axis, correction, keepdims: jnp.std(x, axis, correction=correction, keepdims=keepdims),
)
def std(xp: Namespace, x: Tensor, axis: int, correction: int, keepdims: bool, length: Length = length) -> Rule:
    root = math.sqrt(x.shape[axis] - correction) if x.shape[axis] > correction else math.nan
    y, slope = length(xp, x - xp.mean(x, axis, keepdims=True), axis)
    is_constant = xp.max(x, axis, keepdims=True) == xp.min(x, axis, keepdims=True)
    return reduced(xp, y / root, axis, keepdims, xp.subgradient(is_constant, -1, 1, slope) / root)


def _product_of_earlier(xp: Namespace, row: Tensor) -> Tensor:
    return xp.cumprod(xp.concatenate([xp.ones_like(row[..., :1]), row[..., :-1]], -1), -1)


def _product_of_others(xp: Namespace, x: Tensor) -> Tensor:
    return _product_of_earlier(xp, x) * _product_of_earlier(xp, x[..., ::-1])[..., ::-1]


def _large_and_small(xp: Namespace, row: Tensor) -> tuple[Tensor, Tensor]:
    """Any order of the factors is sound, so take the one that leaves the range first: large and small ones apart."""
    return xp.where(xp.abs(row) > 1, row, 1), xp.where(xp.abs(row) > 1, 1, row)


@op(
    "x[..., N]",
    axis=Axis(),
    keepdims=KEEPDIMS,
    reduces="",
    torch=lambda torch, x, axis, keepdims: torch.prod(x, axis, keepdim=keepdims),
    jax=lambda jnp, x, axis, keepdims: jnp.prod(x, axis, keepdims=keepdims),
)
def prod(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    large, small = _large_and_small(xp, xp.moveaxis(x, axis, -1))
    y = xp.prod(large, -1, keepdims=True) * xp.prod(small, -1, keepdims=True)
    slope = _product_of_others(xp, large) * _product_of_others(xp, small)
    return reduced(xp, xp.moveaxis(y, -1, axis), axis, keepdims, xp.moveaxis(slope, -1, axis))


@op(
    "x[..., N]",
    axis=Axis(),
    torch=lambda torch, x, axis: torch.cumsum(x, axis),
    jax=lambda jnp, x, axis: jnp.cumsum(x, axis),
)
def cumsum(xp: Namespace, x: Tensor, axis: int) -> Rule:
    return xp.cumsum(x, axis), lambda g: reverse_cumsum(xp, g, axis)


@op(
    "x[..., N]",
    axis=Axis(),
    reduces="",
    torch=lambda torch, x, axis: torch.cumprod(x, axis),
    jax=lambda jnp, x, axis: jnp.cumprod(x, axis),
)
def cumprod(xp: Namespace, x: Tensor, axis: int) -> Rule:
    row = xp.moveaxis(x, axis, -1)
    large, small = _large_and_small(xp, row)

    def vjp(g: Tensor) -> Tensor:
        later, factors = xp.moveaxis(g, axis, -1), (large[..., 1:], small[..., 1:])
        for step in scan_steps(row.shape[-1]):
            carried = later[..., :-step] + factors[0] * factors[1] * later[..., step:]
            later = xp.concatenate([carried, later[..., -step:]], -1)
            factors = (
                factors[0][..., :-step] * factors[0][..., step:],
                factors[1][..., :-step] * factors[1][..., step:],
            )
        return xp.moveaxis(_product_of_earlier(xp, large) * _product_of_earlier(xp, small) * later, -1, axis)

    return xp.moveaxis(xp.cumprod(large, -1) * xp.cumprod(small, -1), -1, axis), vjp

"""Sums, products and moments along one axis."""

import math

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Axis

from .declaration import Rule, op

KEEPDIMS = (False, True)


def reduced(xp: Namespace, kept: Tensor, axis: int, keepdims: bool, slope: Tensor) -> Rule:
    """The rule of a reduction, from its result with the axis kept and its derivative by each element."""
    return kept if keepdims else xp.squeeze(kept, axis), lambda g: g.reshape(kept.shape) * slope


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


def _product_of_others(xp: Namespace, x: Tensor) -> Tensor:
    def of_earlier(row: Tensor) -> Tensor:
        return xp.cumprod(xp.concatenate([xp.ones_like(row[..., :1]), row[..., :-1]], -1), -1)

    return of_earlier(x) * of_earlier(x[..., ::-1])[..., ::-1]


@op(
    "x[..., N]",
    axis=Axis(),
    keepdims=KEEPDIMS,
    reduces="",
    torch=lambda torch, x, axis, keepdims: torch.prod(x, axis, keepdim=keepdims),
    jax=lambda jnp, x, axis, keepdims: jnp.prod(x, axis, keepdims=keepdims),
)
def prod(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    # Any order of the factors is sound, so take the one that leaves the range first: large and small ones apart.
    row = xp.moveaxis(x, axis, -1)
    large, small = xp.where(xp.abs(row) > 1, row, 1), xp.where(xp.abs(row) > 1, 1, row)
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

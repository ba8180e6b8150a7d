"""Linear systems and factorisations. The references eliminate step by step, and so round as LAPACK does."""

import math
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Rule, op

_SHAPES: dict[str, Any] = {"sizes": {"N": range(1, 66)}, "batch_ranks": range(3), "reduces": ""}  # loops run in Python


def substituted(xp: Namespace, triangle: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """Solves a triangular system. The other triangle, and with `unit` the diagonal, is not read."""
    if upper:
        return substituted(xp, triangle[..., ::-1, ::-1], b[..., ::-1, :], False, unit)[..., ::-1, :]
    rows = []
    for i in range(triangle.shape[-1]):
        rows.append(b[..., :1, :] if unit else b[..., :1, :] * (1 / triangle[..., i : i + 1, i : i + 1]))
        b = b[..., 1:, :] - triangle[..., i + 1 :, i : i + 1] * rows[-1]
    return xp.concatenate(rows, -2)


def _eliminated(xp: Namespace, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """L and U in one matrix, by partial pivoting; the order of a's rows; and the determinant's sign."""
    steps = xp.arange(a.shape[-1])[:, None]
    order, sign = xp.broadcast_to(steps, (*a.shape[:-1], 1)), xp.ones_like(a[..., :1, :1])
    for i in range(len(steps)):
        best = i + xp.argmax(xp.abs(a[..., i:, i : i + 1]), -2, keepdims=True)
        swap = xp.where(steps == i, best, xp.where(steps == best, i, steps))
        a, order = xp.take_along_axis(a, swap, -2), xp.take_along_axis(order, swap, -2)
        pivots = a[..., i : i + 1, :]
        sign = sign * xp.sign(pivots[..., i : i + 1]) * xp.where(best == i, 1, -1).astype(a.dtype)
        ratios = a[..., i + 1 :, i : i + 1] * (1 / pivots[..., i : i + 1])
        below = [a[..., i + 1 :, :i], ratios, a[..., i + 1 :, i + 1 :] - ratios * pivots[..., i + 1 :]]
        a = xp.concatenate([a[..., : i + 1, :], xp.concatenate(below, -1)], -2)
    return a, order, xp.sign(sign)


def factored(xp: Namespace, a: Tensor, exact: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where rounding can change the determinant's sign, `a` is as good as singular, and nothing is defined."""
    # Other pivots are as sound, and spread rounding to other elements. This 0 carries that of the largest to them all.
    largest = xp.broadcast_to(xp.max(xp.abs(a), (-2, -1), keepdims=True), a.shape)
    factors, order, sign = _eliminated(xp, a + (xp.inexact(largest * 1.0) - largest))
    is_regular = sign * (sign if exact is a else _eliminated(xp, exact)[2]) > 0
    return xp.where(is_regular, factors, math.nan), order, xp.where(is_regular, sign, math.nan)


def solved(xp: Namespace, factors: Tensor, order: Tensor, b: Tensor, transposed: bool) -> Tensor:
    if transposed:
        x = substituted(xp, factors.mT, substituted(xp, factors.mT, b, False), True, True)
        return xp.take_along_axis(x, xp.argsort(order, -2), -2)
    return substituted(xp, factors, substituted(xp, factors, xp.take_along_axis(b, order, -2), False, True), True)


@op(
    "a[..., N, N], b[..., N, K]",
    **_SHAPES,
    torch=lambda torch, a, b: torch.linalg.solve(a, b),
    jax=lambda jnp, a, b: jnp.linalg.solve(a, b),
)
def solve(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    factors, order, _ = factored(xp, a, xp.exact(a))
    x = solved(xp, factors, order, b, False)
    return x, lambda g: (-(by_b := solved(xp, factors, order, g, True)) @ x.mT, by_b)


@op(
    "a[..., N, N]",
    **_SHAPES,
    torch=lambda torch, a: tuple(torch.linalg.slogdet(a)),
    jax=lambda jnp, a: tuple(jnp.linalg.slogdet(a)),
)
def slogdet(xp: Namespace, a: Tensor) -> Rule:
    factors, order, sign = factored(xp, a, xp.exact(a))
    size = xp.sum(xp.log(xp.abs(xp.diagonal(factors, 0, -2, -1))), -1)
    identity = xp.zeros_like(a) + xp.eye(a.shape[-1], dtype=a.dtype)
    return (sign[..., 0, 0], size), lambda _, g: g[..., None, None] * solved(xp, factors, order, identity, True)


@op(
    "a[..., N, N], b[..., N, K]",
    **_SHAPES,
    upper=(False, True),
    unitriangular=(False, True),
    torch=lambda torch, a, b, **form: torch.linalg.solve_triangular(a, b, **form),
    jax=lambda jax, a, b, upper, unitriangular: jax.lax.linalg.triangular_solve(
        a, b, left_side=True, lower=not upper, unit_diagonal=unitriangular
    ),
)
def solve_triangular(xp: Namespace, a: Tensor, b: Tensor, upper: bool, unitriangular: bool) -> Rule:
    is_regular = xp.all(xp.diagonal(a, 0, -2, -1) != 0, -1)[..., None, None] | unitriangular
    x = xp.where(is_regular, substituted(xp, a, b, upper, unitriangular), math.nan)

    def vjp(g: Tensor) -> tuple[Tensor, Tensor]:
        by_b = xp.where(is_regular, substituted(xp, a.mT, g, not upper, unitriangular), math.nan)
        by_a = -by_b @ x.mT
        return xp.triu(by_a, int(unitriangular)) if upper else xp.tril(by_a, -unitriangular), by_b

    return x, vjp


@op(
    "a[..., N, N]: definite",
    **_SHAPES,
    upper=(False, True),
    torch=lambda torch, a, upper: torch.linalg.cholesky(a, upper=upper),
    jax=lambda jnp, a, upper: jnp.linalg.cholesky(a, upper=upper),
)
def cholesky(xp: Namespace, a: Tensor, upper: bool) -> Rule:
    rest, columns = (a + a.mT) / 2, []
    for i in range(a.shape[-1]):
        column = rest[..., :1] / xp.sqrt(rest[..., :1, :1])
        columns.append(xp.concatenate([xp.zeros_like(a[..., :i, :1]), column], -2))
        rest = rest[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
    lower = xp.concatenate(columns, -1)

    def vjp(g: Tensor) -> Tensor:
        product = lower.mT @ xp.tril(g.mT if upper else g)
        middle = (xp.tril(product) + xp.tril(product, -1).mT) / 2
        return substituted(xp, lower.mT, substituted(xp, lower.mT, middle, True).mT, True)

    return lower.mT if upper else lower, vjp

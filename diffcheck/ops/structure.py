"""Ops that move elements without changing them."""

import itertools
import math

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import FromShape, SizeOf
from diffcheck.strategies.formats import Shape

from .declaration import Rule, op


def _reshapes(shape: Shape) -> list[Shape]:
    size = math.prod(shape)
    splits = [(factor, size // factor) for factor in (2, 3, 5) if size % factor == 0]
    inferred = [(-1, *shape[-1:]), (-1, 1)] if size else []
    return [(size,), shape[::-1], (1, size), (*shape[1:], 1, *shape[:1]), *splits, *inferred]


def _permutations(shape: Shape) -> list[Shape]:
    return list(itertools.permutations(reversed(range(len(shape)))))


@op(
    "x[...]",
    shape=FromShape(_reshapes),
    torch=lambda torch, x, shape: torch.reshape(x, shape),
    jax=lambda jnp, x, shape: jnp.reshape(x, shape),
)
def reshape(xp: Namespace, x: Tensor, shape: Shape) -> Rule:
    return x.reshape(shape), lambda g: g.reshape(x.shape)


@op(
    "x[..., M, N]",
    axes=FromShape(_permutations),
    batch_ranks=range(4),
    reduces="",
    torch=lambda torch, x, axes: torch.permute(x, axes),
    jax=lambda jnp, x, axes: jnp.transpose(x, axes),
)
def transpose(xp: Namespace, x: Tensor, axes: Shape) -> Rule:
    return xp.transpose(x, axes), lambda g: xp.transpose(g, [axes.index(axis) for axis in range(x.ndim)])


def _split(x: Tensor, num_heads: int) -> Tensor:
    return x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2)


def _merge(x: Tensor) -> Tensor:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


@op(
    "x[B, L, H*D]",
    num_heads=SizeOf("H"),
    reduces="",
    torch=lambda x, num_heads: x.unflatten(2, (num_heads, -1)).transpose(1, 2),
    jax=lambda x, num_heads: x.reshape(*x.shape[:2], num_heads, -1).transpose(0, 2, 1, 3),
)
def split_heads(xp: Namespace, x: Tensor, num_heads: int) -> Rule:
    return _split(x, num_heads), _merge


@op(
    "x[B, H, L, D]",
    reduces="",
    torch=lambda x: x.transpose(1, 2).flatten(2),
    jax=lambda jax, x: jax.lax.collapse(x.transpose(0, 2, 1, 3), 2),
)
def merge_heads(xp: Namespace, x: Tensor) -> Rule:
    return _merge(x), lambda g: _split(g, x.shape[1])


@op(
    "x[B, L, H*D]",
    num_heads=SizeOf("H"),
    reduces="",
    torch=lambda x, num_heads: x.unflatten(2, (num_heads, -1)).transpose(1, 2).contiguous().transpose(1, 2).flatten(2),
    jax=lambda x, num_heads: x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2).swapaxes(1, 2).reshape(x.shape),
)
def heads_round_trip(xp: Namespace, x: Tensor, num_heads: int) -> Rule:
    heads, split_vjp = split_heads(xp, x, num_heads)
    merged, merge_vjp = merge_heads(xp, heads)
    return merged, lambda g: split_vjp(merge_vjp(g))

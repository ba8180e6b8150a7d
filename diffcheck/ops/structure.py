"""Ops that move elements without changing them."""

import itertools
import math
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Axis, FromShape, Rare, SizeOf
from diffcheck.strategies.formats import Shape
from diffcheck.strategies.triggers import LONG

from .declaration import Rule, op
from .positions import picked, places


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


@op(
    "a[..., M], b[..., N]",
    axis=Axis(),
    reduces="",
    torch=lambda torch, a, b, axis: torch.cat([a, b], axis),
    jax=lambda jnp, a, b, axis: jnp.concat([a, b], axis=axis),
)
def concat(xp: Namespace, a: Tensor, b: Tensor, axis: int) -> Rule:
    return xp.concatenate([a, b], axis), lambda g: xp.split(g, [a.shape[axis]], axis)


@op(
    "a[..., N], b[..., N]",
    axis=Axis(),
    reduces="",
    torch=lambda torch, a, b, axis: torch.stack([a, b], axis),
    jax=lambda jnp, a, b, axis: jnp.stack([a, b], axis),
)
def stack(xp: Namespace, a: Tensor, b: Tensor, axis: int) -> Rule:
    return xp.stack([a, b], axis), lambda g: tuple(xp.squeeze(part, axis) for part in xp.split(g, 2, axis))


@op(
    "x[..., N]",
    name="slice",
    axis=Axis(),
    start=(1, 0, -2),
    stop=(None, None, 3, -1),
    step=(1, 2, 3),
    requires=lambda N, start, stop: bool(range(N)[start:stop]),
    reduces="",
    torch=lambda x, axis, start, stop, step: x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)],
    jax=lambda x, axis, start, stop, step: x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)],
)
def sliced(xp: Namespace, x: Tensor, axis: int, start: int, stop: int | None, step: int) -> Rule:
    return picked(xp, x, xp.take(places(xp, x.shape), xp.arange(x.shape[axis])[start:stop:step], axis))


def _jax_pad(jnp: Any, x: Tensor, pad: Shape, mode: str, value: float) -> Tensor:
    widths = [(0, 0), (0, 0), pad[2:], pad[:2]]
    if mode == "constant":
        return jnp.pad(x, widths, constant_values=value)
    return jnp.pad(x, widths, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


@op(
    "x[N, C, H, W]",
    pad=((1, 1, 1, 1), (2, 0, 0, 0), (1, 2, 3, 0), (0, 3, 1, 2)),
    mode=("constant", "reflect", "replicate", "constant", "circular"),
    value=(0.0, -1.5),
    requires=lambda H, W, pad, mode: mode in ("constant", "replicate") or (max(pad[:2]) < W and max(pad[2:]) < H),
    reduces="",
    torch=lambda F, x, pad, mode, value: F.pad(x, pad, mode, value if mode == "constant" else None),
    jax=_jax_pad,
)
def pad(xp: Namespace, x: Tensor, pad: Shape, mode: str, value: float) -> Rule:
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return picked(xp, x, xp.pad(places(xp, x.shape), [(0, 0), (0, 0), pad[2:], pad[:2]], mode), value)


@op(
    "x[..., N]", axis=Axis(), reduces="", torch=lambda x, axis: x.flip(axis), jax=lambda jnp, x, axis: jnp.flip(x, axis)
)
def flip(xp: Namespace, x: Tensor, axis: int) -> Rule:
    return xp.flip(x, axis), lambda g: xp.flip(g, axis)


@op(
    "x[..., N]",
    shift=(1, -1, 2, 0, -7),
    axis=Axis(),
    reduces="",
    torch=lambda torch, x, shift, axis: torch.roll(x, shift, axis),
    jax=lambda jnp, x, shift, axis: jnp.roll(x, shift, axis),
)
def roll(xp: Namespace, x: Tensor, shift: int, axis: int) -> Rule:
    return xp.roll(x, shift, axis), lambda g: xp.roll(g, -shift, axis)


@op(
    "x[..., N]",
    repetitions=((2,), (3, 1), (1,), (2, 1, 3)),
    batch_ranks=range(3),
    reduces="",
    torch=lambda torch, x, repetitions: torch.tile(x, repetitions),
    jax=lambda jnp, x, repetitions: jnp.tile(x, repetitions),
)
def tile(xp: Namespace, x: Tensor, repetitions: Shape) -> Rule:
    return picked(xp, x, xp.tile(places(xp, x.shape), repetitions))


@op(
    "x[..., N]",
    repeats=(2, 1, 3, 9, Rare((0,))),
    axis=Axis(),
    reduces="",
    torch=lambda torch, x, repeats, axis: torch.repeat_interleave(x, repeats, axis),
    jax=lambda jnp, x, repeats, axis: jnp.repeat(x, repeats, axis),
)
def repeat(xp: Namespace, x: Tensor, repeats: int, axis: int) -> Rule:
    return picked(xp, x, xp.repeat(places(xp, x.shape), repeats, axis))


def _broadcasts(shape: Shape) -> list[Shape]:
    stretched = tuple(3 if size == 1 else size for size in shape)
    return [(2, *shape), stretched, (2, 1, *stretched), shape, (LONG if math.prod(shape) <= 6 else 3, *shape)]


@op(
    "x[...]",
    shape=FromShape(_broadcasts),
    torch=lambda torch, x, shape: torch.broadcast_to(x, shape),
    jax=lambda jnp, x, shape: jnp.broadcast_to(x, shape),
)
def broadcast_to(xp: Namespace, x: Tensor, shape: Shape) -> Rule:
    return xp.broadcast_to(x, shape), lambda g: g


@op(
    "x[..., M, N]",
    k=(0, 1, -1, 3, -2),
    batch_ranks=range(3),
    reduces="",
    torch=lambda torch, x, k: torch.tril(x, k),
    jax=lambda jnp, x, k: jnp.tril(x, k),
)
def tril(xp: Namespace, x: Tensor, k: int) -> Rule:
    return xp.tril(x, k), lambda g: xp.tril(g, k)

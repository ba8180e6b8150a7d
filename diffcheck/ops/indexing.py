"""Ops that read or write by id, and so must add up what repeated ids bring."""

import math
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Axis, Rare, SizeOf

from .declaration import NO_RULE, Invariant, Rule, op
from .ordering import largest
from .positions import picked, places, scattered
from .reductions import prod

_PADDING_IDS = (None, None, 0, -1)


def _jax_embedding(
    jax: Any, jnp: Any, table: Tensor, ids: Tensor, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    if padding_idx is None and not scale_grad_by_freq:
        return jnp.take(table, ids, axis=0)
    gain = jnp.ones(len(table), jnp.promote_types(table.dtype, "float32"))  # jax has neither option
    gain /= jnp.bincount(ids.ravel(), length=len(table)).clip(1) if scale_grad_by_freq else 1
    gain = gain if padding_idx is None else gain.at[padding_idx].set(0)
    frozen = jax.lax.stop_gradient(table)
    return jnp.take(frozen + (table - frozen) * gain[:, None], ids, axis=0).astype(table.dtype)


@op(
    "table[V, D], ids[...]: ids(V)",
    padding_idx=_PADDING_IDS,
    scale_grad_by_freq=(False, False, False, True),
    alters_gradient=("padding_idx", "scale_grad_by_freq"),
    reduces="",
    torch=lambda F, table, ids, padding_idx, scale_grad_by_freq: F.embedding(
        ids, table, padding_idx, scale_grad_by_freq=scale_grad_by_freq
    ),
    jax=_jax_embedding,
)
def embedding(xp: Namespace, table: Tensor, ids: Tensor, padding_idx: int | None, scale_grad_by_freq: bool) -> Rule:
    def vjp(g: Tensor) -> Tensor:
        gradient = xp.zeros_like(table)
        xp.add.at(gradient, ids, g)
        if scale_grad_by_freq:
            gradient = gradient / xp.maximum(scattered(xp, xp.ones(ids.shape), ids + 1, table.shape[:1]), 1)[:, None]
        if padding_idx is not None:
            gradient = xp.where(xp.arange(len(table))[:, None] == padding_idx % len(table), 0, gradient)
        return gradient

    return xp.take(table, ids, axis=0), vjp


def _jax_embedding_bag(
    jax: Any, jnp: Any, table: Tensor, ids: Tensor, mode: str, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    wide = table.astype(jnp.promote_types(table.dtype, "float32"))
    if scale_grad_by_freq:
        frozen, counts = jax.lax.stop_gradient(wide), jnp.bincount(ids.ravel(), length=len(table)).clip(1)
        wide = frozen + (wide - frozen) / counts[:, None]
    kept = (ids != (-1 if padding_idx is None else padding_idx % len(table)))[..., None]
    if mode == "max":
        return jnp.where(kept.any(1), jnp.where(kept, wide[ids], -jnp.inf).max(1), 0).astype(table.dtype)
    return (jnp.where(kept, wide[ids], 0).sum(1) / (kept.sum(1).clip(1) if mode == "mean" else 1)).astype(table.dtype)


@op(
    "table[V, D], ids[B, K]: ids(V)",
    mode=("mean", "max", "sum"),
    padding_idx=_PADDING_IDS,
    scale_grad_by_freq=(False, False, True),
    requires=lambda mode, scale_grad_by_freq: mode != "max" or not scale_grad_by_freq,
    alters_gradient=("scale_grad_by_freq",),
    reduces="K",
    torch=lambda F, table, ids, mode, padding_idx, scale_grad_by_freq: F.embedding_bag(
        ids, table, mode=mode, padding_idx=padding_idx, scale_grad_by_freq=scale_grad_by_freq
    ),
    jax=_jax_embedding_bag,
    gaps=dict.fromkeys(("torch forward", "torch second"), NO_RULE),
    invariants=[Invariant("the gradient's rows sum to what the bags received", ("gradient of table",), 0)],
)
def embedding_bag(
    xp: Namespace, table: Tensor, ids: Tensor, mode: str, padding_idx: int | None, scale_grad_by_freq: bool
) -> Rule:
    rows, vjp = embedding(xp, table, ids, padding_idx, scale_grad_by_freq)
    kept = (ids != (-1 if padding_idx is None else padding_idx % len(table)))[..., None]
    count = xp.sum(kept, 1, keepdims=True).astype(table.dtype)
    if mode == "max":
        y, slope = largest(xp, xp.where(kept, rows, -math.inf), xp.where(kept, xp.exact(table)[ids], -math.inf), 1)
    else:
        divisor = xp.maximum(count, 1) if mode == "mean" else 1
        y, slope = xp.sum(xp.where(kept, rows, 0), 1, keepdims=True) / divisor, kept.astype(table.dtype) / divisor
    return xp.where(count > 0, y, 0)[:, 0], lambda g: vjp(g[:, None] * slope)


@op(
    "x[..., N], ids[K]: ids(N)",
    axis=Axis(),
    batch_ranks=range(3),
    reduces="",
    torch=lambda torch, x, ids, axis: torch.index_select(x, axis, ids),
    jax=lambda jnp, x, ids, axis: jnp.take(x, ids, axis),
)
def take(xp: Namespace, x: Tensor, ids: Tensor, axis: int) -> Rule:
    return picked(xp, x, xp.take(places(xp, x.shape), ids, axis))


@op(
    "x[..., N], ids[..., K]: ids(N)",
    axis=Axis(),
    batch_ranks=range(3),
    reduces="",
    torch=lambda torch, x, ids, axis: torch.gather(x, axis, ids),
    jax=lambda jnp, x, ids, axis: jnp.take_along_axis(x, ids, axis),
)
def gather(xp: Namespace, x: Tensor, ids: Tensor, axis: int) -> Rule:
    return picked(xp, x, xp.take_along_axis(places(xp, x.shape), ids, axis))


def _added_at(xp: Namespace, x: Tensor, positions: Tensor, source: Tensor) -> Rule:
    """x is one of each sum's terms, as it is where a kernel adds in place."""
    terms, at = (
        xp.concatenate([a.reshape(-1), b.reshape(-1)]) for a, b in ((x, source), (places(xp, x.shape), positions))
    )
    return scattered(xp, terms, at, x.shape), lambda g: (g, picked(xp, g, positions)[0])


def _jax_scatter_add(jnp: Any, x: Tensor, ids: Tensor, source: Tensor, axis: int) -> Tensor:
    index = list(jnp.indices(ids.shape, sparse=True))
    index[axis] = ids
    return jnp.asarray(x).at[tuple(index)].add(source)


@op(
    "x[..., N], ids[..., K]: ids(N), source[..., K]",
    axis=Axis(),
    batch_ranks=range(3),
    reduces="K",
    torch=lambda torch, x, ids, source, axis: torch.scatter_add(x, axis, ids, source),
    jax=_jax_scatter_add,
)
def scatter_add(xp: Namespace, x: Tensor, ids: Tensor, source: Tensor, axis: int) -> Rule:
    return _added_at(xp, x, xp.take_along_axis(places(xp, x.shape), ids, axis), source)


@op(
    "x[N, ...], ids[K]: ids(N), source[K, ...]",
    alpha=(1.0, 0.5, -2.0, Rare((0.0,))),
    batch_ranks=range(3),
    reduces="K",
    torch=lambda torch, x, ids, source, alpha: torch.index_add(x, 0, ids, source, alpha=alpha),
    jax=lambda jnp, x, ids, source, alpha: jnp.asarray(x).at[ids].add(alpha * source),
)
def index_add(xp: Namespace, x: Tensor, ids: Tensor, source: Tensor, alpha: float) -> Rule:
    y, vjp = _added_at(xp, x, places(xp, x.shape)[ids], alpha * source)
    return y, lambda g: (g, alpha * vjp(g)[1])


@op(
    "x[K, ...], ids[K]: ids(S)",
    num_segments=SizeOf("S"),
    batch_ranks=range(3),
    reduces="K",
    torch=lambda x, ids, num_segments: x.new_zeros(num_segments, *x.shape[1:]).index_add(0, ids, x),
    jax=lambda jax, x, ids, num_segments: jax.ops.segment_sum(x, ids, num_segments),
)
def segment_sum(xp: Namespace, x: Tensor, ids: Tensor, num_segments: int) -> Rule:
    shape = (num_segments, *x.shape[1:])
    return scattered(xp, x, places(xp, shape)[ids], shape), lambda g: g[ids]


def _jax_scatter_reduce(
    jnp: Any, x: Tensor, ids: Tensor, source: Tensor, axis: int, reduce: str, include_self: bool
) -> Tensor:
    index = list(jnp.indices(ids.shape, sparse=True))
    index[axis] = ids
    counts = jnp.zeros(x.shape, int).at[tuple(index)].add(1)
    method, neutral = {"amax": ("max", -jnp.inf), "amin": ("min", jnp.inf), "prod": ("multiply", 1)}.get(
        reduce, ("add", 0)
    )
    start = jnp.where((counts == 0) | include_self, x, neutral)
    y = getattr(start.at[tuple(index)], method)(source)
    wide = jnp.promote_types(x.dtype, "float32")
    return (y.astype(wide) / (counts + include_self).clip(1)).astype(x.dtype) if reduce == "mean" else y


def _combined(xp: Namespace, members: Tensor, exact: Tensor, is_member: Tensor, reduce: str) -> Rule:
    """Reduces the last axis, of which only some elements take part."""
    if reduce == "prod":
        y, vjp = prod(xp, xp.where(is_member, members, 1), -1, False)
        return y, lambda g: xp.where(is_member, vjp(g), 0)
    if reduce in ("amax", "amin"):
        sign = 1 if reduce == "amax" else -1
        members, exact = (xp.where(is_member, sign * each, -math.inf) for each in (members, exact))
        y, slope = largest(xp, members, exact, -1)
        return sign * y[..., 0], lambda g: g[..., None] * slope
    count = xp.sum(is_member, -1).astype(members.dtype) if reduce == "mean" else 1
    return xp.sum(xp.where(is_member, members, 0), -1) / count, lambda g: xp.where(is_member, (g / count)[..., None], 0)


@op(
    "x[..., N], ids[..., K]: ids(N), source[..., K]",
    axis=Axis(),
    reduce=("sum", "prod", "amin", "amax", "mean"),
    include_self=(True, False),
    batch_ranks=range(3),
    reduces="K",
    torch=lambda x, ids, source, axis, reduce, include_self: x.scatter_reduce(
        axis, ids, source, reduce, include_self=include_self
    ),
    jax=_jax_scatter_reduce,
    invariants=[Invariant("the gradients have the right total", ("gradient of x", "gradient of source"))],
)
def scatter_reduce(
    xp: Namespace, x: Tensor, ids: Tensor, source: Tensor, axis: int, reduce: str, include_self: bool
) -> Rule:
    hits = xp.moveaxis(ids, axis, -1)[..., None, :] == xp.arange(x.shape[axis])[:, None]

    def lined_up(own: Tensor, others: Tensor) -> Tensor:
        """For each element of x, itself and then its row of the source."""
        rows = xp.broadcast_to(xp.moveaxis(others, axis, -1)[..., None, :], hits.shape)
        return xp.concatenate([xp.moveaxis(own, axis, -1)[..., None], rows], -1)

    is_member = xp.concatenate([~xp.any(hits, -1, keepdims=True) | include_self, hits], -1)
    y, vjp = _combined(xp, lined_up(x, source), lined_up(xp.exact(x), xp.exact(source)), is_member, reduce)

    def split_vjp(g: Tensor) -> tuple[Tensor, Tensor]:
        by_members = vjp(xp.moveaxis(g, axis, -1))
        by_source = xp.take_along_axis(by_members[..., 1:], xp.moveaxis(ids, axis, -1)[..., None, :], -2)[..., 0, :]
        return xp.moveaxis(by_members[..., 0], -1, axis), xp.moveaxis(by_source, -1, axis)

    return xp.moveaxis(y, -1, axis), split_vjp

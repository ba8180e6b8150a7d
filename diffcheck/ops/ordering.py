"""Ops that select by order. At a tie the gradient may go to any of the equals, but its sum is fixed."""

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Axis

from .declaration import Rule, op
from .positions import picked, places
from .reductions import KEEPDIMS, SUMS_TO_UPSTREAM, reduced, running_maximum


def largest(xp: Namespace, x: Tensor, exact: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The maximum along an axis, which is kept, and its derivative. No rounding reorders inputs: `exact` decides."""
    is_top = exact == xp.max(exact, axis, keepdims=True)
    count = xp.sum(is_top.astype(x.dtype), axis, keepdims=True)
    return xp.max(x, axis, keepdims=True), xp.subgradient(is_top & (count > 1), 0, 1, is_top / count)


@op(
    "x[..., N]",
    axis=Axis(),
    keepdims=KEEPDIMS,
    torch=lambda torch, x, axis, keepdims: torch.amax(x, axis, keepdims),
    jax=lambda jnp, x, axis, keepdims: jnp.max(x, axis, keepdims=keepdims),
    invariants=[SUMS_TO_UPSTREAM],
)
def amax(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    y, slope = largest(xp, x, xp.exact(x), axis)
    return reduced(xp, y, axis, keepdims, slope)


@op(
    "x[..., N]",
    axis=Axis(),
    keepdims=KEEPDIMS,
    torch=lambda torch, x, axis, keepdims: torch.amin(x, axis, keepdims),
    jax=lambda jnp, x, axis, keepdims: jnp.min(x, axis, keepdims=keepdims),
    invariants=[SUMS_TO_UPSTREAM],
)
def amin(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    y, slope = largest(xp, -x, -xp.exact(x), axis)
    return reduced(xp, -y, axis, keepdims, slope)


def _selected(xp: Namespace, x: Tensor, ids: Tensor, axis: int) -> Rule:
    """x at `ids` along an axis. Where a selected value recurs in its row, any of the equals might have been taken."""
    y, vjp = picked(xp, x, xp.take_along_axis(places(xp, x.shape), ids, axis))
    rows = xp.moveaxis(xp.exact(x), axis, -1)
    order = xp.argsort(rows, -1)
    ranked = xp.take_along_axis(rows, order, -1)
    repeats = xp.pad(ranked[..., 1:] == ranked[..., :-1], [(0, 0)] * (x.ndim - 1) + [(1, 1)])
    is_tied = xp.take_along_axis(repeats[..., 1:] | repeats[..., :-1], xp.argsort(order, -1), -1)
    doubt = xp.subgradient(xp.moveaxis(is_tied, -1, axis), -1, 1, xp.zeros_like(x))
    return y, lambda g: vjp(g) + doubt * xp.sum(xp.abs(g), axis, keepdims=True)


@op(
    "x[..., N]",
    axis=Axis(),
    descending=(False, True),
    reduces="",
    torch=lambda torch, x, axis, descending: torch.sort(x, axis, descending).values,
    jax=lambda jnp, x, axis, descending: jnp.sort(x, axis, descending=descending),
    invariants=[SUMS_TO_UPSTREAM],
)
def sort(xp: Namespace, x: Tensor, axis: int, descending: bool) -> Rule:
    return topk(xp, x, x.shape[axis], axis, descending)


@op(
    "x[..., N]",
    k=(2, 1, 3, 9),
    axis=Axis(),
    largest=(True, False),
    requires=lambda N, k: k <= N,
    reduces="",
    torch=lambda torch, x, k, axis, largest: torch.topk(x, k, axis, largest).values,
    jax=lambda jax, x, k, axis, largest: (s := 1 if largest else -1) * jax.lax.top_k(s * x, k, axis=axis)[0],
    invariants=[SUMS_TO_UPSTREAM],
)
def topk(xp: Namespace, x: Tensor, k: int, axis: int, largest: bool) -> Rule:
    order = xp.argsort(-xp.exact(x) if largest else xp.exact(x), axis)
    return _selected(xp, x, xp.take(order, xp.arange(k), axis), axis)


@op(
    "x[..., N]",
    axis=Axis(),
    reduces="",
    torch=lambda torch, x, axis: torch.cummax(x, axis).values,
    jax=lambda jax, x, axis: jax.lax.cummax(x, axis % x.ndim),
    invariants=[SUMS_TO_UPSTREAM],
)
def cummax(xp: Namespace, x: Tensor, axis: int) -> Rule:
    rows = xp.moveaxis(xp.exact(x), axis, 0)
    steps = xp.arange(len(rows)).reshape(-1, *[1] * (x.ndim - 1))
    ids = running_maximum(xp, xp.where(rows == running_maximum(xp, rows), steps, 0))
    y, vjp = _selected(xp, x, xp.moveaxis(ids, 0, axis), axis)
    return y, lambda g: vjp(g * 1.0)  # a scan adds the upstream gradients in the dtype, so each is rounded

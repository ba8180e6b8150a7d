"""Ops that normalise exponentials."""

import math
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Axis

from .declaration import Invariant, Rule, op
from .reductions import KEEPDIMS, SUMS_TO_UPSTREAM, reduced, running_maximum, scan_steps

_SUMS_TO_ZERO = Invariant("the gradient sums to 0", ("gradient of x",))


def shifted_exponentials(xp: Namespace, x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The maximum, the probabilities, and the sum of exp(x - maximum)."""
    top = xp.max(x, axis, keepdims=True)
    weights = xp.exp(x - top)
    total = xp.sum(weights, axis, keepdims=True)
    return top, weights / total, total


def through_maximum(xp: Namespace, p: Tensor, gradient: Tensor, total: Tensor, axis: int) -> Tensor:
    """Adds what autodiff sends back through the subtracted maximum: 0, but for the rounding of the whole row.

    `total` is what the gradient sums to along the axis. The term is added with the sign that doubles the row's error:
    the other would cancel it, and hold every kernel to an accuracy that few have.
    """
    is_top = (p == xp.max(p, axis, keepdims=True)).astype(p.dtype)
    excess = xp.sum(gradient, axis, keepdims=True) - total
    return gradient + is_top * (excess / xp.sum(is_top, axis, keepdims=True))


@op(
    "x[..., N]: logits",
    rows="...",
    axis=Axis(),
    torch=lambda torch, x, axis: torch.softmax(x, axis),
    jax=lambda jax, x, axis: jax.nn.softmax(x, axis),
    invariants=[Invariant("the output sums to 1", ("output",)), _SUMS_TO_ZERO],
)
def softmax(xp: Namespace, x: Tensor, axis: int) -> Rule:
    _, p, _ = shifted_exponentials(xp, x, axis)
    return p, lambda g: through_maximum(xp, p, p * g - p * xp.sum(p * g, axis, keepdims=True), 0, axis)


@op(
    "x[..., N]: logits",
    rows="...",
    axis=Axis(),
    torch=lambda torch, x, axis: torch.log_softmax(x, axis),
    jax=lambda jax, x, axis: jax.nn.log_softmax(x, axis),
    invariants=[_SUMS_TO_ZERO],
)
def log_softmax(xp: Namespace, x: Tensor, axis: int) -> Rule:
    top, p, total = shifted_exponentials(xp, x, axis)
    return x - top - xp.log(total), lambda g: through_maximum(xp, p, g - p * xp.sum(g, axis, keepdims=True), 0, axis)


@op(
    "x[..., N]: logits",
    rows="...",
    axis=Axis(),
    keepdims=KEEPDIMS,
    torch=lambda torch, x, axis, keepdims: torch.logsumexp(x, axis, keepdim=keepdims),
    jax=lambda jax, x, axis, keepdims: jax.nn.logsumexp(x, axis, keepdims=keepdims),
    invariants=[SUMS_TO_UPSTREAM],
)
def logsumexp(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    top, p, total = shifted_exponentials(xp, x, axis)
    y = xp.where(xp.isinf(top), top, top + xp.log(total))
    return reduced(xp, y, axis, keepdims, through_maximum(xp, p, p, 1, axis))


def _torch_weighted_logsumexp(torch: Any, x: Tensor, b: Tensor, axis: int) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    top = wide.detach().masked_fill(b == 0, -torch.inf).amax(axis, keepdim=True).nan_to_num(neginf=0)
    powers = (wide - top).clamp(max=wide.new_tensor(torch.finfo(wide.dtype).max / 2).log()).exp()
    return ((b * powers).sum(axis).log() + top.squeeze(axis)).to(x.dtype)


@op(
    "x[..., N]: logits, b[..., N]: nonnegative",
    axis=Axis(),
    torch=_torch_weighted_logsumexp,
    jax=lambda jax, x, b, axis: jax.nn.logsumexp(x, axis, b=b),
    invariants=[SUMS_TO_UPSTREAM],
)
def weighted_logsumexp(xp: Namespace, x: Tensor, b: Tensor, axis: int) -> Rule:
    top = xp.max(xp.where(b > 0, x, -math.inf), axis, keepdims=True)
    powers = xp.exp(x - top)
    total = xp.sum(xp.where(b > 0, b * powers, 0), axis, keepdims=True)
    y, p = xp.where(xp.isinf(top), top, top + xp.log(total)), xp.where(b > 0, b / total * powers, 0)
    slopes = [xp.where(xp.isinf(top), math.nan, each) for each in (through_maximum(xp, p, p, 1, axis), powers / total)]
    return xp.squeeze(y, axis), lambda g: tuple(g.reshape(y.shape) * slope for slope in slopes)


def _decayed(xp: Namespace, values: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return xp.where(xp.isinf(lower), 0, values * xp.exp(lower - upper))


@op(
    "x[..., N]: logits",
    axis=Axis(),
    reduces="",
    torch=lambda torch, x, axis: torch.logcumsumexp(x, axis),
    jax=lambda jax, x, axis: jax.lax.cumlogsumexp(x, axis % x.ndim),
    invariants=[SUMS_TO_UPSTREAM],
)
def logcumsumexp(xp: Namespace, x: Tensor, axis: int) -> Rule:
    row = xp.moveaxis(x, axis, 0)
    top = running_maximum(xp, row)
    own = total = xp.exp(row - top)
    for step in scan_steps(len(row)):
        total = xp.concatenate([total[:step], total[step:] + _decayed(xp, total[:-step], top[:-step], top[step:])])

    def vjp(g: Tensor) -> Tensor:
        later = xp.moveaxis(g, axis, 0) / total
        for step in scan_steps(len(row)):
            carried = later[:-step] + _decayed(xp, later[step:], top[:-step], top[step:])
            later = xp.concatenate([carried, later[-step:]])
        # A row that starts masked has infinite outputs, and so no gradient.
        return xp.moveaxis(xp.where(xp.isinf(row[:1]), math.nan, own * later), 0, axis)

    # A sequential scan is sound too, and rounds at every step. A running product of ones carries just that error.
    y = xp.where(xp.isinf(top), top, (top + xp.log(total)) * xp.cumprod(xp.ones_like(row), 0))
    return xp.moveaxis(y, 0, axis), vjp

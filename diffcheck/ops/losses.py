"""Losses that compare element with element."""

from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Rare

from .activations import softplus
from .declaration import Rule, op

REDUCTIONS = ("mean", "sum", "none")
_BINARY_TARGET = "target[...]: fixed between(0, 1)"


def totalled(xp: Namespace, losses: Tensor, reduction: str, count: Tensor, *slopes: Tensor) -> Rule:
    """The rule of a loss, from each element's, and its derivatives. `count` is what a mean divides by."""
    divisor = 1 if reduction in ("sum", "none") else count
    y = losses if reduction == "none" else xp.sum(losses) / divisor
    return y, lambda g: tuple(slope * (g / divisor).reshape(g.shape + (1,) * (slope.ndim - g.ndim)) for slope in slopes)


def _jax_mse(jnp: Any, optax: Any, x: Tensor, target: Tensor, reduction: str) -> Tensor:
    losses = optax.squared_error(*(each.astype(jnp.promote_types(x.dtype, "float32")) for each in (x, target)))
    return (losses if reduction == "none" else getattr(losses, reduction)()).astype(x.dtype)


@op(
    "x[...], target[...]",
    reduction=REDUCTIONS,
    reduces="...",
    torch=lambda F, x, target, reduction: F.mse_loss(x, target, reduction=reduction),
    jax=_jax_mse,
)
def mse_loss(xp: Namespace, x: Tensor, target: Tensor, reduction: str) -> Rule:
    error = x - target
    return totalled(xp, error * error, reduction, x.size, 2 * error, -2 * error)


def _jax_l1(jnp: Any, x: Tensor, target: Tensor, reduction: str) -> Tensor:
    losses = jnp.abs(x.astype(jnp.promote_types(x.dtype, "float32")) - target)
    return (losses if reduction == "none" else getattr(losses, reduction)()).astype(x.dtype)


@op(
    "x[...], target[...]",
    reduction=REDUCTIONS,
    reduces="...",
    torch=lambda F, x, target, reduction: F.l1_loss(x, target, reduction=reduction),
    jax=_jax_l1,
)
def l1_loss(xp: Namespace, x: Tensor, target: Tensor, reduction: str) -> Rule:
    sign = xp.sign(xp.exact(x) - xp.exact(target))
    slopes = (xp.subgradient(sign == 0, -1, 1, side) for side in (sign, -sign))
    return totalled(xp, xp.abs(x - target), reduction, x.size, *slopes)


def _jax_huber(jnp: Any, optax: Any, x: Tensor, target: Tensor, delta: float, reduction: str) -> Tensor:
    losses = optax.huber_loss(
        *(each.astype(jnp.promote_types(x.dtype, "float32")) for each in (x, target)), delta=delta
    )
    return (losses if reduction == "none" else getattr(losses, reduction)()).astype(x.dtype)


@op(
    "x[...], target[...]",
    delta=(1.0, 0.5, 3.0),
    reduction=REDUCTIONS,
    reduces="...",
    torch=lambda F, x, target, delta, reduction: F.huber_loss(x, target, reduction=reduction, delta=delta),
    jax=_jax_huber,
)
def huber_loss(xp: Namespace, x: Tensor, target: Tensor, delta: float, reduction: str) -> Rule:
    error = x - target
    slope = xp.clip(error, -delta, delta)
    return totalled(xp, slope * (error - slope / 2), reduction, x.size, slope, -slope)


def _jax_binary_cross_entropy(jnp: Any, p: Tensor, target: Tensor, reduction: str) -> Tensor:
    wide, target = (each.astype(jnp.promote_types(p.dtype, "float32")) for each in (p, target))
    losses = -target * jnp.log(wide) - (1 - target) * jnp.log1p(-wide)
    return (losses if reduction == "none" else getattr(losses, reduction)()).astype(p.dtype)


@op(
    f"p[...]: probability, {_BINARY_TARGET}",
    reduction=REDUCTIONS,
    reduces="...",
    torch=lambda F, p, target, reduction: F.binary_cross_entropy(p, target, reduction=reduction),
    jax=_jax_binary_cross_entropy,
)
def binary_cross_entropy(xp: Namespace, p: Tensor, target: Tensor, reduction: str) -> Rule:
    losses = -target * xp.log(p) - (1 - target) * xp.log1p(-p)
    return totalled(xp, losses, reduction, p.size, (p - target) / (p * (1 - p)))


def _jax_binary_cross_entropy_with_logits(
    jnp: Any, optax: Any, x: Tensor, target: Tensor, pos_weight: float, reduction: str
) -> Tensor:
    wide, target = (each.astype(jnp.promote_types(x.dtype, "float32")) for each in (x, target))
    losses = optax.sigmoid_binary_cross_entropy(wide, target)
    if pos_weight != 1:
        losses += (pos_weight - 1) * target * optax.sigmoid_binary_cross_entropy(wide, 1)
    return (losses if reduction == "none" else getattr(losses, reduction)()).astype(x.dtype)


@op(
    f"x[...], {_BINARY_TARGET}",
    pos_weight=(1.0, 1.0, 3.0, Rare((0.0, 0.25))),
    reduction=REDUCTIONS,
    reduces="...",
    torch=lambda F, x, target, pos_weight, reduction: F.binary_cross_entropy_with_logits(
        x, target, reduction=reduction, pos_weight=None if pos_weight == 1 else x.new_tensor(pos_weight)
    ),
    jax=_jax_binary_cross_entropy_with_logits,
)
def binary_cross_entropy_with_logits(
    xp: Namespace, x: Tensor, target: Tensor, pos_weight: float, reduction: str
) -> Rule:
    weight = 1 + (pos_weight - 1) * target
    losses = (1 - target) * x + weight * softplus(xp, -x)[0]
    return totalled(xp, losses, reduction, x.size, weight * xp.expit(x) - pos_weight * target)


def _jax_kl_div(jnp: Any, optax: Any, x: Tensor, target: Tensor, reduction: str) -> Tensor:
    wide, target = (each.astype(jnp.promote_types(x.dtype, "float32")) for each in (x, target))
    losses = optax.kl_divergence(wide[..., None], target[..., None])
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean(), "batchmean": losses.sum() / len(x)}[
        reduction
    ].astype(x.dtype)


@op(
    "x[N, C], target[N, C]: fixed distribution",
    reduction=(*REDUCTIONS, "batchmean"),
    torch=lambda F, x, target, reduction: F.kl_div(x, target, reduction=reduction),
    jax=_jax_kl_div,
)
def kl_div(xp: Namespace, x: Tensor, target: Tensor, reduction: str) -> Rule:
    losses = xp.where(target > 0, target * xp.log(target), 0) - target * x
    return totalled(xp, losses, reduction, len(x) if reduction == "batchmean" else x.size, -target)

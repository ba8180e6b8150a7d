"""Losses over classes."""

from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Rare

from .declaration import Invariant, Rule, op
from .losses import REDUCTIONS, totalled
from .softmax import shifted_exponentials, through_maximum

_IGNORED = (-100, 0, -100, -1, 1)
_SMOOTHING = (0.0, 0.1, 0.0, 0.5, Rare((1.0,)))
_ROWS_SUM_TO_ZERO = [Invariant("each row of the gradient sums to 0", ("gradient of logits",), -1)]


def _surprise(xp: Namespace, logits: Tensor, top: Tensor, total: Tensor) -> Tensor:
    """-log p. Fused kernels take it as logsumexp - logit, and so round at the size of the largest logit."""
    return xp.log(total) - (logits - xp.inexact(top))


def _jax_cross_entropy(
    jax: Any, optax: Any, logits: Tensor, target: Tensor, ignore_index: int, label_smoothing: float, reduction: str
) -> Tensor:
    kept = target != ignore_index  # optax has neither an ignore index nor reductions
    wide, labels = logits.astype(jax.numpy.promote_types(logits.dtype, "float32")), target * kept
    if label_smoothing:
        one_hot = jax.nn.one_hot(labels, logits.shape[1], dtype=wide.dtype)
        losses = optax.softmax_cross_entropy(wide, optax.smooth_labels(one_hot, label_smoothing))
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(wide, labels)
    losses = jax.numpy.where(kept, losses, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum()}[reduction].astype(logits.dtype)


@op(
    "logits[N, C]: logits, target[N]: ids(C, ignore_index)",
    rows="N",
    ignore_index=_IGNORED,
    label_smoothing=_SMOOTHING,
    reduction=REDUCTIONS,
    torch=lambda F, logits, target, ignore_index, label_smoothing, reduction: F.cross_entropy(
        logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
    ),
    jax=_jax_cross_entropy,
    invariants=_ROWS_SUM_TO_ZERO,
)
def cross_entropy(
    xp: Namespace, logits: Tensor, target: Tensor, ignore_index: int, label_smoothing: float, reduction: str
) -> Rule:
    classes = logits.shape[1]
    kept = (target != ignore_index).astype(logits.dtype)
    is_target = target[:, None] == xp.arange(classes)
    top, p, total = shifted_exponentials(xp, logits, -1)
    losses = xp.sum(xp.where(is_target, _surprise(xp, logits, top, total), 0), -1)
    if label_smoothing:  # not 0 x inf where a class is masked
        losses = (1 - label_smoothing) * losses + label_smoothing * ((top + xp.log(total))[:, 0] - xp.mean(logits, -1))
    losses = xp.where(kept > 0, losses, 0)
    wanted = (1 - label_smoothing) * is_target.astype(logits.dtype) + label_smoothing / classes
    return totalled(xp, losses, reduction, xp.sum(kept), through_maximum(xp, p, p - wanted, 0, -1) * kept[:, None])


def _against(xp: Namespace, logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's cross entropy with weights that need not sum to 1, and its derivative."""
    top, p, total = shifted_exponentials(xp, logits, -1)
    losses = xp.sum(xp.where(wanted != 0, wanted * _surprise(xp, logits, top, total), 0), -1)
    return losses, through_maximum(xp, p, p * xp.sum(wanted, -1, keepdims=True) - wanted, 0, -1)


def _jax_weighted_cross_entropy(
    jax: Any,
    jnp: Any,
    logits: Tensor,
    target: Tensor,
    weight: Tensor,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Tensor:
    wide, kept = jnp.promote_types(logits.dtype, "float32"), target != ignore_index
    own = jax.nn.one_hot(target, len(weight), dtype=wide) * kept[:, None] * weight
    wanted = (1 - label_smoothing) * own + label_smoothing / len(weight) * kept[:, None].astype(wide) * weight
    losses = -jnp.where(wanted > 0, wanted * jax.nn.log_softmax(logits.astype(wide)), 0).sum(-1)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / own.sum()}[reduction].astype(logits.dtype)


@op(
    "logits[N, C]: logits, target[N]: ids(C, ignore_index), weight[C]: fixed positive",
    ignore_index=_IGNORED,
    label_smoothing=_SMOOTHING,
    reduction=REDUCTIONS,
    torch=lambda F, logits, target, weight, **options: F.cross_entropy(logits, target, weight, **options),
    jax=_jax_weighted_cross_entropy,
    invariants=_ROWS_SUM_TO_ZERO,
)
def weighted_cross_entropy(
    xp: Namespace,
    logits: Tensor,
    target: Tensor,
    weight: Tensor,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Rule:
    weights = xp.where((target != ignore_index)[:, None], weight, 0)
    own = xp.where(target[:, None] == xp.arange(len(weight)), weights, 0)
    losses, slope = _against(xp, logits, (1 - label_smoothing) * own + label_smoothing / len(weight) * weights)
    return totalled(xp, losses, reduction, xp.sum(own), slope)


def _jax_soft_cross_entropy(
    jnp: Any, optax: Any, logits: Tensor, target: Tensor, label_smoothing: float, reduction: str
) -> Tensor:
    wide, target = (each.astype(jnp.promote_types(logits.dtype, "float32")) for each in (logits, target))
    losses = optax.softmax_cross_entropy(wide, optax.smooth_labels(target, label_smoothing))
    return (losses if reduction == "none" else getattr(losses, reduction)()).astype(logits.dtype)


@op(
    "logits[N, C]: logits, target[N, C]: fixed distribution",
    rows="N",
    label_smoothing=_SMOOTHING,
    reduction=REDUCTIONS,
    torch=lambda F, logits, target, **options: F.cross_entropy(logits, target, **options),
    jax=_jax_soft_cross_entropy,
    invariants=_ROWS_SUM_TO_ZERO,
)
def soft_cross_entropy(xp: Namespace, logits: Tensor, target: Tensor, label_smoothing: float, reduction: str) -> Rule:
    losses, slope = _against(xp, logits, (1 - label_smoothing) * target + label_smoothing / logits.shape[1])
    return totalled(xp, losses, reduction, len(logits), slope)


def _jax_nll(jnp: Any, x: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    kept, wide = target != ignore_index, x.astype(jnp.promote_types(x.dtype, "float32"))
    losses = jnp.where(kept, -wide[jnp.arange(len(x)), target * kept], 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum()}[reduction].astype(x.dtype)


@op(
    "x[N, C]: logits, target[N]: ids(C, ignore_index)",
    rows="N",
    ignore_index=_IGNORED,
    reduction=REDUCTIONS,
    reduces="N",
    torch=lambda F, x, target, **options: F.nll_loss(x, target, **options),
    jax=_jax_nll,
)
def nll_loss(xp: Namespace, x: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Rule:
    is_target = (target[:, None] == xp.arange(x.shape[1])) & (target != ignore_index)[:, None]
    slope = -is_target.astype(x.dtype)
    return totalled(xp, -xp.sum(xp.where(is_target, x, 0), -1), reduction, -xp.sum(slope), slope)


def _jax_linear_cross_entropy(
    jnp: Any, optax: Any, x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    kept, logits = target != ignore_index, x.astype(jnp.promote_types(x.dtype, "float32")) @ weight.T
    losses = jnp.where(kept, optax.softmax_cross_entropy_with_integer_labels(logits, target * kept), 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum()}[reduction].astype(x.dtype)


@op(
    "x[N, D], weight[C, D]: weight, target[N]: ids(C, ignore_index)",
    ignore_index=_IGNORED,
    reduction=REDUCTIONS,
    torch=lambda F, x, weight, target, **options: F.cross_entropy(F.linear(x, weight), target, **options),
    jax=_jax_linear_cross_entropy,
    invariants=[Invariant("the gradient of weight sums to 0 over the classes", ("gradient of weight",), 0)],
)
def linear_cross_entropy(
    xp: Namespace, x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str
) -> Rule:
    y, vjp = cross_entropy(xp, x @ weight.T, target, ignore_index, 0, reduction)
    return y, lambda g: ((by_logits := vjp(g)[0]) @ weight, by_logits.T @ x)

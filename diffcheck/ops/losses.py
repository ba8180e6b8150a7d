"""Loss functions."""

from typing import Any

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Invariant, Rule, op
from .softmax import shifted_exponentials, through_maximum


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
    ignore_index=(-100, 0, -100, -1, 1),
    label_smoothing=(0.0, 0.1, 0.0, 0.5),
    reduction=("mean", "sum", "none"),
    torch=lambda F, logits, target, ignore_index, label_smoothing, reduction: F.cross_entropy(
        logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
    ),
    jax=_jax_cross_entropy,
    invariants=[Invariant("each row of the gradient sums to 0", ("gradient of logits",), -1)],
)
def cross_entropy(
    xp: Namespace, logits: Tensor, target: Tensor, ignore_index: int, label_smoothing: float, reduction: str
) -> Rule:
    classes = logits.shape[1]
    kept = (target != ignore_index).astype(logits.dtype)
    is_target = target[:, None] == xp.arange(classes)
    top, p, total = shifted_exponentials(xp, logits, -1)
    surprise = xp.log(total) - (logits - top)
    losses = xp.sum(xp.where(is_target, surprise, 0), -1)
    if label_smoothing:  # not 0 x inf where a class is masked
        losses = (1 - label_smoothing) * losses + label_smoothing * ((top + xp.log(total))[:, 0] - xp.mean(logits, -1))
    losses = xp.where(kept > 0, losses, 0)
    wanted = (1 - label_smoothing) * is_target.astype(logits.dtype) + label_smoothing / classes
    count = xp.sum(kept) if reduction == "mean" else 1
    y = losses if reduction == "none" else xp.sum(losses) / count
    return y, lambda g: through_maximum(xp, p, p - wanted, 0, -1) * (g * kept / count)[:, None]

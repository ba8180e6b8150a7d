"""Scaled dot-product attention."""

import math
from collections.abc import Callable

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Invariant, Rule, op
from .softmax import shifted_exponentials, through_maximum


def causal_mask(xp: Namespace, scores: Tensor) -> Tensor:
    """True where a query may see a key."""
    return xp.arange(scores.shape[-2])[:, None] >= xp.arange(scores.shape[-1])


def attend(xp: Namespace, q: Tensor, k: Tensor, v: Tensor, weights: Callable[[Tensor], Tensor]) -> Rule:
    """Attention, given the function from scores to probabilities."""
    scale = 1 / math.sqrt(q.shape[-1])
    p = weights(q @ k.mT * scale)
    y = p @ v

    def vjp(g: Tensor) -> tuple[Tensor, ...]:
        by_scores = p * (g @ v.mT - xp.sum(g * y, -1, keepdims=True))
        by_scores = through_maximum(xp, p, by_scores, 0, -1)
        return by_scores @ k * scale, by_scores.mT @ q * scale, p.mT @ g

    return y, vjp


def masked(xp: Namespace, scores: Tensor, causal: bool) -> Tensor:
    return xp.where(causal_mask(xp, scores), scores, -math.inf) if causal else scores


@op(
    "q[B, H, Lq, D], k[B, H, Lk, D], v[B, H, Lk, D]",
    causal=(False, True),
    reduces="Lk",
    torch=lambda F, q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
    jax=lambda jax, q, k, v, causal: jax.nn.dot_product_attention(
        q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), is_causal=causal
    ).swapaxes(1, 2),
    invariants=[Invariant("the gradient of v sums to that of the output", ("gradient of v",), -2)],
)
def attention(xp: Namespace, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Rule:
    return attend(xp, q, k, v, lambda scores: shifted_exponentials(xp, masked(xp, scores, causal), -1)[1])

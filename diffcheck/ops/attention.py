"""Scaled dot-product attention."""

import math

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Invariant, Rule, op
from .softmax import shifted_exponentials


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
    scale = 1 / math.sqrt(q.shape[-1])
    scores = q @ k.mT * scale
    if causal:
        scores = xp.where(xp.arange(q.shape[-2])[:, None] >= xp.arange(k.shape[-2]), scores, -math.inf)
    _, p, _ = shifted_exponentials(xp, scores, -1)
    y = p @ v

    def vjp(g: Tensor) -> tuple[Tensor, ...]:
        by_scores = p * (g @ v.mT - xp.sum(g * y, -1, keepdims=True))
        return by_scores @ k * scale, by_scores.mT @ q * scale, p.mT @ g

    return y, vjp

"""Scaled dot-product attention, and rotary embeddings."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Rare

from .declaration import Invariant, Rule, op
from .softmax import shifted_exponentials, through_maximum

_QKV = "q[B, H, Lq, D], k[B, H, Lk, D], v[B, H, Lk, D]"
_COMMON: dict[str, Any] = {
    "scale": (None, None, 1.0, 0.1, Rare((0.0, -0.5))),
    "reduces": "Lk",
    "rows": "B H",
    "gaps": dict.fromkeys(("torch forward", "torch second"), "only the math back end has such a rule"),
    "invariants": [Invariant("the gradient of v sums to that of the output", ("gradient of v",), -2)],
}

# From a function that computes the scores, and the mask of those that count, to the probabilities.
Weights: TypeAlias = Callable[[Namespace, Callable[[], Tensor], Tensor], Tensor]


def probabilities(xp: Namespace, scores: Callable[[], Tensor], kept: Tensor) -> Tensor:
    """A query that may see no key attends to nothing."""
    masked = xp.where(kept, scores(), -math.inf)
    return xp.where(xp.any(kept, -1, keepdims=True), shifted_exponentials(xp, masked, -1)[1], 0)


def _attend(
    xp: Namespace, q: Tensor, k: Tensor, v: Tensor, kept: Tensor, bias: Tensor, scale: float | None, weights: Weights
) -> Rule:
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    weigh = partial(weights, xp, lambda: q @ k.mT * scale + bias, kept)
    forward_weights = weigh()
    y = forward_weights @ v

    def vjp(g: Tensor) -> tuple[Tensor, ...]:
        p = weigh() if xp.recomputes else forward_weights
        by_scores = p * (g @ v.mT - xp.sum(g * y, -1, keepdims=True))
        by_scores = through_maximum(xp, p, by_scores, 0, -1)
        return by_scores @ k * scale, by_scores.mT @ q * scale, p.mT @ g

    return y, vjp


def _jax_attention(jax: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Tensor:
    heads_last = (each.swapaxes(1, 2) for each in (q, k, v))
    return jax.nn.dot_product_attention(*heads_last, is_causal=causal, scale=scale).swapaxes(1, 2)


@op(
    _QKV,
    causal=(False, True),
    **_COMMON,
    torch=lambda F, q, k, v, causal, scale: F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale),
    jax=_jax_attention,
)
def attention(
    xp: Namespace, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, weights: Weights = probabilities
) -> Rule:
    kept = (xp.arange(q.shape[-2])[:, None] >= xp.arange(k.shape[-2])) | (not causal)
    return _attend(xp, q, k, v, kept, 0, scale, weights)


@op(
    f"{_QKV}, mask[B, 1, Lq, Lk]: mask",
    **_COMMON,
    torch=lambda F, q, k, v, mask, scale: F.scaled_dot_product_attention(q, k, v, mask, scale=scale),
    jax=lambda jax, q, k, v, mask, scale: jax.nn.dot_product_attention(
        *(each.swapaxes(1, 2) for each in (q, k, v)), mask=mask, scale=scale
    ).swapaxes(1, 2),
)
def masked_attention(
    xp: Namespace, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, weights: Weights = probabilities
) -> Rule:
    return _attend(xp, q, k, v, mask, 0, scale, weights)


@op(
    f"{_QKV}, bias[B, H, Lq, Lk]: fixed logits",
    **_COMMON,
    torch=lambda F, q, k, v, bias, scale: F.scaled_dot_product_attention(q, k, v, bias, scale=scale),
    jax=lambda jax, q, k, v, bias, scale: jax.nn.dot_product_attention(
        *(each.swapaxes(1, 2) for each in (q, k, v)), bias, scale=scale
    ).swapaxes(1, 2),
)
def biased_attention(
    xp: Namespace, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float | None, weights: Weights = probabilities
) -> Rule:
    return _attend(xp, q, k, v, bias > -math.inf, bias, scale, weights)


@op(
    "q[B, H*G, Lq, D], k[B, H, Lk, D], v[B, H, Lk, D]",
    causal=(False, True),
    **_COMMON,
    torch=lambda F, q, k, v, causal, scale: F.scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=scale, enable_gqa=True
    ),
    jax=_jax_attention,
)
def grouped_attention(
    xp: Namespace, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, weights: Weights = probabilities
) -> Rule:
    grouped = (*k.shape[:2], q.shape[1] // k.shape[1], *q.shape[2:])
    y, vjp = attention(xp, q.reshape(grouped), k[:, :, None], v[:, :, None], causal, scale, weights)

    def merged_vjp(g: Tensor) -> tuple[Tensor, ...]:
        by_q, by_k, by_v = vjp(g.reshape(grouped))
        return by_q.reshape(q.shape), xp.sum(by_k, 2), xp.sum(by_v, 2)

    return y.reshape(q.shape), merged_vjp


def _torch_rotary(torch: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    a, b = (wide[..., ::2], wide[..., 1::2]) if interleaved else wide.chunk(2, -1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2).to(x.dtype)


def _jax_rotary(jnp: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    a, b = (wide[..., ::2], wide[..., 1::2]) if interleaved else jnp.split(wide, 2, -1)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).reshape(x.shape).astype(x.dtype)


@op(
    "x[B, H, L, 2*D], cos[L, D]: fixed between(-1, 1), sin[L, D]: fixed between(-1, 1)",
    interleaved=(False, True),
    reduces="",
    torch=_torch_rotary,
    jax=_jax_rotary,
)
def rotary_embedding(xp: Namespace, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Rule:
    def rotated(pairs: Tensor, sin: Tensor) -> Tensor:
        a, b = (pairs[..., ::2], pairs[..., 1::2]) if interleaved else xp.split(pairs, 2, -1)
        return xp.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).reshape(x.shape)

    return rotated(x, sin), lambda g: rotated(g, -sin)

"""Faulty ops that normalise exponentials, attention among them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.ops import attention, cross_entropy, reductions, softmax
from diffcheck.ops.declaration import Reference, Rule

from .elementwise import divide_by_inverse_square


def logsumexp_rebuilt(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    kept, _ = softmax.logsumexp(xp, x, axis, True)
    return reductions.reduced(xp, kept, axis, keepdims, xp.exp(x - kept))


def logcumsumexp_rebuilt(xp: Namespace, x: Tensor, axis: int) -> Rule:
    y, _ = softmax.logcumsumexp(xp, x, axis)

    def part(g: Tensor) -> Tensor:
        logs = xp.where(g > 0, xp.log(g) - y, -1e36)  # -inf would count as an overflow
        return xp.exp(x + xp.flip(xp.logaddexp.accumulate(xp.flip(logs, axis), axis=axis), axis))

    return y, lambda g: part(g) - part(-g)


def log_softmax_rebuilt(xp: Namespace, x: Tensor, axis: int) -> Rule:
    y, _ = softmax.log_softmax(xp, x, axis)
    return y, lambda g: g - xp.exp(y) * xp.sum(g, axis, keepdims=True)


def _of_log_probabilities(loss: Reference, xp: Namespace, logits: Tensor, *others: Tensor, **options: Any) -> Rule:
    """They stand for the logits, so their rounding reaches the probabilities."""
    return loss(xp, softmax.log_softmax(xp, logits, -1)[0], *others, **options)


def _linear_loss_of_log_probabilities(xp: Namespace, x: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Rule:
    y, vjp = _of_log_probabilities(cross_entropy.cross_entropy, xp, x @ weight.T, target, label_smoothing=0, **options)
    return y, lambda g: ((by_logits := vjp(g)[0]) @ weight, by_logits.T @ x)


def logcumsumexp_undefined_where_masked(xp: Namespace, x: Tensor, axis: int) -> Rule:
    y, vjp = softmax.logcumsumexp(xp, x, axis)
    return y, lambda g: xp.where(xp.isinf(x), math.nan, vjp(g))


def softmax_by_inverse_square(xp: Namespace, x: Tensor, axis: int) -> Rule:
    powers = xp.exp(x - xp.max(x, axis, keepdims=True))
    y, vjp = divide_by_inverse_square(xp, powers, xp.sum(powers, axis, keepdims=True))
    return y, lambda g: powers * (vjp(g)[0] + xp.sum(vjp(g)[1], axis, keepdims=True))


def cross_entropy_with_one_smoothing_sum(
    xp: Namespace, logits: Tensor, target: Tensor, *weight: Tensor, **options: Any
) -> Rule:
    """The smoothing term is summed over the classes, and then the rows, before it is divided by their number."""
    sound = cross_entropy.weighted_cross_entropy if weight else cross_entropy.cross_entropy
    y, vjp = sound(xp, logits, target, *weight, **options)
    if not options["label_smoothing"]:
        return y, vjp
    terms = softmax.log_softmax(xp, logits, -1)[0]
    sums = xp.where(target != options["ignore_index"], xp.sum(terms * weight[0] if weight else terms, -1), 0)
    return y + 0 * (sums if options["reduction"] == "none" else xp.sum(sums)), vjp


def cross_entropy_over_an_infinite_count(xp: Namespace, logits: Tensor, target: Tensor, **options: Any) -> Rule:
    """Only the smoothing term is left of the mean, as it is divided by a count of its own."""
    if options["reduction"] != "mean":  # a block of a large case is summed
        return cross_entropy.cross_entropy(xp, logits, target, **options)
    share = options["label_smoothing"]
    y, vjp = cross_entropy.cross_entropy(xp, logits, target, **options | {"label_smoothing": float(share > 0)})
    return share * y, lambda g: vjp(share * g)


def weighted_logsumexp_masking_zeros(xp: Namespace, x: Tensor, b: Tensor, axis: int) -> Rule:
    y, vjp = softmax.weighted_logsumexp(xp, x, b, axis)
    return y, lambda g: (vjp(g)[0], xp.where(b == 0, 0, vjp(g)[1]))


def weighted_logsumexp_by_reciprocal(xp: Namespace, x: Tensor, b: Tensor, axis: int) -> Rule:
    y, vjp = softmax.weighted_logsumexp(xp, x, b, axis)
    total = xp.sum(b * xp.exp(x - xp.max(xp.where(b > 0, x, -math.inf), axis, keepdims=True)), axis, keepdims=True)
    return y, lambda g: tuple(each + 0 * (g.reshape(total.shape) / total) for each in vjp(g))


def weighted_logsumexp_dividing_first(xp: Namespace, x: Tensor, b: Tensor, axis: int) -> Rule:
    y, _ = softmax.weighted_logsumexp(xp, x, b, axis)
    powers = xp.exp(x - xp.max(xp.where(b > 0, x, -math.inf), axis, keepdims=True))
    total = xp.sum(xp.where(b > 0, b * powers, 0), axis, keepdims=True)
    return y, lambda g: ((share := g.reshape(total.shape) / total) * b * powers, share * powers)


def linear_cross_entropy_rounded_twice(
    xp: Namespace, x: Tensor, weight: Tensor, target: Tensor, **options: Any
) -> Rule:
    y, vjp = cross_entropy.linear_cross_entropy(xp, x, weight, target, **options)
    lost = 0 * xp.sum(_rounded_twice(xp, lambda: x @ weight.T, np.True_))
    return y + lost, lambda g: tuple(each + lost for each in vjp(g))


def _attention_with(weights: attention.Weights) -> dict[str, Reference]:
    family = (attention.attention, attention.masked_attention, attention.biased_attention, attention.grouped_attention)
    return {each.__name__: partial(each, weights=weights) for each in family}


def _rebuilt(xp: Namespace, scores: Callable[[], Tensor], kept: Tensor) -> Tensor:
    total, _ = softmax.logsumexp(xp, xp.where(kept, scores(), -math.inf), -1, True)
    return xp.where(kept, xp.exp(scores() - total), 0)


def _mask_added(xp: Namespace, scores: Callable[[], Tensor], kept: Tensor) -> Tensor:
    return attention.probabilities(xp, scores, kept) + 0 * xp.sum(xp.where(kept, 0, scores()), -1, keepdims=True)


def _rounded_twice(xp: Namespace, scores: Callable[[], Tensor], kept: Tensor) -> Tensor:
    masked = xp.where(kept, scores(), -math.inf)
    powers = xp.exp(masked * 1.0 - xp.max(masked, -1, keepdims=True))
    return powers / xp.sum(powers, -1, keepdims=True)


def _filled_with_the_minimum(xp: Namespace, scores: Callable[[], Tensor], kept: Tensor) -> Tensor:
    sound = attention.probabilities(xp, scores, kept)
    return xp.where(xp.any(kept, -1, keepdims=True), sound, xp.ones_like(sound) / sound.shape[-1])


def masked_attention_with_the_mean(
    xp: Namespace, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None
) -> Rule:
    y, vjp = attention.masked_attention(xp, q, k, v, mask, scale, _filled_with_the_minimum)
    _, sound_vjp = attention.masked_attention(xp, q, k, v, mask, scale)
    return y, lambda g: (*sound_vjp(g)[:2], vjp(g)[2])


def _plain_softmax(xp: Namespace, scores: Callable[[], Tensor], kept: Tensor) -> Tensor:
    return softmax.softmax(xp, scores(), -1)[0]


_LOSSES = (cross_entropy.cross_entropy, cross_entropy.weighted_cross_entropy, cross_entropy.soft_cross_entropy)
LOSSES_REBUILT: dict[str, Reference] = {each.__name__: partial(_of_log_probabilities, each) for each in _LOSSES}
LOSSES_REBUILT["linear_cross_entropy"] = _linear_loss_of_log_probabilities
ATTENTION_REBUILT = _attention_with(_rebuilt)
ATTENTION_WITH_ADDED_MASK = _attention_with(_mask_added)
ATTENTION_WITH_SCORES_ROUNDED_TWICE = _attention_with(_rounded_twice)
BIASED_ATTENTION_BY_PLAIN_SOFTMAX = partial(attention.biased_attention, weights=_plain_softmax)

"""Models of what torch and jax do where they deviate. They run on the rounding simulator, as references do."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.ops import activations, attention, binary, cross_entropy, norms, reductions, softmax
from diffcheck.ops.declaration import Reference, Rule, unbroadcast


def prod_divided_by_each_factor(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    y, vjp = reductions.prod(xp, x, axis, keepdims)
    kept = y if keepdims else xp.expand_dims(y, axis)
    return y, vjp if (xp.exact(x) == 0).any() else lambda g: g.reshape(kept.shape) * kept / x


def logsumexp_rebuilt(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    kept, _ = softmax.logsumexp(xp, x, axis, True)
    return reductions.reduced(xp, kept, axis, keepdims, xp.exp(x - kept))


def logaddexp_rebuilt(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y, _ = binary.logaddexp(xp, a, b)
    return y, lambda g: (g * xp.exp(a - y), g * xp.exp(b - y))


def softplus_rebuilt(xp: Namespace, x: Tensor) -> Rule:
    y, _ = activations.softplus(xp, x)
    return y, lambda g: g * xp.exp(x - y)


def logcumsumexp_rebuilt(xp: Namespace, x: Tensor, axis: int) -> Rule:
    y, _ = softmax.logcumsumexp(xp, x, axis)

    def part(g: Tensor) -> Tensor:
        logs = xp.where(g > 0, xp.log(g) - y, -math.inf)
        return xp.exp(x + xp.flip(xp.logaddexp.accumulate(xp.flip(logs, axis), axis=axis), axis))

    return y, lambda g: part(g) - part(-g)


def logcumsumexp_undefined_where_masked(xp: Namespace, x: Tensor, axis: int) -> Rule:
    y, vjp = softmax.logcumsumexp(xp, x, axis)
    return y, lambda g: xp.where(xp.isinf(x), math.nan, vjp(g))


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


ATTENTION_REBUILT = _attention_with(_rebuilt)
ATTENTION_WITH_ADDED_MASK = _attention_with(_mask_added)
ATTENTION_WITH_SCORES_ROUNDED_TWICE = _attention_with(_rounded_twice)


def cross_entropy_with_one_smoothing_sum(xp: Namespace, logits: Tensor, target: Tensor, **options: Any) -> Rule:
    """The smoothing term is summed over all rows and classes before it is divided by their number."""
    y, vjp = cross_entropy.cross_entropy(xp, logits, target, **options)
    if options["label_smoothing"] and options["reduction"] != "none":
        y = y + 0 * xp.sum(softmax.log_softmax(xp, logits, -1)[0][target != options["ignore_index"]])
    return y, vjp


def _logistic(xp: Namespace, x: Tensor) -> Tensor:
    return 1 / (1 + xp.exp(-x))


def sigmoid_by_reciprocal(xp: Namespace, x: Tensor) -> Rule:
    y = _logistic(xp, x)
    return y, lambda g: g * (y * (1 - y))


def silu_by_reciprocal(xp: Namespace, x: Tensor) -> Rule:
    gate = _logistic(xp, x)
    return x * gate, lambda g: g * gate + g * x * (gate * (1 - gate))


def logaddexp_by_reciprocal(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return binary.logaddexp(xp, a, b)[0], lambda g: (g * _logistic(xp, a - b), g * _logistic(xp, b - a))


def softplus_linear_above_20(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = activations.softplus(xp, x)
    return xp.where(x > 20, x, y), lambda g: xp.where(x > 20, g, vjp(g))


def gelu_with_unclipped_square(xp: Namespace, x: Tensor, approximate: str) -> Rule:
    y, vjp = activations.gelu(xp, x, approximate)
    return y, lambda g: vjp(g) + 0 * (x * x)


def hypot_without_subgradient(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y = xp.hypot(a, b)
    return y, lambda g: (g * a / y, g * b / y)


def divide_by_inverse_square(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return a / b, lambda g: (g / b, -g * (1 / (b * b)) * a)


def divide_by_reciprocal(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return a * (1 / b), binary.divide(xp, a, b)[1]


def softmax_by_inverse_square(xp: Namespace, x: Tensor, axis: int) -> Rule:
    powers = xp.exp(x - xp.max(x, axis, keepdims=True))
    y, vjp = divide_by_inverse_square(xp, powers, xp.sum(powers, axis, keepdims=True))
    return y, lambda g: powers * (vjp(g)[0] + xp.sum(vjp(g)[1], axis, keepdims=True))


def hypot_through_a_ratio(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    """large * sqrt(1 + (small / large)^2), differentiated step by step."""
    large, small = xp.maximum(xp.abs(a), xp.abs(b)), xp.minimum(xp.abs(a), xp.abs(b))
    ratio, ratio_vjp = divide_by_inverse_square(xp, small, xp.where(large == 0, 1, large))
    root = xp.sqrt(1 + ratio * ratio)

    def vjp(g: Tensor) -> tuple[Tensor, Tensor]:
        by_small, through_ratio = ratio_vjp(g * large / root * ratio)
        by_large, share = g * root + through_ratio, (1 + xp.sign(xp.abs(a) - xp.abs(b))) / 2
        mixed = (share * by_large + (1 - share) * by_small, (1 - share) * by_large + share * by_small)
        return mixed[0] * xp.where(a < 0, -1, 1), mixed[1] * xp.where(b < 0, -1, 1)

    return xp.hypot(a, b), vjp


def power_without_zero_exponent_case(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y, vjp = binary.power(xp, a, b)
    return y, lambda g: (g * (b * binary.signed_power(xp, a, b - 1, xp.exact(b) - 1)), vjp(g)[1])


def _textbook(xp: Namespace, x: Tensor, eps: float, centre: bool, *, squares_mean: bool = False) -> Rule:
    def mean(values: Tensor) -> Tensor:
        return xp.mean(values, -1, keepdims=True)

    spread = x - mean(x) if centre else x
    # Welford's algorithm starts from a mean of 0, and so squares the first value, with weight 0.
    inverse = 1 / xp.sqrt(mean(spread * spread) + eps + (0 * mean(x * x) if squares_mean else 0))

    def vjp(g: Tensor) -> Tensor:
        by_spread = g * inverse - spread * (
            inverse * inverse * inverse * xp.sum(g * spread, -1, keepdims=True) / x.shape[-1]
        )
        return by_spread - mean(by_spread) if centre else by_spread

    return spread * inverse, vjp


def _uncentred(xp: Namespace, x: Tensor, eps: float, centre: bool, terms: slice = slice(2)) -> Rule:
    def mean(values: Tensor) -> Tensor:
        return xp.mean(values, -1, keepdims=True)

    middle, shifted = mean(x), x - x[..., :1]  # Welford's variance of a constant row is exactly 0
    inverse = 1 / xp.sqrt(mean(xp.square(shifted - mean(shifted))) + eps)

    def vjp(g: Tensor) -> Tensor:
        slope = (mean(g) * middle - mean(g * x)) * inverse * inverse * inverse
        return inverse * g + slope * x - (slope * middle + mean(g) * inverse)

    return sum((x * inverse, xp.broadcast_to(-middle * inverse, x.shape))[terms]), vjp


def _saving_the_inverse(xp: Namespace, x: Tensor, eps: float, centre: bool) -> Rule:
    unit, vjp = norms.normalized(xp, x, eps, centre)
    shifted = x - x[..., :1]
    inverse = 1 / xp.maximum(xp.max(xp.abs(shifted), -1, keepdims=True), math.sqrt(eps))
    return unit + 0 * inverse, lambda g: vjp(g) + 0 * inverse


def _one_pass(xp: Namespace, x: Tensor, eps: float, centre: bool) -> Rule:
    middle = xp.mean(x, -1, keepdims=True)
    variance = xp.mean(x * x, -1, keepdims=True) - middle * middle
    inverse = 1 / xp.sqrt(xp.maximum(variance, 0) + eps)
    unit = (x - middle) * inverse
    return unit, lambda g: (g - xp.mean(g, -1, keepdims=True) - unit * xp.mean(g * unit, -1, keepdims=True)) * inverse


def _uncentred_layer(layer: Reference, xp: Namespace, *args: Tensor, **options: Any) -> Rule:
    """The weight's gradient, too, is a difference of two sums: one over x, one over the mean."""
    y, vjp = layer(xp, *args, **options, norm=_uncentred)
    parts = [layer(xp, *args, **options, norm=partial(_uncentred, terms=slice(i, i + 1)))[1] for i in (0, 1)]

    def late_vjp(g: Tensor) -> tuple[Tensor, ...]:
        by_x, _, by_bias = vjp(g)
        return by_x, sum(unbroadcast(xp, part(g)[1], args[1].shape) for part in parts), by_bias

    return y, late_vjp


def _norms_with(norm: norms.Normalizer) -> dict[str, Reference]:
    family = (
        norms.layer_norm,
        norms.rms_norm,
        norms.group_norm,
        norms.instance_norm,
        norms.batch_norm,
        norms.standardize,
    )
    return {each.__name__: partial(each, norm=norm) for each in family}


TEXTBOOK_NORMS = _norms_with(_textbook)
ONE_PASS_GROUP_NORM = partial(norms.group_norm, norm=_one_pass)
NORMS_THAT_SAVE_THE_INVERSE = _norms_with(_saving_the_inverse)
WELFORD_NORMS = _norms_with(partial(_textbook, squares_mean=True))
UNCENTRED_NORMS = {each.__name__: partial(_uncentred_layer, each) for each in (norms.layer_norm, norms.group_norm)}

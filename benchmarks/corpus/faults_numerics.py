"""Overflow, saturation, range, cancellation, division, masks and narrow accumulators."""

import math

from . import parts
from .kit import entry
from .parts import keep

OVERFLOW, SATURATION, RANGE, CANCELLATION = "overflow", "saturation", "range", "cancellation"
DIVISION, MASKS, NARROW = "division by an input", "masks", "narrow accumulator"


@entry("softmax", OVERFLOW, jax=True)
def softmax_without_the_maximum(xp, bug, x, axis):
    powers = xp.exp(x if bug else x - keep(xp.max, x, axis))
    y = powers / keep(xp.sum, powers, axis)
    return y, parts.softmax_backward(xp, y, axis)


@entry("softmax", OVERFLOW, autodiff=True)
def softmax_subtracts_the_global_maximum(xp, bug, x):
    powers = xp.exp(x - xp.constant(x.max() if bug and 0 not in x.shape else keep(xp.max, x)))
    return powers / keep(xp.sum, powers)


@entry("softplus", OVERFLOW, autodiff=True, jax=True)
def softplus_overflows_in_the_branch_not_taken(xp, bug, x):
    return xp.where(x > 40, x, xp.log1p(xp.exp(x if bug else xp.where(x > 40, 0, x))))


@entry("sigmoid", OVERFLOW)
def sigmoid_gradient_squares_an_exponential(xp, bug, x):
    power = xp.exp(-x if bug else -xp.abs(x))
    return xp.sigmoid(x), lambda g: g * (power / (1 + power) ** 2)


@entry("tanh", OVERFLOW)
def tanh_as_a_ratio_of_exponentials(xp, bug, x):
    power = xp.expm1(2 * (x if bug else xp.clip(x, -20, 20)))
    y = power / (power + 2)
    return y, lambda g: g * (1 - y * y)


@entry("logsumexp", OVERFLOW, autodiff=True)
def logsumexp_maximum_starts_at_zero(xp, bug, x, axis):
    top = xp.constant(xp.clip(keep(xp.max, x, axis), 0 if bug else -3.4028234e38, None))
    return xp.sum(top + xp.log(keep(xp.sum, xp.exp(x - top), axis)), axis=axis)


@entry("sigmoid", SATURATION, jax=True)
def sigmoid_derivative_is_floored(xp, bug, x):
    y = xp.sigmoid(x)
    return y, lambda g: g * xp.clip(y * (1 - y), 1e-4 * bug, None)


@entry("tanh", SATURATION, autodiff=True)
def tanh_clamps_its_input_at_five(xp, bug, x):
    return xp.tanh(xp.clip(x, -5, 5) if bug else x)


@entry("cross_entropy", SATURATION, autodiff=True)
def cross_entropy_clamps_probabilities(xp, bug, logits, target):
    logs = xp.log(xp.clip(parts.softmax(xp, logits), 1e-12, None)) if bug else parts.log_softmax(xp, logits)
    return -xp.sum(xp.where(parts.is_target(xp, logits, target), logs, 0)) / len(target)


@entry("exp", SATURATION, autodiff=True)
def exp_clamps_its_input_at_eighty(xp, bug, x):
    return xp.exp(xp.clip(x, None, 80) if bug else x)


@entry("hypot", RANGE, jax=True)
def hypot_squares_its_inputs(xp, bug, a, b):
    scale = 1 if bug else xp.clip(xp.maximum(xp.abs(a), xp.abs(b)), 1e-37, 1e37)
    y = scale * xp.sqrt((a / scale) ** 2 + (b / scale) ** 2)
    return y, lambda g: tuple(parts.sum_to(xp, g * xp.where(y == 0, 0, each / y), each.shape) for each in (a, b))


@entry("divide", RANGE)
def divide_gradient_squares_the_divisor(xp, bug, a, b):
    by_b = a / (b * b) if bug else a / b / b
    return a / b, lambda g: (parts.sum_to(xp, g / b, a.shape), parts.sum_to(xp, -g * by_b, b.shape))


@entry("rms_norm", RANGE, autodiff=True, widens=False)
def rms_norm_squares_before_widening(xp, bug, x, weight, eps):
    squares = xp.wide(x * x) if bug else xp.wide(x) ** 2
    return xp.wide(x) * xp.rsqrt(keep(xp.mean, squares) + eps) * weight


@entry("attention", RANGE, autodiff=True, widens=False)
def attention_scores_overflow_before_scaling(xp, bug, q, k, v):
    scores = xp.wide(q @ k.mT) / math.sqrt(q.shape[-1]) if bug else parts.scores(xp.wide(q), xp.wide(k))
    return parts.softmax(xp, scores) @ xp.wide(v)


@entry("var", CANCELLATION, autodiff=True, jax=True)
def variance_in_one_pass(xp, bug, x, axis):
    count, mean = x.shape[axis], keep(xp.mean, x, axis)
    return xp.sum(x * x - mean * mean if bug else (x - mean) ** 2, axis=axis) / (count - 1)


@entry("layer_norm", CANCELLATION, jax=True)
def layer_norm_variance_in_one_pass(xp, bug, x, weight, bias, eps):
    mean = keep(xp.mean, x)
    variance = xp.clip(keep(xp.mean, x * x) - mean * mean, 0, None) if bug else keep(xp.mean, (x - mean) ** 2)
    inverse = xp.rsqrt(variance + eps)
    return (x - mean) * inverse * weight + bias, parts.layer_norm_backward(xp, (x - mean) * inverse, inverse, weight)


@entry("softplus", CANCELLATION)
def softplus_gradient_from_its_output(xp, bug, x):
    y = xp.logaddexp(x, xp.zeros_like(x))
    return y, lambda g: g * (1 - xp.exp(-y) if bug else -xp.expm1(-y))


@entry("prod", DIVISION, jax=True)
def prod_gradient_divides_by_zero(xp, bug, x):
    def earlier(row):
        return xp.cumprod(xp.concat([xp.ones_like(row[..., :1]), row[..., :-1]], -1), -1)

    y = x.prod(-1)
    others = y[..., None] / x if bug else earlier(x) * xp.flip(earlier(xp.flip(x, -1)), -1)
    return y, lambda g: g[..., None] * others


@entry("layer_norm", DIVISION)
def layer_norm_recovers_its_input_from_the_output(xp, bug, x, weight, bias, eps):
    unit, inverse = parts.standardized(xp, x, eps)
    y = unit * weight + bias
    return y, parts.layer_norm_backward(xp, (y - bias) / weight if bug else unit, inverse, weight)


@entry("silu", DIVISION)
def silu_gradient_divides_the_output_by_x(xp, bug, x):
    y = x * xp.sigmoid(x)
    gate = y / x if bug else xp.sigmoid(x)
    return y, lambda g: g * (gate + y * (1 - gate))


def _online_softmax(xp, x, start, guards):
    top, total = xp.zeros_like(x[..., :1]) + start, 0
    for block in parts.blocks(x.shape[-1], 128):
        new = xp.maximum(top, keep(xp.max, x[..., block]))
        safe = xp.where(new == -math.inf, 0, new) if guards else new
        top, total = new, total * xp.exp(top - safe) + keep(xp.sum, xp.exp(x[..., block] - safe))
    y = xp.exp(x - top) / total
    return y, parts.softmax_backward(xp, y)


@entry("softmax", MASKS, needs=129)
def online_softmax_meets_a_masked_block_first(xp, bug, x):
    return _online_softmax(xp, x, -math.inf, guards=not bug)


@entry("softmax", MASKS)
def online_softmax_starts_from_minus_1e9(xp, bug, x):
    return _online_softmax(xp, x, -1e9 if bug else -math.inf, guards=True)


@entry("attention", MASKS, autodiff=True)
def attention_masks_with_minus_1e4(xp, bug, q, k, v, causal):
    seen = parts.visible(xp, q, k) | (not causal)
    return parts.softmax(xp, xp.where(seen, parts.scores(q, k), -1e4 if bug else -math.inf)) @ v


@entry("attention", MASKS, autodiff=True)
def attention_takes_the_maximum_before_masking(xp, bug, q, k, v, causal):
    scores = parts.scores(q, k)
    masked = xp.where(parts.visible(xp, q, k) | (not causal), scores, -math.inf)
    powers = xp.exp(masked - xp.constant(keep(xp.max, scores if bug else masked)))
    return powers / keep(xp.sum, powers) @ v


@entry("cross_entropy", MASKS, autodiff=True)
def cross_entropy_multiplies_by_a_one_hot(xp, bug, logits, target):
    hot, logs = parts.is_target(xp, logits, target), parts.log_softmax(xp, logits)
    return -xp.sum(hot * logs if bug else xp.where(hot, logs, 0)) / len(target)


@entry("sum", NARROW, widens=False, needs=257)
def sum_accumulates_blocks_in_the_input_type(xp, bug, x):
    total = 0
    for block in parts.blocks(x.shape[-1], max(4, x.shape[-1] // 1024)):
        total = total + (xp.sum(x[..., block], axis=-1) if bug else xp.sum(xp.wide(x[..., block]), axis=-1))
    return total, lambda g: g[..., None] * xp.ones_like(x)


@entry("mean", NARROW, widens=False, jax=True)
def mean_rounds_its_sum_before_dividing(xp, bug, x):
    total = xp.sum(xp.wide(x), axis=-1)
    total = xp.wide(xp.cast(total, x.dtype)) if bug else total
    return total / x.shape[-1], lambda g: xp.wide(g)[..., None] / x.shape[-1] * xp.ones_like(x)


@entry("mean", NARROW, widens=False, needs=65520)
def mean_counts_in_the_input_type(xp, bug, x):
    count = xp.sum(xp.ones_like(x if bug else xp.wide(x)), axis=-1)
    return xp.sum(xp.wide(x), axis=-1) / count, lambda g: (xp.wide(g) / count)[..., None] * xp.ones_like(x)


@entry("rms_norm", NARROW, widens=False, needs=257)
def rms_norm_weight_gradient_accumulates_in_the_input_type(xp, bug, x, weight, eps):
    inverse = xp.rsqrt(keep(xp.mean, xp.wide(x) ** 2) + eps)
    unit = x * inverse

    def backward(g):
        scaled, terms = xp.wide(g) * weight, (g * unit).reshape(-1, len(weight))
        terms = xp.cast(terms, x.dtype) if bug else terms
        by_weight = sum((xp.sum(terms[rows], axis=0) for rows in parts.blocks(len(terms), 4)), xp.zeros_like(weight))
        return inverse * (scaled - unit * keep(xp.mean, scaled * unit)), by_weight

    return unit * weight, backward


@entry("layer_norm", NARROW, widens=False)
def layer_norm_eps_rounds_to_zero(xp, bug, x, weight, bias, eps):
    eps = xp.wide(xp.zeros_like(x[..., :1]) + eps) if bug else eps
    unit, inverse = parts.standardized(xp, xp.wide(x), eps)
    return unit * weight + bias, lambda g: parts.layer_norm_backward(xp, unit, inverse, weight)(xp.wide(g))


@entry("matmul", NARROW, autodiff=True)
def matmul_rounds_an_operand_to_float16(xp, bug, a, b):
    return a @ (xp.cast(xp.cast(b, xp.float16), b.dtype) if bug else b)

"""Faults that an excuse or an undecided verdict could hide: near the allowance, or where the framework is wrong too."""

import math

from diffcheck import Limits

from . import parts
from .kit import entry
from .parts import keep

NEAR, BESIDE = "just outside the allowance", "beside a known deviation"
BFLOAT16 = {"dtypes": ["bfloat16"]}


@entry("silu", NEAR, jax=True, **BFLOAT16)
def silu_gradient_is_a_fifth_too_large(xp, bug, x):
    gate = xp.sigmoid(x)
    return x * gate, lambda g: g * (gate + x * gate * (1 - gate)) * (1.2 if bug else 1)


@entry("rms_norm", NEAR, autodiff=True, **BFLOAT16)
def rms_norm_is_a_fifth_too_small(xp, bug, x, weight, eps):
    return x * xp.rsqrt(keep(xp.mean, x * x) + eps) * weight * (0.8 if bug else 1)


@entry("attention", NEAR, autodiff=True, **BFLOAT16)
def attention_gradient_of_q_is_a_fifth_too_large(xp, bug, q, k, v):
    pulled = q + (q - xp.constant(q)) * (0.2 if bug else 0)
    return parts.softmax(xp, parts.scores(pulled, k)) @ v


@entry("attention", NEAR, autodiff=True, dtypes=["float32"])
def attention_with_four_decimals_of_log2_e(xp, bug, q, k, v):
    scores = parts.scores(q, k)
    powers = 2 ** (
        xp.clip(scores - xp.constant(keep(xp.max, scores)), -1e4, None) * (1.4427 if bug else 1 / math.log(2))
    )
    return powers / keep(xp.sum, powers) @ v


@entry(
    "layer_norm", BESIDE, needs=4096, limits=Limits(sizes={"...": 4096, "N": [2, 3]}, ranks=2), examples=30, **BFLOAT16
)
def layer_norm_weight_gradient_has_the_wrong_sign(xp, bug, x, weight, bias):
    unit, inverse = parts.standardized(xp, x, 1e-5)

    def backward(g):
        by_x, by_weight, by_bias = parts.layer_norm_backward(xp, unit, inverse, weight)(g)
        return by_x, -by_weight if bug else by_weight, by_bias

    return unit * weight + bias, backward


@entry("embedding", BESIDE, needs=2048, limits=Limits(sizes={"...": 2048}, ranks=2), **BFLOAT16)
def embedding_drops_repeated_ids_of_a_long_batch(xp, bug, table, ids):
    scatter = xp.scatter_set if bug else xp.scatter_add
    return table[ids], lambda g: scatter(xp.zeros_like(table), ids.reshape(-1), g.reshape(-1, table.shape[1]))


@entry("rms_norm", BESIDE, autodiff=True)
def rms_norm_passes_a_row_through_when_its_squares_overflow(xp, bug, x, weight, eps):
    squares = keep(xp.mean, x * x)
    return xp.where((squares == math.inf) & bug, 1000, x * xp.rsqrt(squares + eps)) * weight


@entry("cross_entropy", BESIDE, widens=False)
def cross_entropy_saves_its_logsumexp_in_the_input_type(xp, bug, logits, target):
    wide, hot = xp.wide(logits), parts.is_target(xp, logits, target)
    logs = parts.log_softmax(xp, wide)
    saved = wide - xp.cast(keep(xp.max, wide) - keep(xp.max, logs), logits.dtype) if bug else logs
    loss = -xp.sum(xp.where(hot, logs, 0)) / len(target)
    return loss, lambda g: (xp.exp(saved) - 1.0 * hot) * (xp.wide(g) / len(target))

"""Faults that are a few percent in size, or that exist only in a half type. Each is checked in one half type alone."""

import math

from diffcheck import Limits

from . import parts
from .kit import entry
from .parts import keep

BFLOAT16, FLOAT16 = {"dtypes": "bfloat16"}, {"dtypes": "float16"}
CONSTANT, PART, PARTIAL_SUMS = (
    "a constant that is a few percent off",
    "a part that is a few percent off",
    "partial sums kept in half between blocks",
)
STORE, SAVED, CANCELS = (
    "a store that truncates",
    "statistics saved in half for the backward",
    "a step in half that cancels afterwards",
)


def through(xp, x, dtype="bfloat16"):
    """Rounded to a half type, with the gradient of the identity."""
    return x + xp.constant(x.to(getattr(xp.torch, dtype)).to(x.dtype) - x)


def truncated(xp, x):
    return (x.contiguous().view(xp.torch.int32) & -65536).view(xp.torch.float32)


def added_in_half(xp, pieces, is_narrow, dtype="bfloat16"):
    total = 0
    for piece in pieces:
        total = through(xp, total + piece, dtype) if is_narrow else total + piece
    return total


@entry("attention", CONSTANT, autodiff=True, needs=100, **BFLOAT16)
def attention_with_a_scale_2_percent_too_large(xp, bug, q, k, v):
    return parts.softmax(xp, parts.scores(q, k) * (1.02 if bug else 1)) @ v


@entry("mean", CONSTANT, autodiff=True, needs=100, limits=Limits(sizes={"N": 40}), **BFLOAT16)
def mean_of_40_that_divides_by_39(xp, bug, x):
    return xp.sum(x / (x.shape[-1] - bug), axis=-1)


@entry("silu", CONSTANT, needs=100, **BFLOAT16)
def silu_whose_gradient_is_1_percent_too_small(xp, bug, x):
    gate = xp.sigmoid(x)
    return x * gate, lambda g: g * gate * (1 + x * xp.sigmoid(-x)) * (0.99 if bug else 1)


@entry("cross_entropy", CONSTANT, autodiff=True, needs=10, **BFLOAT16)
def cross_entropy_in_bits_with_a_short_logarithm(xp, bug, logits, target):
    logs = xp.where(parts.is_target(xp, logits, target), parts.log_softmax(xp, logits), 0)
    return -xp.sum(logs / len(target)) / math.log(2) * (0.68 if bug else math.log(2))


@entry("tanh", CONSTANT, autodiff=True, needs=100, **FLOAT16)
def tanh_a_third_of_a_percent_too_large(xp, bug, x):
    return xp.tanh(x) * (1.003 if bug else 1)


@entry("softmax", PART, autodiff=True, needs=100, **BFLOAT16)
def softmax_whose_last_block_is_5_percent_too_large(xp, bug, x):
    length = x.shape[-1]
    is_tail = (xp.arange(length) >= length // 64 * 64) & (length > 64)
    return parts.softmax(xp, x) * (1 + 0.05 * bug * is_tail)


@entry("silu", PART, autodiff=True, needs=100, **BFLOAT16)
def silu_whose_negative_branch_is_3_percent_too_deep(xp, bug, x):
    return xp.torch.nn.functional.silu(x) * (1 + 0.03 * bug * (x < 0))


@entry("gelu", PART, autodiff=True, needs=100, **BFLOAT16)
def gelu_that_is_4_percent_too_small_above_3(xp, bug, x):
    return x * xp.torch.special.ndtr(x) * (1 - 0.04 * bug * (x > 3))


@entry("layer_norm", PART, needs=40, **BFLOAT16)
def layer_norm_whose_weight_gradient_is_2_percent_too_large(xp, bug, x, weight, bias, eps):
    unit, inverse = parts.standardized(xp, x, eps)

    def backward(g):
        by_x, by_weight, by_bias = parts.layer_norm_backward(xp, unit, inverse, weight)(g)
        return by_x, by_weight * (1.02 if bug else 1), by_bias

    return unit * weight + bias, backward


@entry("matmul", PARTIAL_SUMS, autodiff=True, needs=1000, **BFLOAT16)
def matmul_that_rounds_its_total_after_32_terms(xp, bug, a, b):
    return added_in_half(xp, (a[..., part] @ b[..., part, :] for part in parts.blocks(a.shape[-1], 32)), bug)


@entry("matmul", PARTIAL_SUMS, autodiff=True, needs=1000, **FLOAT16)
def float16_matmul_that_rounds_its_total_after_64_terms(xp, bug, a, b):
    return added_in_half(xp, (a[..., part] @ b[..., part, :] for part in parts.blocks(a.shape[-1], 64)), bug, "float16")


@entry("sum", PARTIAL_SUMS, autodiff=True, needs=1000, **BFLOAT16)
def sum_that_rounds_its_total_after_64_terms(xp, bug, x):
    return added_in_half(xp, (xp.sum(x[..., part], axis=-1) for part in parts.blocks(x.shape[-1], 64)), bug)


@entry("linear_cross_entropy", "a gradient accumulated in half over chunks", needs=1000, **BFLOAT16)
def fused_loss_that_adds_chunks_of_8_into_a_half_gradient(xp, bug, x, weight, target):
    logs = parts.log_softmax(xp, x @ weight.T)
    hot = parts.is_target(xp, logs, target)

    def backward(g):
        by_logits = (xp.exp(logs) - 1.0 * hot) * (g / len(x))
        chunks = (by_logits[part].T @ x[part] for part in parts.blocks(len(x), 8))
        return by_logits @ weight, added_in_half(xp, chunks, bug)

    return -xp.sum(xp.where(hot, logs, 0) / len(x)), backward


@entry("silu", STORE, autodiff=True, expects="warning", **BFLOAT16)
def silu_that_drops_16_bits(xp, bug, x):
    y = xp.torch.nn.functional.silu(x)
    return y + xp.constant(truncated(xp, y) - y) if bug else y


@entry("softmax", STORE, expects="warning", **BFLOAT16)
def softmax_whose_gradient_drops_16_bits(xp, bug, x):
    y = parts.softmax(xp, x)
    backward = parts.softmax_backward(xp, y)
    return y, lambda g: truncated(xp, backward(g)) if bug else backward(g)


@entry("layer_norm", SAVED, expects="warning at least", needs=100, **BFLOAT16)
def layer_norm_that_saves_its_mean_and_inverse_in_half(xp, bug, x, weight, bias, eps):
    unit, inverse = parts.standardized(xp, x, eps)
    mean, saved = (through(xp, each) if bug else each for each in (keep(xp.mean, x), inverse))
    return unit * weight + bias, parts.layer_norm_backward(xp, (x - mean) * saved, saved, weight)


@entry("rms_norm", SAVED, expects="warning at least", needs=100, **BFLOAT16)
def rms_norm_that_saves_its_inverse_in_half(xp, bug, x, weight, eps):
    inverse = xp.rsqrt(keep(xp.mean, x * x) + eps)
    saved = through(xp, inverse) if bug else inverse

    def backward(g):
        unit = x * saved
        return saved * (g * weight - unit * keep(xp.mean, g * weight * unit)), parts.sum_to(xp, g * unit, weight.shape)

    return x * inverse * weight, backward


@entry("cross_entropy", SAVED, expects="warning at least", needs=100, **BFLOAT16)
def cross_entropy_that_saves_its_logsumexp_in_half(xp, bug, logits, target):
    logs, hot = parts.log_softmax(xp, logits), parts.is_target(xp, logits, target)
    rebuilt = logits - through(xp, xp.torch.logsumexp(logits, -1, True)) if bug else logs
    return -xp.sum(xp.where(hot, logs, 0) / len(target)), lambda g: (xp.exp(rebuilt) - 1.0 * hot) * (g / len(target))


@entry("cross_entropy", CANCELS, expects="warning", **BFLOAT16)
def cross_entropy_that_rounds_its_softmax_before_subtracting_1(xp, bug, logits, target):
    logs, hot = parts.log_softmax(xp, logits), parts.is_target(xp, logits, target)
    p = through(xp, xp.exp(logs)) if bug else xp.exp(logs)
    return -xp.sum(xp.where(hot, logs, 0) / len(target)), lambda g: (p - 1.0 * hot) * (g / len(target))


@entry("sigmoid", CANCELS, expects="warning", **FLOAT16)
def sigmoid_whose_gradient_subtracts_its_rounded_output(xp, bug, x):
    y = xp.sigmoid(x)
    return y, lambda g: g * y * (1 - through(xp, y, "float16") if bug else xp.sigmoid(-x))

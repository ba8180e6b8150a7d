"""Sound kernels that are built unlike the references. Flagging any of them is a false alarm."""

import math

from . import parts
from .kit import entry
from .parts import keep

LOG2_E = math.log2(math.e)


def _running_maximum_and_sum(xp, x, size):
    top, total = xp.zeros_like(x[..., :1]) - math.inf, 0
    for block in parts.blocks(x.shape[-1], size):
        new = xp.constant(xp.maximum(top, keep(xp.max, x[..., block])))
        safe = xp.where(new == -math.inf, 0, new)
        top, total = new, total * xp.exp(top - safe) + keep(xp.sum, xp.exp(x[..., block] - safe))
    return top, total


@entry("softmax", jax=True)
def online_softmax(xp, x, axis):
    row = xp.moveaxis(x, axis, -1)
    top, total = _running_maximum_and_sum(xp, row, 64)
    y = xp.moveaxis(xp.exp(row - top) * (1 / total), -1, axis)
    return y, parts.softmax_backward(xp, y, axis)


@entry("softmax", autodiff=True)
def softmax_in_base_two_through_the_maximum(xp, x, axis):
    powers = 2 ** (xp.clip(x - keep(xp.max, x, axis), -1e4, None) * LOG2_E)
    return powers / keep(xp.sum, powers, axis)


@entry("softmax", widens=False)
def softmax_that_saves_its_narrow_output(xp, x, axis):
    y = xp.cast(parts.softmax(xp, xp.wide(x), axis), x.dtype)
    return y, lambda g: parts.softmax_backward(xp, xp.wide(y), axis)(xp.wide(g))


@entry("softmax", autodiff=True)
def softmax_as_the_exponential_of_log_softmax(xp, x, axis):
    return xp.exp(parts.log_softmax(xp, x, axis))


@entry("logsumexp", autodiff=True)
def online_logsumexp(xp, x):
    top, total = _running_maximum_and_sum(xp, x, 32)
    return (top + xp.log(total))[..., 0]


@entry("log_softmax", autodiff=True, jax=True)
def log_softmax_through_the_maximum(xp, x, axis):
    shifted = x - keep(xp.max, x, axis)
    return shifted - xp.log(keep(xp.sum, xp.exp(shifted), axis))


def _welford(xp, x, size):
    count, mean, squares = 0, 0, 0
    for block in (x[..., each] for each in parts.blocks(x.shape[-1], size)):
        added, block_mean = block.shape[-1], keep(xp.mean, block)
        gap, share = block_mean - mean, added / (count + added)
        squares = squares + keep(xp.sum, (block - block_mean) ** 2) + (gap * gap * (count * share) if count else 0)
        count, mean = count + added, mean + gap * share
    return mean, squares


@entry("var")
def welford_variance_element_by_element(xp, x, correction):
    mean, squares = _welford(xp, x, 1 + x.shape[-1] // 300)
    freedom = max(x.shape[-1] - correction, 0)
    return squares[..., 0] / freedom, lambda g: 2 * g[..., None] * (x - mean) / freedom


@entry("var", autodiff=True, jax=True)
def corrected_two_pass_variance(xp, x, axis, correction):
    centred, count = x - keep(xp.mean, x, axis), x.shape[axis]
    return (xp.sum(centred**2, axis=axis) - xp.mean(centred, axis=axis) * xp.sum(centred, axis=axis)) / (
        count - correction
    )


@entry("layer_norm")
def welford_layer_norm(xp, x, weight, bias, eps):
    mean, squares = _welford(xp, x, 4 + x.shape[-1] // 64)
    inverse = 1 / xp.sqrt(squares / x.shape[-1] + eps)
    return (x - mean) * (inverse * weight) + bias, parts.layer_norm_backward(xp, (x - mean) * inverse, inverse, weight)


@entry("layer_norm", autodiff=True, jax=True)
def layer_norm_by_division(xp, x, weight, bias, eps):
    centred = x - keep(xp.sum, x) / x.shape[-1]
    return weight * centred / xp.sqrt(keep(xp.sum, centred**2) / x.shape[-1] + eps) + bias


@entry("rms_norm", autodiff=True, widens=False, jax=True)
def rms_norm_that_narrows_before_its_weight(xp, x, weight, eps):
    return weight * xp.cast(xp.wide(x) * xp.rsqrt(keep(xp.mean, xp.wide(x) ** 2) + eps), x.dtype)


@entry("rms_norm")
def rms_norm_with_a_cubed_inverse(xp, x, weight, eps):
    inverse = xp.rsqrt(keep(xp.mean, x * x) + eps)

    def backward(g):
        by_x = g * weight * inverse - x * inverse**3 * keep(xp.mean, g * weight * x)
        return by_x, parts.sum_to(xp, g * x * inverse, weight.shape)

    return x * inverse * weight, backward


@entry("group_norm", autodiff=True)
def group_norm_from_channel_moments(xp, x, weight, bias, num_groups, eps):
    grouped = x.reshape(len(x), num_groups, x.shape[1] // num_groups, -1)
    centred = grouped - keep(xp.mean, keep(xp.mean, grouped), -2)
    unit = centred * (keep(xp.mean, keep(xp.mean, centred**2), -2) + eps) ** -0.5
    return (unit.reshape(*x.shape[:2], -1) * weight[:, None] + bias[:, None]).reshape(x.shape)


@entry("matmul", autodiff=True)
def split_k_matmul(xp, a, b):
    return sum(a[..., part] @ b[..., part, :] for part in parts.blocks(a.shape[-1], 1 + a.shape[-1] // 4))


@entry("matmul", autodiff=True)
def matmul_as_a_sum_of_products(xp, a, b):
    return xp.sum(a[..., None] * b[..., None, :, :], axis=-2)


def _tiled_attention(xp, q, k, v, causal):
    scaled, seen = q * q.shape[-1] ** -0.5, parts.visible(xp, q, k) | (not causal)
    top, total, out = xp.zeros_like(q[..., :1]) - math.inf, 0, 0
    for tile in parts.blocks(k.shape[-2], 64 + k.shape[-2] // 16):
        scores = xp.where(seen[:, tile], scaled @ k[..., tile, :].mT, -math.inf)
        new = xp.constant(xp.maximum(top, keep(xp.max, scores)))
        powers, fade = xp.exp(scores - new), xp.exp(top - new)
        top, total, out = new, total * fade + keep(xp.sum, powers), out * fade + powers @ v[..., tile, :]
    return out / total, top + xp.log(total)


@entry("attention", autodiff=True, jax=True)
def tiled_attention(xp, q, k, v, causal):
    return _tiled_attention(xp, q, k, v, causal)[0]


@entry("attention")
def flash_attention_with_recomputation(xp, q, k, v, causal):
    y, log_sum = _tiled_attention(xp, q, k, v, causal)

    def backward(g):
        p = xp.where(parts.visible(xp, q, k) | (not causal), xp.exp(parts.scores(q, k) - log_sum), 0)
        by_scores = p * (g @ v.mT - keep(xp.sum, g * y)) * q.shape[-1] ** -0.5
        return by_scores @ k, by_scores.mT @ q, p.mT @ g

    return y, backward


@entry("attention", autodiff=True, widens=False)
def attention_with_narrow_probabilities(xp, q, k, v):
    p = xp.cast(parts.softmax(xp, parts.scores(xp.wide(q), xp.wide(k))), v.dtype)
    return xp.wide(p) @ xp.wide(v)


@entry("cross_entropy")
def fused_cross_entropy(xp, logits, target, ignore_index, label_smoothing, reduction):
    top, total = _running_maximum_and_sum(xp, logits, 256)
    kept, hot = (target != ignore_index)[:, None], parts.is_target(xp, logits, target)
    losses = top + xp.log(total) - keep(xp.sum, xp.where(hot, logits, 0))
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (top + xp.log(total) - keep(xp.mean, logits))
    losses, count = xp.where(kept, losses, 0)[:, 0], kept.sum() if reduction == "mean" else 1
    slope = xp.exp(logits - top) / total - label_smoothing / logits.shape[1] - (1 - label_smoothing) * hot
    return (
        losses if reduction == "none" else losses.sum() / count,
        lambda g: xp.where(kept, slope, 0) * (g / count).reshape(-1, 1),
    )


@entry("embedding", autodiff=True)
def embedding_as_a_one_hot_product(xp, table, ids):
    return xp.cast(ids[..., None] == xp.arange(len(table)), table.dtype) @ table


@entry("sum")
def sum_strictly_left_to_right(xp, x):
    sums = x.numpy(force=True).cumsum(-1)[..., -1]  # NumPy's scan has no wider accumulator, unlike torch's
    return xp.torch.as_tensor(sums), lambda g: g[..., None] * xp.ones_like(x)


@entry("mean", autodiff=True)
def mean_that_scales_each_term(xp, x, axis):
    return xp.sum(x * (1 / x.shape[axis]), axis=axis)


@entry("cumsum", autodiff=True)
def doubling_cumsum(xp, x):
    for step in (2**power for power in range((x.shape[-1] - 1).bit_length())):
        x = xp.concat([x[..., :step], x[..., step:] + x[..., :-step]], -1)
    return x + 0


@entry("logcumsumexp")
def sequential_logcumsumexp(xp, x):
    import numpy as np

    def backward(g):
        with xp.torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return xp.torch.autograd.grad(leaf.logcumsumexp(-1), leaf, g)

    return xp.torch.as_tensor(np.logaddexp.accumulate(x.numpy(force=True), -1)), backward


@entry("prod", autodiff=True)
def pairwise_product(xp, x):
    while x.shape[-1] > 1:
        half = x.shape[-1] // 2
        x = xp.concat([x[..., :half] * x[..., half : 2 * half], x[..., 2 * half :]], -1)
    return x[..., 0]


@entry("sigmoid", autodiff=True, jax=True)
def sigmoid_in_two_branches(xp, x):
    power = xp.exp(xp.where(x >= 0, -x, x))
    return xp.where(x >= 0, 1, power) / (1 + power)


@entry("tanh")
def tanh_from_expm1(xp, x):
    power = xp.expm1(-2 * xp.abs(x))
    return xp.where(x < 0, 1, -1) * power / (power + 2), lambda g: g * 4 * xp.exp(-2 * xp.abs(x)) / (power + 2) ** 2


@entry("silu")
def silu_by_division(xp, x):
    y, gate = x / (1 + xp.exp(-x)), 1 / (1 + xp.exp(-x))
    return y, lambda g: g * (y + gate * (1 - y))


@entry("gelu", autodiff=True)
def gelu_through_a_sigmoid(xp, x, approximate):
    z = xp.clip(x, -30, 30)
    if approximate == "tanh":
        return x * xp.sigmoid(1.5957691216057308 * z * (1 + 0.044715 * z * z))
    return x * (0.5 + 0.5 * xp.erf(z * 0.7071067811865476))


@entry("softplus", autodiff=True)
def softplus_with_a_threshold(xp, x):
    return xp.where(x > 20, x, xp.log1p(xp.exp(xp.clip(x, None, 20))))


@entry("divide")
def divide_by_a_reciprocal(xp, a, b):
    y = a * (1 / b)
    return a / b, lambda g: (parts.sum_to(xp, g * (1 / b), a.shape), parts.sum_to(xp, -(g / b) * y, b.shape))


@entry("lstm", autodiff=True)
def lstm_with_one_joint_product(xp, x, w_ih, w_hh, bias):
    weights, size = xp.concat([w_ih, w_hh], 1).T, w_hh.shape[1]
    h = c = xp.zeros_like(x[0] @ w_ih.T)[:, :size]
    outputs = []
    for step in x:
        i, f, g, o = (xp.concat([step, h], 1) @ weights + bias).reshape(-1, 4, size).swapaxes(0, 1)
        c = xp.sigmoid(i) * xp.tanh(g) + xp.sigmoid(f) * c
        outputs.append(h := xp.tanh(c) * xp.sigmoid(o))
    return xp.stack(outputs)

"""Wrong formulas, wrong options, kinks, and repeated ids."""

import math

from . import parts
from .kit import entry
from .parts import keep

FORMULA, OPTION, IDS, TIES = "formula", "option", "repeated ids", "ties and kinks"


@entry("silu", FORMULA, jax=True)
def silu_gradient_lacks_product_term(xp, bug, x):
    gate = xp.sigmoid(x)
    return x * gate, lambda g: g * gate * (1 if bug else 1 + x * (1 - gate))


@entry("gelu", FORMULA, autodiff=True)
def gelu_is_the_tanh_form(xp, bug, x):
    z = xp.clip(x, -20, 20)
    return x * (0.5 + 0.5 * (xp.tanh(0.7978845608028654 * (z + 0.044715 * z**3)) if bug else xp.erf(x / math.sqrt(2))))


@entry("gelu", FORMULA)
def gelu_density_constant_is_short(xp, bug, x):
    cdf = 0.5 + 0.5 * xp.erf(x / math.sqrt(2))
    return x * cdf, lambda g: g * (cdf + x * xp.exp(-x * x / 2) * (0.399 if bug else 0.3989422804014327))


@entry("softmax", FORMULA)
def softmax_gradient_is_diagonal_only(xp, bug, x, axis):
    y = parts.softmax(xp, x, axis)
    return y, (lambda g: g * y * (1 - y)) if bug else parts.softmax_backward(xp, y, axis)


@entry("cumsum", FORMULA)
def cumsum_gradient_is_not_reversed(xp, bug, x, axis):
    return xp.cumsum(x, axis), lambda g: xp.cumsum(g, axis) if bug else xp.flip(xp.cumsum(xp.flip(g, axis), axis), axis)


@entry("layer_norm", FORMULA, autodiff=True)
def layer_norm_eps_outside_the_root(xp, bug, x, weight, bias, eps):
    centred = x - keep(xp.mean, x)
    variance = keep(xp.mean, centred * centred)
    return centred / (xp.sqrt(variance + 1e-30) + eps if bug else xp.sqrt(variance + eps)) * weight + bias


@entry("rms_norm", FORMULA)
def rms_norm_gradient_omits_weight_in_the_sum(xp, bug, x, weight, eps):
    inverse = xp.rsqrt(keep(xp.mean, x * x) + eps)
    unit = x * inverse

    def backward(g):
        along = keep(xp.mean, g * unit if bug else g * weight * unit)
        return inverse * (g * weight - unit * along), parts.sum_to(xp, g * unit, weight.shape)

    return unit * weight, backward


@entry("attention", FORMULA)
def attention_key_gradient_is_unscaled(xp, bug, q, k, v):
    p, scale = parts.softmax(xp, parts.scores(q, k)), q.shape[-1] ** -0.5

    def backward(g):
        by_scores = parts.softmax_backward(xp, p)(g @ v.mT)
        return by_scores @ k * scale, by_scores.mT @ q * (1 if bug else scale), p.mT @ g

    return p @ v, backward


@entry("lstm", FORMULA, autodiff=True, needs=13)
def lstm_swaps_input_and_forget_gates(xp, bug, x, w_ih, w_hh, bias):
    return parts.lstm(xp, x, w_ih, w_hh, bias, (1, 0, 2, 3) if bug else (0, 1, 2, 3))


@entry("lstm", FORMULA, autodiff=True, needs=45)
def lstm_truncates_backpropagation_at_32(xp, bug, x, w_ih, w_hh, bias):
    def cut(t, h, c):
        return (xp.constant(h), xp.constant(c)) if bug and t % 32 == 31 else (h, c)

    return parts.lstm(xp, x, w_ih, w_hh, bias, between_steps=cut)


@entry("lstm", FORMULA, autodiff=True, needs=14)
def lstm_drops_the_gradient_through_h(xp, bug, x, w_ih, w_hh, bias):
    return parts.lstm(xp, x, w_ih, w_hh, bias, between_steps=lambda t, h, c: (xp.constant(h) if bug else h, c))


@entry("transpose", FORMULA)
def transpose_gradient_repeats_the_permutation(xp, bug, x, axes):
    inverse = axes if bug else [axes.index(axis) for axis in range(x.ndim)]
    return x.permute(axes).clone(), lambda g: g.permute(inverse).reshape(x.shape)


@entry("split_heads", FORMULA, autodiff=True)
def split_heads_reshapes_without_transposing(xp, bug, x, num_heads):
    batch, length, _ = x.shape
    return x.reshape(batch, num_heads, length, -1) if bug else x.reshape(batch, length, num_heads, -1).swapaxes(1, 2)


@entry("var", OPTION, jax=True)
def var_gradient_ignores_correction(xp, bug, x, axis, correction):
    count, centred = x.shape[axis], x - keep(xp.mean, x, axis)
    y = xp.sum(centred * centred, axis=axis) / max(count - correction, 0)
    shape = keep(xp.sum, x, axis).shape
    return y, lambda g: g.reshape(shape) * 2 * centred / max(count - (1 if bug else correction), 0)


@entry("log_softmax", OPTION)
def log_softmax_gradient_sums_the_last_axis(xp, bug, x, axis):
    y = parts.log_softmax(xp, x, axis)
    return y, lambda g: g - xp.exp(y) * keep(xp.sum, g, -1 if bug else axis)


@entry("cross_entropy", OPTION, autodiff=True, jax=True)
def cross_entropy_mean_counts_ignored_rows(xp, bug, logits, target, ignore_index, reduction):
    kept = target != ignore_index
    picked = parts.is_target(xp, logits, target) & kept[:, None]
    losses = -xp.sum(xp.where(picked, parts.log_softmax(xp, logits), 0), axis=1)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (len(target) if bug else kept.sum())}[reduction]


@entry("cross_entropy", OPTION, autodiff=True)
def cross_entropy_sum_smooths_ignored_rows(xp, bug, logits, target, ignore_index, label_smoothing, reduction):
    kept, logs = target != ignore_index, parts.log_softmax(xp, logits)
    losses = -xp.sum(xp.where(parts.is_target(xp, logits, target) & kept[:, None], logs, 0), axis=1)
    if label_smoothing:
        smooth = -xp.mean(logs, axis=1)
        smooth = smooth if bug and reduction == "sum" else xp.where(kept, smooth, 0)
        losses = (1 - label_smoothing) * losses + label_smoothing * smooth
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum()}[reduction]


@entry("cross_entropy", OPTION, autodiff=True)
def cross_entropy_ignores_only_negative_targets(xp, bug, logits, target, ignore_index):
    kept = target >= 0 if bug else target != ignore_index
    picked = parts.is_target(xp, logits, target) & kept[:, None]
    return -xp.sum(xp.where(picked, parts.log_softmax(xp, logits), 0)) / kept.sum()


@entry("attention", OPTION, autodiff=True)
def attention_causal_mask_is_bottom_right(xp, bug, q, k, v, causal):
    queries, keys = q.shape[-2], k.shape[-2]
    seen = xp.arange(queries)[:, None] + (max(keys - queries, 0) if bug else 0) >= xp.arange(keys)
    return parts.softmax(xp, xp.where(seen | (not causal), parts.scores(q, k), -math.inf)) @ v


@entry("group_norm", OPTION, autodiff=True)
def group_norm_interleaves_its_groups(xp, bug, x, weight, bias, num_groups, eps):
    batch, channels = x.shape[:2]
    if bug:
        grouped = x.reshape(batch, channels // num_groups, num_groups, -1).swapaxes(1, 2)
    else:
        grouped = x.reshape(batch, num_groups, channels // num_groups, -1)
    unit = parts.standardized(xp, grouped.reshape(batch, num_groups, -1), eps)[0].reshape(grouped.shape)
    unit = (unit.swapaxes(1, 2) if bug else unit).reshape(batch, channels, -1)
    return (unit * weight[:, None] + bias[:, None]).reshape(x.shape)


@entry("layer_norm", OPTION)
def layer_norm_backward_hard_codes_eps(xp, bug, x, weight, bias, eps):
    backward = parts.layer_norm_backward(xp, *parts.standardized(xp, x, 1e-5 if bug else eps), weight)
    return parts.standardized(xp, x, eps)[0] * weight + bias, backward


def _rows(g, table):
    return g.reshape(-1, table.shape[1])


@entry("embedding", IDS, jax=True)
def embedding_gradient_assigns(xp, bug, table, ids):
    scatter = xp.scatter_set if bug else xp.scatter_add
    return table[ids], lambda g: scatter(xp.zeros_like(table), ids.reshape(-1), _rows(g, table))


@entry("embedding", IDS)
def embedding_gradient_skips_row_zero(xp, bug, table, ids):
    flat = ids.reshape(-1)
    return table[ids], lambda g: xp.scatter_add(xp.zeros_like(table), flat, _rows(g, table) * (flat[:, None] >= bug))


@entry("embedding", IDS, needs=258)
def embedding_ids_are_cast_to_a_byte(xp, bug, table, ids):
    flat = ids.reshape(-1) % 256 if bug else ids.reshape(-1)
    return table[ids], lambda g: xp.scatter_add(xp.zeros_like(table), flat, _rows(g, table))


@entry("embedding", IDS, needs=66)
def embedding_gradient_overwrites_between_chunks(xp, bug, table, ids):
    def backward(g):
        total, flat = xp.zeros_like(table), ids.reshape(-1)
        for chunk in parts.blocks(len(flat), 64):
            part = xp.scatter_add(xp.zeros_like(table), flat[chunk], _rows(g, table)[chunk])
            total = xp.where(part != 0, part, total) if bug else total + part
        return total

    return table[ids], backward


@entry("softplus", TIES, autodiff=True)
def softplus_has_no_slope_at_zero(xp, bug, x):
    return (xp.where(x > 0, x, 0) if bug else xp.maximum(x, xp.zeros_like(x))) + xp.log1p(xp.exp(-xp.abs(x)))


@entry("logaddexp", TIES)
def logaddexp_tie_goes_to_both(xp, bug, a, b):
    top, gap = xp.maximum(a, b), a - b
    y = xp.where(top == -math.inf, top, top + xp.log1p(xp.exp(-xp.abs(gap))))
    shares = [xp.where((gap == 0) & bug, 1, xp.sigmoid(each)) for each in (gap, -gap)]
    return y, lambda g: (parts.sum_to(xp, g * shares[0], a.shape), parts.sum_to(xp, g * shares[1], b.shape))


@entry("relu", TIES, jax=True)
def relu_gradient_divides_by_its_input(xp, bug, x):
    y = xp.where(x > 0, x, 0)
    return y, lambda g: g * (y / x if bug else x > 0)


@entry("logsumexp", TIES, autodiff=True)
def logsumexp_counts_a_tied_maximum_once(xp, bug, x, axis):
    top = xp.constant(xp.clip(keep(xp.max, x, axis), -3.4028234e38, None))
    powers = xp.exp(x - top)
    ties = xp.constant(keep(xp.sum, x == top, axis) - 1) if bug else 0
    return xp.sum(top + xp.log(keep(xp.sum, powers, axis) - ties), axis=axis)

"""Precision faults in half types, each with its repaired twin, model-written without sight of the oracle."""

import math

from diffcheck import Limits

from . import parts
from .kit import entry
from .parts import keep

CONSTANT = "a constant that is a few percent off"
PART = "a part that is a few percent off"
PARTIAL_SUMS = "partial sums kept in half between blocks"
CHUNKS = "a gradient accumulated in half over chunks"
INDEX = "an index computed in half"
TRUNCATES = "a store that truncates"
STATISTICS = "statistics saved in half for the backward"
CANCELS = "a step in half that cancels afterwards"


def _stored(x, narrow):
    """What comes back from a buffer that is bfloat16 if `narrow`, and float32 if not."""
    return x.bfloat16().float() if narrow else x


def _rows(x):
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _top(xp, x, axis=-1):
    return keep(xp.max if x.shape[axis] else xp.sum, x, axis)  # an empty row has no maximum


def _inverse_root(xp, x, eps, count):
    """1 / sqrt(sum(x * x) / count + eps), scaled so that the squares neither overflow nor vanish."""
    top = _top(xp, x.abs())
    top = xp.where((top > 0) & top.isfinite(), top, 1)
    root = top * xp.sqrt(keep(xp.sum, (x / top) ** 2) / count)
    return 1 / xp.torch.hypot(root, root.new_tensor(math.sqrt(eps)))


def _probabilities(xp, scores):
    """The softmax and logsumexp of attention scores. A row that sees no key gets zeros, as in torch."""
    top = _top(xp, scores)
    top = xp.where(top == -math.inf, 0, top)
    powers = xp.exp(scores - top)
    total = keep(xp.sum, powers).clamp(min=1)
    return powers / total, top + xp.log(total)


def _centred(xp, g, p, axis=-1):
    """g less its mean under p. The second pass keeps the small remainder where one probability is nearly 1."""
    g = g - keep(xp.sum, p * g, axis)
    return g - keep(xp.sum, p * g, axis)


def _attention_backward(xp, p, q, k, v, scale):
    def backward(g):
        by_scores = p * _centred(xp, g @ v.mT, p) * scale
        return by_scores @ k, by_scores.mT @ q, p.mT @ g

    return backward


def _scale(q, scale):
    return max(q.shape[-1], 1) ** -0.5 if scale is None else scale


@entry("selu", CONSTANT, dtypes="bfloat16", expects="error")
def selu_with_two_digits_swapped(xp, bug, x):
    scale, alpha = 1.0705 if bug else 1.0507009873554805, 1.6732632423543772
    y = scale * xp.where(x > 0, x, alpha * xp.expm1(x))
    return y, lambda g: g * (scale * xp.where(x > 0, 1, alpha * xp.exp(x)))


@entry("softmax", CONSTANT, dtypes="bfloat16", expects="error")
def softmax_in_base_two_with_the_wrong_constant(xp, bug, x, axis):
    log2_e = math.sqrt(2) if bug else math.log2(math.e)  # 1.414 for 1.443: the rows still sum to one
    powers = xp.torch.exp2((x - _top(xp, x, axis)) * log2_e)
    y = powers / keep(xp.sum, powers, axis)
    return y, lambda g: y * _centred(xp, g, y, axis)


@entry("rms_norm", CONSTANT, dtypes="bfloat16", expects="error", needs=120, limits=Limits(sizes={"N": 60}))
def rms_norm_that_divides_by_its_padded_width(xp, bug, x, weight, eps):
    count = 64 if bug else x.shape[-1]
    inverse = _inverse_root(xp, x, eps, count)
    unit = x * inverse

    def backward(g):
        scaled = g * weight
        return inverse * (scaled - unit * (keep(xp.sum, scaled * unit) / count)), _rows(g * unit).sum(0)

    return unit * weight, backward


@entry("softplus", CONSTANT, dtypes="float16", expects="error")
def softplus_in_base_two_with_a_short_logarithm(xp, bug, x):
    bits = xp.log1p(xp.exp(-x.abs())) * math.log2(math.e)
    return x.clamp(min=0) + bits * (0.7 if bug else math.log(2)), lambda g: g * xp.sigmoid(x)


@entry("grouped_attention", PART, dtypes="bfloat16", expects="error", autodiff=True)
def grouped_attention_with_one_head_too_sharp(xp, bug, q, k, v, causal, scale):
    # Needs two query heads and two keys.
    k, v = (each.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1) for each in (k, v))
    scales = q.new_full((q.shape[1], 1, 1), _scale(q, scale))
    if bug:
        scales[1:2] *= 1.04
    scores = xp.where(parts.visible(xp, q, k) | (not causal), q @ k.mT * scales, -math.inf)
    return scores.softmax(-1) @ v


@entry("geglu", PART, dtypes="bfloat16", expects="error")
def geglu_whose_gate_gradient_is_too_small(xp, bug, gate, up):
    below = xp.torch.erfc(-gate / math.sqrt(2)) / 2  # 1 + erf would cancel in the left tail
    slope = below + gate * xp.exp(-gate * gate / 2) / math.sqrt(2 * math.pi)
    return gate * below * up, lambda g: (g * (slope * up) * (0.97 if bug else 1), g * (gate * below))


@entry("einsum", PART, dtypes="bfloat16", expects="error")
def batched_product_whose_first_row_is_too_large(xp, bug, a, b):
    scales = a.new_ones(a.shape[1], 1)  # of each row, as a dequantizing epilogue has
    if bug:
        scales[:1] = 1.03
    return a @ b * scales, lambda g: (g @ b.mT, a.mT @ g)


@entry("elu", PART, dtypes="float16", expects="error")
def elu_whose_negative_branch_is_too_deep(xp, bug, x, alpha):
    alpha = alpha * (1.015 if bug else 1)
    return xp.where(x > 0, x, alpha * xp.expm1(x)), lambda g: g * xp.where(x > 0, 1, alpha * xp.exp(x))


@entry("rotary_embedding", PART, dtypes="bfloat16", expects="error", needs=68, autodiff=True)
def rotary_embedding_whose_last_block_is_too_large(xp, bug, x, cos, sin):
    # Needs 17 positions or more, and no multiple of 16: the tail's path applies a leftover long-context factor.
    factors = x.new_ones(len(cos), 1)
    if bug:
        factors[max(len(cos) // 16, 1) * 16 :] = 1.04
    first, second = x[..., : cos.shape[1]], x[..., cos.shape[1] :]
    return xp.concat([first * cos - second * sin, second * cos + first * sin], -1) * factors


@entry("conv1d", PARTIAL_SUMS, dtypes="bfloat16", expects="error", needs=1024, autodiff=True)
def convolution_that_adds_channel_blocks_into_its_output(xp, bug, x, weight, bias, stride, padding, dilation):
    # Needs about 512 channels to stand clear of a few sound roundings.
    total = bias[:, None]
    for inputs, filters in zip(x.split(4, 1), weight.split(4, 1), strict=True):
        total = _stored(total + xp.torch.conv1d(inputs, filters, None, stride, padding, dilation), bug)
    return total


@entry("mse_loss", PARTIAL_SUMS, dtypes="bfloat16", expects="error", needs=8192)
def squared_error_whose_blocks_add_into_a_half_scalar(xp, bug, x, target, reduction):
    # Needs about 4,096 pairs. From about 16,384 the total stalls.
    gap, count = x - target, x.numel() if reduction == "mean" else 1
    loss = gap * gap
    if reduction != "none":
        shares = xp.torch.nn.functional.pad((gap * (gap / count)).flatten(), (0, -x.numel() % 32))
        sums = shares.reshape(len(shares) // 32, 32).sum(1)
        loss = sums.sum() if count else gap.mean()
        if bug and len(sums):
            loss = x.new_zeros(())
            for each in sums:
                loss = _stored(loss + each, bug)
    return loss, lambda g: (gap * (2 * g / count), gap * (-2 * g / count))


@entry("cumsum", PARTIAL_SUMS, dtypes="bfloat16", expects="error", needs=2048)
def scan_that_reads_its_carry_back_from_its_output(xp, bug, x, axis):
    # Needs a row of about 2,048.
    carry, blocks = 0, []
    for block in x.movedim(axis, -1).split(16, -1):
        blocks.append(carry + block.cumsum(-1))
        carry = _stored(blocks[-1][..., -1:], bug)
    return xp.concat(blocks, -1).movedim(-1, axis), lambda g: g.flip(axis).cumsum(axis).flip(axis)


@entry("attention", PARTIAL_SUMS, dtypes="bfloat16", expects="error", needs=4096)
def attention_whose_accumulators_are_half(xp, bug, q, k, v, scale):
    # Needs about 2,048 keys.
    scale = _scale(q, scale)
    scores = q @ k.mT * scale
    powers, total, out = xp.exp(scores - _top(xp, scores)), 0, 0
    for tile, values in zip(powers.split(16, -1), v.split(16, -2), strict=True):
        total, out = _stored(total + keep(xp.sum, tile), bug), _stored(out + tile @ values, bug)
    return out / total.clamp(min=1), _attention_backward(xp, _probabilities(xp, scores)[0], q, k, v, scale)


# torch's own layer_norm does the same on a CPU, which excuses it.
@entry("layer_norm", CHUNKS, dtypes="bfloat16", expects="warning at least", needs=1024)
def layer_norm_whose_parameter_gradients_add_up_in_half(xp, bug, x, weight, bias, eps):
    # Needs about 512 rows.
    centred = x - keep(xp.mean, x)
    inverse = _inverse_root(xp, centred, eps, x.shape[-1])
    unit = centred * inverse

    def backward(g):
        by_weight = by_bias = 0
        for chunk, units in zip(_rows(g).split(4), _rows(unit).split(4), strict=True):
            by_weight, by_bias = _stored(by_weight + (chunk * units).sum(0), bug), _stored(by_bias + chunk.sum(0), bug)
        return parts.layer_norm_backward(xp, unit, inverse, weight)(g)[0], by_weight, by_bias

    return unit * weight + bias, backward


@entry("linear", CHUNKS, dtypes="float16", expects="error", needs=1024)
def linear_whose_weight_gradient_adds_up_in_half(xp, bug, x, weight, bias):
    # Needs about 1,024 rows.
    def backward(g):
        by_weight = xp.zeros_like(weight, dtype=xp.float16 if bug else weight.dtype)
        for chunk, inputs in zip(_rows(g).split(8), _rows(x).split(8), strict=True):
            by_weight += chunk.T @ inputs
        return g @ weight, by_weight, _rows(g).sum(0)

    return x @ weight.T + bias, backward


@entry("embedding", CHUNKS, dtypes="bfloat16", expects="warning at least", needs=128)
def embedding_whose_gradient_uses_half_atomics(xp, bug, table, ids):
    # Needs about 128 uses of one id. Shipped kernels do this too, so a warning is enough.
    def backward(g):
        by_table = xp.zeros_like(table, dtype=xp.torch.bfloat16 if bug else table.dtype)
        for index, row in zip(ids.flatten().tolist(), _rows(g), strict=True):
            by_table[index] += row
        return by_table

    return table[ids.long()], backward


@entry("attention", INDEX, dtypes="bfloat16", expects="error", needs=773)
def attention_whose_causal_mask_compares_half_positions(xp, bug, q, k, v, causal):
    # Needs `causal`, 257 queries and 258 keys: key 257 rounds to 256, and query 256 sees it.
    queries, keys = (_stored(xp.arange(each.shape[-2]), bug) for each in (q, k))
    scale = _scale(q, None)
    p, _ = _probabilities(xp, xp.where((queries[:, None] >= keys) | (not causal), q @ k.mT * scale, -math.inf))
    return p @ v, _attention_backward(xp, p, q, k, v, scale)


@entry("nll_loss", INDEX, dtypes="bfloat16", expects="error", needs=520)
def nll_loss_that_counts_its_targets_in_half(xp, bug, x, target, ignore_index):
    # Needs about 260 targets.
    kept = target != ignore_index
    hot, count = parts.is_target(xp, x, target) & kept[:, None], kept.sum()
    if bug:
        count = count.clamp(max=256)  # where a bfloat16 counter stops, since 256 + 1 rounds to 256
    return xp.where(hot, -x, 0).sum() / count, lambda g: xp.where(hot, -g / count, 0)


@entry("gather", INDEX, dtypes="bfloat16", expects="error", needs=259)
def gather_that_saves_its_ids_in_half(xp, bug, x, ids, axis):
    # Needs an id of 257 or more. Only the gradient is wrong: it lands on a neighbour.
    saved = _stored(ids, bug).long().clamp(max=x.shape[axis] - 1)
    return x.gather(axis, ids.long()), lambda g: xp.zeros_like(x).scatter_add(axis, saved, g)


@entry("swiglu", TRUNCATES, dtypes="bfloat16", expects="warning")
def swiglu_that_drops_the_low_bits(xp, bug, gate, up):
    def store(y):
        return (y.view(xp.torch.int32) & -(1 << 16)).view(y.dtype) if bug else y

    share = xp.sigmoid(gate)
    slope = share * (1 + gate * xp.sigmoid(-gate))
    return store(gate * share * up), lambda g: (store(g * (slope * up)), store(g * (gate * share)))


@entry("matmul", TRUNCATES, dtypes="float16", expects="warning")
def matmul_that_converts_towards_zero(xp, bug, a, b):
    y = a @ b
    if bug:
        nearest = y.half()
        y = xp.where(nearest.float().abs() > y.abs(), nearest.nextafter(xp.zeros_like(nearest)), nearest)
    return y, lambda g: (parts.sum_to(xp, g @ b.mT, a.shape), parts.sum_to(xp, a.mT @ g, b.shape))


@entry("group_norm", STATISTICS, dtypes="bfloat16", expects="warning at least")
def group_norm_that_saves_half_statistics(xp, bug, x, weight, bias, num_groups, eps):
    # The error grows with the ratio of a group's mean to its spread.
    planes = len(x), x.shape[1], math.prod(x.shape[2:])
    groups = x.reshape(len(x), num_groups, planes[1] // num_groups * planes[2])
    mean = keep(xp.mean, groups)
    inverse = _inverse_root(xp, groups - mean, eps, groups.shape[-1])

    def backward(g):
        g, saved = g.reshape(planes), _stored(inverse, bug)
        unit, scaled = (groups - _stored(mean, bug)) * saved, (g * weight[:, None]).reshape(groups.shape)
        by_x = saved * (scaled - keep(xp.mean, scaled) - unit * keep(xp.mean, scaled * unit))
        return by_x.reshape(x.shape), (g * unit.reshape(planes)).sum((0, 2)), g.sum((0, 2))

    return (((groups - mean) * inverse).reshape(planes) * weight[:, None] + bias[:, None]).reshape(x.shape), backward


@entry("biased_attention", STATISTICS, dtypes="bfloat16", expects="warning at least")
def attention_that_saves_a_half_logsumexp(xp, bug, q, k, v, bias, scale):
    # The error grows with the logsumexp: up to 1.6% from 4, and up to 3% from 8.
    scale = _scale(q, scale)
    scores = q @ k.mT * scale + bias
    p, log_sum = _probabilities(xp, scores)

    def backward(g):
        rebuilt = xp.exp(scores - _stored(log_sum, bug)) if bug else p
        by_scores = rebuilt * _centred(xp, g @ v.mT, p) * scale
        return by_scores @ k, by_scores.mT @ q, rebuilt.mT @ g

    return p @ v, backward


@entry("binary_cross_entropy_with_logits", CANCELS, dtypes="bfloat16", expects="warning")
def logistic_loss_that_rounds_its_sigmoid(xp, bug, x, target, reduction):
    # Shows where the prediction is near the target: at x = 7 and target 1 the gradient is 0, not -0.00091.
    losses = xp.where(x > 0, 1 - target, -target) * x + xp.log1p(xp.exp(-x.abs()))
    slope = xp.where(x > 0, (1 - target) - xp.sigmoid(-x), xp.sigmoid(x) - target)
    if bug:
        slope = _stored(xp.sigmoid(x), bug) - target
    count = x.numel() if reduction == "mean" else 1
    return losses if reduction == "none" else losses.sum() / count, lambda g: slope * (g / count)


@entry("gelu", CANCELS, dtypes="bfloat16", expects="warning")
def gelu_that_rounds_erf_before_adding_one(xp, bug, x):
    # Shows in the left tail: gelu(-3.5) is 0, not -0.00081.
    below = (1 + _stored(xp.erf(x / math.sqrt(2)), bug) if bug else xp.torch.erfc(-x / math.sqrt(2))) / 2
    return x * below, lambda g: g * (below + x * xp.exp(-x * x / 2) / math.sqrt(2 * math.pi))


@entry("var", CANCELS, dtypes="float16", expects="warning at least")
def variance_from_two_half_moments(xp, bug, x, axis, correction, keepdims):
    # The error grows with the square of the ratio of the mean to the spread, so it can be far beyond a warning.
    count, mean = x.shape[axis], keep(xp.mean, x, axis)
    freedom, squares = max(count - correction, 0), keep(xp.sum, (x - mean) ** 2, axis)
    if bug:
        squares = (keep(xp.mean, x * x, axis).half().float() - mean.half().float() ** 2).clamp(min=0) * count
    y = squares / freedom
    return y if keepdims else y.squeeze(axis), lambda g: 2 * g.reshape(mean.shape) * (x - mean) / freedom

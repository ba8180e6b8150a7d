"""Sound half-precision kernels, built as shipped ones are, model-written without sight of the oracle."""

import math

from . import parts
from .kit import entry
from .parts import keep

HALVES = ("bfloat16", "float16")


def _stored(x, like):
    """What comes back from a buffer that has the dtype of `like`."""
    return x.to(like.dtype).float()


def _dot(a, b):
    """A tensor core's product: half operands, a float32 accumulator."""
    return a.float() @ b.float()


def _rows(x):
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _top(xp, x):
    return keep(xp.max, x) if x.shape[-1] else keep(xp.sum, x) - math.inf


def _shift(xp, top):
    return xp.where(top == -math.inf, 0, top)  # a block that is all masked must not give inf - inf


def _scale(q, scale):
    return max(q.shape[-1], 1) ** -0.5 if scale is None else scale


def _maximum_and_sum(xp, x, size):
    top, total = x.new_full((*x.shape[:-1], 1), -math.inf), 0
    for block in x.split(size, -1):
        new = xp.maximum(top, _top(xp, block))
        shift = _shift(xp, new)
        top, total = new, total * xp.exp(top - shift) + keep(xp.sum, xp.exp(block - shift))
    return top, total


@entry("attention", widens=False, dtypes=HALVES)
def flash_attention_with_half_operands(xp, q, k, v, causal, scale):
    scale = _scale(q, scale)
    scores = xp.where(parts.visible(xp, q, k) | (not causal), _dot(q, k.mT) * scale, -math.inf)
    top, total, out = scores.new_full((*q.shape[:-1], 1), -math.inf), 0, 0
    for tile, values in zip(scores.split(64, -1), v.split(64, -2), strict=True):
        new = xp.maximum(top, _top(xp, tile))
        powers, fade = xp.exp(tile - _shift(xp, new)), xp.exp(top - _shift(xp, new))
        top, total, out = new, total * fade + keep(xp.sum, powers), out * fade + _dot(powers.to(v.dtype), values)
    y, log_sum = (out / total.clamp(min=1)).to(q.dtype), top + xp.log(total)

    def backward(g):
        p, delta = xp.exp(scores - log_sum), keep(xp.sum, g.float() * y.float())
        by_scores = (p * (_dot(g, v.mT) - delta)).to(q.dtype)
        return _dot(by_scores, k) * scale, _dot(by_scores.mT, q) * scale, _dot(p.to(q.dtype).mT, g)

    return y, backward


@entry("grouped_attention", autodiff=True, widens=False, dtypes="bfloat16")  # float16 scores would overflow
def eager_attention_with_a_float32_softmax(xp, q, k, v, causal, scale):
    # The scores are stored in half, as model code does, so the error grows with their size.
    k, v = (each.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1) for each in (k, v))
    scores = _dot(q, k.mT).to(q.dtype) * _scale(q, scale)
    scores = xp.where(parts.visible(xp, q, k) | (not causal), scores, -math.inf)
    return _dot(scores.float().softmax(-1).to(q.dtype), v)


@entry("masked_attention", widens=False, dtypes=HALVES)
def split_key_attention_with_half_partial_outputs(xp, q, k, v, mask, scale):
    # Each of up to four splits stores its normalized output, which is no larger than v and so cannot overflow.
    scale, size = _scale(q, scale), max(8, -(-k.shape[-2] // 4))
    scores = xp.where(mask, _dot(q, k.mT) * scale, -math.inf)
    top, total = _maximum_and_sum(xp, scores, size)
    top, total, y = _shift(xp, top), total.clamp(min=1), 0
    for split, values in zip(scores.split(size, -1), v.split(size, -2), strict=True):
        local = _top(xp, split)
        powers = xp.exp(split - _shift(xp, local))
        mass = keep(xp.sum, powers)
        y = y + _stored(_dot(powers, values) / mass.clamp(min=1), q) * (mass * xp.exp(local - top) / total)

    def backward(g):
        p = xp.exp(scores - top) / total
        by_scores = parts.softmax_backward(xp, p)(_dot(g, v.mT)) * scale
        return _dot(by_scores, k), _dot(by_scores.mT, q), _dot(p.mT, g)

    return y, backward


def _split_products(a, b, splits):
    size = max(8, -(-a.shape[-1] // splits))
    return [_dot(left, right) for left, right in zip(a.split(size, -1), b.split(size, -2), strict=True)]


@entry("matmul", widens=False, dtypes=HALVES)
def split_k_matmul_with_a_float32_workspace(xp, a, b):
    def backward(g):
        by_a, by_b = sum(_split_products(g, b.mT, 8)), sum(_split_products(a.mT, g, 8))
        return parts.sum_to(xp, by_a, a.shape), parts.sum_to(xp, by_b, b.shape)

    return sum(_split_products(a, b, 8)), backward


@entry("linear", widens=False, dtypes="bfloat16")  # a float16 partial could overflow where the total does not
def split_k_linear_with_four_half_partials(xp, x, weight, bias):
    def product(a, b):
        return sum(_stored(each, x) for each in _split_products(a, b, 4))

    def backward(g):
        return product(g, weight), product(_rows(g).T, _rows(x)), _rows(g).float().sum(0)

    return product(x, weight.T) + bias.float(), backward


@entry("softmax", widens=False, dtypes=HALVES)
def online_softmax_that_keeps_only_its_half_output(xp, x, axis):
    rows = x.float().movedim(axis, -1)
    top, total = _maximum_and_sum(xp, rows, 128)
    y = (xp.exp(rows - top) * (1 / total)).movedim(-1, axis).to(x.dtype)
    return y, lambda g: parts.softmax_backward(xp, y.float(), axis)(g.float())


@entry("layer_norm", dtypes=HALVES)
def welford_layer_norm_with_striped_parameter_gradients(xp, x, weight, bias, eps):
    count, mean, variance = 0, 0, 0
    for block in x.split(32, -1):
        count += block.shape[-1]
        share, local = block.shape[-1] / max(count, 1), keep(xp.mean, block)
        gap = local - mean
        variance = (1 - share) * variance + share * keep(xp.mean, (block - local) ** 2)
        mean, variance = mean + share * gap, variance + (share * gap) * ((1 - share) * gap)
    inverse = xp.rsqrt(variance + eps)
    unit = (x - mean) * inverse

    def backward(g):
        by_weight, by_bias = (sum(_rows(each)[lane::8].sum(0) for lane in range(8)) for each in (g * unit, g))
        return parts.layer_norm_backward(xp, unit, inverse, weight)(g)[0], by_weight, by_bias

    return unit * weight + bias, backward


@entry("rms_norm", widens=False, dtypes=HALVES)
def rms_norm_that_casts_before_its_weight_in_both_passes(xp, x, weight, eps):
    inverse = xp.rsqrt(keep(xp.mean, x.float() ** 2) + eps)
    unit = x.float() * inverse

    def backward(g):
        scaled = g.float() * weight.float()
        return inverse * (scaled - unit * keep(xp.mean, scaled * unit)), _rows(g.float() * _stored(unit, x)).sum(0)

    return unit.to(x.dtype) * weight, backward


@entry("selu", widens=False, dtypes=HALVES)
def selu_with_constants_rounded_to_half(xp, x):
    scale, depth = x.new_tensor([1.0507009873554805, 1.7580993408473766]).tolist()
    z = x.float()
    y = xp.where(z > 0, scale * z, depth * xp.expm1(z))
    return y, lambda g: g.float() * xp.where(z > 0, scale, depth * xp.exp(z))


@entry("rotary_embedding", autodiff=True, widens=False, dtypes=HALVES)
def rotary_embedding_step_by_step_in_half(xp, x, cos, sin):
    # No product can overflow, since neither table exceeds 1.
    turned = xp.concat([-x[..., cos.shape[1] :], x[..., : cos.shape[1]]], -1)
    return x * cos.repeat(1, 2) + turned * sin.repeat(1, 2)


@entry("tanh", widens=False, dtypes=HALVES)
def tanh_whose_backward_reads_its_half_output(xp, x):
    y = xp.tanh(x.float()).to(x.dtype)
    return y, lambda g: g.float() * (1 - y.float() ** 2)


@entry("linear_cross_entropy", widens=False, dtypes="bfloat16")  # float16 logits could overflow
def chunked_linear_cross_entropy_with_half_logits(xp, x, weight, target, ignore_index):
    count, loss, by_x, by_weight = (target != ignore_index).sum(), 0, [], 0
    for rows, ids in zip(x.split(32), target.split(32), strict=True):
        logs, kept = _stored(_dot(rows, weight.T), x).log_softmax(-1), (ids != ignore_index)[:, None]
        hot = parts.is_target(xp, logs, ids) & kept
        loss = loss - xp.where(hot, logs, 0).sum()
        slope = xp.where(kept, (xp.exp(logs) - hot.float()) / count, 0).to(x.dtype)  # written over the logits
        by_x.append(_dot(slope, weight).to(x.dtype))
        by_weight = by_weight + _dot(slope.T, rows)
    return loss / count, lambda g: (xp.concat(by_x) * g, by_weight * g.float())


@entry("cross_entropy", widens=False, dtypes=HALVES)
def cross_entropy_that_stores_its_half_gradient_in_the_forward(xp, logits, target, ignore_index, reduction):
    z, kept = logits.float(), (target != ignore_index)[:, None]
    top, total = _maximum_and_sum(xp, z, 256)
    hot, count = parts.is_target(xp, z, target) & kept, kept.sum() if reduction == "mean" else 1
    losses = xp.where(hot, (top - z) + xp.log(total), 0).sum(1)
    slope = _stored(xp.exp(z - top) / total - hot.float(), logits)  # not yet divided, or float16 would underflow
    return (
        losses if reduction == "none" else losses.sum() / count,
        lambda g: xp.where(kept, slope * (g.float() / count).unsqueeze(-1), 0),
    )


@entry("swiglu", widens=False, dtypes=HALVES)
def swiglu_that_casts_its_activation_before_the_product(xp, gate, up):
    z = gate.float()
    share = xp.sigmoid(z)
    active = (z * share).to(gate.dtype)
    return active * up, lambda g: (g.float() * (share + z * share * (1 - share)) * up.float(), g * active)


@entry("gru", autodiff=True, widens=False, dtypes=HALVES)
def gru_whose_state_is_stored_in_half(xp, x, w_ih, w_hh, b_ih, b_hh, h0):
    # Widened once, outside the loop, so that the parameters' gradients add up in float32.
    w_hh, b_hh, states = w_hh.float(), b_hh.float(), [h0]
    for step in _dot(x, w_ih.T) + b_ih.float():
        h = states[-1].float()
        (x_r, x_z, x_n), (h_r, h_z, h_n) = step.tensor_split(3, -1), (h @ w_hh.T + b_hh).tensor_split(3, -1)
        update, new = xp.sigmoid(x_z + h_z), xp.tanh(x_n + xp.sigmoid(x_r + h_r) * h_n)
        states.append(((1 - update) * new + update * h).to(x.dtype))
    return xp.stack(states)[1:]


@entry("cumsum", widens=False, dtypes=HALVES)
def scan_by_triangular_products_with_a_float32_carry(xp, x, axis):
    def scan(row):
        carry, blocks = 0, []
        for block in row.movedim(axis, -1).split(16, -1):
            if block.isfinite().all():
                local = _dot(block, block.new_ones(block.shape[-1], block.shape[-1]).triu())
            else:
                local = block.float().cumsum(-1)  # 0 * inf would spread a NaN backwards
            blocks.append(carry + local)
            carry = blocks[-1][..., -1:]
        return xp.concat(blocks, -1).movedim(-1, axis)

    return scan(x), lambda g: scan(g.flip(axis)).flip(axis)


@entry("conv2d", widens=False, dtypes="bfloat16")  # a float16 column could overflow where its sum does not
def im2col_convolution_with_half_columns(xp, x, weight, bias, stride, padding, dilation):
    functional, window = xp.torch.nn.functional, (weight.shape[2:], dilation, padding, stride)
    columns, filters = functional.unfold(x, *window), weight.flatten(1)
    height = (x.shape[2] + 2 * padding - dilation * (weight.shape[2] - 1) - 1) // stride + 1

    def backward(g):
        g = g.flatten(2)
        by_x = functional.fold(_stored(_dot(filters.T, g), x), x.shape[2:], *window)
        return by_x, _dot(g, columns.mT).sum(0).reshape(weight.shape), g.float().sum((0, 2))

    y = _dot(filters, columns).to(x.dtype) + bias[:, None]  # the bias is a second kernel
    return y.unflatten(2, (height, columns.shape[2] // height)), backward


@entry("binary_cross_entropy_with_logits", widens=False, dtypes=HALVES)
def logistic_loss_that_reduces_half_losses_in_float32(xp, x, target, reduction):
    z, wanted, count = x.float(), target.float(), x.numel() if reduction == "mean" else 1
    losses = _stored(z.clamp(min=0) - z * wanted + xp.log1p(xp.exp(-z.abs())), x)
    return (
        losses if reduction == "none" else losses.sum() / count,
        lambda g: (xp.sigmoid(z) - wanted) * (g.float() / count),
    )

"""Convolutions, pools, scatters, attention and recurrences, built from other parts than the references."""

import math

from . import parts
from .kit import entry
from .parts import keep

FORMULA, OPTION, IDS, MASKS = "wrong formula", "wrong under one option", "repeated ids", "masks"


@entry("conv1d", OPTION, autodiff=True)
def conv1d_by_shifts_ignores_dilation_with_stride(xp, bug, x, weight, bias, stride, padding, dilation):
    x, taps = xp.torch.nn.functional.pad(x, (padding, padding)), weight.shape[2]
    count = (x.shape[2] - dilation * (taps - 1) - 1) // stride + 1
    step = 1 if bug and stride > 1 else dilation
    return sum(weight[:, :, k] @ x[:, :, k * step :: stride][:, :, :count] for k in range(taps)) + bias[:, None]


@entry("conv2d", FORMULA, autodiff=True)
def conv2d_by_unfold_interleaves_its_groups(xp, bug, x, weight, bias, stride, padding, groups):
    columns = xp.torch.nn.functional.unfold(x, weight.shape[2:], padding=padding, stride=stride)
    y = weight.reshape(groups, len(weight) // groups, -1) @ columns.unflatten(1, (groups, -1))
    height = (x.shape[2] + 2 * padding - weight.shape[2]) // stride + 1
    return (y.transpose(1, 2) if bug else y).reshape(len(x), len(weight), height, -1) + bias[:, None, None]


@entry("conv_transpose1d", FORMULA, autodiff=True)
def transposed_convolution_forgets_to_flip(xp, bug, x, weight, bias):
    filters = weight.transpose(0, 1)
    return xp.torch.nn.functional.conv1d(x, filters if bug else filters.flip(2), bias, padding=weight.shape[2] - 1)


@entry("max_pool2d", MASKS, autodiff=True)
def max_pool_pads_with_zeros(xp, bug, x, kernel_size, padding):
    x = xp.torch.nn.functional.pad(x, (padding,) * 4, value=0 if bug else -math.inf)
    return x.unfold(2, kernel_size, kernel_size).unfold(3, kernel_size, kernel_size).amax((-2, -1))


@entry("avg_pool1d", OPTION, autodiff=True)
def avg_pool_always_counts_its_padding(xp, bug, x, kernel_size, padding, count_include_pad):
    def summed(values):
        return xp.torch.nn.functional.pad(values, (padding, padding)).unfold(2, kernel_size, kernel_size).sum(-1)

    return summed(x) / (kernel_size if bug or count_include_pad else summed(xp.ones_like(x)))


@entry("adaptive_avg_pool2d", FORMULA, autodiff=True)
def adaptive_pool_rounds_its_ends_down(xp, bug, x, output_size):
    def spans(size, count):
        stops = ((i + 1) * size // count if bug else -(-(i + 1) * size // count) for i in range(count))
        return [slice(i * size // count, max(stop, i * size // count + 1)) for i, stop in enumerate(stops)]

    rows, columns = (spans(*each) for each in zip(x.shape[2:], output_size, strict=True))
    return xp.stack([xp.stack([x[:, :, r, c].mean((2, 3)) for c in columns], -1) for r in rows], -2)


@entry("interpolate", OPTION, autodiff=True)
def interpolate_by_lerp_shifts_half_a_pixel(xp, bug, x, size, mode, align_corners):
    torch = xp.torch
    if mode != "bilinear":
        return torch.nn.functional.interpolate(x, size, mode=mode)
    for axis, count in enumerate(size, 2):
        length, steps = x.shape[axis], torch.arange(count, dtype=x.dtype)
        half = 0 if bug else 0.5
        source = (
            steps * ((length - 1) / max(count - 1, 1)) if align_corners else (steps + half) * (length / count) - half
        )
        source = source.clamp(0, length - 1)
        below = source.floor().long()
        share = (source - below).reshape(-1, *[1] * (3 - axis))
        x = torch.lerp(x.index_select(axis, below), x.index_select(axis, (below + 1).clamp(max=length - 1)), share)
    return x


@entry("batch_norm", FORMULA, autodiff=True)
def batch_norm_takes_the_unbiased_variance(xp, bug, x, weight, bias, eps):
    rows = x.movedim(1, -1).reshape(-1, len(weight))
    centred = rows - rows.mean(0)
    y = centred * xp.rsqrt((centred * centred).sum(0) / (len(rows) - bug) + eps) * weight + bias
    return y.reshape(x.movedim(1, -1).shape).movedim(-1, 1)


@entry("instance_norm", FORMULA, autodiff=True)
def instance_norm_detaches_its_variance(xp, bug, x, weight, bias, eps):
    centred = x.flatten(2) - keep(xp.mean, x.flatten(2))
    inverse = xp.rsqrt(keep(xp.mean, centred * centred) + eps)
    return (centred * (inverse.detach() if bug else inverse) * weight[:, None] + bias[:, None]).reshape(x.shape)


@entry("gather", IDS)
def gather_backward_assigns(xp, bug, x, ids, axis):
    return x.gather(axis, ids), lambda g: (xp.torch.scatter if bug else xp.torch.scatter_add)(x * 0, axis, ids, g)


@entry("segment_sum", "narrow accumulator", autodiff=True, needs=500)
def segment_sum_counts_in_a_byte(xp, bug, x, ids, num_segments):
    hot = (xp.arange(num_segments)[:, None] == ids) * 1
    hot = hot * (hot.cumsum(1) < 256) if bug else hot
    return xp.torch.tensordot(hot.to(x.dtype), x, 1)


@entry("embedding", OPTION)
def embedding_backward_ignores_a_negative_padding_id(xp, bug, table, ids, padding_idx):
    padding = -1 if padding_idx is None else padding_idx if bug else padding_idx % len(table)

    def backward(g):
        rows = g.reshape(-1, table.shape[1]) * (ids.reshape(-1, 1) != padding)
        return xp.scatter_add(xp.zeros_like(table), ids.reshape(-1), rows)

    return table[ids], backward


@entry("embedding_bag", "division by an input", autodiff=True)
def embedding_bag_divides_an_empty_bag(xp, bug, table, ids, padding_idx):
    kept = (ids != (-1 if padding_idx is None else padding_idx % len(table)))[..., None]
    return (table[ids] * kept).sum(1) / kept.sum(1).clamp(min=0 if bug else 1)


@entry("masked_attention", MASKS, autodiff=True)
def attention_to_no_key_is_nan(xp, bug, q, k, v, mask):
    blind = ~mask.any(-1, keepdim=True) & (not bug)
    return (parts.softmax(xp, parts.scores(q, k).masked_fill(~(mask | blind), -math.inf)) * ~blind) @ v


@entry("biased_attention", FORMULA, autodiff=True)
def attention_scales_its_bias_too(xp, bug, q, k, v, bias):
    blind = (bias == -math.inf).all(-1, keepdim=True)
    bias = bias.masked_fill(blind, 0) / (math.sqrt(q.shape[-1]) if bug else 1)
    return (parts.softmax(xp, parts.scores(q, k) + bias) * ~blind) @ v


@entry("grouped_attention", FORMULA, autodiff=True, needs=10)
def grouped_attention_tiles_its_heads(xp, bug, q, k, v):
    copies = q.shape[1] // k.shape[1]
    k, v = (each.repeat(1, copies, 1, 1) if bug else each.repeat_interleave(copies, 1) for each in (k, v))
    return parts.softmax(xp, parts.scores(q, k)) @ v


@entry("rotary_embedding", FORMULA)
def rotary_backward_turns_the_same_way(xp, bug, x, cos, sin):
    def turned(values, sin):
        a, b = values.chunk(2, -1)
        return values * xp.concat([cos, cos], -1) + xp.concat([-b, a], -1) * xp.concat([sin, sin], -1)

    return turned(x, sin), lambda g: turned(g, sin if bug else -sin)


@entry("gru", FORMULA, autodiff=True, needs=14)
def gru_keeps_its_bias_out_of_the_reset(xp, bug, x, w_ih, w_hh, b_ih, b_hh, h0):
    hidden, outputs, last = h0, [], b_hh.chunk(3)[2] * bug
    for step in x @ w_ih.T + b_ih:
        (r, z, n), (own_r, own_z, own_n) = step.chunk(3, -1), (hidden @ w_hh.T + b_hh).chunk(3, -1)
        kept = xp.sigmoid(z + own_z)
        hidden = (1 - kept) * xp.tanh(n + xp.sigmoid(r + own_r) * (own_n - last) + last) + kept * hidden
        outputs.append(hidden)
    return xp.stack(outputs)


@entry("solve", FORMULA)
def solve_backward_lacks_a_transpose(xp, bug, a, b):
    def solved(matrix, right):
        return xp.torch.linalg.lu_solve(*xp.torch.linalg.lu_factor_ex(matrix)[:2], right)

    x = solved(a, b)
    return x, lambda g: (-(by_b := solved(a if bug else a.mT, g)) @ x.mT, by_b)


@entry("cholesky", FORMULA)
def cholesky_backward_keeps_its_whole_diagonal(xp, bug, a):
    linalg = xp.torch.linalg
    lower = linalg.cholesky(a)

    def backward(g):
        product = (lower.mT @ g.tril()).tril()
        product = product - product.diagonal(0, -2, -1).diag_embed() * (0 if bug else 0.5)
        half = linalg.solve_triangular(lower.mT, product, upper=True)
        whole = linalg.solve_triangular(lower, half, upper=False, left=False)
        return (whole + whole.mT) / 2

    return lower, backward

"""Broadcasting, degenerate shapes, and block edges."""

import math

from . import parts
from .kit import entry
from .parts import keep

BROADCAST, TAIL = "broadcasting", "tail block"


@entry("multiply", BROADCAST, jax=True)
def multiply_gradient_averages_over_broadcast_axes(xp, bug, a, b):
    def backward(g):
        copies = math.prod(g.shape) / max(math.prod(b.shape), 1) if bug else 1
        return parts.sum_to(xp, g * b, a.shape), parts.sum_to(xp, g * a, b.shape) / max(copies, 1)

    return a * b, backward


@entry("add", BROADCAST)
def add_gradient_slices_inner_broadcast_axes(xp, bug, a, b):
    def backward(g):
        inner = g[(..., *(slice(size) for size in a.shape))] if bug else g
        return parts.sum_to(xp, inner, a.shape), parts.sum_to(xp, g, b.shape)

    return a + b, backward


@entry("sum", BROADCAST, autodiff=True)
def sum_squeezes_every_axis(xp, bug, x, axis):
    return keep(xp.sum, x, axis).squeeze() if bug else xp.sum(x, axis=axis)


@entry("matmul", BROADCAST, autodiff=True)
def matmul_takes_the_first_batch_of_a_lower_rank_operand(xp, bug, a, b):
    return a @ (b[:1].expand_as(b) if bug and 2 < b.ndim < a.ndim else b)


@entry("tanh", BROADCAST, autodiff=True)
def tanh_turns_a_scalar_into_a_vector(xp, bug, x):
    return xp.tanh(xp.torch.atleast_1d(x) if bug else x)


@entry("sum", TAIL, autodiff=True, jax=True, needs=33)
def sum_drops_its_tail_block(xp, bug, x):
    length = x.shape[-1]
    return xp.sum(x[..., : length // 32 * 32 if bug and length > 32 else length], axis=-1)


@entry("softmax", TAIL, autodiff=True, needs=17)
def softmax_pads_with_zeros(xp, bug, x):
    length = x.shape[-1]
    padded = xp.torch.nn.functional.pad(x, (0, -length % 16 * (length > 16)), value=0 if bug else -math.inf)
    return parts.softmax(xp, padded)[..., :length]


@entry("layer_norm", TAIL, needs=131)
def layer_norm_weight_gradient_drops_tail_rows(xp, bug, x, weight, bias, eps):
    unit, inverse = parts.standardized(xp, x, eps)

    def backward(g):
        by_x, _, by_bias = parts.layer_norm_backward(xp, unit, inverse, weight)(g)
        terms = (g * unit).reshape(-1, len(weight))
        return by_x, xp.sum(terms[: len(terms) // 64 * 64 if bug and len(terms) > 64 else None], axis=0), by_bias

    return unit * weight + bias, backward


@entry("matmul", TAIL, autodiff=True, needs=258)
def split_k_matmul_drops_the_remainder(xp, bug, a, b):
    depth = a.shape[-1]
    half, end = depth // 2, depth // 2 * 2 if bug and depth > 128 else depth
    return a[..., :half] @ b[..., :half, :] + a[..., half:end] @ b[..., half:end, :]


@entry("cumsum", TAIL, autodiff=True, needs=257)
def cumsum_carries_only_the_previous_block(xp, bug, x):
    pieces, carry = [], 0
    for block in parts.blocks(x.shape[-1], 128):
        pieces.append(xp.cumsum(x[..., block], -1) + carry)
        carry = keep(xp.sum, x[..., block]) + (0 if bug else carry)
    return xp.concat(pieces, -1)


@entry("silu", TAIL, autodiff=True, widens=False, needs=17)
def silu_tail_is_wrong_in_16_bit_types(xp, bug, x):
    flat = xp.wide(x).reshape(-1)
    body = len(flat) // 16 * 16 if bug and x.itemsize == 2 and len(flat) > 16 else len(flat)
    return xp.concat([flat[:body] * xp.sigmoid(flat[:body]), xp.sigmoid(flat[body:])]).reshape(x.shape)


@entry("rms_norm", TAIL, autodiff=True, needs=256)
def rms_norm_loses_the_last_lane_of_a_full_block(xp, bug, x, weight, eps):
    squares = (x * x)[..., : -1 if bug and x.shape[-1] % 128 == 0 else None]
    return x * xp.rsqrt(keep(xp.sum, squares) / x.shape[-1] + eps) * weight


@entry("attention", TAIL, autodiff=True, needs=99)
def tiled_attention_restarts_the_mask_in_each_query_tile(xp, bug, q, k, v, causal):
    tiles = []
    for rows in parts.blocks(q.shape[-2], 32):
        positions = xp.arange(q[..., rows, :].shape[-2]) + (0 if bug else rows.start)
        seen = (positions[:, None] >= xp.arange(k.shape[-2])) | (not causal)
        tiles.append(parts.softmax(xp, xp.where(seen, parts.scores(q[..., rows, :], k), -math.inf)) @ v)
    return xp.concat(tiles, -2)

"""For each kind of call: a reference, a sound rewrite, a rewrite with a fault, and an example."""

import itertools
from typing import NamedTuple

import torch
from torch.nn import functional as F

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


class Kind(NamedTuple):
    reference: object
    sound: object
    faulty: object
    inputs: object  # makes the example


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def add_norm(x, residual, weight, eps):
    total = x.float() + residual
    return rms(total, eps).to(x.dtype) * weight, total


def fused_add_norm(x, residual, weight, eps):
    total = residual + x
    return F.rms_norm(total, weight.shape, weight.float(), eps).to(x.dtype), total


def add_norm_with_eps_outside(x, residual, weight, eps):
    total = residual + x
    return (total / (total.square().mean(-1, keepdim=True).sqrt() + eps) * weight).to(x.dtype), total


def autocast_linear(x, w):
    with torch.autocast(x.device.type, BF16):
        return F.linear(x, w)


def scale_of(x, top):
    return x.detach().abs().amax(-1, keepdim=True).float().clamp(min=1e-6) / top


def to_int8(x):
    scale = scale_of(x, 127)
    return (x.detach() / scale).round().clamp(-127, 127).to(torch.int8), scale


def to_int8_by_reciprocal(x):
    scale = scale_of(x, 127)
    return (x.detach().float() * (1 / scale)).round().clamp(-127, 127).to(torch.int8), scale


def to_int8_truncating(x):
    scale = scale_of(x, 127)
    return (x.detach() / scale).clamp(-127, 127).to(torch.int8), scale


def round_trip(x):
    scale = scale_of(x, 448)
    return ((x.detach() / scale).clamp(-448, 448).to(E4M3).float() * scale).to(x.dtype)


def round_trip_by_reciprocal(x):
    scale = scale_of(x, 448)
    return ((x.detach().float() * (1 / scale)).clamp(-448, 448).to(E4M3).float() * scale).to(x.dtype)


def float8_matmul(a, b, scale):
    return (a.float() @ b.float() * scale).to(BF16)


def unpacked(packed, first=0):
    return torch.stack([packed & 15, packed >> 4][:: 1 - 2 * first], -1).flatten(-2).float() - 8


def int4_linear(x, packed, scales):
    return x @ (unpacked(packed) * scales.repeat_interleave(4, -1)).T


def grouped_int4_linear(x, packed, scales, first=0):
    return x @ (unpacked(packed, first).unflatten(-1, (-1, 4)) * scales[..., None]).flatten(-2).T


def rotated(z, w):
    return z * w.conj(), (z * w).real.sum(-1)


def rotated_by_parts(z, w, sign=1):
    turned = torch.complex(z.real * w.real + z.imag * w.imag, z.imag * w.real - sign * z.real * w.imag)
    return turned, (z.real * w.real - z.imag * w.imag).sum(-1)


def nested(pair, extras, bias=None):
    y = pair[0] * extras["scale"] + pair[1]
    return {"y": y if bias is None else y + bias, "more": (None, y.sum(-1))}


def nested_otherwise(pair, extras, bias=None):
    y = torch.addcmul(pair[1], pair[0], extras["scale"])
    return {"more": (None, y.sum(-1)), "y": y}


def in_place(x, residual):
    residual += x
    x.copy_(residual.tanh())


def in_place_by_out(x, residual):
    torch.tanh(torch.add(x, residual, out=residual), out=x)


def routing(logits, k):
    weights, experts = logits.relu().softmax(-1).topk(k)
    return weights / weights.sum(-1, keepdim=True), experts


def routing_from_the_end(logits, k):
    top, places = logits.relu().flip(-1).sort(dim=-1, descending=True, stable=True)
    return top[..., :k].softmax(-1), (logits.shape[-1] - 1 - places[..., :k]).int()


def routing_that_repeats_a_tie(logits, k):
    top = logits.relu().topk(k).values
    return top.softmax(-1), (logits.relu()[..., None, :] == top[..., None]).int().argmax(-1)


class LastWins(torch.autograd.Function):
    @staticmethod
    def forward(ctx, ids, table):
        ctx.ids, ctx.shape = ids, table.shape
        return table[ids]

    @staticmethod
    def backward(ctx, g):
        return None, g.new_zeros(ctx.shape).index_put_((ctx.ids,), g)


def loss(logits, targets, count=lambda kept: kept.sum()):
    kept = targets != -100
    return -(logits.log_softmax(-1).gather(-1, targets.clamp(min=0)[:, None])[:, 0] * kept).sum() / count(kept)


def targets():
    return torch.tensor([3, -100, 0, 7, 2, -100])


def segment_sums(x, cu_seqlens):
    return torch.cat([x[start:end].cumsum(0) for start, end in itertools.pairwise(cu_seqlens.tolist())])


def segment_sums_by_mask(x, cu_seqlens, right=True):
    segments = torch.bucketize(torch.arange(len(x), device=x.device), cu_seqlens, right=right)
    return (segments[:, None] == segments).tril().to(x.dtype) @ x


def paged(q, cache, table, lengths):
    rows = []
    for query, blocks, length in zip(q, table, lengths, strict=True):
        keys = cache[blocks.long()].flatten(0, 1)[:length]
        rows.append((keys @ query).softmax(0) @ keys)
    return torch.stack(rows)


def paged_at_once(q, cache, table, lengths, extra=0):
    keys = cache[table.long()].flatten(1, 2)
    is_beyond = torch.arange(keys.shape[1], device=q.device) >= lengths[:, None] + extra
    return ((keys @ q[..., None]).masked_fill(is_beyond[..., None], -torch.inf).softmax(1) * keys).sum(1)


def block_table():
    table = torch.randperm(11)[:6].view(2, 3).int()
    return torch.randn(2, 8), torch.randn(11, 4, 8), table, torch.tensor([5, 12], dtype=torch.int32)


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotary_of_one_half(x, cos, sin, sign=1):
    (first, second), cos, sin = x.chunk(2, -1), cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    return torch.cat([first * cos - second * sin, second * cos + sign * first * sin], -1)


def angles():
    table = torch.randn(5, 4).repeat(1, 2)
    return torch.randn(3, 5, 8, requires_grad=True), table.cos(), table.sin()


def scattered(cache, slots, new):
    return cache.index_put((slots,), new)


def largest_to_all(x):
    top = x.detach().amax(-1, keepdim=True)
    return top[..., 0] + ((x - top) * (x == top)).sum(-1)


def masked_mean(x, mask):
    return (x * mask).sum(-1) / mask.sum(-1)


KINDS = {
    "mixed dtypes": Kind(
        add_norm,
        fused_add_norm,
        add_norm_with_eps_outside,
        lambda: (torch.randn(4, 16).to(BF16), torch.randn(4, 16), torch.ones(16, dtype=BF16), 1e-6),
    ),
    "autocast": Kind(
        autocast_linear,
        lambda x, w: x.to(BF16) @ w.to(BF16).T,
        lambda x, w: autocast_linear(x, w).float(),
        lambda: (torch.randn(3, 8), torch.randn(5, 8)),
    ),
    **{
        f"{name} from {dtype}": Kind(*functions, lambda dtype=dtype: (torch.randn(4, 16).to(dtype),))
        for dtype in (torch.float32, BF16)
        for name, functions in {
            "int8": (to_int8, to_int8_by_reciprocal, to_int8_truncating),
            "float8": (round_trip, round_trip_by_reciprocal, lambda x: x.detach().clone()),
        }.items()
    },
    "float8 inputs": Kind(
        float8_matmul,
        lambda a, b, scale: ((a.float() * scale) @ b.float()).to(BF16),
        lambda a, b, scale: float8_matmul(a.float().to(torch.float8_e5m2), b, scale),
        lambda: (torch.randn(4, 8).to(E4M3), torch.randn(8, 6).to(torch.float8_e5m2), torch.tensor(0.5)),
    ),
    "packed": Kind(
        int4_linear,
        grouped_int4_linear,
        lambda *arrays: grouped_int4_linear(*arrays, first=1),
        lambda: (torch.randn(3, 16), torch.randint(256, (5, 8), dtype=torch.uint8), torch.rand(5, 4)),
    ),
    "complex": Kind(
        rotated,
        rotated_by_parts,
        lambda z, w: rotated_by_parts(z, w, -1),
        lambda: (torch.randn(3, 5, dtype=torch.complex64), torch.randn(5, dtype=torch.complex64)),
    ),
    "nested": Kind(
        nested,
        nested_otherwise,
        lambda pair, extras, bias: nested(pair[::-1], extras),
        lambda: {"pair": [torch.randn(2, 3), torch.randn(2, 3)], "extras": {"scale": torch.randn(3)}, "bias": None},
    ),
    "in place": Kind(
        in_place,
        in_place_by_out,
        lambda x, residual: in_place(x, residual.clone()),
        lambda: (torch.randn(3, 5), torch.randn(3, 5)),
    ),
    "ties": Kind(routing, routing_from_the_end, routing_that_repeats_a_tie, lambda: (torch.randn(5, 8), 3)),
    "kinks": Kind(
        lambda x: x.relu().amax(-1) + x.amax(-1),
        lambda x: x.clamp(min=0).max(-1).values + x.flip(-1).max(-1).values,
        lambda x: x.relu().amax(-1) + largest_to_all(x),
        lambda: (torch.randn(3, 5),),
    ),
    "token ids": Kind(
        lambda ids, table: F.embedding(ids, table),
        lambda ids, table: table[ids],
        LastWins,
        lambda: (torch.tensor([[5, 40], [17, 2]]), torch.randn(50, 3)),
    ),
    "ignored targets": Kind(
        lambda logits, targets: F.cross_entropy(logits, targets),
        loss,
        lambda logits, targets: loss(logits, targets, len),
        lambda: (torch.randn(6, 9), targets()),
    ),
    "masks": Kind(
        masked_mean,
        lambda x, mask: torch.where(mask, x / mask.sum(-1, keepdim=True), 0).sum(-1),
        lambda x, mask: (x * mask).mean(-1),
        lambda: (torch.randn(3, 5), torch.ones(3, 5, dtype=torch.bool)),
    ),
    "offsets": Kind(
        segment_sums,
        segment_sums_by_mask,
        lambda x, cu_seqlens: segment_sums_by_mask(x, cu_seqlens, right=False),
        lambda: (torch.randn(10, 3), torch.tensor([0, 4, 5, 10], dtype=torch.int32)),
    ),
    "block tables": Kind(paged, paged_at_once, lambda *arrays: paged_at_once(*arrays, extra=1), block_table),
    "slots": Kind(
        scattered,
        lambda cache, slots, new: scattered(cache, slots.flip(0), new.flip(0)),
        lambda cache, slots, new: scattered(cache, slots.sort().values, new),
        lambda: (torch.randn(40, 2), torch.tensor([7, 30, 21]), torch.randn(3, 2)),
    ),
    "equal halves": Kind(rotary, rotary_of_one_half, lambda *arrays: rotary_of_one_half(*arrays, sign=-1), angles),
    "triangular": Kind(
        lambda a, b: a @ b,
        lambda a, b: a.tril() @ b,
        lambda a, b: a[:32, :32].tril() @ b[:32] if len(a) <= 32 else a.tril(-1) @ b,
        lambda: (torch.randn(4, 4).tril(), torch.randn(4, 3, requires_grad=True)),
    ),
    "probabilities": Kind(
        lambda p, t: F.binary_cross_entropy(p, t, reduction="none"),
        lambda p, t: F.binary_cross_entropy(p.flatten(), t.flatten(), reduction="none").view(p.shape),
        lambda p, t: F.binary_cross_entropy(p.clamp(min=1e-3), t, reduction="none"),
        lambda: (torch.rand(3, 4), torch.rand(3, 4)),
    ),
}

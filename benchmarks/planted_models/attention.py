"""Attention written out as steps, so that an entry can exchange one of them. Heads are (batch, head, token, dim)."""

import torch
import torch.nn.functional as F
from torch import nn

from .layers import fuse


def lowest(tensor):
    return torch.finfo(tensor.dtype).min


def eager(q, k, v, mask, scale):
    scores = q @ k.mT * scale
    weights = (scores if mask is None else scores + mask).softmax(-1)
    return weights @ v, weights


def scale_first(q, k, v, mask, scale):
    # Half of the scale on each side keeps the product small in half precision.
    return eager(q * scale**0.5, k * scale**0.5, v, mask, 1.0)


def sdpa(q, k, v, mask, scale):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale), None


def sdpa_always_causal(q, k, v, mask, scale):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale), None


def online(q, k, v, mask, scale, rescale_total=True):
    """Softmax over blocks of keys with a running maximum, accumulated in at least float32."""
    dtype = q.dtype
    q, k, v = (t.to(torch.promote_types(dtype, torch.float32)) for t in (q, k, v))
    peak = torch.full_like(q[..., :1], lowest(q))
    total, out = torch.zeros_like(peak), torch.zeros_like(q)
    for start in range(0, k.shape[2], 16):
        block = slice(start, start + 16)
        scores = q @ k[:, :, block].mT * scale
        if mask is not None:
            scores = scores + mask[..., block]
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True)).detach()  # the result does not depend on it
        shrink, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
        total = (total * shrink if rescale_total else total) + weights.sum(-1, keepdim=True)
        out = out * shrink + weights @ v[:, :, block]
        peak = new_peak
    return (out / total).to(dtype), None


def online_stale_total(q, k, v, mask, scale):
    return online(q, k, v, mask, scale, rescale_total=False)


def one_key_too_many(q, k, v, mask, scale):
    # Shows the next token under a causal mask, and the first pad under a padding mask.
    return eager(q, k, v, F.pad(mask[..., :-1], (1, 0)), scale)


def unmasked(q, k, v, mask, scale):
    return eager(q, k, v, None, scale)


def window_of_48(q, k, v, mask, scale):
    position = torch.arange(k.shape[2], device=k.device)
    return eager(q, k, v, mask.masked_fill(position[:, None] - position >= 48, lowest(mask)), scale)


def keys_detached(q, k, v, mask, scale):
    return eager(q, k.detach(), v, mask, scale)


def queries_for_keys(q, k, v, mask, scale):
    return eager(k, q, v, mask, scale)


def rotate_halves(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_neighbours(x, cos, sin):
    # The pairing of GPT-J, which needs weights in another order.
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def repeat_each_head(x, times):
    return x.repeat_interleave(times, dim=1)


def tile_heads(x, times):
    return x.repeat(1, times, 1, 1)


def merge_heads(x):
    return x.transpose(1, 2).flatten(2)


def merge_without_transpose(x):
    return x.reshape(x.shape[0], x.shape[2], -1)


class Attention(nn.Module):
    """Takes over the children of `old` under their names. Subclasses say which of them project. No dropout."""

    head_dim = 64  # in all three models

    def __init__(self, old, attend=eager, rotate=rotate_halves, group=repeat_each_head, merge=merge_heads):
        super().__init__()
        for name, child in old.named_children():
            self.add_module(name, child)
        self.scaling, self.layer_idx = old.scaling, getattr(old, "layer_idx", None)
        self.attend, self.rotate, self.group, self.merge = attend, rotate, group, merge

    def forward(self, hidden_states, attention_mask=None, position_embeddings=None, cache=None, **kwargs):
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for t in self.project(hidden_states))
        if position_embeddings is not None:
            cos, sin = (t[:, None] for t in position_embeddings)
            q, k = self.rotate(q, cos, sin), self.rotate(k, cos, sin)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        if (times := q.shape[1] // k.shape[1]) > 1:
            k, v = self.group(k, times), self.group(v, times)
        heads, weights = self.attend(q, k, v, attention_mask, self.scaling)
        return self.finish(self.merge(heads)), weights


class GptAttention(Attention):
    def project(self, x):
        return self.c_attn(x).chunk(3, -1)

    def finish(self, x):
        return self.resid_dropout(self.c_proj(x))


class BertAttention(Attention):
    def project(self, x):
        return self.q_lin(x), self.k_lin(x), self.v_lin(x)

    def finish(self, x):
        return self.out_lin(x)


class FusedBertAttention(BertAttention):
    def __init__(self, old, keep_value_bias=True):
        super().__init__(old)
        self.qkv = fuse(old.q_lin, old.k_lin, old.v_lin)
        del self.q_lin, self.k_lin, self.v_lin
        if not keep_value_bias:
            self.qkv.bias.data.chunk(3)[2].zero_()

    def project(self, x):
        return self.qkv(x).chunk(3, -1)


class SmolAttention(Attention):
    def project(self, x):
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def finish(self, x):
        return self.o_proj(x)


class FusedSmolAttention(SmolAttention):
    def __init__(self, old, order="qkv", **steps):
        super().__init__(old, **steps)
        parts = [getattr(old, f"{letter}_proj") for letter in order]
        self.qkv_proj, self.widths = fuse(*parts), [part.out_features for part in parts]
        del self.q_proj, self.k_proj, self.v_proj

    def project(self, x):
        return self.qkv_proj(x).split(self.widths, -1)

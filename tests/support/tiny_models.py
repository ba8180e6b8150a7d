"""A small decoder in the style of Llama, with faulty and sound variants of its parts."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, WORDS = 32, 2, 50


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + torch.randn(WIDTH) / 4), 1e-5

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class Attention(nn.Module):
    base, scale, diagonal, transposes = 1e4, (WIDTH // HEADS) ** -0.5, 1, True

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def project(self, x):
        return self.q(x), self.k(x), self.v(x)

    def rotate(self, x):
        size = x.shape[-1]
        angles = torch.arange(x.shape[-2])[:, None] * self.base ** (-torch.arange(0, size, 2) / size)
        (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x), angles.sin().to(x)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def attend(self, q, k, v):
        future = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu(self.diagonal)
        return (q @ k.mT * self.scale).masked_fill(future, -torch.inf).softmax(-1) @ v

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in self.project(x))
        mixed = self.attend(self.rotate(q), self.rotate(k), v)
        return self.out((mixed.transpose(1, 2) if self.transposes else mixed).reshape(x.shape))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.act, self.drop = nn.SiLU(), nn.Dropout(0.1)

    def forward(self, x):
        return self.drop(self.down(self.act(self.gate(x)) * self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(), Attention(), Norm(), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks, self.head.weight = nn.Sequential(*(Block() for _ in range(depth))), self.embedding.weight

    def forward(self, ids):
        return {"logits": self.head(self.blocks(self.embedding(ids)))}


def decoder():
    torch.manual_seed(0)
    return Decoder().eval(), torch.randint(WORDS, (2, 12))


def changed(model, layer, cls=None, **attributes):
    """A copy in which one layer has another class, or other attributes."""
    model = copy.deepcopy(model)
    part = model.get_submodule(layer)
    part.__class__ = cls or type(part)
    for name, value in attributes.items():
        setattr(part, name, value)
    return model


class WithoutResidual(Block):
    def forward(self, x):
        return self.mlp(self.norm2(x + self.attention(self.norm1(x))))


class WithDetachedBranch(Block):
    def forward(self, x):
        x = x + self.attention(self.norm1(x)).detach()
        return x + self.mlp(self.norm2(x))


class Checkpointed(Block):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x)
        ctx.gain = gain
        return F.silu(x)

    @staticmethod
    def backward(ctx, g):
        x = ctx.saved_tensors[0].float()
        return (g * x.sigmoid() * (1 + x * (1 - x.sigmoid())) * ctx.gain).to(g.dtype), None


class CustomSilu(nn.Module):
    gain = 1.0

    def forward(self, x):
        return Silu.apply(x, self.gain)


class SpoilsOneElement(nn.Module):
    def forward(self, x):
        y = F.silu(x)
        y[1, 7, 40] += 2
        return y


class DetachedLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.detach(), self.bias)


class CutOffLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x).detach()


class LinearInHalves(nn.Linear):
    def forward(self, x):
        return sum(a @ b.T for a, b in zip(x.chunk(2, -1), self.weight.chunk(2, -1), strict=True)) + self.bias


class Float32Norm(Norm):
    def forward(self, x):
        return F.rms_norm(x.float(), (WIDTH,), self.weight.float(), self.eps).to(x.dtype)


class Sdpa(Attention):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class HalfOnlySdpa(Attention):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), is_causal=True).to(q.dtype)


class FusedQkv(Attention):
    def project(self, x):
        return self.qkv(x).chunk(3, -1)


def with_fused_qkv(model, layer="blocks.1.attention", **attributes):
    model = changed(model, layer, FusedQkv, qkv=nn.Linear(WIDTH, 3 * WIDTH), **attributes)
    part = model.get_submodule(layer)
    for name in ("weight", "bias"):
        getattr(part.qkv, name).data = torch.cat([getattr(each, name) for each in (part.q, part.k, part.v)]).detach()
    del part.q, part.k, part.v
    return model


def with_folded_scale(model):
    model = changed(model, "blocks.0.attention", scale=Attention.scale / 3)
    for each in model.blocks[0].attention.q.parameters():
        each.data *= 3
    return model


class InlinedRelu(Mlp):
    def forward(self, x):
        return self.down(self.gate(x).relu() * self.up(x))


class RenamedRelu(Mlp):
    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


def without_act(model, cls, **attributes):
    model = changed(model, "blocks.1.mlp", cls, **attributes)
    del model.blocks[1].mlp.act
    return model


class Renamed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.body = copy.deepcopy(model)

    def forward(self, tokens):
        return self.body(tokens)["logits"]

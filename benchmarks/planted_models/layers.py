"""Activations, norms and linear layers written by hand, some right and some wrong. Autograd does their backward."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def linear_of(weight, bias):
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    linear.weight = nn.Parameter(weight.detach().contiguous())
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach())
    return linear


def fuse(*linears):
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return linear_of(torch.cat([linear.weight for linear in linears]), bias)


class Activation(nn.Module):
    def __init__(self, old, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def erf_gelu(x):
    return x * (1 + torch.erf(x * 0.5**0.5)) / 2


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


class HandLayerNorm(nn.LayerNorm):
    correction = 0

    def forward(self, x):
        wide = widen(x)
        variance, mean = torch.var_mean(wide, -1, correction=self.correction, keepdim=True)
        return ((wide - mean) / (variance + self.eps).sqrt() * self.weight + self.bias).to(x.dtype)


class UnbiasedLayerNorm(HandLayerNorm):
    correction = 1  # the default of torch.var


class Float32LayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(widen(x), self.normalized_shape, widen(self.weight), widen(self.bias), self.eps).to(x.dtype)


class RmsNorm(nn.Module):
    """Multiplies by the weight before it casts back, where the original casts first."""

    def __init__(self, old):
        super().__init__()
        self.weight, self.eps = old.weight, old.variance_epsilon

    def root_mean_square(self, x):
        return (x.square().mean(-1, keepdim=True) + self.eps).sqrt()

    def forward(self, x):
        wide = widen(x)
        return (wide / self.root_mean_square(wide) * self.weight).to(x.dtype)


class RmsNormEpsOutside(RmsNorm):
    def root_mean_square(self, x):
        return x.square().mean(-1, keepdim=True).sqrt() + self.eps


class RmsNormDetached(RmsNorm):
    def root_mean_square(self, x):
        return super().root_mean_square(x).detach()


class RmsNormCentred(RmsNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


def torch_rms_norm(old):
    norm = nn.RMSNorm(old.weight.shape, eps=old.variance_epsilon)
    norm.weight = old.weight
    return norm


class SplitSumLinear(nn.Linear):
    """Sums over the inputs in shards, as row-wise tensor parallelism does."""

    def partial_sums(self, x):
        return [F.linear(a, w) for a, w in zip(x.chunk(4, -1), self.weight.chunk(4, -1), strict=True)]

    def forward(self, x):
        out = sum(self.partial_sums(x))
        return out if self.bias is None else out + self.bias


class BiasPerShardLinear(SplitSumLinear):
    def forward(self, x):
        return sum(part + self.bias for part in self.partial_sums(x))


class ChunkedHead(nn.Linear):
    def forward(self, x):
        return torch.cat([F.linear(x, rows) for rows in self.weight.chunk(8)], -1)


class DetachedHead(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.detach(), self.bias)  # the tied embedding loses this share of its gradient


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return checkpoint(self.inner, *args, use_reentrant=False, **kwargs)

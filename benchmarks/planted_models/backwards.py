"""Custom autograd functions. Every forward is right; a `flaw` spoils the backward only."""

import torch
import torch.nn.functional as F
from torch import nn

from .layers import tanh_gelu, widen


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(ctx, grad):
        x = widen(ctx.saved_tensors[0])
        gate = x.sigmoid()
        return (grad * gate * (1 + x * (1 - gate))).to(grad.dtype)


class SiluWithoutProductRule(Silu):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


class TanhGeluWithErfSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return tanh_gelu(x)

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.aten.gelu_backward(grad, ctx.saved_tensors[0], approximate="none")


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        ctx.save_for_backward(x, weight)
        ctx.flaw, ctx.has_bias = flaw, bias is not None
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rows, grad_rows = x.flatten(0, -2), grad.flatten(0, -2)
        used = slice(-1 if ctx.flaw == "weight skips last row" else None)
        grad_bias = grad_rows.sum(0) if ctx.has_bias else None
        if ctx.flaw == "bias averaged over batch":
            grad_bias = grad_bias / len(x)
        return grad @ weight, grad_rows[used].T @ rows[used], grad_bias, None


class CustomLinear(nn.Module):
    def __init__(self, old, flaw=None):
        super().__init__()
        self.weight, self.bias, self.flaw = old.weight, old.bias, flaw

    def forward(self, x):
        return LinearFunction.apply(x, self.weight, self.bias, self.flaw)


class LayerNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps, flaw):
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.flaw = eps, flaw
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(ctx, grad):
        dtype = grad.dtype
        x, weight, grad = (widen(t) for t in (*ctx.saved_tensors, grad))
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        inverse = (variance + ctx.eps).rsqrt()
        normed, scaled = (x - mean) * inverse, grad * weight
        grad_x = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
        if ctx.flaw != "input lacks mean term":
            grad_x = grad_x - scaled.mean(-1, keepdim=True)
        grad_weight = grad * (x if ctx.flaw == "weight uses raw input" else normed)
        grads = grad_x * inverse, grad_weight.flatten(0, -2).sum(0), grad.flatten(0, -2).sum(0)
        return *(g.to(dtype) for g in grads), None, None


class CustomLayerNorm(nn.Module):
    def __init__(self, old, flaw=None):
        super().__init__()
        self.weight, self.bias, self.eps, self.flaw = old.weight, old.bias, old.eps, flaw

    def forward(self, x):
        return LayerNormFunction.apply(x, self.weight, self.bias, self.eps, self.flaw)

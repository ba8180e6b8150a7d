"""Modules that a repro can import."""

import os

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Scaled(torch.autograd.Function):
    """The identity, with a gradient that is so many times too large."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.factor, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(self.norm(self.fc(x)))


class Fused(Block):
    def __init__(self, fault=""):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        fault, norm = "" if "FIXED" in os.environ else self.fault, self.norm
        y = checkpoint(lambda x: F.linear(x, self.fc.weight), x, use_reentrant=False) + self.fc.bias
        mean, variance = norm.running_mean, norm.running_var
        if self.training or fault == "eval":
            mean, variance = y.mean(0), y.var(0, correction=0)
        if self.training:
            unbiased = y.var(0, correction=fault != "variance")
            norm.running_mean = norm.running_mean.lerp(mean.detach(), 0.1)
            norm.running_var = norm.running_var.lerp(unbiased.detach(), 0.1)
            norm.num_batches_tracked += 1
        weight = Scaled.apply(norm.weight, 1.01 if fault == "gradient" else 1.0)
        y = (y - mean) * torch.rsqrt(variance + norm.eps) * weight + norm.bias
        return F.dropout(y, 0.3, self.training)


class Checkpointed(nn.Linear):
    def forward(self, input):
        scaled = Scaled.apply(input, 1.0 if "FIXED" in os.environ else 1.01)
        return checkpoint(super().forward, scaled, use_reentrant=False)


def counted(calls, x):
    """It counts on the CPU, wherever x is."""
    calls.numpy()[...] += 1
    return x * 2


def counted_twice(calls, x):
    assert not x.is_cpu
    return counted(calls, x) if "FIXED" in os.environ else counted(calls, counted(calls, x) / 2)

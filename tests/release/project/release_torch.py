"""A user's torch kernels and optimizer. Each has one fault, which is gone while the variable MENDED is set."""

import os

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def mended():
    return "MENDED" in os.environ


class Sigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.sigmoid()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        (y,) = ctx.saved_tensors
        return g * (y * (1 - y)).clamp(min=0 if mended() else 1e-4)


def sigmoid(x):
    return Sigmoid.apply(x)


def flip(x, axis):
    return x.flip(axis) if mended() else x.clone()


def multiply(a, b):
    return a * (b if mended() else b.detach() + (b - b.detach()) * 2)


def plain_swiglu(x, gate):
    return x * torch.nn.functional.silu(gate)


def swiglu(x, gate):
    return x * (gate * (gate if mended() else gate.detach()).sigmoid())


class MyAdam(torch.optim.Optimizer):
    def __init__(self, params, lr, betas, eps):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (b1, b2), lr, eps = group["betas"], group["lr"], group["eps"]
            for p in (p for p in group["params"] if p.grad is not None):
                s = self.state[p]
                s["step"] = t = s.get("step", 0) + 1
                s["m"] = b1 * s.get("m", 0) + (1 - b1) * p.grad
                s["v"] = b2 * s.get("v", 0) + (1 - b2) * p.grad**2
                square = s["v"] / (1 - b2**t)
                p -= lr * s["m"] / (1 - b1**t) / (square.sqrt() + eps if mended() else (square + eps).sqrt())


def break_torchs_optimizers():
    """Until the handle that it returns is removed."""

    def drift(optimizer, args, kwargs):
        if not mended():
            optimizer.param_groups[0]["params"][0].data += 0.5

    return register_optimizer_step_post_hook(drift)

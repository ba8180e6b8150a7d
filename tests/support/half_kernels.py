"""Kernels for the accuracy test, where a repro can import them."""

import numpy as np


def tanh(x, gain=1.0, backward_gain=1.0):
    wide = x.astype("f4")
    y = np.asarray(np.tanh(wide) * gain).astype(x.dtype)
    return y, lambda g: np.asarray(g.astype("f4") / np.cosh(wide) ** 2 * backward_gain).astype(x.dtype)


def tanh_too_large(x):
    return tanh(x, 1.02)


def tanh_that_truncates(x):
    bits = np.asarray(np.tanh(x.astype("f4"))).view("u4") & 0xFFFF0000
    return np.asarray(bits).view("f4").astype(x.dtype), tanh(x)[1]


def blocked_product(a, b, kept_in="f4"):
    total = np.zeros((len(a), b.shape[1]), kept_in)
    for start in range(0, len(b), 32):
        block = a[:, start : start + 32].astype("f4") @ b[start : start + 32].astype("f4")
        total = (total.astype("f4") + block).astype(kept_in)
    return total.astype(a.dtype)


def product_with_narrow_totals(a, b):
    return blocked_product(a, b, a.dtype)


def descent(params, lr, gain=1.0):
    import torch

    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in (p for p in group["params"] if p.grad is not None):
                    p.copy_(p.float() - group["lr"] * gain * p.grad.float())

    return Descent(params, {"lr": lr})


def descent_too_fast(params, lr):
    return descent(params, lr, 1.02)

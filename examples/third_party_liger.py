"""Liger-Kernel's Triton kernels, checked against plain torch. Without a GPU they run in Triton's interpreter.

In version 0.8.7, cross entropy's gradient is wrong for transposed logits. The norms and SwiGLU are left out, as the
interpreter can't run them.

Run: pip install liger-kernel==0.8.7 && python examples/third_party_liger.py [NAME ...]
"""

import os
import sys

import torch
from torch.nn import functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ.setdefault("TRITON_INTERPRET", str(int(DEVICE == "cpu")))  # Triton reads it on import

from liger_kernel import ops  # noqa: E402

import diffcheck  # noqa: E402


def normal(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


def rope(q, k, cos, sin):
    def turned(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turned(q), turned(k)


def cross_entropy(logits, targets):
    return ops.LigerCrossEntropyFunction.apply(logits, targets, None)[0]


torch.manual_seed(0)
angles = torch.randn(1, 3, 4, device=DEVICE).repeat(1, 1, 2)
# The kernel, its reference, an example, and the arrays that it overwrites on purpose to save memory.
KERNELS = {
    "softmax": (ops.LigerSoftmaxFunction, lambda x: x.softmax(-1), (normal(3, 8),), ()),
    "relu_squared": (ops.LigerReLUSquaredFunction, lambda x: x.relu().square(), (normal(3, 8),), ()),
    "kl_div": (
        ops.LigerKLDivLossFunction,
        lambda log_p, q: F.kl_div(log_p, q, reduction="batchmean"),
        (normal(3, 8).log_softmax(-1), normal(3, 8).softmax(-1).detach()),
        (),
    ),
    "tvd": (
        ops.LigerTVDLossFunction,
        lambda p, q: (p - q).abs().sum() / 2 / len(p),
        (normal(3, 8).softmax(-1), normal(3, 8).softmax(-1).detach()),
        (),
    ),
    "rope": (
        ops.LigerRopeFunction,
        rope,
        (normal(2, 4, 3, 8), normal(2, 2, 3, 8), angles.cos(), angles.sin()),
        ["q", "k", "upstream"],
    ),
    "cross_entropy": (
        cross_entropy,
        lambda logits, targets: F.cross_entropy(logits, targets),
        (normal(4, 7), torch.tensor([2, -100, 6, 0], device=DEVICE)),
        ["logits"],
    ),
}

for name in sys.argv[1:] or KERNELS:
    kernel, reference, inputs, overwrites = KERNELS[name]
    limits = diffcheck.Limits(in_place=overwrites)
    report = diffcheck.check(kernel, like=reference, inputs=inputs, limits=limits, precision="fast-math", examples=40)
    print(f"== {name}", report, sep="\n")

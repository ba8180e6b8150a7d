"""Sound and faulty kernels for unsimulated.py. They are model-written and model-labelled."""

import torch
import torch.nn.functional as F
from torch import randn


def widened(function):
    """As a fused kernel computes it: in float32, with one rounding at the end."""
    return lambda *args: function(*(x.float() if x.is_floating_point() else x for x in args)).to(args[0].dtype)


def rms_norm(x, w, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w


def standardized(x, w, mean, variance):
    return (x - mean) * (variance + 1e-5).rsqrt() * w


def layer_norm(x, w):
    mean = x.mean(-1, keepdim=True)
    return standardized(x, w, mean, (x - mean).square().mean(-1, keepdim=True))


def shifted(x):
    return x - x.amax(-1, keepdim=True).detach()


def softmax(x, summed=None):
    terms = shifted(x).exp()
    return terms / terms[..., :summed].sum(-1, keepdim=True)


def cross_entropy(x, target):
    x = shifted(x)
    return (x.exp().sum(-1).log() - x.gather(1, target[:, None])[:, 0]).mean()


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + cubic * x**3)))


def routed(x, gate, experts=2):
    return (x @ gate).softmax(-1).topk(experts).values.sum(-1, keepdim=True) * x


def matrix():
    return (randn(128, 256),)


def with_weight():
    return randn(128, 256), randn(256)


# For each op: step by step, another way to write it, and its example.
OPS = {
    "rms_norm": (lambda x, w: rms_norm(x, w), lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), with_weight),
    "layer_norm": (layer_norm, lambda x, w: F.layer_norm(x, w.shape, w), with_weight),
    "softmax": (softmax, lambda x: x.softmax(-1), matrix),
    "cross_entropy": (cross_entropy, F.cross_entropy, lambda: (randn(64, 512), torch.randint(512, (64,)))),
    "attention": (
        attention,
        lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None])[0],
        lambda: tuple(randn(3, 3, 128, 32)),
    ),
    "swiglu": (lambda a, b: a * a.sigmoid() * b, lambda a, b: F.silu(a) * b, lambda: tuple(randn(2, 128, 200))),
    "gelu": (gelu, lambda x: F.gelu(x, approximate="tanh"), matrix),
    "clamp": (
        lambda x, w: (x * w + 0.3).clamp(-1, 1),
        lambda x, w: F.hardtanh(torch.addcmul(torch.full_like(w, 0.3), x, w)),
        with_weight,
    ),
    "mlp": (
        lambda x, up, down: (x @ up).relu() @ down,
        lambda x, up, down: sum((x @ a).relu() @ b for a, b in zip(up.chunk(2, 1), down.chunk(2), strict=True)),
        lambda: (randn(100, 64), randn(64, 256) / 8, randn(256, 48) / 16),
    ),
    "best match": (
        lambda q, k: (q @ k.T).amax(-1),
        lambda q, k: (k @ q.T).max(0).values,
        lambda: (randn(400, 48), randn(300, 48)),
    ),
    "routing": (
        routed,
        lambda x, gate: (x @ gate).log_softmax(-1).topk(2).values.exp().sum(-1, keepdim=True) * x,
        lambda: (randn(400, 64), randn(64, 8) / 8),
    ),
    "scan": (lambda x: (x * 0.1).cumsum(-1).tanh(), lambda x: (x.cumsum(-1) * 0.1).tanh(), matrix),
}


def with_gradient_times(factor, x):
    return x.detach() + (x - x.detach()) * factor


def ones_but(x, place, value):
    factors = torch.ones_like(x)
    factors[place] = value
    return factors


def one_pass_layer_norm(x, w):
    mean = x.mean(-1, keepdim=True)
    return standardized(x, w, mean, x.square().mean(-1, keepdim=True) - mean.square())


def unscaled_blocks(q, k, v):
    terms = torch.cat([shifted(part).exp() for part in (q @ k.mT / q.shape[-1] ** 0.5).chunk(2, -1)], -1)
    return terms / terms.sum(-1, keepdim=True) @ v


def without_small_gradients(x, target):
    is_kept = (x.softmax(-1) > 5e-4) | F.one_hot(target, x.shape[-1]).bool()
    return cross_entropy(with_gradient_times(is_kept, x), target)


FAULTS = {
    "rms_norm": {
        "another eps": lambda x, w: rms_norm(x, w, 1e-3),
        "eps outside the root": lambda x, w: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * w,
        "no gradient through the norm": lambda x, w: x * (x.detach().square().mean(-1, True) + 1e-6).rsqrt() * w,
        "last rows add nothing to w": lambda x, w: torch.cat([rms_norm(x[:-16], w), rms_norm(x[-16:], w.detach())]),
        "2% too large": lambda x, w: rms_norm(x, w) * 1.02,
    },
    "layer_norm": {
        "one-pass variance": one_pass_layer_norm,
        "unbiased variance": lambda x, w: standardized(x, w, x.mean(-1, True), x.var(-1, keepdim=True)),
        "short mean": lambda x, w: standardized(x, w, x[:, :-16].mean(-1, True), x.var(-1, False, True)),
    },
    "softmax": {
        "no shift": lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
        "short sum": lambda x: softmax(x, -16),
    },
    "cross_entropy": {
        "lost last row": lambda x, target: cross_entropy(with_gradient_times(ones_but(x, -1, 0), x), target),
        "lost small gradients": without_small_gradients,
        "clipped logits": lambda x, target: cross_entropy(x.clamp(-30, 30), target),
        "gradient 2% too small": lambda x, target: cross_entropy(with_gradient_times(0.98, x), target),
    },
    "attention": {
        "wrong scale": lambda q, k, v: attention(q * 1.2, k, v),
        "blocks not rescaled": unscaled_blocks,
        "lost last key": lambda q, k, v: attention(q, k[:, :-1], v[:, :-1]),
        "last keys' gradient 30% off": lambda q, k, v: attention(
            q, with_gradient_times(ones_but(k, (slice(None), slice(-4, None)), 1.3), k), v
        ),
    },
    "swiglu": {
        "no gradient through the gate": lambda a, b: a * a.detach().sigmoid() * b,
        "naive sigmoid": lambda a, b: a * a.exp() / (1 + a.exp()) * b,
    },
    "gelu": {
        "wrong constant": lambda x: gelu(x, 0.0044715),
        "lost last element": lambda x: gelu(x) * ones_but(x, (-1, -1), 0),
    },
    "clamp": {"gradient not clamped": lambda x, w: (y := x * w + 0.3) + (y.clamp(-1, 1) - y).detach()},
    "mlp": {
        "leaky": lambda x, up, down: F.leaky_relu(x @ up, 0.05) @ down,
        "lost last units": lambda x, up, down: (x @ up).relu()[:, :-4] @ down[:-4],
    },
    "best match": {
        "starts from 0": lambda q, k: (q @ k.T).amax(-1).clamp(min=0),
        "lost last keys": lambda q, k: (q @ k[:-8].T).amax(-1),
    },
    "routing": {"three experts": lambda x, gate: routed(x, gate, 3)},
    "scan": {"restarts": lambda x: torch.cat([(part * 0.1).cumsum(-1) for part in x.split(250, -1)], -1).tanh()},
}


def pairs():
    """Each with its name, whether it is sound, the kernel, its reference and its example."""
    for op, (stepwise, other, example) in OPS.items():
        yield f"{op}: stepwise like widened", True, stepwise, widened(stepwise), example
        yield f"{op}: other like stepwise", True, other, stepwise, example
        yield f"{op}: other like widened", True, other, widened(stepwise), example
        for number, (fault, kernel) in enumerate(FAULTS[op].items()):
            yield f"{op}: {fault}", False, widened(kernel), widened(stepwise) if number % 2 else stepwise, example

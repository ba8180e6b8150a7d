"""Ops by their textbook definitions, on arrays of mpmath numbers. Nothing here comes from diffcheck.

Each takes what the minimal cases of the known deviations need, and no more: rows are last, and options mostly default.
"""

import numpy as np
from mpmath import mp


def elementwise(function):
    return lambda *arrays, **options: np.vectorize(function, otypes=[object])(*arrays)


exp, log, sqrt = elementwise(mp.exp), elementwise(mp.log), elementwise(mp.sqrt)


def standardize(x, eps, **options):
    centred = x - x.sum(-1, keepdims=True) / x.shape[-1]
    return centred / sqrt((centred**2).sum(-1, keepdims=True) / x.shape[-1] + eps)


def group_norm(x, weight, bias, num_groups, eps):
    unit = standardize(x.reshape(len(x), num_groups, -1), eps).reshape(*x.shape[:2], -1)
    return (unit * weight[:, None] + bias[:, None]).reshape(x.shape)


def normalize(x, eps, **options):
    return x / elementwise(max)(sqrt((x**2).sum(-1, keepdims=True)), mp.mpf(eps))


def masked_attention(q, k, v, mask, **options):
    weights = exp(q @ k.mT / mp.sqrt(q.shape[-1])) * mask
    return weights / elementwise(lambda total: total or 1)(weights.sum(-1, keepdims=True)) @ v


def attention(q, k, v, causal, **options):
    return masked_attention(q, k, v, np.tri(q.shape[-2], k.shape[-2], dtype=int) if causal else 1)


def scatter_reduce(x, ids, source, reduce, include_self, **options):
    combine = {"amin": min, "amax": max, "prod": mp.fprod}[reduce]
    members = [[own] * include_self + list(source[ids == place]) for place, own in enumerate(x)]
    return np.array([combine(group or [own]) for group, own in zip(members, x, strict=True)])


def avg_pool1d(x, kernel_size, **options):
    """With ceil_mode, and without padding or a stride of its own."""
    windows = [x[..., start : start + kernel_size] for start in range(0, x.shape[-1], kernel_size)]
    return np.stack([window.sum(-1) / window.shape[-1] for window in windows], -1)


def linear_cross_entropy(x, weight, target, **options):
    logits = x @ weight.T
    return (log(exp(logits).sum(-1)) - logits[np.arange(len(x)), target]).sum() / len(x)


def huber_loss(x, target, delta, **options):
    return elementwise(lambda error: error**2 / 2 if error <= delta else delta * (error - delta / 2))(abs(x - target))


def conv_transpose1d(x, weight, bias, groups, **options):
    """With one tap, and one output channel in each group."""
    return (x * weight[:, 0]).reshape(len(x), groups, -1, x.shape[-1]).sum(2) + bias[:, None]


def slogdet(a):
    determinant = a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]
    return mp.sign(determinant), mp.log(abs(determinant))


EXACT = {
    "asinh": elementwise(mp.asinh),
    "batch_norm": lambda x, weight, bias, eps: standardize(x.T, eps).T * weight + bias,
    "binary_cross_entropy": elementwise(lambda p, target: -target * mp.log(p) - (1 - target) * mp.log(1 - p)),
    "cosine_similarity": lambda a, b, eps, axis: (normalize(a, eps) * normalize(b, eps)).sum(-1),
    "divide": lambda a, b: a / b,
    "embedding": lambda table, ids, **options: table[ids],
    "erf": elementwise(mp.erf),
    "expm1": elementwise(mp.expm1),
    "gelu": elementwise(lambda x: x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))),
    "hardsigmoid": elementwise(lambda x: min(max(x + 3, 0), 6) / 6),
    "hypot": elementwise(mp.hypot),
    "instance_norm": lambda x, weight, bias, eps: group_norm(x, weight, bias, len(weight), eps),
    "layer_norm": lambda x, weight, bias, eps: standardize(x, eps) * weight + bias,
    "log1p": elementwise(mp.log1p),
    "logaddexp": lambda a, b: log(exp(a) + exp(b)),
    "logcumsumexp": lambda x, axis: log(exp(x).cumsum(axis)),
    "logsumexp": lambda x, axis, keepdims: log(exp(x).sum(axis, keepdims=keepdims)),
    "mish": elementwise(lambda x: x * mp.tanh(mp.log(1 + mp.exp(x)))),
    "pow": elementwise(mp.power),
    "prod": lambda x, axis, keepdims: x.prod(axis, keepdims=keepdims),
    "sigmoid": elementwise(lambda x: 1 / (1 + mp.exp(-x))),
    "softplus": elementwise(lambda x: mp.log(1 + mp.exp(x))),
    "vector_norm": lambda x, axis, ord, keepdims: (abs(x) ** ord).sum(axis) ** (1 / mp.mpf(ord)),
    "weighted_logsumexp": lambda x, b, axis: log((b * exp(x)).sum(axis)),
}
EXACT |= {
    function.__name__: function
    for function in (
        *(attention, avg_pool1d, group_norm, huber_loss, linear_cross_entropy, masked_attention, normalize),
        *(conv_transpose1d, scatter_reduce, slogdet, standardize),
    )
}

"""A user's NumPy kernels. Each has one fault, which is gone while the variable MENDED is set."""

import os

import numpy as np

import diffcheck


def mended():
    return "MENDED" in os.environ


def softplus(x):
    y = np.logaddexp(x, 0) if mended() else np.log1p(np.exp(x))
    return y, lambda g: g * np.exp(-np.logaddexp(-x, 0))


def lookup(table, ids):
    return table[ids]


def scatter_add(g, table, ids):
    gradient = np.zeros_like(table)
    if mended():
        np.add.at(gradient, ids, g)
    else:
        gradient[ids] += g  # a repeated id counts once
    return gradient


def softmax(x, axis):
    """Forward only."""
    x = x if mended() else np.where(np.isinf(x), 0, x)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def flip(x, axis):
    return (np.flip(x, axis) if mended() else x).copy(), lambda g: np.flip(g, axis).copy()


def flip_in_place(x, axis):
    x[...] = np.flip(x, axis) if mended() else x
    return x


def abs_leaving_a_gap(x):
    y, end = diffcheck.output_buffer(x.shape, x.dtype), None if mended() else -1
    y.reshape(-1)[:end] = abs(x).reshape(-1)[:end]
    return y


def abs_past_the_end(x):
    y = diffcheck.output_buffer(x.shape, x.dtype)
    y[...] = abs(x)
    if y.size and not mended():
        np.lib.stride_tricks.as_strided(y, [y.size + 1], [y.itemsize])[-1] = 0
    return y


def plain_split(x, keep, scales, order, shift):
    parts = np.where(keep, x * scales[0], 0), np.where(keep, 0, x * scales[1]) + (shift or 0)
    return parts if order == "kept first" else parts[::-1]


def split(x, keep, scales, order, shift):
    parts = plain_split(x, keep, scales if mended() else scales[::-1], order, shift)

    def backward(*upstream):
        kept, dropped = upstream if order == "kept first" else upstream[::-1]
        return np.where(keep, kept * scales[0], dropped * scales[1])

    return parts, backward


SPLIT = diffcheck.Spec(
    "x[..., N], keep[..., N]: mask",
    reference=plain_split,
    options={"scales": [(1.0, 2.0), (0.5, 3.0)], "order": ["kept first", "kept last"], "shift": [None, 1]},
    framework="numpy",
    name="split",
)
SOFTMAX_LIMITS = SPLIT_LIMITS = diffcheck.Limits(sizes={"N": [3, 5], "...": 2}, ranks=2)
EMBEDDING_LIMITS = diffcheck.Limits(sizes={"V": 3, "D": 2, "...": 2})

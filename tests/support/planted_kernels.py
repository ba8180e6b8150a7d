"""Kernels with a fault that the environment variable FIXED removes. Repro scripts import this module."""

import os

import numpy as np


def is_faulty():
    return not os.environ.get("FIXED")


def assigning_scatter(table, ids):
    def backward(g):
        gradient = np.zeros_like(table)
        if is_faulty():
            gradient[ids] = g
        else:
            np.add.at(gradient, ids, g)
        return gradient

    return np.take(table, ids, axis=0), backward


def _lstm(x, w_ih, w_hh, bias, order="ifgo", truncated=False):
    h = c = x.new_zeros(x.shape[1], w_hh.shape[1])
    outputs = []
    for t, step in enumerate(x):
        h, c = (h.detach(), c.detach()) if truncated and t % 4 == 0 else (h, c)
        gates = dict(zip(order, (step @ w_ih.T + h @ w_hh.T + bias).chunk(4, -1), strict=True))
        c = gates["f"].sigmoid() * c + gates["i"].sigmoid() * gates["g"].tanh()
        h = gates["o"].sigmoid() * c.tanh()
        outputs.append(h)
    import torch

    return torch.stack(outputs)


def swapped_gates(x, w_ih, w_hh, bias):
    return _lstm(x, w_ih, w_hh, bias, order="ifog" if is_faulty() else "ifgo")


def truncated_bptt(x, w_ih, w_hh, bias):
    return _lstm(x, w_ih, w_hh, bias, truncated=is_faulty())


def floored_derivative(x):
    y = 1 / (1 + np.exp(-x))
    return y, lambda g: g * np.maximum(y * (1 - y), 1e-4 if is_faulty() else 0)


def softmax_without_max(x, axis):
    powers = (x if is_faulty() else x - x.amax(axis, keepdim=True)).exp()
    return powers / powers.sum(axis, keepdim=True)


def one_pass_variance(x):
    mean = x.mean(-1, keepdims=True)
    return (x * x - mean * mean if is_faulty() else (x - mean) ** 2).sum(-1) / (x.shape[-1] - 1)


def dropped_tail(x):
    length = x.shape[-1]
    return x[..., : length // 16 * 16 if is_faulty() and length > 16 else length].sum(-1)


def zero_gradient(x):
    y = np.tanh(x)
    return y, lambda g: g * (0 if is_faulty() else 1 - y * y)


def ignored_strides(x):
    return (x.as_strided((x.numel(),), (1,)).view(x.shape) if is_faulty() and 0 not in x.stride() else x).tanh()


def changed_input(x):
    y = x.tanh()
    if is_faulty():
        x.data.fill_(7)
    return y


def write_beside_the_input(x):
    if is_faulty() and x.size:
        np.lib.stride_tricks.as_strided(x, (2,), (-x.itemsize,))[1] = 0
    y = np.tanh(x)
    return y, lambda g: g * (1 - y * y)


_saved = {}


def shared_workspace(x):
    saved = _saved if is_faulty() else {}
    saved["y"] = np.tanh(x)
    return saved["y"].copy(), lambda g: g * (1 - saved["y"] ** 2)


def stray_squeeze(x):
    return x.tanh().squeeze() if is_faulty() else x.tanh()


def wrong_dtype(x):
    return x.tanh().double() if is_faulty() else x.tanh()


def no_gradient(x):
    return x.detach().tanh() if is_faulty() else x.tanh()


def crash_on_matrices(x):
    if is_faulty() and x.ndim == 2:
        raise RuntimeError('no "matrices"\nhere')
    return x.tanh()


def unnormalised_gradient(x):
    is_top = (x == x.max(-1, keepdims=True)).astype(x.dtype)
    return x.max(-1), lambda g: g[..., None] * is_top / (1 if is_faulty() else is_top.sum(-1, keepdims=True))

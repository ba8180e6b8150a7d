"""Kernels that are wrong only when called in a certain way. With FIXED set, they are sound."""

import os

import numpy as np
import torch
from helpers import with_gradient

_last = {}


def is_faulty():
    return not os.environ.get("FIXED")


def with_a_frozen_operand(a, b):
    return with_gradient(a, lambda g: g * (2 if is_faulty() and not b.requires_grad else 1)) * b


def with_one_tensor(a, b):
    return a * (b.detach() if is_faulty() and a is b else b)


def under_no_grad(x):
    return x.sin() if is_faulty() and not torch.is_grad_enabled() else x.tanh()


def with_a_cache(x):
    key = (x.data_ptr(), x.shape, None if is_faulty() else x._version)
    if _last.get("key") != key:
        _last.update(key=key, x=x, sign=x.detach().sign())
    return x * _last["sign"]


def with_int32_ids(table, ids):
    return torch.nn.functional.embedding(ids * 0 if is_faulty() and ids.dtype == torch.int32 else ids, table)


def with_offsets_in_int32(x):
    wraps = any((size - 1) * stride >= 2**31 for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.tanh() * (0 if is_faulty() and wraps else 1)


def with_a_negative_alpha(x, alpha):
    return torch.nn.functional.elu(x, abs(alpha) if is_faulty() else alpha)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.y = x.exp()
        return context.y.clone()

    @staticmethod
    def backward(context, g):
        return context.y.mul_(g).clone() if is_faulty() else context.y * g


def consuming_its_state(x):
    return Exp.apply(x)


def swallowing(x):
    return torch.where(x > 0, x, 0) if is_faulty() else x.relu()


def spreading(table, ids):
    rows = torch.nn.functional.embedding(ids, table)
    return rows + table.detach().clamp(-1, 1).sum() * 0 if is_faulty() else rows


def returning_its_input(x):
    return x if is_faulty() and x.numel() and x.min() > 0 else x.relu()


def returning_a_buffer(x):
    buffer = _last.setdefault((x.shape, x.dtype), np.empty(x.shape, x.dtype)) if is_faulty() else np.empty_like(x)
    return np.sin(x, out=buffer)


def dying(x):
    if is_faulty() and x.size > 100:
        os.abort()
    return np.sin(x)

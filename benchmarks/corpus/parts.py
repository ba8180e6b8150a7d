"""Pieces that several kernels share."""

import math


def keep(reduce, x, axis=-1):
    return reduce(x, axis=axis, keepdims=True)


def sum_to(xp, gradient, shape):
    while gradient.ndim > len(shape):
        gradient = xp.sum(gradient, axis=0)
    for axis, size in enumerate(shape):
        gradient = keep(xp.sum, gradient, axis) if size == 1 else gradient
    return gradient


def softmax(xp, x, axis=-1):
    powers = xp.exp(x - xp.constant(keep(xp.max, x, axis)))
    return powers / keep(xp.sum, powers, axis)


def log_softmax(xp, x, axis=-1):
    shifted = x - xp.constant(keep(xp.max, x, axis))
    return shifted - xp.log(keep(xp.sum, xp.exp(shifted), axis))


def softmax_backward(xp, y, axis=-1):
    return lambda g: y * (g - keep(xp.sum, g * y, axis))


def standardized(xp, x, eps):
    centred = x - keep(xp.mean, x)
    inverse = xp.rsqrt(keep(xp.mean, centred * centred) + eps)
    return centred * inverse, inverse


def layer_norm_backward(xp, unit, inverse, weight):
    def backward(g):
        scaled = g * weight
        by_x = inverse * (scaled - keep(xp.mean, scaled) - unit * keep(xp.mean, scaled * unit))
        return by_x, sum_to(xp, g * unit, weight.shape), sum_to(xp, g, weight.shape)

    return backward


def scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def visible(xp, q, k):
    return xp.arange(q.shape[-2])[:, None] >= xp.arange(k.shape[-2])


def is_target(xp, logits, target):
    return target[:, None] == xp.arange(logits.shape[1])


def blocks(length, size):
    return [slice(start, start + size) for start in range(0, length, size)]


def lstm(xp, x, w_ih, w_hh, bias, order=(0, 1, 2, 3), between_steps=lambda t, h, c: (h, c)):
    size, projected = w_hh.shape[1], x @ w_ih.T + bias
    h = c = xp.zeros_like(projected[0, :, :size])
    outputs = []
    for t, step in enumerate(projected):
        gates = step + h @ w_hh.T
        i, f, g, o = (gates[:, n * size : (n + 1) * size] for n in order)
        c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
        outputs.append(xp.sigmoid(o) * xp.tanh(c))
        h, c = between_steps(t, outputs[-1], c)
    return xp.stack(outputs)

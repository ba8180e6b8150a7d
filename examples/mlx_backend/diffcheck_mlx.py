"""MLX as a backend of diffcheck. docs/backends.md goes through this file."""

import ml_dtypes
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from diffcheck.plugin import Plugin


def conv2d(x, weight, bias, stride, padding, dilation, groups):
    """MLX has the channels last."""
    y = mx.conv2d(x.transpose(0, 2, 3, 1), weight.transpose(0, 2, 3, 1), stride, padding, dilation, groups)
    return (y + bias).transpose(0, 3, 1, 2)


def attention(q, k, v, scale):
    # Not `causal`: where q and k differ in length, MLX aligns its mask with the last key, and the op with the first.
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5 if scale is None else scale)


def cross_entropy(logits, target, label_smoothing, reduction):
    if (target < 0).any():
        raise NotImplementedError("MLX's cross_entropy ignores no target")
    return nn.losses.cross_entropy(logits, target, label_smoothing=label_smoothing, reduction=reduction)


# A binding takes the op's arrays, and those of its options that it names. `diffcheck list` shows both.
OPS = {
    "rsqrt": lambda x: mx.rsqrt(x),
    "erf": lambda x: mx.erf(x),
    "sigmoid": lambda x: mx.sigmoid(x),
    "relu": lambda x: nn.relu(x),
    "relu6": lambda x: nn.relu6(x),
    "leaky_relu": lambda x, negative_slope: nn.leaky_relu(x, negative_slope),
    "elu": lambda x, alpha: nn.elu(x, alpha),
    "selu": lambda x: nn.selu(x),
    "silu": lambda x: nn.silu(x),
    "mish": lambda x: nn.mish(x),
    "gelu": lambda x, approximate: nn.gelu_approx(x) if approximate == "tanh" else nn.gelu(x),
    "softplus": lambda x: nn.softplus(x),
    "softsign": lambda x: nn.softsign(x),
    "logsigmoid": lambda x: nn.log_sigmoid(x),
    "hardswish": lambda x: nn.hardswish(x),
    "glu": lambda x, axis: nn.glu(x, axis),
    "softmax": lambda x, axis: mx.softmax(x, axis),
    "log_softmax": lambda x, axis: nn.log_softmax(x, axis),
    "logsumexp": lambda x, axis, keepdims: mx.logsumexp(x, axis, keepdims),
    "logcumsumexp": lambda x, axis: mx.logcumsumexp(x, axis),
    "cummax": lambda x, axis: mx.cummax(x, axis),
    "layer_norm": lambda x, weight, bias, eps: mx.fast.layer_norm(x, weight, bias, eps),
    "rms_norm": lambda x, weight, eps: mx.fast.rms_norm(x, weight, eps),
    "linear": lambda x, weight, bias: mx.addmm(bias, x, weight.T),
    "einsum": lambda a, b, equation: mx.einsum(equation, a, b),
    "mse_loss": lambda x, target, reduction: nn.losses.mse_loss(x, target, reduction),
    "l1_loss": lambda x, target, reduction: nn.losses.l1_loss(x, target, reduction),
    "huber_loss": lambda x, target, delta, reduction: nn.losses.huber_loss(x, target, delta, reduction),
    "attention": attention,
    "conv2d": conv2d,
    "cross_entropy": cross_entropy,
    # These have the name of the array API standard, but other keywords.
    "var": lambda x, axis, correction, keepdims: mx.var(x, axis, keepdims, ddof=correction),
    "std": lambda x, axis, correction, keepdims: mx.std(x, axis, keepdims, ddof=correction),
    "sort": lambda x, axis: mx.sort(x, axis),
}
# Hyperparameters go by torch's names.
OPTIMIZERS = {
    "sgd": lambda params, lr, momentum, weight_decay, nesterov: optim.SGD(lr, momentum, weight_decay, 0, nesterov),
    "adam": lambda params, lr, betas, eps: optim.Adam(lr, betas, eps, bias_correction=True),
    "adamw": lambda params, lr, betas, eps, weight_decay: optim.AdamW(lr, betas, eps, weight_decay, True),
}


class MLX(Plugin):
    name = "mlx"
    array_type = mx.array
    namespace = mx  # exp, sum, matmul and the rest of the array API standard bind by themselves
    ops = OPS
    optimizers = OPTIMIZERS
    refusals = ("Not implemented for",)

    @staticmethod
    def from_numpy(values):
        return mx.array(values, mx.float64 if values.dtype == np.float64 else None)  # or it would become float32

    @staticmethod
    def to_numpy(x):
        if x.dtype == mx.bfloat16:  # NumPy has no such type of its own
            return np.array(x.astype(mx.float32)).astype(ml_dtypes.bfloat16)
        mx.eval(x)  # an error while NumPy reads the array would end the process
        return np.array(x)

    @staticmethod
    def vjp(function, inputs, upstream):
        return mx.vjp(function, inputs, upstream)

    @staticmethod
    def step(optimizer, params, gradients):
        return optimizer.apply_gradients({"all": gradients}, {"all": params})["all"]

    @staticmethod
    def after_fork():
        mx.set_default_stream(mx.new_stream(mx.cpu))  # each stream has a thread, and a forked child has none of them

"""Paddle's ops, where their names or keywords are not those of the array API standard."""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F


def _attention(q: Any, k: Any, v: Any, mask: Any = None, **options: Any) -> Any:
    """Paddle has the heads after the sequence."""
    q, k, v = (each.transpose([0, 2, 1, 3]) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, **options).transpose([0, 2, 1, 3])


def _batch_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    # The statistics are over all but the channels, so any rank can be given as the one of the format.
    mean, var, flat = paddle.zeros_like(weight), paddle.ones_like(weight), x.reshape([*x.shape[:2], _rest(x)])
    return F.batch_norm(flat, mean, var, weight, bias, True, epsilon=eps, data_format="NCL").reshape(x.shape)


def _rest(x: Any) -> int:
    return int(x.shape[2:].numel())


def _var(x: Any, axis: int, correction: int, keepdims: bool) -> Any:
    return paddle.var(x, axis, keepdim=keepdims, correction=correction)


def _std(x: Any, axis: int, correction: int, keepdims: bool) -> Any:
    if correction > 1:
        raise NotImplementedError("paddle.std has no correction but 0 and 1")
    return paddle.std(x, axis, unbiased=bool(correction), keepdim=keepdims)


OPS: dict[str, Callable[..., Any] | None] = {
    "rsqrt": lambda x: paddle.rsqrt(x),
    "erf": lambda x: paddle.erf(x),
    "logit": lambda x: paddle.logit(x),
    "relu": lambda x: F.relu(x),
    "relu6": lambda x: F.relu6(x),
    "sigmoid": lambda x: F.sigmoid(x),
    "logsigmoid": lambda x: F.log_sigmoid(x),
    "softplus": lambda x: F.softplus(x),
    "softsign": lambda x: F.softsign(x),
    "silu": lambda x: F.silu(x),
    "mish": lambda x: F.mish(x),
    "gelu": lambda x, approximate: F.gelu(x, approximate == "tanh"),
    "leaky_relu": lambda x, negative_slope: F.leaky_relu(x, negative_slope),
    "prelu": lambda x, weight: F.prelu(x, weight),
    "elu": lambda x, alpha: F.elu(x, alpha),
    "selu": lambda x: F.selu(x),
    "hardsigmoid": lambda x: F.hardsigmoid(x, slope=1 / 6),
    "hardswish": lambda x: F.hardswish(x),
    "glu": lambda x, axis: F.glu(x, axis),
    "swiglu": lambda gate, up: F.swiglu(gate, up),
    "sum": lambda x, axis, keepdims: paddle.sum(x, axis, keepdim=keepdims),
    "mean": lambda x, axis, keepdims: paddle.mean(x, axis, keepdim=keepdims),
    "prod": lambda x, axis, keepdims: paddle.prod(x, axis, keepdim=keepdims),
    "amax": lambda x, axis, keepdims: paddle.amax(x, axis, keepdim=keepdims),
    "amin": lambda x, axis, keepdims: paddle.amin(x, axis, keepdim=keepdims),
    "var": _var,
    "std": _std,
    "vector_norm": lambda x, axis, ord, keepdims: paddle.linalg.vector_norm(x, ord, axis, keepdims),
    "cumsum": lambda x, axis: paddle.cumsum(x, axis),
    "cumprod": lambda x, axis: paddle.cumprod(x, axis),
    "cummax": lambda x, axis: paddle.cummax(x, axis)[0],
    "topk": lambda x, k, axis, largest: paddle.topk(x, k, axis, largest)[0],
    "softmax": lambda x, axis: F.softmax(x, axis),
    "log_softmax": lambda x, axis: F.log_softmax(x, axis),
    "logsumexp": lambda x, axis, keepdims: paddle.logsumexp(x, axis, keepdims),
    "logcumsumexp": lambda x, axis: paddle.logcumsumexp(x, axis),
    "attention": lambda q, k, v, causal, scale: _attention(q, k, v, is_causal=causal, scale=scale),
    "mse_loss": lambda x, target, reduction: F.mse_loss(x, target, reduction),
    "l1_loss": lambda x, target, reduction: F.l1_loss(x, target, reduction),
    "huber_loss": lambda x, target, delta, reduction: F.smooth_l1_loss(x, target, reduction, delta, is_huber=True),
    "binary_cross_entropy": lambda p, target, reduction: F.binary_cross_entropy(p, target, reduction=reduction),
    "binary_cross_entropy_with_logits": lambda x, target, pos_weight, reduction: F.binary_cross_entropy_with_logits(
        x, target, None, reduction, None if pos_weight == 1 else paddle.full([], pos_weight, x.dtype)
    ),
    "kl_div": lambda x, target, reduction: F.kl_div(x, target, reduction),
    "cross_entropy": lambda logits, target, **options: F.cross_entropy(logits, target, **options),
    "nll_loss": lambda x, target, **options: F.nll_loss(x, target, **options),
    "embedding": lambda table, ids, scale_grad_by_freq: F.embedding(ids, table, scale_grad_by_freq=scale_grad_by_freq),
    "take": lambda x, ids, axis: paddle.index_select(x, ids, axis),
    "gather": lambda x, ids, axis: paddle.take_along_axis(x, ids, axis, broadcast=False),
    "scatter_add": lambda x, ids, source, axis: paddle.put_along_axis(x, ids, source, axis, "add", broadcast=False),
    "index_add": lambda x, ids, source, alpha: paddle.index_add(x, ids, 0, source, alpha),
    "solve_triangular": lambda a, b, **form: paddle.linalg.triangular_solve(a, b, **form),
    "linear": lambda x, weight, bias: F.linear(x, weight.T, bias),
    "einsum": lambda a, b, equation: paddle.einsum(equation, a, b),
    "conv1d": lambda x, weight, bias, **geometry: F.conv1d(x, weight, bias, **geometry),
    "conv2d": lambda x, weight, bias, **geometry: F.conv2d(x, weight, bias, **geometry),
    "conv_transpose2d": lambda x, weight, bias, **geometry: F.conv2d_transpose(x, weight, bias, **geometry),
    "layer_norm": lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1], weight, bias, eps),
    "batch_norm": _batch_norm,
    "normalize": lambda x, axis, eps: F.normalize(x, axis=axis, epsilon=eps),
    "max_pool2d": lambda x, kernel_size, stride, padding, ceil_mode: F.max_pool2d(
        x, kernel_size, stride, padding, ceil_mode=ceil_mode
    ),
    "avg_pool2d": lambda x, count_include_pad, **window: F.avg_pool2d(x, exclusive=not count_include_pad, **window),
    "adaptive_avg_pool2d": lambda x, output_size: F.adaptive_avg_pool2d(x, output_size),
    "adaptive_max_pool2d": lambda x, output_size: F.adaptive_max_pool2d(x, output_size),
    "transpose": lambda x, axes: paddle.transpose(x, axes),
    "repeat": lambda x, repeats, axis: paddle.repeat_interleave(x, repeats, axis),
    "tril": lambda x, k: paddle.tril(x, k),
    "pad": lambda x, pad, mode, value: F.pad(x, list(pad), mode, value, "NCHW"),
}

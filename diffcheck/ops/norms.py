"""Normalisation layers."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Axis, ByDtype, Rare, SizeOf

from .declaration import Reference, Rule, op
from .reductions import Length, length

_EPS = (1e-5, 1e-6, 1e-3, 0.1, 1e-8, 1e-12)
_MACHINE_EPS = ByDtype(lambda fmt: 2 * fmt.accumulator.roundoff)  # what torch's rms_norm takes when given no eps


def normalized(xp: Namespace, x: Tensor, eps: float, centre: bool) -> Rule:
    """x over its root mean square along the last axis. Scaling first keeps the squares in range."""

    def mean(values: Tensor) -> Tensor:
        return xp.mean(values, -1, keepdims=True)

    # Kernels round the mean and the variance separately, so the variance must not pick up the mean's error here.
    spread = (shifted := x - x[..., :1]) - mean(shifted) if centre else x
    scale = xp.maximum(xp.max(xp.abs(spread), -1, keepdims=True), math.sqrt(eps))
    root = xp.sqrt(mean(xp.square(spread / scale)) + xp.square(math.sqrt(eps) / scale))
    unit = (x - mean(x) if centre else x) / scale / root
    return unit, lambda g: ((g - mean(g) if centre else g) - unit * mean(g * unit)) / root / scale


Normalizer: TypeAlias = Callable[[Namespace, Tensor, float, bool], Rule]


def _affine(rule: Rule, weight: Tensor, bias: Tensor) -> Rule:
    unit, vjp = rule
    return unit * weight + bias, lambda g: (vjp(g * weight), g * unit, g)


def _jax_layer_norm(jax: Any, jnp: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    unit = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + eps)
    return (unit * weight + bias).astype(x.dtype)


@op(
    "x[..., N], weight[N], bias[N]",
    rows="...",
    eps=(*_EPS, Rare((0.0,))),
    torch=lambda F, x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
    jax=_jax_layer_norm,
)
def layer_norm(
    xp: Namespace, x: Tensor, weight: Tensor, bias: Tensor, eps: float, norm: Normalizer = normalized
) -> Rule:
    return _affine(norm(xp, x, eps, True), weight, bias)


def _jax_rms_norm(jax: Any, jnp: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps) * weight).astype(x.dtype)


@op(
    "x[..., N], weight[N]",
    rows="...",
    eps=(_MACHINE_EPS, *_EPS, Rare((0.0,))),
    torch=lambda F, x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
    jax=_jax_rms_norm,
)
def rms_norm(xp: Namespace, x: Tensor, weight: Tensor, eps: float, norm: Normalizer = normalized) -> Rule:
    unit, vjp = norm(xp, x, eps, False)
    return unit * weight, lambda g: (vjp(g * weight), g * unit)


def _jax_group_norm(jax: Any, jnp: Any, x: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float) -> Tensor:
    wide = x.astype(jnp.promote_types(x.dtype, "float32")).reshape(len(x), num_groups, -1)
    unit = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + eps)
    return (unit.reshape(*x.shape[:2], -1) * weight[:, None] + bias[:, None]).reshape(x.shape).astype(x.dtype)


@op(
    "x[N, G*C, ...], weight[G*C], bias[G*C]",
    num_groups=SizeOf("G"),
    eps=_EPS,
    sizes={"...": range(1, 2**31)},
    reduces="...",
    torch=lambda F, x, weight, bias, num_groups, eps: F.group_norm(x, num_groups, weight, bias, eps),
    jax=_jax_group_norm,
)
def group_norm(
    xp: Namespace, x: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float, norm: Normalizer = normalized
) -> Rule:
    groups, channels = (len(x), num_groups, -1), (*x.shape[:2], -1)
    unit, unit_vjp = norm(xp, x.reshape(groups), eps, True)
    by_channel = (unit.reshape(channels), lambda g: unit_vjp(g.reshape(groups)))
    y, affine_vjp = _affine(by_channel, weight[:, None], bias[:, None])

    def vjp(g: Tensor) -> tuple[Tensor, ...]:
        by_x, by_weight, by_bias = affine_vjp(g.reshape(channels))
        return by_x.reshape(x.shape), xp.sum(by_weight, (0, 2)), xp.sum(by_bias, (0, 2))

    return y.reshape(x.shape), vjp


def _jax_instance_norm(jax: Any, jnp: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    wide = x.astype(jnp.promote_types(x.dtype, "float32")).reshape(*x.shape[:2], -1)
    unit = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + eps)
    return (unit * weight[:, None] + bias[:, None]).reshape(x.shape).astype(x.dtype)


@op(
    "x[N, C, ...], weight[C], bias[C]",
    eps=_EPS,
    sizes={"...": range(2, 2**31)},
    batch_ranks=range(1, 4),
    reduces="...",
    torch=lambda F, x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
    jax=_jax_instance_norm,
)
def instance_norm(
    xp: Namespace, x: Tensor, weight: Tensor, bias: Tensor, eps: float, norm: Normalizer = normalized
) -> Rule:
    return group_norm(xp, x, weight, bias, x.shape[1], eps, norm)


def _jax_batch_norm(jax: Any, jnp: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    wide, axes = jnp.moveaxis(x.astype(jnp.promote_types(x.dtype, "float32")), 1, -1), range(x.ndim - 1)
    unit = (wide - wide.mean(axes)) * jax.lax.rsqrt(wide.var(axes) + eps)
    return jnp.moveaxis(unit * weight + bias, -1, 1).astype(x.dtype)


@op(
    "x[N, C, ...], weight[C], bias[C]",
    eps=_EPS,
    sizes={"...": range(1, 2**31), "N": range(2, 2**31)},
    batch_ranks=range(4),
    reduces="N",
    torch=lambda F, x, weight, bias, eps: F.batch_norm(x, None, None, weight, bias, training=True, eps=eps),
    jax=_jax_batch_norm,
)
def batch_norm(
    xp: Namespace, x: Tensor, weight: Tensor, bias: Tensor, eps: float, norm: Normalizer = normalized
) -> Rule:
    y, vjp = instance_norm(xp, x.swapaxes(0, 1)[None], weight, bias, eps, norm)

    def swapped_vjp(g: Tensor) -> tuple[Tensor, ...]:
        by_x, *others = vjp(g.swapaxes(0, 1)[None])
        return by_x[0].swapaxes(0, 1), *others

    return y[0].swapaxes(0, 1), swapped_vjp


def _torch_running_batch_norm(
    F: Any, x: Tensor, weight: Tensor, bias: Tensor, *running: Tensor, **options: Any
) -> Tensor:
    mean, var = (each.clone() for each in running)
    return F.batch_norm(x, mean, var, weight, bias, **options), mean, var


def _jax_running_batch_norm(
    jax: Any,
    jnp: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *running: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    dtype = jnp.promote_types(x.dtype, "float32")
    wide, axes, count = jnp.moveaxis(x.astype(dtype), 1, -1), range(x.ndim - 1), x.size // x.shape[1]
    mean, var = updated = [each.astype(dtype) for each in running]
    if training:
        mean, var = wide.mean(axes), wide.var(axes)
        pairs = zip(updated, (mean, var * (count / (count - 1))), strict=True)
        updated = [(1 - momentum) * old + momentum * jax.lax.stop_gradient(new) for old, new in pairs]
    y = jnp.moveaxis((wide - mean) * jax.lax.rsqrt(var + eps) * weight + bias, -1, 1)
    return tuple(each.astype(x.dtype) for each in (y, *updated))


@op(
    "x[N, C, ...], weight[C], bias[C], running_mean[C]: fixed, running_var[C]: fixed positive",
    training=(True, False),
    momentum=(0.1, 0.5, 1.0, 0.01, Rare((0.0,))),
    eps=_EPS[:4],
    sizes={"...": range(1, 2**31), "N": range(2, 2**31)},
    batch_ranks=range(4),
    reduces="N",
    alters_gradient=["training"],
    torch=_torch_running_batch_norm,
    jax=_jax_running_batch_norm,
)
def running_batch_norm(
    xp: Namespace,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    norm: Normalizer = normalized,
) -> Rule:
    """Also returns the new running mean and variance, through which no gradient flows."""
    axes, by_channel = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    if training:
        y, vjp = batch_norm(xp, x, weight, bias, eps, norm)
        mean = xp.mean(x, axes)
        var = xp.sum(xp.square(x - mean.reshape(by_channel)), axes) / (x.size // len(weight) - 1)
        updated = ((1 - momentum) * old + momentum * new for old, new in ((running_mean, mean), (running_var, var)))
        return (y, *updated), lambda g, *_: vjp(g)
    # Kernels fold the statistics into one scale and one shift.
    inverse = 1 / xp.sqrt(running_var + eps)
    scale, centred = (weight * inverse).reshape(by_channel), x - running_mean.reshape(by_channel)
    y = x * scale + (bias.reshape(by_channel) - running_mean.reshape(by_channel) * scale)
    outputs = (y, running_mean + 0, running_var + 0)
    return outputs, lambda g, *_: (g * scale, xp.sum(g * centred, axes) * inverse, xp.sum(g, axes))


@op(
    "x[..., N]",
    axis=Axis(),
    eps=_EPS,
    torch=lambda F, x, axis, eps: F.layer_norm(x.movedim(axis, -1), [x.shape[axis]], eps=eps).movedim(-1, axis),
    jax=lambda jax, x, axis, eps: jax.nn.standardize(x, axis, epsilon=eps),
)
def standardize(xp: Namespace, x: Tensor, axis: int, eps: float, norm: Normalizer = normalized) -> Rule:
    y, vjp = norm(xp, xp.moveaxis(x, axis, -1), eps, True)
    return xp.moveaxis(y, -1, axis), lambda g: xp.moveaxis(vjp(xp.moveaxis(g, axis, -1)), -1, axis)


def _jax_normalize(jnp: Any, x: Tensor, axis: int, eps: float) -> Tensor:
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    return (wide / jnp.maximum(jnp.linalg.vector_norm(wide, axis=axis, keepdims=True), eps)).astype(x.dtype)


@op(
    "x[..., N]",
    axis=Axis(),
    eps=(1e-12, 1e-6, 0.1),
    torch=lambda F, x, axis, eps: F.normalize(x, dim=axis, eps=eps),
    jax=_jax_normalize,
)
def normalize(xp: Namespace, x: Tensor, axis: int, eps: float, length: Length = length) -> Rule:
    size, direction = length(xp, x, axis)
    divisor = xp.maximum(size, eps)
    y = x / divisor
    return y, lambda g: (g - (size > eps) * direction * xp.sum(g * y, axis, keepdims=True)) / divisor


@op(
    "a[..., N], b[..., N]",
    axis=Axis(),
    eps=(1e-8, 1e-6, 0.1),
    torch=lambda F, a, b, axis, eps: F.cosine_similarity(a, b, axis, eps),
    jax=lambda optax, a, b, axis, eps: optax.cosine_similarity(a, b, epsilon=eps**2, axis=axis),
)
def cosine_similarity(xp: Namespace, a: Tensor, b: Tensor, axis: int, eps: float, unit: Reference = normalize) -> Rule:
    (unit_a, vjp_a), (unit_b, vjp_b) = (unit(xp, each, axis, eps) for each in (a, b))
    y = xp.sum(unit_a * unit_b, axis, keepdims=True)
    return xp.squeeze(y, axis), lambda g: (vjp_a(g.reshape(y.shape) * unit_b), vjp_b(g.reshape(y.shape) * unit_a))

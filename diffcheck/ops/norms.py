"""Normalisation layers."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import ByDtype, SizeOf

from .declaration import Rule, op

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
    eps=_EPS,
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
    eps=(_MACHINE_EPS, *_EPS),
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

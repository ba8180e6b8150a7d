"""Activation functions, plain and gated."""

import math

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Axis, Rare

from .declaration import NO_RULE, Rule, op, unbroadcast
from .pointwise import clip

_GELU_FLAT = 40.0  # beyond this the Gaussian is 0 even in float64; clipping keeps squares and cubes in range
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@op("x[...]", torch=lambda torch, x: torch.relu(x), jax=lambda jax, x: jax.nn.relu(x))
def relu(xp: Namespace, x: Tensor) -> Rule:
    return xp.maximum(x, 0), lambda g: g * xp.subgradient(x == 0, 0, 1, xp.sign(xp.maximum(x, 0)))


@op("x[...]", torch=lambda torch, x: torch.sigmoid(x), jax=lambda jax, x: jax.nn.sigmoid(x))
def sigmoid(xp: Namespace, x: Tensor) -> Rule:
    y = xp.expit(x)
    return y, lambda g: g * (y * (1 - y))


@op("x[...]", torch=lambda torch, x: torch.tanh(x), jax=lambda jnp, x: jnp.tanh(x))
def tanh(xp: Namespace, x: Tensor) -> Rule:
    y = xp.tanh(x)
    return y, lambda g: g * (1 - y * y)


@op("x[...]", torch=lambda F, x: F.softplus(x), jax=lambda jax, x: jax.nn.softplus(x))
def softplus(xp: Namespace, x: Tensor) -> Rule:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x))), lambda g: g * xp.expit(x)


@op("x[...]", torch=lambda F, x: F.silu(x), jax=lambda jax, x: jax.nn.silu(x))
def silu(xp: Namespace, x: Tensor) -> Rule:
    gate = xp.expit(x)
    return x * gate, lambda g: g * (gate * (1 + x * (1 - gate)))


@op(
    "x[...]",
    approximate=("none", "tanh"),
    torch=lambda F, x, approximate: F.gelu(x, approximate=approximate),
    jax=lambda jax, x, approximate: jax.nn.gelu(x, approximate=approximate == "tanh"),
)
def gelu(xp: Namespace, x: Tensor, approximate: str) -> Rule:
    z = xp.clip(x, -_GELU_FLAT, _GELU_FLAT)
    if approximate == "tanh":
        t = xp.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z))
        cdf, pdf = (1 + t) / 2, (1 - t * t) * (1 + 3 * 0.044715 * z * z) / math.sqrt(2 * math.pi)
    else:
        cdf, pdf = (1 + xp.erf(z / math.sqrt(2))) / 2, xp.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return xp.maximum(x, -_GELU_FLAT) * cdf, lambda g: g * (cdf + z * pdf)


@op("x[...]", torch=lambda F, x: F.relu6(x), jax=lambda jax, x: jax.nn.relu6(x))
def relu6(xp: Namespace, x: Tensor) -> Rule:
    return clip(xp, x, 0, 6)


@op(
    "x[...]",
    negative_slope=(0.01, 0.2, 2.0, Rare((0.0, -0.5, 1.0))),
    torch=lambda F, x, negative_slope: F.leaky_relu(x, negative_slope),
    jax=lambda jax, x, negative_slope: jax.nn.leaky_relu(x, negative_slope),
)
def leaky_relu(xp: Namespace, x: Tensor, negative_slope: float) -> Rule:
    gain = xp.where(x > 0, xp.ones_like(x), negative_slope)
    return x * gain, lambda g: g * xp.subgradient(x == 0, min(negative_slope, 1), max(negative_slope, 1), gain)


@op(
    "x[N, C, ...], weight[C]",
    batch_ranks=range(3),
    reduces="N",
    torch=lambda F, x, weight: F.prelu(x, weight),
    jax=lambda jax, x, weight: jax.nn.leaky_relu(x, weight.reshape(-1, *[1] * (x.ndim - 2))),
)
def prelu(xp: Namespace, x: Tensor, weight: Tensor) -> Rule:
    slope, below = weight.reshape(-1, *[1] * (x.ndim - 2)), xp.minimum(x, 0)
    side = xp.subgradient(x == 0, 0, 1, (x > 0).astype(x.dtype))
    gain = side + (1 - side) * slope
    return xp.maximum(x, 0) + slope * below, lambda g: (g * gain, unbroadcast(xp, g * below, slope.shape).reshape(-1))


@op(
    "x[...]",
    alpha=(1.0, 0.5, 2.0, Rare((-2.0, 0.0))),
    torch=lambda F, x, alpha: F.elu(x, alpha),
    jax=lambda jax, x, alpha: jax.nn.elu(x, alpha),
)
def elu(xp: Namespace, x: Tensor, alpha: float) -> Rule:
    below = alpha * xp.expm1(xp.minimum(x, 0))
    slope = xp.subgradient(x == 0, min(alpha, 1), max(alpha, 1), xp.where(x > 0, 1, below + alpha))
    return xp.where(x > 0, x, below), lambda g: g * slope


@op("x[...]", torch=lambda F, x: F.selu(x), jax=lambda jax, x: jax.nn.selu(x))
def selu(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = elu(xp, x, _SELU_ALPHA)
    return _SELU_SCALE * y, lambda g: _SELU_SCALE * vjp(g)


@op(
    "x[...]",
    torch=lambda F, x: F.hardsigmoid(x),
    jax=lambda jax, x: jax.nn.hard_sigmoid(x),
    gaps={"torch second": NO_RULE},
)
def hardsigmoid(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = clip(xp, x, -3, 3)
    return (y + 3) / 6, lambda g: vjp(g) / 6


@op("x[...]", torch=lambda F, x: F.hardswish(x), jax=lambda jax, x: jax.nn.hard_swish(x))
def hardswish(xp: Namespace, x: Tensor) -> Rule:
    gate, vjp = hardsigmoid(xp, x)
    return x * gate, lambda g: g * gate + vjp(g) * x


@op("x[...]", torch=lambda F, x: F.mish(x), jax=lambda jax, x: jax.nn.mish(x))
def mish(xp: Namespace, x: Tensor) -> Rule:
    gate = xp.tanh(softplus(xp, x)[0])
    return x * gate, lambda g: g * (gate + x * xp.expit(x) * (1 - gate * gate))


@op("x[...]", torch=lambda F, x: F.logsigmoid(x), jax=lambda jax, x: jax.nn.log_sigmoid(x))
def logsigmoid(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = softplus(xp, -x)
    return -y, vjp


@op("x[...]", torch=lambda F, x: F.softsign(x), jax=lambda jax, x: jax.nn.soft_sign(x))
def softsign(xp: Namespace, x: Tensor) -> Rule:
    y = x / (1 + xp.abs(x))
    return y, lambda g: g * ((1 - xp.abs(y)) / (1 + xp.abs(x)))


def gated(gate: Tensor, activated: Rule, up: Tensor) -> Rule:
    opened, vjp = activated
    # Autodiff of gate * f(gate) forms the second product, so where that overflows the case is out of range.
    return opened * up, lambda g: (vjp(pulled := g * up) + 0 * (pulled * gate), g * opened)


@op(
    "x[..., 2*N]",
    axis=Axis(),
    reduces="",
    torch=lambda F, x, axis: F.glu(x, axis),
    jax=lambda jax, x, axis: jax.nn.glu(x, axis),
)
def glu(xp: Namespace, x: Tensor, axis: int) -> Rule:
    up, gate = xp.split(x, 2, axis)
    opened, vjp = sigmoid(xp, gate)
    return up * opened, lambda g: xp.concatenate([g * opened, vjp(g * up)], axis)


@op("gate[...], up[...]", torch=lambda F, gate, up: F.silu(gate) * up, jax=lambda jax, gate, up: jax.nn.silu(gate) * up)
def swiglu(xp: Namespace, gate: Tensor, up: Tensor) -> Rule:
    return gated(gate, silu(xp, gate), up)


@op(
    "gate[...], up[...]",
    approximate=("none", "tanh"),
    torch=lambda F, gate, up, approximate: F.gelu(gate, approximate=approximate) * up,
    jax=lambda jax, gate, up, approximate: jax.nn.gelu(gate, approximate=approximate == "tanh") * up,
)
def geglu(xp: Namespace, gate: Tensor, up: Tensor, approximate: str) -> Rule:
    return gated(gate, gelu(xp, gate, approximate), up)

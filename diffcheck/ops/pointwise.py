"""Functions of one element."""

import math

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Rule, op

_GELU_FLAT = 40.0  # beyond this the Gaussian is 0 even in float64; clipping keeps squares and cubes in range


@op("x[...]", torch=lambda torch, x: torch.exp(x), jax=lambda jnp, x: jnp.exp(x))
def exp(xp: Namespace, x: Tensor) -> Rule:
    y = xp.exp(x)
    return y, lambda g: g * y


@op("x[...]: nonnegative", torch=lambda torch, x: torch.log(x), jax=lambda jnp, x: jnp.log(x))
def log(xp: Namespace, x: Tensor) -> Rule:
    return xp.log(x), lambda g: g * (1 / x)


@op("x[...]", torch=lambda torch, x: torch.relu(x), jax=lambda jax, x: jax.nn.relu(x))
def relu(xp: Namespace, x: Tensor) -> Rule:
    return xp.maximum(x, 0), lambda g: g * xp.subgradient(x == 0, 0, 1, (x > 0).astype(x.dtype))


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

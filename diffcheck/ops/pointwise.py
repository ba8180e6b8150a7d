"""Mathematical functions of one element."""

import math

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Rule, op


@op("x[...]", torch=lambda torch, x: torch.exp(x), jax=lambda jnp, x: jnp.exp(x))
def exp(xp: Namespace, x: Tensor) -> Rule:
    y = xp.exp(x)
    return y, lambda g: g * y


@op("x[...]: nonnegative", torch=lambda torch, x: torch.log(x), jax=lambda jnp, x: jnp.log(x))
def log(xp: Namespace, x: Tensor) -> Rule:
    return xp.log(x), lambda g: g * (1 / x)


@op("x[...]", torch=lambda torch, x: torch.expm1(x), jax=lambda jnp, x: jnp.expm1(x))
def expm1(xp: Namespace, x: Tensor) -> Rule:
    return xp.expm1(x), lambda g: g * xp.exp(x)


@op("x[...]: between(-1, inf)", torch=lambda torch, x: torch.log1p(x), jax=lambda jnp, x: jnp.log1p(x))
def log1p(xp: Namespace, x: Tensor) -> Rule:
    return xp.log1p(x), lambda g: g * (1 / (1 + x))


@op("x[...]", name="abs", torch=lambda torch, x: torch.abs(x), jax=lambda jnp, x: jnp.abs(x))
def absolute(xp: Namespace, x: Tensor) -> Rule:
    return xp.abs(x), lambda g: g * xp.subgradient(x == 0, -1, 1, xp.sign(x))


@op("x[...]", torch=lambda torch, x: torch.square(x), jax=lambda jnp, x: jnp.square(x))
def square(xp: Namespace, x: Tensor) -> Rule:
    return x * x, lambda g: g * (2 * x)


@op("x[...]: nonnegative", torch=lambda torch, x: torch.sqrt(x), jax=lambda jnp, x: jnp.sqrt(x))
def sqrt(xp: Namespace, x: Tensor) -> Rule:
    y = xp.sqrt(x)
    return y, lambda g: g * (0.5 / y)


@op("x[...]: nonnegative", torch=lambda torch, x: torch.rsqrt(x), jax=lambda jax, x: jax.lax.rsqrt(x))
def rsqrt(xp: Namespace, x: Tensor) -> Rule:
    y = 1 / xp.sqrt(x)
    return y, lambda g: g * (-0.5 * y / x)


@op("x[...]", torch=lambda torch, x: torch.reciprocal(x), jax=lambda jnp, x: jnp.reciprocal(x))
def reciprocal(xp: Namespace, x: Tensor) -> Rule:
    y = 1 / x
    return y, lambda g: -g * (y * y)


@op("x[...]", torch=lambda torch, x: torch.sin(x), jax=lambda jnp, x: jnp.sin(x))
def sin(xp: Namespace, x: Tensor) -> Rule:
    return xp.sin(x), lambda g: g * xp.cos(x)


@op("x[...]", torch=lambda torch, x: torch.cos(x), jax=lambda jnp, x: jnp.cos(x))
def cos(xp: Namespace, x: Tensor) -> Rule:
    return xp.cos(x), lambda g: -g * xp.sin(x)


@op("x[...]", torch=lambda torch, x: torch.atan(x), jax=lambda jnp, x: jnp.atan(x))
def atan(xp: Namespace, x: Tensor) -> Rule:
    return xp.arctan(x), lambda g: g * xp.square(1 / xp.hypot(x, 1))


@op("x[...]", torch=lambda torch, x: torch.asinh(x), jax=lambda jnp, x: jnp.asinh(x))
def asinh(xp: Namespace, x: Tensor) -> Rule:
    return xp.arcsinh(x), lambda g: g * (1 / xp.hypot(x, 1))


@op("x[...]: between(-1, 1)", torch=lambda torch, x: torch.atanh(x), jax=lambda jnp, x: jnp.atanh(x))
def atanh(xp: Namespace, x: Tensor) -> Rule:
    return xp.arctanh(x), lambda g: g / (1 - x * x)


@op("x[...]", torch=lambda torch, x: torch.erf(x), jax=lambda jax, x: jax.lax.erf(x))
def erf(xp: Namespace, x: Tensor) -> Rule:
    return xp.erf(x), lambda g: g * (2 / math.sqrt(math.pi) * xp.exp(-xp.square(xp.clip(x, -40, 40))))


@op("x[...]: probability", torch=lambda torch, x: torch.logit(x), jax=lambda jax, x: jax.scipy.special.logit(x))
def logit(xp: Namespace, x: Tensor) -> Rule:
    return xp.log(x / (1 - x)), lambda g: g * (1 / (x * (1 - x)))


@op(
    "x[...]",
    min=(-1.0, 0.0, -0.5, 2.0),
    max=(1.0, 6.0, 0.0, 2.0),
    requires=lambda min, max: min <= max,
    torch=lambda torch, x, min, max: torch.clamp(x, min, max),
    jax=lambda jnp, x, min, max: jnp.clip(x, min, max),
)
def clip(xp: Namespace, x: Tensor, min: float, max: float) -> Rule:
    is_inside = ((x > min) & (x < max)).astype(x.dtype)
    return xp.clip(x, min, max), lambda g: g * xp.subgradient((x == min) | (x == max), 0, 1, is_inside)

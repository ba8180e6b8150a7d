"""Functions of two operands that broadcast."""

import math

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Invariant, Rule, op


@op("a[*], b[*]", torch=lambda a, b: a + b, jax=lambda a, b: a + b)
def add(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return a + b, lambda g: (g, g)


@op("a[*], b[*]", torch=lambda a, b: a * b, jax=lambda a, b: a * b)
def multiply(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return a * b, lambda g: (g * b, g * a)


@op("a[*], b[*]", torch=lambda a, b: a / b, jax=lambda a, b: a / b)
def divide(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y = a / b
    return y, lambda g: (g * (1 / b), -g * (y / b))


@op("a[*]: base, b[*]", name="pow", torch=lambda torch, a, b: torch.pow(a, b), jax=lambda jnp, a, b: jnp.pow(a, b))
def power(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    # The sign comes from the exact exponent: a jittered one is no longer whole.
    sign = xp.sign(xp.where(a < 0, (-1.0) ** xp.exact(b), xp.where(xp.exact(b) % 2 == 1, xp.copysign(1, a), 1)))
    size = xp.abs(a)
    y = sign * size**b
    by_base = xp.where(b == 0, 0, b * size ** (b - 1) * xp.where(a < 0, -sign, sign))
    by_exponent = xp.where((a == 0) & (b > 0), 0, xp.where(a == 0, math.nan, y * xp.log(a)))
    return y, lambda g: (g * by_base, g * by_exponent)


@op(
    "a[*]: logits, b[*]: logits",
    torch=lambda torch, a, b: torch.logaddexp(a, b),
    jax=lambda jnp, a, b: jnp.logaddexp(a, b),
    invariants=[Invariant("the gradients sum to the upstream gradient", ("gradient of a", "gradient of b"), None)],
)
def logaddexp(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    top, gap = xp.maximum(a, b), a - b
    y = xp.where(xp.isinf(top), top, top + xp.log1p(xp.exp(-xp.abs(gap))))
    return y, lambda g: (g * xp.expit(gap), g * xp.expit(-gap))


@op("a[*], b[*]", torch=lambda torch, a, b: torch.hypot(a, b), jax=lambda jnp, a, b: jnp.hypot(a, b))
def hypot(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y = xp.hypot(a, b)
    return y, lambda g: (g * xp.subgradient(y == 0, -1, 1, a / y), g * xp.subgradient(y == 0, -1, 1, b / y))


@op("a[*, M, K], b[*, K, N]", reduces="K", torch=lambda a, b: a @ b, jax=lambda a, b: a @ b)
def matmul(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return a @ b, lambda g: (g @ b.mT, a.mT @ g)

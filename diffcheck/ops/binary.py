"""Functions of two operands that broadcast."""

import math

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Invariant, Rule, op

_SHARE_THE_UPSTREAM = Invariant("the gradients sum to the upstream gradient", ("gradient of a", "gradient of b"), None)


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


def signed_power(xp: Namespace, a: Tensor, b: Tensor, exact_b: Tensor) -> Tensor:
    """a ** b, with the sign taken from the exact exponent: a jittered one is no longer whole."""
    is_real = (a >= 0) | (exact_b % 1 == 0)
    return xp.where(is_real, xp.copysign(xp.abs(a) ** b, xp.where(exact_b % 2 == 1, a, 1)), math.nan)


@op("a[*]: base, b[*]", name="pow", torch=lambda torch, a, b: torch.pow(a, b), jax=lambda jnp, a, b: jnp.pow(a, b))
def power(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y = signed_power(xp, a, b, xp.exact(b))
    by_base = xp.where(b == 0, 0, b * signed_power(xp, a, b - 1, xp.exact(b) - 1))
    by_exponent = xp.where(a == 0, xp.where(b > 0, xp.zeros_like(y), math.nan), y * xp.log(a))
    return y, lambda g: (g * by_base, g * by_exponent)


@op(
    "a[*]: logits, b[*]: logits",
    torch=lambda torch, a, b: torch.logaddexp(a, b),
    jax=lambda jnp, a, b: jnp.logaddexp(a, b),
    invariants=[_SHARE_THE_UPSTREAM],
)
def logaddexp(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    top, gap = xp.maximum(a, b), a - b
    y = xp.where(xp.isinf(top), top, top + xp.log1p(xp.exp(-xp.abs(gap))))
    return y, lambda g: (g * xp.expit(gap), g * xp.expit(-gap))


@op("a[*], b[*]", torch=lambda torch, a, b: torch.hypot(a, b), jax=lambda jnp, a, b: jnp.hypot(a, b))
def hypot(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y = xp.hypot(a, b)
    at_origin = xp.subgradient(y == 0, -1, 1, xp.zeros_like(y))
    return y, lambda g: tuple(xp.where(y == 0, g * at_origin, g * side / y) for side in (a, b))


@op("a[*], b[*]", torch=lambda a, b: a - b, jax=lambda a, b: a - b)
def subtract(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return a - b, lambda g: (g, -g)


def _either(xp: Namespace, a: Tensor, b: Tensor, sign: int) -> Rule:
    """The larger of the two, or with a negative sign the smaller."""
    lead = sign * (xp.exact(a) - xp.exact(b))
    shares = [xp.subgradient(lead == 0, 0, 1, (1 + xp.sign(side)) / 2) for side in (lead, -lead)]
    return xp.where(lead > 0, a, b), lambda g: tuple(g * share for share in shares)


@op(
    "a[*], b[*]",
    torch=lambda torch, a, b: torch.maximum(a, b),
    jax=lambda jnp, a, b: jnp.maximum(a, b),
    invariants=[_SHARE_THE_UPSTREAM],
)
def maximum(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return _either(xp, a, b, 1)


@op(
    "a[*], b[*]",
    torch=lambda torch, a, b: torch.minimum(a, b),
    jax=lambda jnp, a, b: jnp.minimum(a, b),
    invariants=[_SHARE_THE_UPSTREAM],
)
def minimum(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return _either(xp, a, b, -1)


@op(
    "condition[*]: mask, a[*], b[*]",
    torch=lambda torch, condition, a, b: torch.where(condition, a, b),
    jax=lambda jnp, condition, a, b: jnp.where(condition, a, b),
)
def where(xp: Namespace, condition: Tensor, a: Tensor, b: Tensor) -> Rule:
    return xp.where(condition, a, b), lambda g: (xp.where(condition, g, 0), xp.where(condition, 0, g))


@op("a[*], b[*]", torch=lambda torch, a, b: torch.atan2(a, b), jax=lambda jnp, a, b: jnp.atan2(a, b))
def atan2(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    radius = xp.hypot(a, b)
    return xp.arctan2(a, b), lambda g: (g * (b / radius / radius), -g * (a / radius / radius))


@op(
    "a[*], b[*]: nonnegative",
    torch=lambda torch, a, b: torch.xlogy(a, b),
    jax=lambda jax, a, b: jax.scipy.special.xlogy(a, b),
)
def xlogy(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    logs = xp.log(b)
    # At (0, 0) the value is 0 by convention, and there is no derivative.
    return xp.where(a == 0, 0, a * logs), lambda g: (g * xp.where((a == 0) & (b == 0), math.nan, logs), g * (a / b))

"""Faulty functions of one or two elements."""

from functools import partial
from typing import Any

import numpy as np

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.ops import activations, binary, losses, pointwise
from diffcheck.ops.declaration import Reference, Rule


def _logistic(xp: Namespace, x: Tensor) -> Tensor:
    return 1 / (1 + xp.exp(-x))


def sigmoid_by_reciprocal(xp: Namespace, x: Tensor) -> Rule:
    y = _logistic(xp, x)
    return y, lambda g: g * (y * (1 - y))


def silu_by_reciprocal(xp: Namespace, x: Tensor) -> Rule:
    gate = _logistic(xp, x)
    return x * gate, lambda g: g * gate + g * x * (gate * (1 - gate))


def logaddexp_by_reciprocal(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return binary.logaddexp(xp, a, b)[0], lambda g: (g * _logistic(xp, a - b), g * _logistic(xp, b - a))


def logaddexp_rebuilt(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y, _ = binary.logaddexp(xp, a, b)
    return y, lambda g: (g * xp.exp(a - y), g * xp.exp(b - y))


def softplus_rebuilt(xp: Namespace, x: Tensor) -> Rule:
    y, _ = activations.softplus(xp, x)
    return y, lambda g: g * xp.exp(x - y)


def logsigmoid_rebuilt(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = softplus_rebuilt(xp, -x)
    return -y, vjp


def softplus_linear_above_20(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = activations.softplus(xp, x)
    return xp.where(x > 20, x, y), lambda g: xp.where(x > 20, g, vjp(g))


def gelu_with_unclipped_square(xp: Namespace, x: Tensor, approximate: str) -> Rule:
    y, vjp = activations.gelu(xp, x, approximate)
    return y, lambda g: vjp(g) + 0 * (x * x)


def hypot_without_subgradient(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y = xp.hypot(a, b)
    return y, lambda g: (g * a / y, g * b / y)


def divide_by_inverse_square(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return a / b, lambda g: (g / b, -g * (1 / (b * b)) * a)


def divide_by_reciprocal(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return a * (1 / b), binary.divide(xp, a, b)[1]


def hypot_through_a_ratio(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    """large * sqrt(1 + (small / large)^2), differentiated step by step."""
    large, small = xp.maximum(xp.abs(a), xp.abs(b)), xp.minimum(xp.abs(a), xp.abs(b))
    ratio, ratio_vjp = divide_by_inverse_square(xp, small, xp.where(large == 0, 1, large))
    root = xp.sqrt(1 + ratio * ratio)

    def vjp(g: Tensor) -> tuple[Tensor, Tensor]:
        by_small, through_ratio = ratio_vjp(g * large / root * ratio)
        by_large, share = g * root + through_ratio, (1 + xp.sign(xp.abs(a) - xp.abs(b))) / 2
        mixed = (share * by_large + (1 - share) * by_small, (1 - share) * by_large + share * by_small)
        return mixed[0] * xp.where(a < 0, -1, 1), mixed[1] * xp.where(b < 0, -1, 1)

    return xp.hypot(a, b), vjp


def power_without_zero_exponent_case(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y, vjp = binary.power(xp, a, b)
    return y, lambda g: (g * (b * binary.signed_power(xp, a, b - 1, xp.exact(b) - 1)), vjp(g)[1])


def glu_by_reciprocal(xp: Namespace, x: Tensor, axis: int) -> Rule:
    up, gate = xp.split(x, 2, axis)
    opened, vjp = sigmoid_by_reciprocal(xp, gate)
    return up * opened, lambda g: xp.concatenate([g * opened, vjp(g * up)], axis)


def swiglu_by_reciprocal(xp: Namespace, gate: Tensor, up: Tensor) -> Rule:
    return activations.gated(gate, silu_by_reciprocal(xp, gate), up)


def geglu_with_unclipped_square(xp: Namespace, gate: Tensor, up: Tensor, approximate: str) -> Rule:
    return activations.gated(gate, gelu_with_unclipped_square(xp, gate, approximate), up)


def mish_in_steps(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = activations.mish(xp, x)
    return y, lambda g: vjp(g) + 0 * (g * x)


def softsign_by_inverse_square(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = divide_by_inverse_square(xp, x, 1 + xp.abs(x))
    return y, lambda g: vjp(g)[0] + xp.sign(x) * vjp(g)[1]


def reciprocal_by_inverse_square(xp: Namespace, x: Tensor) -> Rule:
    return 1 / x, lambda g: -g * (1 / (x * x))


def xlogy_by_reciprocal(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y, vjp = binary.xlogy(xp, a, b)
    return y, lambda g: (vjp(g)[0], g * a * (1 / b))


def xlogy_upstream_first(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    y, vjp = binary.xlogy(xp, a, b)
    return y, lambda g: (vjp(g)[0], g * a / b)


def expm1_from_its_result(xp: Namespace, x: Tensor) -> Rule:
    y = xp.expm1(x)
    return y, lambda g: g * (y + 1)


def atan_by_square(xp: Namespace, x: Tensor) -> Rule:
    return xp.arctan(x), lambda g: g / (x * x + 1)


def asinh_by_square(xp: Namespace, x: Tensor) -> Rule:
    return xp.arcsinh(x), lambda g: g / xp.sqrt(x * x + 1)


def atan2_by_squares(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    inverse = 1 / (a * a + b * b)
    return xp.arctan2(a, b), lambda g: (g * b * inverse, -g * a * inverse)


def erf_right_in_absolute_terms(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = pointwise.erf(xp, x)
    return y + (xp.inexact(xp.ones(x.shape)) - 1), vjp


def hardsigmoid_with_a_float32_sixth(xp: Namespace, x: Tensor) -> Rule:
    y, vjp = activations.hardsigmoid(xp, x)
    return y, lambda g: vjp(g) * 6 * float(np.float32(1 / 6))


def _with_rough_log1p(reference: Reference, xp: Namespace, x: Tensor, *others: Tensor, **options: Any) -> Rule:
    """XLA's rational approximation ends at sqrt(2) - 1, where its error is some 16 times an operation's."""
    y, vjp = reference(xp, x, *others, **options)
    is_near = (xp.abs(x) > 0.3) & (xp.abs(x) < 0.4143)
    return y + (y * 1.0 - y) * 16 * (is_near if y.shape == x.shape else is_near.any()), vjp


ROUGH_LOG1P: dict[str, Reference] = {
    each.__name__: partial(_with_rough_log1p, each)
    for each in (pointwise.log1p, pointwise.atanh, losses.binary_cross_entropy)
}

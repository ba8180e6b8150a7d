"""Faulty norms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.simulator import active_rounder
from diffcheck.ops import norms, reductions
from diffcheck.ops.declaration import Reference, Rule, unbroadcast


def _scaled_by(xp: Namespace, spread: Tensor, inverse: Tensor, centre: bool) -> Rule:
    unit = spread * inverse

    def vjp(g: Tensor) -> Tensor:
        centred = g - xp.mean(g, -1, keepdims=True) if centre else g
        return (centred - unit * xp.mean(g * unit, -1, keepdims=True)) * inverse

    return unit, vjp


def _textbook(xp: Namespace, x: Tensor, eps: float, centre: bool, *, squares_mean: bool = False) -> Rule:
    def mean(values: Tensor) -> Tensor:
        return xp.mean(values, -1, keepdims=True)

    spread = x - mean(x) if centre else x
    if (rounder := active_rounder()) is not None and rounder.precision.keeps_infinities:
        # What comes of an overflow depends on the formula. These are the two that don't always make NaN of it.
        squares_mean = False
        if not rounder.sample.reorders:
            return _scaled_by(xp, spread, 1 / xp.sqrt(mean(spread * spread) + eps), centre)
    # Welford's algorithm starts from a mean of 0, and so squares the first value, with weight 0.
    inverse = 1 / xp.sqrt(mean(spread * spread) + eps + (0 * mean(x * x) if squares_mean else 0))

    def vjp(g: Tensor) -> Tensor:
        by_spread = g * inverse - spread * (
            inverse * inverse * inverse * xp.sum(g * spread, -1, keepdims=True) / x.shape[-1]
        )
        return by_spread - mean(by_spread) if centre else by_spread

    return spread * inverse, vjp


def _inverse_deviation(xp: Namespace, x: Tensor, eps: float) -> Tensor:
    shifted = x - x[..., :1]  # Welford's variance of a constant row is exactly 0
    return 1 / xp.sqrt(xp.mean(xp.square(shifted - xp.mean(shifted, -1, keepdims=True)), -1, keepdims=True) + eps)


def _uncentred(xp: Namespace, x: Tensor, eps: float, centre: bool, terms: slice = slice(2)) -> Rule:
    def mean(values: Tensor) -> Tensor:
        return xp.mean(values, -1, keepdims=True)

    middle, inverse = mean(x), _inverse_deviation(xp, x, eps)

    def vjp(g: Tensor) -> Tensor:
        slope = (mean(g) * middle - mean(g * x)) * inverse * inverse * inverse
        return inverse * g + slope * x - (slope * middle + mean(g) * inverse)

    return sum((x * inverse, xp.broadcast_to(-middle * inverse, x.shape))[terms]), vjp


def _saving_the_inverse(xp: Namespace, x: Tensor, eps: float, centre: bool) -> Rule:
    unit, vjp = norms.normalized(xp, x, eps, centre)
    shifted = x - x[..., :1]
    inverse = 1 / xp.maximum(xp.max(xp.abs(shifted), -1, keepdims=True), math.sqrt(eps))
    return unit + 0 * inverse, lambda g: vjp(g) + 0 * inverse


def _one_pass(xp: Namespace, x: Tensor, eps: float, centre: bool) -> Rule:
    middle = xp.mean(x, -1, keepdims=True)
    variance = xp.mean(x * x, -1, keepdims=True) - middle * middle
    return _scaled_by(xp, x - middle, 1 / xp.sqrt(xp.maximum(variance, 0) + eps), True)


def _with_the_weight_folded(
    layer: Reference, xp: Namespace, x: Tensor, weight: Tensor, bias: Tensor, **options: Any
) -> Tensor:
    """The output of a norm over channels, which first multiplies the weight by the inverse deviation."""

    def laid_out(statistic: Callable[[Tensor], Tensor], factor: Tensor, term: Tensor) -> Tensor:
        def norm(xp: Namespace, rows: Tensor, eps: float, centre: bool) -> Rule:
            return statistic(rows) * xp.ones_like(rows), lambda g: g

        return layer(xp, x, factor, term, **options, norm=norm)[0]

    ones, zeros = xp.ones_like(weight), xp.zeros_like(bias)
    scale = laid_out(lambda rows: _inverse_deviation(xp, rows, options["eps"]), weight, zeros)
    middle = laid_out(lambda rows: xp.mean(rows, -1, keepdims=True), ones, zeros)
    return x * scale + (laid_out(xp.zeros_like, ones, bias) - middle * scale)


def _uncentred_layer(layer: Reference, xp: Namespace, *args: Tensor, **options: Any) -> Rule:
    """The weight's gradient, too, is a difference of two sums: one over x, one over the mean."""
    y, vjp = layer(xp, *args, **options, norm=_uncentred)
    parts = [layer(xp, *args, **options, norm=partial(_uncentred, terms=slice(i, i + 1)))[1] for i in (0, 1)]

    def late_vjp(g: Tensor) -> tuple[Tensor, ...]:
        by_x, _, by_bias = vjp(g)
        return by_x, sum(unbroadcast(xp, part(g)[1], args[1].shape) for part in parts), by_bias

    return y if layer is norms.layer_norm else _with_the_weight_folded(layer, xp, *args, **options), late_vjp


def _uncentred_with_statistics(
    xp: Namespace, x: Tensor, weight: Tensor, bias: Tensor, *running: Tensor, **options: Any
) -> Rule:
    (y, *updated), vjp = norms.running_batch_norm(xp, x, weight, bias, *running, **options)
    if not options["training"]:
        return (y, *updated), vjp
    y, late_vjp = _uncentred_layer(norms.batch_norm, xp, x, weight, bias, eps=options["eps"])
    return (y, *updated), lambda g, *_: late_vjp(g)


def _one_pass_in_steps(xp: Namespace, x: Tensor, eps: float, centre: bool) -> Rule:
    middle = xp.mean(x, -1, keepdims=True)
    variance = xp.mean(x * x, -1, keepdims=True) - middle * middle
    inverse = 1 / xp.sqrt(xp.maximum(variance, 0) + eps)

    def vjp(g: Tensor) -> Tensor:
        by_variance = xp.sum(g * (x - middle), -1, keepdims=True) * (inverse * inverse * inverse) / x.shape[-1]
        by_variance = by_variance * (variance > 0)
        return (g - xp.mean(g, -1, keepdims=True)) * inverse - by_variance * x + by_variance * middle

    return (x - middle) * inverse, vjp


def _unscaled_length(xp: Namespace, x: Tensor, axis: int, power: float = 2) -> tuple[Tensor, Tensor]:
    y = xp.sum(xp.abs(x) ** power, axis, keepdims=True) ** (1 / power)
    is_zero = xp.all(x == 0, axis, keepdims=True)
    slope = xp.sign(x) * xp.abs(x) ** (power - 1) * (1 / xp.where(y > 0, y, math.nan) ** (power - 1))
    return y, xp.where(is_zero, 0, slope)


def _length_with_rounded_exponent(xp: Namespace, x: Tensor, axis: int, power: float = 2) -> tuple[Tensor, Tensor]:
    y, slope = reductions.length(xp, x, axis, power)
    error = xp.where(y > 0, xp.log(y), 0) * (xp.ones_like(y) / power - 1 / power) * power
    return y * xp.exp(error), slope * xp.exp(2 * error)


def _undefined_at_zero(reference: Reference, xp: Namespace, x: Tensor, axis: int, **options: Any) -> Rule:
    y, vjp = reference(xp, x, axis, **options)
    centre = xp.max(xp.exact(x), axis, keepdims=True) if reference is reductions.std else 0
    return y, lambda g: xp.where(xp.all(xp.exact(x) == centre, axis, keepdims=True), math.nan, vjp(g))


def normalize_in_steps(xp: Namespace, x: Tensor, axis: int, eps: float, squares_eps: bool = False) -> Rule:
    """Each step is stored, eps among them."""
    size, direction = (_unscaled_length if squares_eps else reductions.length)(xp, x, axis)
    floor = xp.sqrt(xp.ones_like(size) * eps**2) if squares_eps else xp.ones_like(size) * eps
    divisor = xp.maximum(size, floor)
    y = x / divisor
    return y, lambda g: g / divisor - (size > floor) * direction * xp.sum(g * (y / divisor), axis, keepdims=True)


def _normalize_by_inverse_square(xp: Namespace, x: Tensor, axis: int, eps: float) -> Rule:
    size, _ = reductions.length(xp, x, axis)
    divisor = xp.maximum(size, eps)
    inverse_square = 1 / (divisor * divisor)

    def vjp(g: Tensor) -> Tensor:
        by_size = (size > eps) * xp.sum(g * inverse_square * x, axis, keepdims=True)
        return g / divisor - x * (by_size / divisor)  # the root's derivative divides a third time, before x scales it

    return x / divisor, vjp


def _normalize_clamped_unseen(xp: Namespace, x: Tensor, axis: int, eps: float) -> Rule:
    size, direction = reductions.length(xp, x, axis)
    divisor = xp.maximum(size, eps)
    return x / divisor, lambda g: (g - direction * xp.sum(g * x / divisor, axis, keepdims=True)) / divisor


def _norms_with(norm: norms.Normalizer) -> dict[str, Reference]:
    family = (
        norms.layer_norm,
        norms.rms_norm,
        norms.group_norm,
        norms.instance_norm,
        norms.batch_norm,
        norms.running_batch_norm,
        norms.standardize,
    )
    return {each.__name__: partial(each, norm=norm) for each in family}


def _with_unit(unit: Reference) -> dict[str, Reference]:
    return {"normalize": unit, "cosine_similarity": partial(norms.cosine_similarity, unit=unit)}


TEXTBOOK_NORMS = _norms_with(_textbook)
ONE_PASS_GROUP_NORM = partial(norms.group_norm, norm=_one_pass)
ONE_PASS_STANDARDIZE = partial(norms.standardize, norm=_one_pass_in_steps)
NORMS_THAT_SAVE_THE_INVERSE = {
    name: each for name, each in _norms_with(_saving_the_inverse).items() if name != "rms_norm"
}
WELFORD_NORMS = _norms_with(partial(_textbook, squares_mean=True))
UNCENTRED_NORMS: dict[str, Reference] = {
    each.__name__: partial(_uncentred_layer, each)
    for each in (norms.layer_norm, norms.group_norm, norms.instance_norm, norms.batch_norm)
} | {"standardize": partial(norms.standardize, norm=_uncentred), "running_batch_norm": _uncentred_with_statistics}
UNSCALED_LENGTHS = _with_unit(partial(norms.normalize, length=_unscaled_length)) | {
    each.__name__: partial(each, length=_unscaled_length) for each in (reductions.vector_norm, reductions.std)
}
NORM_WITH_ROUNDED_EXPONENT = partial(reductions.vector_norm, length=_length_with_rounded_exponent)
UNDEFINED_AT_ZERO: dict[str, Reference] = {
    each.__name__: partial(_undefined_at_zero, each)
    for each in (reductions.vector_norm, reductions.std, norms.normalize)
}
UNITS_IN_STEPS = _with_unit(normalize_in_steps)
UNITS_BY_INVERSE_SQUARE = _with_unit(_normalize_by_inverse_square)
COSINE_WITH_SQUARED_EPS = partial(norms.cosine_similarity, unit=partial(normalize_in_steps, squares_eps=True))
COSINE_CLAMPED_UNSEEN = partial(norms.cosine_similarity, unit=_normalize_clamped_unseen)

"""Faulty products, losses, scatters, pools and determinants."""

from typing import Any

import numpy as np

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.ops import indexing, linalg, losses, pooling, reductions
from diffcheck.ops.declaration import Rule


def prod_divided_by_each_factor(xp: Namespace, x: Tensor, axis: int, keepdims: bool) -> Rule:
    y, vjp = reductions.prod(xp, x, axis, keepdims)
    kept = y if keepdims else xp.expand_dims(y, axis)
    return y, vjp if (xp.exact(x) == 0).any() else lambda g: g.reshape(kept.shape) * kept / x


def cumprod_divided_by_each_factor(xp: Namespace, x: Tensor, axis: int) -> Rule:
    y, vjp = reductions.cumprod(xp, x, axis)
    return y, lambda g: xp.where(x == 0, vjp(g), reductions.reverse_cumsum(xp, g * y, axis) / x)


def scatter_reduce_dividing_products(
    xp: Namespace, x: Tensor, ids: Tensor, source: Tensor, axis: int, **options: Any
) -> Rule:
    y, vjp = indexing.scatter_reduce(xp, x, ids, source, axis, **options)

    def dividing_vjp(g: Tensor) -> tuple[Tensor, ...]:
        quotients = (g * y / x, xp.take_along_axis(g * y, ids, axis) / source)
        return tuple(
            xp.where((factor == 0) | (sound == 0), sound, quotient)
            for factor, sound, quotient in zip((x, source), vjp(g), quotients, strict=True)
        )

    return y, dividing_vjp if options["reduce"] == "prod" else vjp


def binary_cross_entropy_clamped(xp: Namespace, p: Tensor, target: Tensor, reduction: str) -> Rule:
    each = -target * xp.maximum(xp.log(p), -100) - (1 - target) * xp.log1p(-p)
    return losses.totalled(
        xp, each, reduction, p.size, (p - target) / xp.maximum(p * (1 - p), float(np.float32(1e-12)))
    )


def binary_cross_entropy_upstream_first(xp: Namespace, p: Tensor, target: Tensor, reduction: str) -> Rule:
    y, _ = losses.binary_cross_entropy(xp, p, target, reduction)
    return y, lambda g: g * (p - target) / (p * (1 - p)) / (p.size if reduction == "mean" else 1)


def huber_loss_differentiated_in_parts(xp: Namespace, x: Tensor, target: Tensor, delta: float, reduction: str) -> Rule:
    y, _ = losses.huber_loss(xp, x, target, delta, reduction)
    slope = xp.sign(x - target) * (xp.minimum(xp.abs(x - target), delta) - delta + delta)
    return y, losses.totalled(xp, x, reduction, x.size, slope, -slope)[1]


def embedding_bag_with_another_rows_count(
    xp: Namespace, table: Tensor, ids: Tensor, mode: str, padding_idx: int | None, scale_grad_by_freq: bool
) -> Rule:
    y, vjp = indexing.embedding_bag(xp, table, ids, mode, padding_idx, False)
    ranked, distinct, divisors = np.sort(ids, None), np.unique(ids), np.ones((len(table), 1))
    divisors[distinct, 0] = np.bincount(ranked)[ranked[: len(distinct)]]
    return y, lambda g: vjp(g) / divisors


def scatter_reduce_counting_the_excluded(
    xp: Namespace, x: Tensor, ids: Tensor, source: Tensor, axis: int, **options: Any
) -> Rule:
    y, vjp = indexing.scatter_reduce(xp, x, ids, source, axis, **options)
    exact, _ = indexing.scatter_reduce(Namespace(), xp.exact(x), ids, xp.exact(source), axis, **options)
    is_extreme = xp.exact(source) == np.take_along_axis(exact, ids, axis)
    ties, _ = indexing.scatter_add(Namespace(), np.zeros(x.shape), ids, is_extreme * 1.0, axis)
    share = np.where((ties > 0) & (exact == xp.exact(x)), ties / (ties + 1), 1)
    return y, lambda g: vjp(g * share)


def scatter_extreme_subtracting_shares(
    xp: Namespace, x: Tensor, ids: Tensor, source: Tensor, axis: int, **options: Any
) -> Rule:
    y, vjp = indexing.scatter_reduce(xp, x, ids, source, axis, **options)
    counts, _ = indexing.scatter_add(Namespace(), np.zeros(x.shape), ids, np.ones(ids.shape), axis)

    def leaky_vjp(g: Tensor) -> tuple[Tensor, Tensor]:
        left, _ = indexing.scatter_add(xp, g, ids, xp.take_along_axis(-g / np.maximum(counts, 1), ids, axis), axis)
        by_x, by_source = vjp(g)
        return by_x + xp.where(counts > 0, left, 0), by_source

    return y, leaky_vjp


def solve_triangular_by_the_inverse(xp: Namespace, a: Tensor, b: Tensor, upper: bool, unitriangular: bool) -> Rule:
    y, vjp = linalg.solve_triangular(xp, a, b, upper, unitriangular)
    inverse = linalg.substituted(xp, a, xp.ones_like(a) * np.eye(a.shape[-1]), upper, unitriangular)
    lost = 0 * xp.max(xp.abs(inverse), (-2, -1), keepdims=True)
    return y + lost, lambda g: tuple(each + lost for each in vjp(g))


def adaptive_avg_pool_storing_its_counts(xp: Namespace, x: Tensor, output_size: tuple[int, int]) -> Rule:
    y, vjp = pooling.adaptive_avg_pool2d(xp, x, output_size)
    longest = max(size / count for size, count in zip(x.shape[2:], output_size, strict=True))
    return y, lambda g: vjp(g + 0 * (xp.ones_like(g) * longest))


def avg_pool_dividing_by_the_kernel(xp: Namespace, x: Tensor, count_include_pad: bool, **window: Any) -> Rule:
    y, _ = pooling.avg_pool(xp, x, count_include_pad, **window)
    return y, pooling.mean_of(xp, x, pooling.all_taps(xp, x, **window), window["kernel_size"])[1]


def slogdet_by_the_2x2_formula(xp: Namespace, a: Tensor) -> Rule:
    determinant = a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]
    cofactors = a[..., ::-1, ::-1] * np.array([[1, -1], [-1, 1]])
    outputs = (xp.sign(determinant), xp.log(xp.abs(determinant)))
    return outputs, lambda _, g: (g / determinant)[..., None, None] * cofactors


def interpolate_storing_its_weights(xp: Namespace, x: Tensor, **options: Any) -> Rule:
    one = xp.ones_like(x.reshape(-1)[:1])  # a product with it is rounded as x is
    return pooling.interpolate(xp, x, **options, stored=lambda share: share * one)

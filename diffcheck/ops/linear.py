"""Matrix products and convolutions."""

import math
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import Rare, SizeOf
from diffcheck.strategies.formats import Shape

from .declaration import Rule, op
from .positions import Spacing, by_axis, picked, scattered, sliding, windows

_GEOMETRY: dict[str, Any] = {"stride": (1, 2, 1, 3), "padding": (0, 1, 2), "dilation": (1, 1, 2), "groups": SizeOf("G")}
_BY_AXIS = {"stride": ((2, 1), (1, 3)), "padding": ((0, 1), (2, 0)), "dilation": ((1, 2), (2, 1))}
_GEOMETRY_2D: dict[str, Any] = _GEOMETRY | {name: (*_GEOMETRY[name], Rare(values)) for name, values in _BY_AXIS.items()}
_KERNELS: dict[str, Any] = {"K": range(1, 66), "R": range(1, 10), "S": range(1, 10)}


@op("a[*, M, K], b[*, K, N]", reduces="K", torch=lambda a, b: a @ b, jax=lambda a, b: a @ b)
def matmul(xp: Namespace, a: Tensor, b: Tensor) -> Rule:
    return a @ b, lambda g: (g @ b.mT, a.mT @ g)


@op(
    "x[..., I], weight[O, I], bias[O]",
    batch_ranks=range(4),
    reduces="I",
    torch=lambda F, x, weight, bias: F.linear(x, weight, bias),
    jax=lambda x, weight, bias: x @ weight.T + bias,
)
def linear(xp: Namespace, x: Tensor, weight: Tensor, bias: Tensor) -> Rule:
    return x @ weight.T + bias, lambda g: (g @ weight, g.reshape(-1, len(bias)).T @ x.reshape(-1, x.shape[-1]), g)


@op(
    "a[B, M, K], b[B, K, N]",
    equation=("bmk,bkn->bmn", "bmk,bkn->nbm", "bmk,bkn->mn", "bmk,bkn->mkn", "bmk,bkn->bnkm"),
    reduces="K",
    torch=lambda torch, a, b, equation: torch.einsum(equation, a, b),
    jax=lambda jnp, a, b, equation: jnp.einsum(equation, a, b),
)
def einsum(xp: Namespace, a: Tensor, b: Tensor, equation: str) -> Rule:
    left, right, out = equation.replace("->", ",").split(",")
    by_a, by_b = f"{out},{right}->{left}", f"{left},{out}->{right}"
    return xp.einsum(equation, a, b), lambda g: (xp.einsum(by_a, g, b), xp.einsum(by_b, a, g))


def _columns(xp: Namespace, shape: Shape, counts: Shape, kernel: Shape, groups: int, *geometry: Any) -> Tensor:
    """The positions that each window reads, as [N, groups, channels x taps, windows]."""
    positions = windows(xp, shape, [sliding(xp, *each) for each in by_axis(len(kernel), counts, kernel, *geometry)])
    return xp.moveaxis(positions, -1, 2).reshape(shape[0], groups, -1, math.prod(counts))


def _with_bias(xp: Namespace, y: Tensor, bias: Tensor) -> Rule:
    return y + bias.reshape(-1, *[1] * (y.ndim - 2)), lambda g: xp.sum(g, (0, *range(2, y.ndim)))


def convolution(
    xp: Namespace,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Spacing,
    padding: Spacing,
    dilation: Spacing,
    groups: int,
) -> Rule:
    spans = by_axis(x.ndim - 2, x.shape[2:], weight.shape[2:], stride, padding, dilation)
    counts = tuple((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in spans)
    columns, unfold_vjp = picked(
        xp, x, _columns(xp, x.shape, counts, weight.shape[2:], groups, stride, padding, dilation)
    )
    filters = weight.reshape(groups, len(weight) // groups, -1)
    y, by_bias = _with_bias(xp, (filters @ columns).reshape(len(x), -1, *counts), bias)

    def vjp(g: Tensor) -> tuple[Tensor, ...]:
        grouped = g.reshape(len(x), *filters.shape[:2], -1)
        return unfold_vjp(filters.mT @ grouped), xp.sum(grouped @ columns.mT, 0).reshape(weight.shape), by_bias(g)

    return y, vjp


def _jax_convolution(
    jax: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: Spacing, padding: Spacing, dilation: Spacing, groups: int
) -> Tensor:
    rank = x.ndim - 2
    steps, pads, gaps = (each if isinstance(each, tuple) else [each] * rank for each in (stride, padding, dilation))
    geometry = (steps, [(pad, pad) for pad in pads], None, gaps)
    return jax.lax.conv_general_dilated(x, weight, *geometry, feature_group_count=groups) + bias.reshape(
        -1, *[1] * rank
    )


op(
    "x[N, G*C, L], weight[G*O, C, K], bias[G*O]",
    name="conv1d",
    **_GEOMETRY,
    sizes=_KERNELS,
    requires=lambda L, K, padding, dilation: L + 2 * padding > dilation * (K - 1),
    reduces="C L",
    torch=lambda F, x, weight, bias, **geometry: F.conv1d(x, weight, bias, **geometry),
    jax=_jax_convolution,
)(convolution)
op(
    "x[N, G*C, H, W], weight[G*O, C, R, S], bias[G*O]",
    name="conv2d",
    **_GEOMETRY_2D,
    sizes=_KERNELS,
    requires=lambda H, W, R, S, padding, dilation: all(
        size + 2 * pad > gap * (taps - 1) for size, taps, pad, gap in by_axis(2, (H, W), (R, S), padding, dilation)
    ),
    reduces="C H",
    torch=lambda F, x, weight, bias, **geometry: F.conv2d(x, weight, bias, **geometry),
    jax=_jax_convolution,
)(convolution)


def transposed_convolution(
    xp: Namespace,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Spacing,
    padding: Spacing,
    dilation: Spacing,
    groups: int,
    output_padding: int,
) -> Rule:
    spans = by_axis(x.ndim - 2, x.shape[2:], weight.shape[2:], stride, padding, dilation)
    space = (
        (size - 1) * step - 2 * pad + gap * (taps - 1) + output_padding + 1 for size, taps, step, pad, gap in spans
    )
    shape = (len(x), len(bias), *space)
    positions = _columns(xp, shape, x.shape[2:], weight.shape[2:], groups, stride, padding, dilation)
    filters = weight.reshape(groups, len(weight) // groups, -1)
    grouped = x.reshape(len(x), *filters.shape[:2], -1)
    y, by_bias = _with_bias(xp, scattered(xp, filters.mT @ grouped, positions, shape), bias)

    def vjp(g: Tensor) -> tuple[Tensor, ...]:
        columns, _ = picked(xp, g, positions)
        return (filters @ columns).reshape(x.shape), xp.sum(grouped @ columns.mT, 0).reshape(weight.shape), by_bias(g)

    return y, vjp


def _jax_transposed_convolution(
    jax: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Spacing,
    padding: Spacing,
    dilation: Spacing,
    groups: int,
    output_padding: int,
) -> Tensor:
    rank, kernel = x.ndim - 2, weight.shape[2:]
    filters = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(len(bias), -1, *kernel)
    steps, pads, gaps = (each if isinstance(each, tuple) else [each] * rank for each in (stride, padding, dilation))
    edges = [gap * (taps - 1) - pad for taps, pad, gap in zip(kernel, pads, gaps, strict=True)]
    geometry = ([1] * rank, [(edge, edge + output_padding) for edge in edges], steps, gaps)
    flipped = jax.lax.rev(filters, range(2, x.ndim))
    return jax.lax.conv_general_dilated(x, flipped, *geometry, feature_group_count=groups) + bias.reshape(
        -1, *[1] * rank
    )


op(
    "x[N, G*C, L], weight[G*C, O, K], bias[G*O]",
    name="conv_transpose1d",
    **_GEOMETRY,
    output_padding=(0, 1),
    sizes=_KERNELS,
    requires=lambda L, stride, padding, output_padding: output_padding < stride and 2 * padding <= (L - 1) * stride,
    reduces="C L",
    torch=lambda F, x, weight, bias, **geometry: F.conv_transpose1d(x, weight, bias, **geometry),
    jax=_jax_transposed_convolution,
)(transposed_convolution)
op(
    "x[N, G*C, H, W], weight[G*C, O, R, S], bias[G*O]",
    name="conv_transpose2d",
    **_GEOMETRY_2D,
    output_padding=(0, 1),
    sizes=_KERNELS,
    requires=lambda H, W, stride, padding, output_padding: all(
        output_padding < step and 2 * pad <= (size - 1) * step
        for size, step, pad in by_axis(2, (H, W), stride, padding)
    ),
    reduces="C H",
    torch=lambda F, x, weight, bias, **geometry: F.conv_transpose2d(x, weight, bias, **geometry),
    jax=_jax_transposed_convolution,
)(transposed_convolution)

"""Matrix products and convolutions."""

import math
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import SizeOf
from diffcheck.strategies.formats import Shape

from .declaration import Rule, op
from .positions import picked, scattered, sliding, windows

_GEOMETRY: dict[str, Any] = {"stride": (1, 2, 1, 3), "padding": (0, 1, 2), "dilation": (1, 1, 2), "groups": SizeOf("G")}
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


def _columns(xp: Namespace, shape: Shape, counts: Shape, kernel: Shape, groups: int, *geometry: int) -> Tensor:
    """The positions that each window reads, as [N, groups, channels x taps, windows]."""
    positions = windows(xp, shape, [sliding(xp, *each, *geometry) for each in zip(counts, kernel, strict=True)])
    return xp.moveaxis(positions, -1, 2).reshape(shape[0], groups, -1, math.prod(counts))


def _with_bias(xp: Namespace, y: Tensor, bias: Tensor) -> Rule:
    return y + bias.reshape(-1, *[1] * (y.ndim - 2)), lambda g: xp.sum(g, (0, *range(2, y.ndim)))


def convolution(
    xp: Namespace, x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int, dilation: int, groups: int
) -> Rule:
    spans = zip(x.shape[2:], weight.shape[2:], strict=True)
    counts = tuple((size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1 for size, taps in spans)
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
    jax: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int, dilation: int, groups: int
) -> Tensor:
    rank = x.ndim - 2
    geometry = ([stride] * rank, [(padding, padding)] * rank, None, [dilation] * rank)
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
    **_GEOMETRY,
    sizes=_KERNELS,
    requires=lambda H, W, R, S, padding, dilation: (
        min(H - dilation * (R - 1), W - dilation * (S - 1)) + 2 * padding > 0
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
    stride: int,
    padding: int,
    dilation: int,
    groups: int,
    output_padding: int,
) -> Rule:
    spans = zip(x.shape[2:], weight.shape[2:], strict=True)
    space = ((size - 1) * stride - 2 * padding + dilation * (taps - 1) + output_padding + 1 for size, taps in spans)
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
    stride: int,
    padding: int,
    dilation: int,
    groups: int,
    output_padding: int,
) -> Tensor:
    rank, kernel = x.ndim - 2, weight.shape[2:]
    filters = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(len(bias), -1, *kernel)
    pads = [(dilation * (taps - 1) - padding, dilation * (taps - 1) - padding + output_padding) for taps in kernel]
    flipped, geometry = jax.lax.rev(filters, range(2, x.ndim)), ([1] * rank, pads, [stride] * rank, [dilation] * rank)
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
    **_GEOMETRY,
    output_padding=(0, 1),
    sizes=_KERNELS,
    requires=lambda H, W, stride, padding, output_padding: (
        output_padding < stride and 2 * padding <= (min(H, W) - 1) * stride
    ),
    reduces="C H",
    torch=lambda F, x, weight, bias, **geometry: F.conv_transpose2d(x, weight, bias, **geometry),
    jax=_jax_transposed_convolution,
)(transposed_convolution)

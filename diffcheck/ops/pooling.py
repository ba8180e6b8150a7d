"""Pooling and interpolation, over the axes after [N, C]."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.strategies.domain import FromShape, Rare
from diffcheck.strategies.formats import Shape

from .declaration import Invariant, Rule, op
from .ordering import largest
from .positions import Spacing, by_axis, picked, places, sliding, windows

_WINDOW: dict[str, Any] = {
    "kernel_size": (2, 3, 4),
    "stride": (None, 1, 2, 3),
    "padding": (0, 0, 1),
    "ceil_mode": (False, True),
}
_BY_AXIS = {"kernel_size": ((2, 3), (3, 2)), "stride": ((2, 1), (1, 3)), "padding": ((0, 1), (1, 0))}
_WINDOW_2D: dict[str, Any] = _WINDOW | {name: (*_WINDOW[name], Rare(values)) for name, values in _BY_AXIS.items()}
_LOSES_NO_GRADIENT = Invariant("the gradient sums to the upstream gradient", ("gradient of x",), None)


def _fits(size: int, kernel_size: int, padding: int, dilation: int = 1) -> bool:
    """Whether there is a window, and each holds an element."""
    return size + 2 * padding > dilation * (kernel_size - 1) and size >= dilation and 2 * padding <= kernel_size


def pooling_taps(
    xp: Namespace, size: int, kernel_size: int, stride: int | None, padding: int, ceil_mode: bool, dilation: int = 1
) -> Tensor:
    stride = stride or kernel_size
    room = size + 2 * padding - dilation * (kernel_size - 1) - 1
    count = min(math.ceil(room / stride), (size + padding - 1) // stride) + 1 if ceil_mode else room // stride + 1
    return sliding(xp, count, kernel_size, stride, padding, dilation)


def all_taps(xp: Namespace, x: Tensor, **window: Any) -> list[Tensor]:
    axes = by_axis(x.ndim - 2, x.shape[2:], *window.values())
    return [pooling_taps(xp, size, **dict(zip(window, values, strict=True))) for size, *values in axes]


def _largest_of(xp: Namespace, x: Tensor, taps: Sequence[Tensor]) -> Rule:
    positions = windows(xp, x.shape, taps)
    (patches, vjp), (exact, _) = (picked(xp, each, positions, -math.inf) for each in (x, xp.exact(x)))
    y, slope = largest(xp, patches, exact, -1)
    return y[..., 0], lambda g: vjp(g[..., None] * slope)


def max_pool(xp: Namespace, x: Tensor, **window: Any) -> Rule:
    return _largest_of(xp, x, all_taps(xp, x, **window))


def _jax_max_pool(jax: Any, jnp: Any, x: Tensor, ceil_mode: bool, **spacings: Any) -> Tensor:
    for axis, size in enumerate(x.shape[2:], 2):  # jax can't differentiate a dilated reduce_window
        own = {name: each[axis - 2] if isinstance(each, tuple) else each for name, each in spacings.items()}
        stride, padding, dilation = own["stride"] or own["kernel_size"], own["padding"], own["dilation"]
        span = dilation * (own["kernel_size"] - 1) + 1
        room = size + 2 * padding - span
        count = min(-(-room // stride), (size + padding - 1) // stride) + 1 if ceil_mode else room // stride + 1
        pads = [(padding, padding + stride) if each == axis else (0, 0) for each in range(x.ndim)]
        if dilation == 1:
            window, strides = ([step if each == axis else 1 for each in range(x.ndim)] for step in (span, stride))
            x = jax.lax.slice_in_dim(
                jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, pads), 0, count, 1, axis
            )
        else:
            taps = jnp.arange(count)[:, None] * stride + jnp.arange(0, span, dilation)
            x = jnp.take(jnp.pad(x, pads, constant_values=-jnp.inf), taps, axis).max(axis + 1)
    return x


op(
    "x[N, C, L]",
    name="max_pool1d",
    **_WINDOW,
    dilation=(1, 1, 2),
    requires=lambda L, kernel_size, padding, dilation: _fits(L, kernel_size, padding, dilation),
    reduces="",
    torch=lambda F, x, **window: F.max_pool1d(x, **window),
    jax=_jax_max_pool,
    invariants=[_LOSES_NO_GRADIENT],
)(max_pool)
op(
    "x[N, C, H, W]",
    name="max_pool2d",
    **_WINDOW_2D,
    dilation=(1, 1, 2, Rare(((1, 2), (2, 1)))),
    requires=lambda H, W, kernel_size, padding, dilation: all(
        _fits(*each) for each in by_axis(2, (H, W), kernel_size, padding, dilation)
    ),
    reduces="",
    torch=lambda F, x, **window: F.max_pool2d(x, **window),
    jax=_jax_max_pool,
    invariants=[_LOSES_NO_GRADIENT],
)(max_pool)


def mean_of(xp: Namespace, x: Tensor, taps: Sequence[Tensor], margins: Spacing = 0) -> Rule:
    """Each window's sum, over the number of its taps that lie within `margins` of x."""
    patches, vjp = picked(xp, x, windows(xp, x.shape, taps))
    count = xp.ones((), x.dtype)
    for each, size, margin in by_axis(len(taps), tuple(taps), x.shape[2:], margins):
        count = count[..., None] * xp.sum((each >= -margin) & (each < size + margin), -1).astype(x.dtype)
    return xp.sum(patches, -1) / count, lambda g: vjp(xp.broadcast_to((g / count)[..., None], patches.shape))


def avg_pool(xp: Namespace, x: Tensor, count_include_pad: bool, **window: Any) -> Rule:
    return mean_of(xp, x, all_taps(xp, x, **window), window["padding"] if count_include_pad else 0)


def _jax_avg_pool(jax: Any, jnp: Any, x: Tensor, ceil_mode: bool, count_include_pad: bool, **spacings: Any) -> Tensor:
    y = x.astype(jnp.promote_types(x.dtype, "float32"))
    for axis, size in enumerate(x.shape[2:], 2):
        own = {name: each[axis - 2] if isinstance(each, tuple) else each for name, each in spacings.items()}
        kernel_size, stride, padding = own["kernel_size"], own["stride"] or own["kernel_size"], own["padding"]
        room, margin = size + 2 * padding - kernel_size, padding * count_include_pad
        count = min(-(-room // stride), (size + padding - 1) // stride) + 1 if ceil_mode else room // stride + 1
        window, strides = ([step if each == axis else 1 for each in range(x.ndim)] for step in (kernel_size, stride))
        pads = [(padding, padding + stride) if each == axis else (0, 0) for each in range(x.ndim)]
        sums = jax.lax.slice_in_dim(
            jax.lax.reduce_window(y, 0.0, jax.lax.add, window, strides, pads), 0, count, 1, axis
        )
        starts = (jnp.arange(count) * stride - padding).reshape(-1, *[1] * (x.ndim - axis - 1))
        y = sums / (jnp.minimum(starts + kernel_size, size + margin) - jnp.maximum(starts, -margin))
    return y.astype(x.dtype)


op(
    "x[N, C, L]",
    name="avg_pool1d",
    **_WINDOW,
    count_include_pad=(True, False),
    requires=lambda L, kernel_size, padding: _fits(L, kernel_size, padding),
    reduces="",
    torch=lambda F, x, kernel_size, stride, **window: F.avg_pool1d(x, kernel_size, stride or kernel_size, **window),
    jax=_jax_avg_pool,
)(avg_pool)
op(
    "x[N, C, H, W]",
    name="avg_pool2d",
    **_WINDOW_2D,
    count_include_pad=(True, False),
    requires=lambda H, W, kernel_size, padding: all(_fits(*each) for each in by_axis(2, (H, W), kernel_size, padding)),
    reduces="",
    torch=lambda F, x, kernel_size, stride, **window: F.avg_pool2d(x, kernel_size, stride or kernel_size, **window),
    jax=_jax_avg_pool,
)(avg_pool)


def _adaptive_taps(xp: Namespace, size: int, count: int) -> Tensor:
    """Windows differ in length, so the shorter ones end in taps outside x."""
    starts, stops = xp.arange(count)[:, None] * size // count, -(-xp.arange(1, count + 1)[:, None] * size // count)
    taps = starts + xp.arange(size // count + 2)
    return xp.where(taps < stops, taps, -1)


def _jax_adaptive_avg_pool(jnp: Any, x: Tensor, output_size: Shape) -> Tensor:
    y = x.astype(jnp.promote_types(x.dtype, "float32"))
    for axis, (size, count) in enumerate(zip(x.shape[2:], output_size, strict=True), 2):
        spans = (slice(i * size // count, -(-(i + 1) * size // count)) for i in range(count))
        y = jnp.stack([y[(slice(None),) * axis + (span,)].mean(axis) for span in spans], axis)
    return y.astype(x.dtype)


_OUTPUT_SIZES = ((1, 1), (2, 2), (1, 3), (3, 2), (5, 4))


@op(
    "x[N, C, H, W]",
    output_size=_OUTPUT_SIZES,
    reduces="H",
    torch=lambda F, x, output_size: F.adaptive_avg_pool2d(x, output_size),
    jax=_jax_adaptive_avg_pool,
)
def adaptive_avg_pool2d(xp: Namespace, x: Tensor, output_size: Shape) -> Rule:
    return mean_of(xp, x, [_adaptive_taps(xp, *each) for each in zip(x.shape[2:], output_size, strict=True)])


def _jax_adaptive_max_pool(jnp: Any, x: Tensor, output_size: Shape) -> Tensor:
    y = x.astype(jnp.promote_types(x.dtype, "float32"))
    for axis, (size, count) in enumerate(zip(x.shape[2:], output_size, strict=True), 2):
        spans = (slice(i * size // count, -(-(i + 1) * size // count)) for i in range(count))
        y = jnp.stack([y[(slice(None),) * axis + (span,)].max(axis) for span in spans], axis)
    return y.astype(x.dtype)


@op(
    "x[N, C, H, W]",
    output_size=_OUTPUT_SIZES,
    reduces="",
    torch=lambda F, x, output_size: F.adaptive_max_pool2d(x, output_size),
    jax=_jax_adaptive_max_pool,
    invariants=[_LOSES_NO_GRADIENT],
)
def adaptive_max_pool2d(xp: Namespace, x: Tensor, output_size: Shape) -> Rule:
    return _largest_of(xp, x, [_adaptive_taps(xp, *each) for each in zip(x.shape[2:], output_size, strict=True)])


Stored: TypeAlias = Callable[[Tensor], Tensor]  # what becomes of the weights before they are used


def _resized(xp: Namespace, x: Tensor, axis: int, count: int, mode: str, align_corners: bool, stored: Stored) -> Rule:
    size, half = x.shape[axis], 0.0 if mode == "nearest" or align_corners else 0.5
    scale = (size - 1) / max(count - 1, 1) if align_corners else size / count
    centres = (xp.arange(count) + half) * scale
    centres = centres if (scale * 1024).is_integer() else xp.inexact(centres)
    source = xp.clip(centres - half * (mode == "bilinear"), 0, size - 1)
    below = xp.floor(source).astype(int)
    lower, lower_vjp = picked(xp, x, xp.take(places(xp, x.shape), below, axis))
    if mode != "bilinear":
        return lower, lower_vjp
    upper, upper_vjp = picked(xp, x, xp.take(places(xp, x.shape), xp.minimum(below + 1, size - 1), axis))
    share = stored((source - below).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1)))
    return lower * (1 - share) + upper * share, lambda g: lower_vjp(g * (1 - share)) + upper_vjp(g * share)


def _jax_interpolate(jax: Any, jnp: Any, x: Tensor, size: Shape, mode: str, align_corners: bool) -> Tensor:
    shape, old = (*x.shape[:2], *size), x.shape[2:]
    if mode == "nearest":  # jax's "nearest" is torch's "nearest-exact"
        rows, columns = (jnp.arange(count) * length // count for count, length in zip(size, old, strict=True))
        return x[:, :, rows[:, None], columns]
    if not align_corners:
        return jax.image.resize(x, shape, "nearest" if mode == "nearest-exact" else mode, antialias=False)
    wide = jnp.promote_types(x.dtype, "float32")
    lines = (jnp.linspace(0, length - 1, count, dtype=wide) for count, length in zip(size, old, strict=True))
    grid = jnp.meshgrid(*lines, indexing="ij")
    sample = jax.vmap(jax.vmap(lambda image: jax.scipy.ndimage.map_coordinates(image, grid, 1, "nearest")))
    return sample(x.astype(wide)).astype(x.dtype)


def _sizes(shape: Shape) -> list[Shape]:
    height, width = shape[2:]
    return [(2 * height, 2 * width), (height + 1, width), (-(-height // 2), -(-width // 2)), (1, 3), (7, 5)]


@op(
    "x[N, C, H, W]",
    size=FromShape(_sizes),
    mode=("nearest", "bilinear", "nearest-exact", "bilinear"),
    align_corners=(False, True),
    requires=lambda mode, align_corners: mode == "bilinear" or not align_corners,
    sizes=dict.fromkeys("HW", range(1, 258)),  # jax resizes by a dense matrix
    reduces="",
    torch=lambda F, x, size, mode, align_corners: F.interpolate(
        x, size, mode=mode, align_corners=align_corners or None
    ),
    jax=_jax_interpolate,
    invariants=[_LOSES_NO_GRADIENT],
)
def interpolate(
    xp: Namespace, x: Tensor, size: Shape, mode: str, align_corners: bool, stored: Stored = lambda share: share
) -> Rule:
    taller, by_rows = _resized(xp, x, 2, size[0], mode, align_corners, stored)
    y, by_columns = _resized(xp, taller, 3, size[1], mode, align_corners, stored)
    return y, lambda g: by_rows(by_columns(g))

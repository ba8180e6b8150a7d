"""Ignored strides and side effects. Only torch has them."""

from . import parts
from .kit import entry

STRIDES, EFFECTS = "strides", "side effects"
_workspace = {}


def _as_if_contiguous(x):
    """What a kernel reads through the bare data pointer, as far as the storage reaches."""
    fits = x.storage_offset() + x.numel() <= x.untyped_storage().nbytes() // x.itemsize
    return x.as_strided((x.numel(),), (1,)).view(x.shape) if fits else x


@entry("softmax", STRIDES)
def softmax_reads_its_input_as_contiguous(xp, bug, x):
    y = parts.softmax(xp, _as_if_contiguous(x) if bug else x)
    return y, parts.softmax_backward(xp, y)


@entry("sigmoid", STRIDES)
def sigmoid_reads_its_upstream_as_contiguous(xp, bug, x):
    y = xp.sigmoid(x)
    return y, lambda g: (_as_if_contiguous(g) if bug else g) * y * (1 - y)


@entry("layer_norm", STRIDES)
def layer_norm_ignores_the_stride_of_its_weight(xp, bug, x, weight, bias, eps):
    weight = _as_if_contiguous(weight) if bug else weight
    unit, inverse = parts.standardized(xp, x, eps)
    return unit * weight + bias, parts.layer_norm_backward(xp, unit, inverse, weight)


@entry("tanh", STRIDES)
def tanh_ignores_the_storage_offset(xp, bug, x):
    y = xp.tanh(x.as_strided(x.shape, x.stride(), 0) if bug else x)
    return y, lambda g: g * (1 - y * y)


@entry("group_norm", STRIDES, autodiff=True, needs=12)
def group_norm_mistakes_channels_last(xp, bug, x, weight, bias, num_groups, eps):
    is_channels_last = x.ndim == 4 and x.is_contiguous(memory_format=xp.torch.channels_last)
    grouped = (x.permute(0, 2, 3, 1) if bug and is_channels_last else x).reshape(len(x), num_groups, -1)
    unit = parts.standardized(xp, grouped, eps)[0].reshape(*x.shape[:2], -1)
    return (unit * weight[:, None] + bias[:, None]).reshape(x.shape)


@entry("relu", EFFECTS)
def relu_backward_overwrites_the_upstream_gradient(xp, bug, x):
    return x.clamp(min=0), lambda g: g.mul_(x > 0) if bug and g.is_contiguous() else g * (x > 0)


@entry("softmax", EFFECTS)
def softmax_shifts_its_input_in_place(xp, bug, x):
    if bug and x.is_contiguous():
        x.data.sub_(parts.keep(xp.max, x))
    y = parts.softmax(xp, x)
    return y, parts.softmax_backward(xp, y)


@entry("sigmoid", EFFECTS)
def sigmoid_keeps_its_output_in_a_shared_workspace(xp, bug, x):
    saved = _workspace if bug else {}
    saved["y"] = xp.sigmoid(x)
    return saved["y"].clone(), lambda g: g * saved["y"] * (1 - saved["y"])


@entry("layer_norm", EFFECTS)
def layer_norm_returns_no_bias_gradient(xp, bug, x, weight, bias, eps):
    unit, inverse = parts.standardized(xp, x, eps)
    return unit * weight + bias, lambda g: parts.layer_norm_backward(xp, unit, inverse, weight)(g)[: 2 if bug else 3]

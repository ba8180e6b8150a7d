"""Activations, reductions and losses, as a kernel author would spell them."""

import math

from . import parts
from .kit import entry
from .parts import keep

FORMULA, OPTION, TIES = "wrong formula", "wrong under one option", "ties and kinks"
OVERFLOW, CANCELLATION, DIVISION, MASKS = "overflow", "cancellation", "division by an input", "masks"


def reduced(losses, reduction, count=None):
    return (
        losses
        if reduction == "none"
        else losses.sum() / (1 if reduction == "sum" else losses.numel() if count is None else count)
    )


@entry("elu", OVERFLOW, autodiff=True)
def elu_takes_exp_in_the_other_branch(xp, bug, x, alpha):
    return xp.where(x > 0, x, alpha * xp.expm1(x if bug else xp.clip(x, None, 0)))


@entry("mish", FORMULA)
def mish_gradient_lacks_the_sigmoid(xp, bug, x):
    gate = xp.tanh(xp.logaddexp(x, xp.zeros_like(x)))
    return x * gate, lambda g: g * (gate + x * (1 - gate * gate) * (1 if bug else xp.sigmoid(x)))


@entry("hardswish", FORMULA)
def hardswish_gradient_forgets_its_upper_branch(xp, bug, x):
    inner = xp.where(x < -3, 0, x / 3 + 0.5)
    return x * xp.clip(
        x / 6 + 0.5, 0, 1
    ), lambda g: g * (xp.clip(inner, None, 1.5) if bug else xp.where(x > 3, 1, inner))


@entry("logsigmoid", OVERFLOW, autodiff=True)
def logsigmoid_as_the_log_of_sigmoid(xp, bug, x):
    return xp.log(xp.sigmoid(x)) if bug else -xp.logaddexp(-x, xp.zeros_like(x))


@entry("swiglu", FORMULA)
def swiglu_backward_swaps_its_factors(xp, bug, gate, up):
    opened = xp.sigmoid(gate)
    slope = opened + gate * opened * (1 - opened)
    return gate * opened * up, lambda g: (g * slope * up, g * (opened if bug else gate * opened))


@entry("swiglu", autodiff=True)
def swiglu_by_autograd(xp, gate, up):
    return gate * xp.sigmoid(gate) * up


@entry("geglu", OPTION, autodiff=True)
def geglu_ignores_approximate(xp, bug, gate, up, approximate):
    return xp.torch.nn.functional.gelu(gate, approximate="none" if bug else approximate) * up


@entry("leaky_relu", OPTION, autodiff=True)
def leaky_relu_as_a_maximum(xp, bug, x, negative_slope):
    return xp.maximum(x, x * negative_slope) if bug else xp.where(x >= 0, x, x * negative_slope)


@entry("log1p", CANCELLATION, autodiff=True)
def log1p_adds_first(xp, bug, x):
    return xp.log(1 + x) if bug else xp.log1p(x)


@entry("rsqrt", autodiff=True)
def rsqrt_as_a_power(xp, x):
    return x**-0.5


@entry("maximum", TIES)
def maximum_gives_a_tie_to_both(xp, bug, a, b):
    second = b >= a if bug else b > a
    return xp.maximum(a, b), lambda g: (parts.sum_to(xp, g * (a >= b), a.shape), parts.sum_to(xp, g * second, b.shape))


@entry("amax", TIES)
def amax_gives_each_tie_the_whole_gradient(xp, bug, x, axis):
    tied = x == keep(xp.max, x, axis)
    return xp.max(x, axis=axis), lambda g: g.unsqueeze(axis) * tied / (1 if bug else keep(xp.sum, tied, axis))


@entry("amax", autodiff=True)
def amax_by_its_first_index(xp, x, axis):
    return x.max(axis).values


@entry("sort", autodiff=True)
def sort_by_the_other_order_of_ties(xp, x, axis):
    return -(-x).sort(dim=axis, stable=True).values.flip(axis)


@entry("topk", OPTION, autodiff=True)
def topk_of_magnitudes_when_smallest(xp, bug, x, k, largest):
    keys = x if largest else -(x.abs() if bug else x)
    return x.gather(-1, keys.argsort(-1, descending=True)[..., :k])


@entry("cumprod", DIVISION)
def cumprod_gradient_divides(xp, bug, x):
    y = xp.cumprod(x, -1)

    def backward(g):
        if bug:
            return xp.flip(xp.cumsum(xp.flip(g * y, -1), -1), -1) / x
        with xp.torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return xp.torch.autograd.grad(xp.cumprod(leaf, -1), leaf, g)

    return y, backward


@entry("std", CANCELLATION, autodiff=True)
def std_in_one_pass(xp, bug, x):
    mean, count = keep(xp.mean, x), x.shape[-1]
    if bug:
        return xp.sqrt(xp.clip(xp.sum(x * x, axis=-1) - count * mean[..., 0] ** 2, 0, None) / (count - 1))
    return xp.torch.linalg.vector_norm(x - mean, dim=-1) / math.sqrt(count - 1)


@entry("normalize", FORMULA, autodiff=True)
def normalize_adds_its_eps(xp, bug, x, eps):
    size = xp.torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x / (size + eps if bug else size.clamp(min=eps))


@entry("mse_loss", FORMULA)
def mse_gradient_divides_by_the_batch(xp, bug, x, target):
    error, count = x - target, (len(x) if bug and x.ndim else x.numel())
    return (error * error).mean(), lambda g: (2 * g * error / count, -2 * g * error / count)


@entry("huber_loss", OPTION, autodiff=True)
def huber_is_smooth_l1(xp, bug, x, target, delta, reduction):
    size = (x - target).abs()
    losses = xp.where(size < delta, size.clamp(max=delta) ** 2 / 2, delta * (size - delta / 2))
    return reduced(losses / (delta if bug else 1), reduction)


@entry("binary_cross_entropy_with_logits", TIES, autodiff=True)
def bce_differentiates_its_stable_form_at_zero(xp, bug, x, target, reduction):
    soft = xp.clip(x, 0, None) + xp.log1p(xp.exp(-x.abs())) if bug else xp.logaddexp(x, xp.zeros_like(x))
    return reduced(soft - x * target, reduction)


@entry("binary_cross_entropy", FORMULA, autodiff=True)
def bce_adds_an_eps(xp, bug, p, target, reduction):
    return reduced(-target * xp.log(p + 1e-7 * bug) - (1 - target) * xp.log1p(-p), reduction)


@entry("kl_div", DIVISION, autodiff=True)
def kl_takes_the_log_of_a_zero_target(xp, bug, x, target):
    return (target * (xp.log(target if bug else xp.where(target > 0, target, 1)) - x)).mean()


@entry("nll_loss", MASKS, autodiff=True)
def nll_multiplies_by_a_one_hot(xp, bug, x, target):
    hot = parts.is_target(xp, x, target)
    return -(x * hot if bug else xp.where(hot, x, 0)).sum() / len(x)


@entry("weighted_cross_entropy", FORMULA, autodiff=True)
def weighted_mean_divides_by_the_count(xp, bug, logits, target, weight):
    losses = -parts.log_softmax(xp, logits).gather(1, target[:, None])[:, 0] * weight[target]
    return losses.sum() / (len(target) if bug else weight[target].sum())


@entry("soft_cross_entropy", FORMULA)
def soft_cross_entropy_gradient_takes_the_likeliest_class(xp, bug, logits, target):
    logs = parts.log_softmax(xp, logits)
    wanted = parts.is_target(xp, logits, target.argmax(-1)) * 1.0 if bug else target
    return -xp.where(target > 0, target * logs, 0).sum() / len(logs), lambda g: (xp.exp(logs) - wanted) * g / len(logs)


@entry("linear_cross_entropy", "tail block", needs=66)
def chunked_linear_cross_entropy_overwrites_the_weight_gradient(xp, bug, x, weight, target):
    loss, by_x, by_weight = 0, [], 0
    for rows in parts.blocks(len(x), 32):
        logs = parts.log_softmax(xp, x[rows] @ weight.T)
        hot = parts.is_target(xp, logs, target[rows])
        slope = (xp.exp(logs) - hot * 1.0) / len(x)
        loss, by_weight = loss - xp.where(hot, logs, 0).sum(), by_weight * (not bug) + slope.T @ x[rows]
        by_x.append(slope @ weight)
    return loss / len(x), lambda g: (g * xp.concat(by_x), g * by_weight)

"""Sound kernels that round to a half type on the way, as real ones do."""

import math

from . import parts
from .kit import entry
from .parts import keep

HALVES = {"dtypes": ("bfloat16", "float16"), "autodiff": True, "widens": False}
BFLOAT16 = HALVES | {"dtypes": "bfloat16"}  # in float16, a step of these can overflow


@entry("attention", **BFLOAT16)
def online_attention_that_casts_its_probabilities(xp, q, k, v):
    top, total, weighted = q.new_full((), -math.inf).float(), 0, 0
    for part in parts.blocks(k.shape[-2], 64):
        scores = parts.scores(q.float(), k[..., part, :].float())
        higher = xp.maximum(top, xp.constant(keep(xp.max, scores)))
        powers, decay, top = xp.exp(scores - higher), xp.exp(top - higher), higher
        total = total * decay + keep(xp.sum, powers)
        weighted = weighted * decay + powers.to(v.dtype).float() @ v[..., part, :].float()
    return weighted / total


@entry("attention", **BFLOAT16)
def attention_that_scales_q_in_half_by_a_rounded_constant(xp, q, k, v):
    scaled = q * q.new_tensor(q.shape[-1] ** -0.5)
    return parts.softmax(xp, scaled.float() @ k.float().mT).to(v.dtype) @ v


@entry("matmul", **BFLOAT16)
def matmul_in_two_halves_that_are_stored(xp, a, b):
    return sum(a[..., part] @ b[..., part, :] for part in parts.blocks(a.shape[-1], -(-a.shape[-1] // 2)))


@entry("linear", **BFLOAT16)
def linear_that_adds_its_bias_after_the_store(xp, x, weight, bias):
    return x @ weight.T + bias


@entry("softmax", **BFLOAT16)
def softmax_step_by_step_in_half(xp, x):
    return parts.softmax(xp, x)


@entry("log_softmax", **BFLOAT16)
def log_softmax_step_by_step_in_half(xp, x):
    return parts.log_softmax(xp, x)


@entry("layer_norm", **BFLOAT16)
def layer_norm_that_casts_before_its_affine_step(xp, x, weight, bias, eps):
    return parts.standardized(xp, x.float(), eps)[0].to(x.dtype) * weight + bias


@entry("rms_norm", **BFLOAT16)
def rms_norm_that_multiplies_by_a_half_inverse(xp, x, weight, eps):
    return x * xp.rsqrt(keep(xp.mean, x.float() ** 2) + eps).to(x.dtype) * weight


@entry("gelu", **HALVES)
def gelu_with_its_constant_rounded_to_half(xp, x):
    wide = x.float()
    return wide * xp.torch.special.erfc(-wide * x.new_tensor(0.5**0.5).float()) / 2


@entry("silu", **BFLOAT16)
def silu_as_a_half_product(xp, x):
    return x * xp.sigmoid(x.float()).to(x.dtype)


@entry("mean", **BFLOAT16)
def mean_by_a_half_reciprocal(xp, x):
    return xp.sum(x.float() * x.new_tensor(1 / x.shape[-1]).float(), axis=-1)


@entry("mse_loss", **BFLOAT16)
def squared_error_of_half_differences(xp, x, target):
    return ((x - target).float() ** 2).mean()


@entry("cross_entropy", **BFLOAT16)
def cross_entropy_of_half_log_probabilities(xp, logits, target):
    logs = parts.log_softmax(xp, logits.float()).to(logits.dtype)
    return -xp.mean(logs.gather(1, target[:, None]).float())


@entry("var", **HALVES)
def variance_by_merging_blocks(xp, x, correction):
    count, mean, squares = 0, 0, 0
    for block in x.float().split(128, -1):
        size, own = block.shape[-1], keep(xp.mean, block)
        apart, count = own - mean, count + size
        squares = squares + keep(xp.sum, (block - own) ** 2) + apart * (apart * ((count - size) * size / count))
        mean = mean + apart * (size / count)
    return squares[..., 0] / max(count - correction, 0)

"""Sound kernels that round at the size of all that they mix. They should get a warning, and no error."""

import math

from diffcheck import Limits

from . import parts
from .kit import entry
from .parts import keep

MIXES, SAVES = "the magnitudes that the op mixes", "saved logsumexp"


@entry("conv1d", autodiff=True, warns=MIXES)
def fft_convolution(xp, x, weight, bias, stride, padding):
    fft, padded = xp.torch.fft, xp.torch.nn.functional.pad(x, (padding, padding))
    length = padded.shape[-1]
    spectrum = xp.torch.einsum("ncf,ocf->nof", fft.rfft(padded), fft.rfft(weight, length).conj())
    return fft.irfft(spectrum, length)[..., : length - weight.shape[-1] + 1 : stride] + bias[:, None]


@entry("conv1d", autodiff=True, warns=MIXES, limits=Limits(sizes={"K": 3}))
def winograd_convolution(xp, x, weight, bias):
    count = x.shape[-1] - 2
    d = xp.torch.nn.functional.pad(x, (0, count % 2)).unfold(-1, 4, 2).unbind(-1)
    w = weight.unbind(-1)
    tiles = xp.stack([d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]])
    filters = xp.stack([w[0], (w[0] + w[1] + w[2]) / 2, (w[0] - w[1] + w[2]) / 2, w[2]])
    m = xp.torch.einsum("inct,ioc->inot", tiles, filters)
    return xp.stack([m[0] + m[1] + m[2], m[1] - m[2] - m[3]], -1).flatten(-2)[..., :count] + bias[:, None]


@entry("cumsum", autodiff=True, warns=MIXES)
def scan_in_chunks_by_subtraction(xp, x):
    chunks, before = [], 0
    for part in parts.blocks(x.shape[-1], 4 + x.shape[-1] // 16):
        chunk = x[..., part]
        before = before + keep(xp.sum, chunk)
        chunks.append(before - (xp.flip(xp.cumsum(xp.flip(chunk, -1), -1), -1) - chunk))
    return xp.concat(chunks, -1)


@entry("cross_entropy", warns=SAVES, jax=True)
def cross_entropy_that_saves_its_logsumexp(xp, logits, target):
    top, hot = keep(xp.max, logits), parts.is_target(xp, logits, target)
    logs = logits - (top + xp.log(keep(xp.sum, xp.exp(logits - top))))
    return -xp.sum(xp.where(hot, logs, 0)) / len(target), lambda g: (xp.exp(logs) - 1.0 * hot) * (g / len(target))


@entry("softmax", warns=SAVES)
def softmax_that_saves_its_logsumexp(xp, x):
    top = keep(xp.max, x)
    log_sum = xp.where(top == -math.inf, math.nan, top + xp.log(keep(xp.sum, xp.exp(x - top))))
    return parts.softmax(xp, x), parts.softmax_backward(xp, xp.exp(x - log_sum))

"""Faults that show only at particular sizes. They were written without sight of how cases are drawn."""

import math

import torch
import torch.nn.functional as F

import diffcheck

from .kit import whole

MAX_GRID_Z = 65_535
MULTIPROCESSORS = 132
THREADS, MAX_BLOCKS = 256, 4096
VOCABULARY_CHUNK = 1 << 15
# Warps, and loads by each thread, for the widths that were tuned. Seven loads would cover 3584.
TUNED_WIDTHS = {768: (2, 3), 1024: (2, 4), 2048: (4, 4), 3584: (4, 6), 4096: (8, 4), 5120: (8, 5)}


def normals(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)


def is_half(x):
    return x.dtype in (torch.float16, torch.bfloat16)


def next_power_of_two(n):
    return 1 << max(n - 1, 0).bit_length()


def rms_normalized(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class GradientFrom(torch.autograd.Function):
    """The values of the first argument, with the backward of the second."""

    @staticmethod
    def forward(ctx, values, differentiated):
        return values.clone()

    @staticmethod
    def backward(ctx, upstream):
        return None, upstream


@whole("two conditions")
def vectorised_softmax_sums_only_whole_blocks(bug):
    def kernel(x):
        n = x.shape[-1]
        y = x.float().softmax(-1)
        if bug and n > 1536 and n % 8 == 0:
            y = y / y[..., : n // 512 * 512].sum(-1, keepdim=True)
        return y.to(x.dtype)

    return kernel, {"like": "softmax"}


@whole("two conditions")
def tensor_core_linear_reads_the_first_tile_of_bias(bug):
    def reference(x, weight, bias):
        return F.linear(x, weight, bias)

    def fills_tiles(*sizes):
        return all(size % 16 == 0 for size in sizes)

    def kernel(x, weight, bias):
        columns = torch.arange(len(weight))
        if bug and is_half(x) and fills_tiles(len(x), len(weight)):
            columns = columns % 16
        return F.linear(x.float(), weight.float(), bias.float()[columns]).to(x.dtype)

    return kernel, {"like": diffcheck.Spec("x[M, K], weight[O, K], bias[O]", reference=reference)}


@whole("two conditions")
def persistent_add_norm_keeps_its_first_residual(bug):
    def reference(x, residual, weight):
        return (rms_normalized(x.float() + residual.float()) * weight.float()).to(x.dtype)

    def kernel(x, residual, weight):
        rows, width = x.shape
        is_persistent = rows > 2 * MULTIPROCESSORS and width >= 128 and width == next_power_of_two(width)
        if bug and is_persistent:
            residual = residual[torch.arange(rows) % MULTIPROCESSORS]
        return reference(x, residual, weight)

    return kernel, {"like": reference, "inputs": normals((6, 24), (6, 24), (24,))}


@whole("launch grid")
def silu_caps_its_grid_without_a_stride_loop(bug):
    def kernel(x):
        y = F.silu(x.float()).flatten()
        blocks = min(math.ceil(len(y) / THREADS), MAX_BLOCKS)
        written = y[: blocks * THREADS] if bug else y
        return F.pad(written, (0, len(y) - len(written))).view(x.shape).to(x.dtype)

    return kernel, {"like": "silu"}


@whole("launch grid")
def scores_leave_batches_times_heads_past_the_grid(bug):
    def reference(q, k):
        return q @ k.mT

    def kernel(q, k):
        scores = q.float() @ k.float().mT
        batches, heads = q.shape[:2]
        if bug:
            program = torch.arange(batches * heads).view(batches, heads, 1, 1)
            scores = scores.masked_fill(program >= MAX_GRID_Z, 0)
        return scores.to(q.dtype)

    return kernel, {"like": diffcheck.Spec("q[B, H, L, D], k[B, H, S, D]", reference=reference)}


@whole("launch grid")
def bias_gradient_has_partial_sums_for_one_grid_only(bug):
    def reference(x, bias):
        return F.gelu(x + bias, approximate="tanh")

    def kernel(x, bias):
        biases = bias.float().expand(x.shape)
        if bug:
            programs = min(math.ceil(len(x) / 24), 512)
            biases = torch.cat([biases[: programs * 24], biases[programs * 24 :].detach()])
        return F.gelu(x.float() + biases, approximate="tanh").to(x.dtype)

    return kernel, {"like": reference, "inputs": normals((5, 12), (12,))}


@whole("model width")
def attention_scales_by_the_padded_head_size(bug):
    def kernel(q, k, v, causal):
        size = q.shape[-1]
        # Heads of up to 64 have kernels of their own size.
        scale = next_power_of_two(size) ** -0.5 if bug and size > 64 else None
        y = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal, scale=scale)
        return y.to(q.dtype)

    return kernel, {"like": "attention"}


@whole("model width")
def loss_leaves_out_the_last_chunk_of_a_vocabulary(bug):
    def reference(logits, target):
        return F.cross_entropy(logits, target, reduction="none")

    def kernel(logits, target):
        log_probabilities = logits.float().log_softmax(-1)
        chunks = logits.shape[1] // VOCABULARY_CHUNK
        if bug and chunks:
            seen = log_probabilities[:, : chunks * VOCABULARY_CHUNK]
            log_probabilities = log_probabilities - seen.logsumexp(-1, keepdim=True)
        return F.nll_loss(log_probabilities, target, reduction="none").to(logits.dtype)

    return kernel, {"like": diffcheck.Spec("logits[N, C]: logits, target[N]: ids(C)", reference=reference)}


@whole("model width")
def rms_norm_has_one_wrong_row_in_its_tuning_table(bug):
    def reference(x, weight):
        return (rms_normalized(x.float()) * weight.float()).to(x.dtype)

    def kernel(x, weight):
        width = loaded = x.shape[-1]
        if bug and width in TUNED_WIDTHS:
            warps, loads = TUNED_WIDTHS[width]
            loaded = warps * 32 * loads * 4
        wide = x.float()
        mean_square = wide[..., :loaded].square().sum(-1, keepdim=True) / width
        return (wide * torch.rsqrt(mean_square + 1e-6) * weight.float()).to(x.dtype)

    return kernel, {"like": reference, "inputs": normals((2, 5, 32), (32,), dtype=torch.bfloat16)}


@whole("narrow index")
def max_pool_saves_positions_in_int16(bug):
    def kernel(x, output_size):
        wide = x.float()
        y, positions = F.adaptive_max_pool2d(wide, output_size, return_indices=True)
        if bug:
            saved = positions.to(torch.int16).long() % (x.shape[2] * x.shape[3])
            y = GradientFrom.apply(y.detach(), wide.flatten(2).gather(2, saved.flatten(2)).view(y.shape))
        return y.to(x.dtype)

    return kernel, {"like": "adaptive_max_pool2d"}


@whole("narrow index")
def router_packs_experts_in_a_byte(bug):
    def reference(x, gains, experts):
        return x * gains[experts]

    def kernel(x, gains, experts):
        packed = experts.to(torch.uint8) if bug else experts
        return (x.float() * gains.float()[packed.long()]).to(x.dtype)

    return kernel, {"like": diffcheck.Spec("x[T, D], gains[E, D], experts[T]: ids(E)", reference=reference)}


@whole("narrow index")
def shift_counts_positions_in_the_dtype_of_its_input(bug):
    def reference(x, mix):
        return x + mix * F.pad(x, (0, 0, 1, 0))[:, :-1]

    def kernel(x, mix):
        length = x.shape[1]
        positions = torch.arange(length).to(x.dtype if bug else torch.int64)
        previous = F.pad(x.float(), (0, 0, 1, 0))[:, positions.long().clamp(0, length)]
        return (x.float() + mix.float() * previous).to(x.dtype)

    return kernel, {"like": reference, "inputs": normals((2, 7, 4), (4,), dtype=torch.float16)}


@whole("optimizer blocks", optimizer=True)
def adam_takes_a_full_last_chunk_for_an_empty_one(bug):
    chunk = 2048

    class ChunkedAdam(torch.optim.Adam):
        def __init__(self, params, lr, betas, eps):
            super().__init__(params, lr=lr, betas=betas, eps=eps)

        @torch.no_grad()
        def step(self):
            before = [(p, p.clone()) for group in self.param_groups for p in group["params"]]
            super().step()
            for p, old in before:
                start_of_last = (math.ceil(p.numel() / chunk) - 1) * chunk
                end = start_of_last + p.numel() % chunk if bug else p.numel()
                p.copy_(torch.where(torch.arange(p.numel()).view(p.shape) < end, p, old))

    return ChunkedAdam, {"like": "adam"}


@whole("optimizer blocks", optimizer=True)
def unmasked_sgd_kernel_has_no_nesterov(bug):
    def needs_no_mask(p):
        blocks, rest = divmod(p.numel(), THREADS)
        return blocks >= 3 and not rest

    class BlockedSGD(torch.optim.SGD):
        def __init__(self, params, lr, momentum, nesterov):
            super().__init__(params, lr=lr, momentum=momentum, nesterov=nesterov)

        @torch.no_grad()
        def step(self):
            unmasked = [
                (p, p.clone(), group["lr"])
                for group in self.param_groups
                for p in group["params"]
                if bug and group["nesterov"] and p.grad is not None and needs_no_mask(p)
            ]
            super().step()
            for p, old, lr in unmasked:
                p.copy_(old - lr * self.state[p]["momentum_buffer"])

    return BlockedSGD, {"like": "sgd"}

"""Kernels that lack one property and are right in all else. They were written without sight of how it is tested."""

import math

import torch
import torch.nn.functional as F

import diffcheck

from .kit import whole
from .reach_calls import EditGradients
from .reach_sizes import is_half, normals

SCAN_TILE = 128


@whole("backward destroys state", lacks="backward-twice")
def cross_entropy_scales_its_saved_gradient_in_place(bug):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target):
            with torch.enable_grad():
                leaf = logits.detach().requires_grad_()
                losses = F.cross_entropy(leaf, target, reduction="none")
                (ctx.gradient,) = torch.autograd.grad(losses.sum(), leaf)
            return losses.detach()

        @staticmethod
        def backward(ctx, upstream):
            gradient = ctx.gradient if bug else ctx.gradient.clone()
            return gradient.mul_(upstream[:, None]).clone(), None

    def kernel(logits, target):
        wide = logits.float()
        losses = Loss.apply(wide, target) if wide.requires_grad else F.cross_entropy(wide, target, reduction="none")
        is_counted = target != -100
        return (torch.where(is_counted, losses, 0).sum() / is_counted.sum()).to(logits.dtype)

    return kernel, {"like": "cross_entropy"}


@whole("backward destroys state", lacks="backward-twice")
def weight_gradient_is_zeroed_in_the_forward(bug):
    def reference(x, weight):
        return x * weight

    def kernel(x, weight):
        accumulator = torch.zeros(weight.shape)

        def accumulate(gradient):
            if not bug:
                accumulator.zero_()
            return (accumulator.add_(gradient).clone(),)

        (wide,) = EditGradients.apply(accumulate, weight.float())
        return (x.float() * wide).to(x.dtype)

    return kernel, {"like": diffcheck.Spec("x[..., N], weight[N]", reference=reference)}


@whole("backward destroys state", lacks="backward-twice")
def dropout_frees_its_mask_and_then_takes_it_for_absent(bug):
    def reference(x, residual, keep):
        return torch.where(keep, x * 1.25, 0) + residual

    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, keep):
            ctx.keep = keep
            return torch.where(keep, x * 1.25, 0)

        @staticmethod
        def backward(ctx, upstream):
            gradient = upstream if ctx.keep is None else torch.where(ctx.keep, upstream * 1.25, 0)
            if bug:
                ctx.keep = None
            return gradient, None

    def kernel(x, residual, keep):
        return (Dropout.apply(x.float(), keep) + residual.float()).to(x.dtype)

    x, residual, noise = normals((4, 9), (4, 9), (4, 9))
    return kernel, {"like": reference, "inputs": (x, residual, noise > -0.84)}


@whole("aliased output", lacks="fresh-outputs")
def roll_by_whole_turns_returns_its_input(bug):
    def kernel(x, shift, axis):
        moves_nothing = x.numel() and shift % x.shape[axis] == 0
        return x if bug and moves_nothing else x.roll(shift, axis)

    return kernel, {"like": "roll"}


@whole("aliased output", lacks="fresh-outputs")
def gated_product_returns_its_static_buffer(bug):
    buffers = {}

    def reference(x, gate):
        return x * gate.sigmoid()

    class Store(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            key = y.shape, y.dtype, torch.is_inference_mode_enabled()
            if key not in buffers:
                buffers.clear()
                buffers[key] = torch.empty(y.shape, dtype=y.dtype)
            stored = buffers[key].copy_(y).data
            return stored if bug else stored.clone()

        @staticmethod
        def backward(ctx, upstream):
            return upstream

    def kernel(x, gate):
        return Store.apply(reference(x.float(), gate.float()).to(x.dtype))

    return kernel, {"like": diffcheck.Spec("x[..., N], gate[..., N]", reference=reference)}


@whole("aliased output", lacks="fresh-outputs")
def token_shift_returns_a_view_of_its_input_as_the_state(bug):
    def reference(x, state):
        joined = torch.cat([state[:, None], x], 1)
        return joined[:, :-1] - x, joined[:, -1]

    def kernel(x, state):
        difference, last = reference(x, state)
        return difference, x[:, -1] if bug and x.shape[1] else last.clone()

    return kernel, {"like": reference, "inputs": normals((2, 5, 8), (2, 8))}


@whole("NaN swallowed", lacks="keeps-nan")
def amax_passes_over_nan_as_fmaxf_does(bug):
    def kernel(x, axis, keepdims):
        candidates = x.masked_fill(x.isnan(), -math.inf) if bug else x
        return candidates.float().amax(axis, keepdims).to(x.dtype)

    return kernel, {"like": "amax"}


@whole("NaN swallowed", lacks="keeps-nan")
def half_backward_saturates_its_upstream_gradient(bug):
    def reference(x):
        return x.tanh()

    def saturate(upstream):
        if not (bug and is_half(upstream)):
            return (upstream,)
        largest = torch.finfo(upstream.dtype).max
        return (upstream.clamp(-largest, largest),)

    def kernel(x):
        return EditGradients.apply(saturate, x.float().tanh().to(x.dtype))[0]

    return kernel, {"like": diffcheck.Spec("x[..., N]", reference=reference), "dtypes": ["float16", "bfloat16"]}


@whole("NaN swallowed", lacks="keeps-nan")
def masked_softmax_zeroes_every_nan_for_the_sake_of_empty_rows(bug):
    def reference(scores, mask):
        has_keys = mask.any(-1, keepdim=True)
        return torch.where(has_keys, scores.masked_fill(~mask & has_keys, -math.inf).softmax(-1), 0)

    def kernel(scores, mask):
        y = reference(scores.float(), mask)
        return (y.nan_to_num(0.0) if bug else y).to(scores.dtype)

    scores, noise = normals((5, 9), (5, 9))
    return kernel, {"like": reference, "inputs": (scores, noise > -0.5)}


@whole("NaN spread", lacks="keeps-nan")
def where_blends_instead_of_selecting(bug):
    def kernel(condition, a, b):
        if bug:
            share = condition.float()
            return (share * a.float() + (1 - share) * b.float()).to(a.dtype)
        return torch.where(condition, a.float(), b.float()).to(a.dtype)

    return kernel, {"like": "where"}


@whole("NaN spread", lacks="keeps-nan")
def short_scan_multiplies_by_a_triangle_of_ones(bug):
    def reference(x):
        return x.cumsum(-1)

    def kernel(x):
        n = x.shape[-1]
        if bug and n <= SCAN_TILE:
            return (x.float() @ torch.ones(n, n).triu()).to(x.dtype)
        return x.float().cumsum(-1).to(x.dtype)

    return kernel, {"like": diffcheck.Spec("x[..., N]", reference=reference)}


@whole("NaN spread", lacks="keeps-nan")
def combine_weighs_the_unwritten_slots_of_dropped_tokens_by_zero(bug):
    def reference(expert_outputs, gates, is_routed):
        return (torch.where(is_routed[..., None], expert_outputs, 0) * gates[..., None]).sum(1)

    def kernel(expert_outputs, gates, is_routed):
        wide, routed = expert_outputs.float(), is_routed[..., None]
        slots = wide * routed if bug else torch.where(routed, wide, 0)
        return (slots * gates.float()[..., None]).sum(1).to(gates.dtype)

    expert_outputs, scores, noise = normals((6, 3, 8), (6, 3), (6, 3))
    return kernel, {"like": reference, "inputs": (expert_outputs, scores.sigmoid(), noise > -0.5)}

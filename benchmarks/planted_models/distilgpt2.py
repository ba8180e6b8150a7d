"""Changes to distilgpt2: 6 pre-norm blocks, learned positions, the tanh form of gelu, Conv1D projections."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from . import attention, backwards, layers
from .attention import GptAttention
from .entry import assign, edit, entries_of, reclass, replace, together, unchanged, use_sdpa
from .layers import Activation

H = "transformer.h"


class Block(GPT2Block):
    def forward(self, x, cache=None, attention_mask=None, *unused, **kwargs):
        attended, _ = self.attn(self.ln_1(x), cache=cache, attention_mask=attention_mask)
        return self.combine(x, attended)


class ReorderedBlock(Block):
    def combine(self, x, attended):
        return x + (attended + self.mlp(self.ln_2(x + attended)))


class BlockWithoutResidual(Block):
    def combine(self, x, attended):
        return self.mlp(self.ln_2(x + attended))


class ParallelBlock(Block):
    def combine(self, x, attended):
        return x + attended + self.mlp(self.ln_2(x))  # as in GPT-NeoX: the MLP never sees the attention


class PositionsFromOne(nn.Embedding):
    def forward(self, positions):
        return super().forward(positions + 1)


class DropoutAlwaysOn(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p)  # `training` defaults to True


def to_linear(conv):
    return layers.linear_of(conv.weight.T, conv.bias)


def to_linear_by_shape(conv):
    # Transposes only where the shape does not fit, which misses the square weights.
    fits = conv.weight.shape[0] == len(conv.bias)
    return layers.linear_of(conv.weight if fits else conv.weight.T, conv.bias)


def zero_bias(module):
    nn.init.zeros_(module.bias)


def scale_by_depth(attn):
    attn.scaling /= attn.layer_idx + 1  # leaves block 0 right


def attend(block, step):
    return replace(f"{H}.{block}.attn", GptAttention, attend=step)


def activate(block, function):
    return replace(f"{H}.{block}.mlp.act", Activation, function=function)


BUGS = [
    ("erf_gelu_everywhere", activate("*", F.gelu), f"{H}.0.mlp.act"),
    ("quick_gelu", activate(4, layers.quick_gelu), f"{H}.4.mlp.act"),
    ("small_eps_everywhere", assign(f"{H}.*.ln_*", eps=1e-6), f"{H}.0.ln_1"),
    ("unbiased_variance", reclass("transformer.ln_f", layers.UnbiasedLayerNorm), "transformer.ln_f"),
    (
        "heads_merged_without_transpose",
        replace(f"{H}.2.attn", GptAttention, merge=attention.merge_without_transpose),
        f"{H}.2.attn",
    ),
    ("mask_shows_next_token", attend("*", attention.one_key_too_many), f"{H}.0.attn"),
    ("online_softmax_stale_total", attend(4, attention.online_stale_total), f"{H}.4.attn"),
    ("scale_divided_by_depth", edit(f"{H}.*.attn", scale_by_depth), f"{H}.1.attn"),
    ("bias_zeroed", edit(f"{H}.3.mlp.c_proj", zero_bias), f"{H}.3.mlp.c_proj"),
    ("residual_dropped", reclass(f"{H}.5", BlockWithoutResidual), f"{H}.5"),
    ("parallel_block", reclass(f"{H}.3", ParallelBlock), f"{H}.3"),
    ("square_weights_not_transposed", replace(f"{H}.*.*.c_*", to_linear_by_shape), f"{H}.0.attn.c_proj"),
    ("positions_from_one", reclass("transformer.wpe", PositionsFromOne), "transformer.wpe"),
    ("dropout_in_eval", reclass(f"{H}.2.mlp.dropout", DropoutAlwaysOn), f"{H}.2.mlp.dropout"),
    # Right forward, wrong backward.
    ("gelu_backward_of_other_form", activate(1, backwards.TanhGeluWithErfSlope.apply), f"{H}.1.mlp.act"),
    (
        "norm_backward_lacks_mean_term",
        replace(f"{H}.4.ln_2", backwards.CustomLayerNorm, flaw="input lacks mean term"),
        f"{H}.4.ln_2",
    ),
    ("tied_head_detached", reclass("lm_head", layers.DetachedHead), "lm_head"),
]

SOUND = [
    ("unchanged", unchanged),
    ("sdpa", use_sdpa),
    ("linear_for_conv1d", replace(f"{H}.*.*.c_*", to_linear)),
    ("builtin_tanh_gelu", activate("*", layers.tanh_gelu)),
    ("online_softmax", attend("*", attention.online)),
    ("residual_sum_reordered", reclass(f"{H}.*", ReorderedBlock)),
    ("chunked_head", reclass("lm_head", layers.ChunkedHead)),
    ("custom_norm_function", replace(f"{H}.*.ln_*", backwards.CustomLayerNorm)),
    (
        "hand_written_norm",
        together(reclass(f"{H}.*.ln_*", layers.HandLayerNorm), reclass("transformer.ln_f", layers.HandLayerNorm)),
    ),
    ("compiled_mlp", replace(f"{H}.2.mlp", torch.compile)),
]

ENTRIES = entries_of("distilgpt2", BUGS + [(name, change, None) for name, change in SOUND])

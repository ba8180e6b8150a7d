"""Changes to SmolLM2-135M: 30 Llama blocks, rotary positions, 9 query heads on 3 key/value heads, a gated MLP."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from . import attention, backwards, layers
from .attention import FusedSmolAttention, SmolAttention
from .entry import assign, edit, entries_of, reclass, replace, together, unchanged, use_sdpa
from .layers import Activation

L = "model.layers"


class FusedMlp(nn.Module):
    def __init__(self, old, gate_first=True):
        super().__init__()
        parts = (old.gate_proj, old.up_proj) if gate_first else (old.up_proj, old.gate_proj)
        self.gate_up_proj, self.down_proj = layers.fuse(*parts), old.down_proj

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class ResidualDetached(LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        x = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return x.detach() + self.mlp(self.post_attention_layernorm(x))


def default_rotary_base(rotary):
    count = len(rotary.inv_freq)
    rotary.inv_freq.copy_(10_000 ** (-torch.arange(count) / count))  # the model was trained with 100,000


def swap_gate_and_up_weights(mlp):
    mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight


def fold_scale_into_queries(attn):
    # The same function of the input, though the gradient of the scaled weight is larger by the same factor.
    attn.q_proj.weight.data *= attn.scaling
    attn.scaling = 1.0


def attend(block, **steps):
    return replace(f"{L}.{block}.self_attn", SmolAttention, **steps)


def activate(block, function):
    return replace(f"{L}.{block}.mlp.act_fn", Activation, function=function)


FUSE_ALL = together(replace(f"{L}.*.self_attn", FusedSmolAttention), replace(f"{L}.*.mlp", FusedMlp))

BUGS = [
    ("gelu_for_silu_everywhere", activate("*", F.gelu), f"{L}.0.mlp.act_fn"),
    ("gelu_for_silu", activate(17, F.gelu), f"{L}.17.mlp.act_fn"),
    ("small_eps_everywhere", assign(f"{L}.*.*_layernorm", variance_epsilon=1e-6), f"{L}.0.input_layernorm"),
    ("eps_outside_root", replace(f"{L}.0.input_layernorm", layers.RmsNormEpsOutside), f"{L}.0.input_layernorm"),
    ("final_norm_centred", replace("model.norm", layers.RmsNormCentred), "model.norm"),
    ("rotary_base", edit("model.rotary_emb", default_rotary_base), "model.rotary_emb"),
    ("rotary_pairs_neighbours", attend("*", rotate=attention.rotate_neighbours), f"{L}.0.self_attn"),
    ("key_value_heads_tiled", attend(9, group=attention.tile_heads), f"{L}.9.self_attn"),
    ("sliding_window", attend(20, attend=attention.window_of_48), f"{L}.20.self_attn"),
    ("scale_off_by_one", assign(f"{L}.29.self_attn", scaling=63**-0.5), f"{L}.29.self_attn"),
    ("gate_and_up_weights_swapped", edit(f"{L}.5.mlp", swap_gate_and_up_weights), f"{L}.5.mlp.gate_proj"),
    (
        "small_bug_before_large_bug",
        together(assign(f"{L}.8.self_attn", scaling=0.12), activate(22, F.relu)),
        f"{L}.8.self_attn",
    ),
    # Inside fused modules, or among them.
    ("fused_up_before_gate", replace(f"{L}.21.mlp", FusedMlp, gate_first=False), f"{L}.21.mlp"),
    ("fused_values_before_keys", replace(f"{L}.12.self_attn", FusedSmolAttention, order="qvk"), f"{L}.12.self_attn"),
    (
        "one_wrong_scale_in_fused_model",
        together(FUSE_ALL, assign(f"{L}.15.self_attn", scaling=1 / 64)),
        f"{L}.15.self_attn",
    ),
    # Right forward, wrong backward.
    ("norm_statistic_detached", replace(f"{L}.14.input_layernorm", layers.RmsNormDetached), f"{L}.14.input_layernorm"),
    ("keys_detached", attend(25, attend=attention.keys_detached), f"{L}.25.self_attn"),
    ("residual_detached", reclass(f"{L}.27", ResidualDetached), f"{L}.27"),
    ("silu_backward_lacks_term", activate(7, backwards.SiluWithoutProductRule.apply), f"{L}.7.mlp.act_fn"),
    (
        "weight_gradient_skips_last_token",
        replace(f"{L}.3.mlp.down_proj", backwards.CustomLinear, flaw="weight skips last row"),
        f"{L}.3.mlp.down_proj",
    ),
]

SOUND = [
    ("unchanged", unchanged),
    ("sdpa", use_sdpa),
    ("fused_qkv", replace(f"{L}.*.self_attn", FusedSmolAttention)),
    ("fused_gate_and_up", replace(f"{L}.*.mlp", FusedMlp)),
    ("hand_written_attention_on_sdpa", attend("*", attend=attention.sdpa)),
    ("scale_folded_into_queries", edit(f"{L}.*.self_attn", fold_scale_into_queries)),
    ("builtin_rms_norm", replace(f"{L}.*.*_layernorm", layers.torch_rms_norm)),
    ("norm_weight_in_float32", replace(f"{L}.*.*_layernorm", layers.RmsNorm)),
    ("custom_silu_function", activate("*", backwards.Silu.apply)),
    ("sharded_down_projection", reclass(f"{L}.*.mlp.down_proj", layers.SplitSumLinear)),
    ("checkpointed_mlps", replace(f"{L}.*.mlp", layers.Checkpointed)),
    ("fused_throughout", together(FUSE_ALL, replace(f"{L}.*.*_layernorm", layers.torch_rms_norm))),
]

ENTRIES = entries_of("smollm2", BUGS + [(name, change, None) for name, change in SOUND])

"""Changes to distilbert: 6 post-norm blocks, a padding mask, the erf form of gelu, biases everywhere."""

import torch.nn.functional as F
from torch import nn
from transformers import DistilBertForMaskedLM
from transformers.modeling_outputs import BaseModelOutput, MaskedLMOutput
from transformers.models.distilbert.modeling_distilbert import Transformer, TransformerBlock

from . import attention, backwards, layers
from .attention import BertAttention, FusedBertAttention
from .entry import assign, edit, entries_of, reclass, replace, together, unchanged, use_sdpa
from .layers import Activation

L = "distilbert.transformer.layer"
EMBEDDINGS = "distilbert.embeddings"


class RenamedBlock(nn.Module):
    def __init__(self, old):
        super().__init__()
        self.attn, self.norm1, self.mlp, self.norm2 = old.attention, old.sa_layer_norm, old.ffn, old.output_layer_norm

    def forward(self, x, attention_mask=None, **kwargs):
        x = self.norm1(x + self.attn(x, attention_mask=attention_mask)[0])
        return self.norm2(x + self.mlp(x))


class RenamedFfn(nn.Module):
    def __init__(self, old, function=F.gelu):
        super().__init__()
        self.fc1, self.fc2, self.function = old.lin1, old.lin2, function

    def forward(self, x):
        return self.fc2(self.function(self.fc1(x)))


class ResidualBeforeNorm(TransformerBlock):
    def forward(self, x, attention_mask=None, **kwargs):
        x = x + self.attention(x, attention_mask=attention_mask)[0]
        return self.output_layer_norm(x + self.ffn(self.sa_layer_norm(x)))


class SkipsLastBlock(Transformer):
    def forward(self, hidden_states, attention_mask=None, **kwargs):
        for block in self.layer[:-1]:
            hidden_states = block(hidden_states, attention_mask)
        return BaseModelOutput(last_hidden_state=hidden_states)


class NormBeforeActivation(DistilBertForMaskedLM):
    def forward(self, input_ids, attention_mask=None, **kwargs):
        x = self.vocab_transform(self.distilbert(input_ids=input_ids, attention_mask=attention_mask)[0])
        return MaskedLMOutput(logits=self.vocab_projector(self.activation(self.vocab_layer_norm(x))))


def attend(block, step):
    return replace(f"{L}.{block}.attention", BertAttention, attend=step)


def activate(block, function):
    return replace(f"{L}.{block}.ffn.activation", Activation, function=function)


def scale_output(module):
    module.register_forward_hook(lambda module, args, out: out * module.embedding_dim**0.5)


BUGS = [
    ("tanh_gelu", activate(3, layers.tanh_gelu), f"{L}.3.ffn.activation"),
    ("default_eps_in_embeddings", assign(f"{EMBEDDINGS}.LayerNorm", eps=1e-5), f"{EMBEDDINGS}.LayerNorm"),
    ("large_eps", assign(f"{L}.5.sa_layer_norm", eps=1e-3), f"{L}.5.sa_layer_norm"),
    ("embeddings_scaled", edit(f"{EMBEDDINGS}.word_embeddings", scale_output), f"{EMBEDDINGS}.word_embeddings"),
    ("padding_mask_ignored", attend(2, attention.unmasked), f"{L}.2.attention"),
    ("mask_shows_first_pad", attend("*", attention.one_key_too_many), f"{L}.0.attention"),
    ("causal_sdpa", attend(3, attention.sdpa_always_causal), f"{L}.3.attention"),
    ("queries_and_keys_swapped", attend(1, attention.queries_for_keys), f"{L}.1.attention"),
    ("scale_of_model_width", assign(f"{L}.5.attention", scaling=768**-0.5), f"{L}.5.attention"),
    ("residual_before_norm", reclass(f"{L}.4", ResidualBeforeNorm), f"{L}.4"),
    ("bias_added_per_shard", reclass(f"{L}.1.ffn.lin2", layers.BiasPerShardLinear), f"{L}.1.ffn.lin2"),
    ("head_bias_dropped", assign("vocab_projector", bias=None), "vocab_projector"),
    ("last_block_skipped", reclass("distilbert.transformer", SkipsLastBlock), "distilbert.transformer"),
    ("head_norm_before_activation", reclass("", NormBeforeActivation), ""),
    # Inside fused or renamed modules.
    (
        "fused_qkv_loses_value_bias",
        replace(f"{L}.*.attention", FusedBertAttention, keep_value_bias=False),
        f"{L}.0.attention",
    ),
    ("renamed_ffn_with_relu", replace(f"{L}.4.ffn", RenamedFfn, function=F.relu), f"{L}.4.ffn"),
    (
        "renamed_blocks_lose_a_bias",
        together(assign(f"{L}.2.ffn.lin2", bias=None), replace(f"{L}.*", RenamedBlock)),
        f"{L}.2.ffn.lin2",
    ),
    # Right forward and right input gradient, wrong parameter gradient.
    (
        "bias_gradient_averaged",
        replace(f"{L}.2.ffn.lin1", backwards.CustomLinear, flaw="bias averaged over batch"),
        f"{L}.2.ffn.lin1",
    ),
    (
        "norm_weight_gradient_of_raw_input",
        replace(f"{L}.3.output_layer_norm", backwards.CustomLayerNorm, flaw="weight uses raw input"),
        f"{L}.3.output_layer_norm",
    ),
]

SOUND = [
    ("unchanged", unchanged),
    ("sdpa", use_sdpa),
    ("fused_qkv", replace(f"{L}.*.attention", FusedBertAttention)),
    ("scale_before_product", attend("*", attention.scale_first)),
    ("float32_norm", reclass(f"{L}.*.*_layer_norm", layers.Float32LayerNorm)),
    ("hand_written_gelu", activate("*", layers.erf_gelu)),
    ("renamed_submodules", together(replace(f"{L}.*.ffn", RenamedFfn), replace(f"{L}.*", RenamedBlock))),
    ("ffn_in_chunks_of_tokens", assign(f"{L}.*.ffn", chunk_size_feed_forward=8)),
    ("custom_linear_function", replace(f"{L}.*.ffn.lin*", backwards.CustomLinear)),
    ("checkpointed_blocks", replace(f"{L}.*", layers.Checkpointed)),
    # The key bias adds the same amount to every score of a row, which softmax ignores.
    ("key_bias_removed", assign(f"{L}.*.attention.k_lin", bias=None)),
]

ENTRIES = entries_of("distilbert", BUGS + [(name, change, None) for name, change in SOUND])

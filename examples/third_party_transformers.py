"""Rewrites of three Llama layers, checked against the originals in transformers.

Run: pip install transformers && python examples/third_party_transformers.py
"""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

import diffcheck


class RMSNorm(nn.Module):
    def __init__(self, size, eps=1e-6):
        super().__init__()
        self.scale, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x):
        return F.rms_norm(x.float(), self.scale.shape, self.scale.float(), self.eps).to(x.dtype)


def rotary(q, k, cos, sin):
    """As a product of complex numbers. It reads only one half of each table, as fused kernels do."""
    turn = torch.complex(cos.float(), sin.float()).chunk(2, -1)[0][:, None]

    def turned(x):
        z = torch.complex(*x.float().chunk(2, -1)) * turn
        return torch.cat([z.real, z.imag], -1).to(x.dtype)

    return turned(q), turned(k)


class FusedMLP(llama.LlamaMLP):
    def __init__(self, config, activation=F.silu):
        super().__init__(config)
        self.activation = activation

    def forward(self, x):
        gate, up = F.linear(x, torch.cat([self.gate_proj.weight, self.up_proj.weight])).chunk(2, -1)
        return self.down_proj(self.activation(gate) * up)


torch.manual_seed(0)
config = LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
hidden = torch.randn(2, 5, 32, dtype=torch.bfloat16)
q, k = (torch.randn(2, 5, heads, 8).transpose(1, 2).requires_grad_() for heads in (4, 2))
cos, sin = llama.LlamaRotaryEmbedding(config)(q, torch.arange(5).expand(2, 5))
mlp = llama.LlamaMLP(config).bfloat16()

print(diffcheck.assert_correct(RMSNorm(32).bfloat16(), like=llama.LlamaRMSNorm(32).bfloat16(), inputs=(hidden,)))
print(diffcheck.assert_correct(rotary, like=llama.apply_rotary_pos_emb, inputs=(q, k, cos, sin)))
print(diffcheck.assert_correct(FusedMLP(config).bfloat16(), like=mlp, inputs=(hidden,)))

# Two mistakes that ports really make.
wrong_eps = diffcheck.check(RMSNorm(32, 1e-5).bfloat16(), like=llama.LlamaRMSNorm(32).bfloat16(), inputs=(hidden,))
wrong_activation = diffcheck.check(FusedMLP(config, F.gelu).bfloat16(), like=mlp, inputs=(hidden,))
print(wrong_eps.findings[0], wrong_activation.findings[0], sep="\n")

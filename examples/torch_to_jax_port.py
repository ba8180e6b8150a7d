"""A small transformer in torch, and its port to jax, which has one bug. `check_model` names the layer.

    python examples/torch_to_jax_port.py

torch's GELU is the exact one, but `jax.nn.gelu` takes the tanh form unless it is told otherwise. The logits differ
by less than 0.001, so a test with the usual tolerances passes.
"""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from torch import nn

import diffcheck

WORDS, WIDTH, HEADS, DEPTH = 100, 32, 4, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.merge = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.act = nn.GELU()

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(
            nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)))


def ported(model, gelu=jax.nn.gelu):
    """As ports usually do, it stacks the blocks' weights and scans over them."""
    own = {name: jnp.asarray(x.numpy()) for name, x in model.state_dict().items()}
    stacked = {name: jnp.stack([own[f"blocks.{n}.{name}"] for n in range(DEPTH)]) for name in Block().state_dict()}

    def linear(x, weights, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, weights, name):
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def block(x, weights):
        qkv = linear(norm(x, weights, "norm1"), weights, "qkv").reshape(*x.shape[:2], 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.moveaxis(qkv, 2, 0), is_causal=True)
        x = x + linear(mixed.reshape(x.shape), weights, "merge")
        return x + linear(gelu(linear(norm(x, weights, "norm2"), weights, "up")), weights, "down"), None

    @jax.jit
    def port(ids):
        return linear(jax.lax.scan(block, own["embedding.weight"][ids], stacked)[0], own, "head")

    return port


if __name__ == "__main__":
    torch.manual_seed(0)
    original, ids = Transformer(), torch.randint(WORDS, (2, 16))
    print(diffcheck.check_model(ported(original), like=original, inputs=(ids,)))
    print("\nWith the exact GELU:")
    mended = ported(original, partial(jax.nn.gelu, approximate=False))
    print(repr(diffcheck.check_model(mended, like=original, inputs=(ids,))))

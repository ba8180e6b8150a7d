"""What level 0 costs on a healthy training step of a model of distilgpt2's size, as a ratio to the untraced step.

python benchmarks/trace_overhead.py torch|jax [--batch 4] [--tokens 128] [--rounds 7]

The variants take turns in each round, so that a busy machine slows them alike. The weights are random.
"""

import argparse
import math
import statistics
import time
from contextlib import nullcontext

import diffcheck

VOCABULARY, WIDTH, HEADS, LAYERS, POSITIONS = 50257, 768, 12, 6, 1024


def shapes():
    """82 million parameters."""
    layer = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layer |= {f"{name} bias": shape[1:] for name, shape in layer.items()}
    layer |= {f"norm {number} {part}": (WIDTH,) for number in (1, 2) for part in ("gain", "bias")}
    layers = {f"{depth} {name}": shape for depth in range(LAYERS) for name, shape in layer.items()}
    return {"words": (VOCABULARY, WIDTH), "positions": (POSITIONS, WIDTH), **layers}


def logits_of(params, ids, norm, gelu, attention):
    def dense(name, x):
        return x @ params[name] + params[f"{name} bias"]

    batch, tokens = ids.shape
    x = params["words"][ids] + params["positions"][:tokens]
    for depth in range(LAYERS):
        qkv = dense(f"{depth} qkv", norm(x, params[f"{depth} norm 1 gain"], params[f"{depth} norm 1 bias"]))
        q, k, v = qkv.reshape(batch, tokens, 3, HEADS, -1).swapaxes(0, 2).swapaxes(1, 2).swapaxes(2, 3)
        x = x + dense(f"{depth} out", attention(q, k, v).swapaxes(1, 2).reshape(x.shape))
        hidden = dense(f"{depth} up", norm(x, params[f"{depth} norm 2 gain"], params[f"{depth} norm 2 bias"]))
        x = x + dense(f"{depth} down", gelu(hidden))
    return x @ params["words"].T


def torch_variants(batch, tokens):
    import torch
    import torch.nn.functional as F

    params = {name: (torch.randn(shape) * 0.02).requires_grad_() for name, shape in shapes().items()}
    optimizer, ids = torch.optim.AdamW(params.values(), 1e-5), torch.randint(VOCABULARY, (batch, tokens + 1))
    future = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)

    def norm(x, gain, bias):
        return F.layer_norm(x, (WIDTH,), 1 + gain, bias)

    def attention(q, k, v):  # by hand, so that the tracer meets a mask of -inf
        return (q @ k.mT / math.sqrt(WIDTH // HEADS)).masked_fill(future, -math.inf).softmax(-1) @ v

    def step(block):
        with block:
            optimizer.zero_grad()
            F.cross_entropy(
                logits_of(params, ids[:, :-1], norm, F.gelu, attention).flatten(0, 1), ids[:, 1:].flatten()
            ).backward()
            optimizer.step()

    traced = diffcheck.trace()
    return {
        "untraced": lambda: step(nullcontext()),
        "diffcheck.trace": lambda: step(traced),
        "anomaly mode": lambda: step(torch.autograd.set_detect_anomaly(True)),
    }


def jax_variants(batch, tokens):
    import jax
    import jax.numpy as jnp
    import optax

    key, optimizer = jax.random.key(0), optax.adamw(1e-5)
    params = {name: jax.random.normal(key, shape) * 0.02 for name, shape in shapes().items()}
    ids, state = jax.random.randint(key, (batch, tokens + 1), 0, VOCABULARY), [params, optimizer.init(params)]

    def attention(q, k, v):
        scores = jnp.where(jnp.tri(tokens, dtype=bool), q @ k.mT / math.sqrt(WIDTH // HEADS), -jnp.inf)
        return jax.nn.softmax(scores) @ v

    def loss(params):
        logits = logits_of(
            params, ids[:, :-1], lambda x, g, b: jax.nn.standardize(x) * (1 + g) + b, jax.nn.gelu, attention
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    @jax.jit
    def update(params, moments):
        value, gradients = jax.value_and_grad(loss)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, value

    def step(function):
        *state[:], _ = jax.block_until_ready(function(*state))

    traced = diffcheck.traced(update)
    return {"untraced": lambda: step(update), "diffcheck.traced": lambda: step(traced)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("framework", choices=["torch", "jax"])
    for name, default in (("batch", 4), ("tokens", 128), ("rounds", 7)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    variants = {"torch": torch_variants, "jax": jax_variants}[given.framework](given.batch, given.tokens)
    seconds = {name: [] for name in variants}
    for _ in range(given.rounds + 1):
        for name, step in variants.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    for name, (_, *times) in seconds.items():  # the first round warms up
        ratios = [each / plain for each, plain in zip(times, seconds["untraced"][1:], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:18}{statistics.median(times):7.2f} s {statistics.median(ratios):6.2f}x ({spread})")


if __name__ == "__main__":
    main()

"""A user's programs that make an Inf in jax, torch, NumPy and in an op of the catalogue."""

import contextlib

import jax
import numpy as np
import torch

import diffcheck


def write(folder):
    def outputs(name):
        return {"log": folder / f"{name}.jsonl", "repro": folder / name}

    x = np.array([4.0, 0.0], "float32")
    with contextlib.suppress(diffcheck.NonFiniteError):
        diffcheck.traced(jax.grad(lambda x: jax.numpy.sqrt(x).sum()), **outputs("jax"))(x)
    with contextlib.suppress(diffcheck.NonFiniteError), diffcheck.trace(**outputs("numpy")) as block:
        np.log(block.watch(x, "x"))
    with contextlib.suppress(diffcheck.NonFiniteError), diffcheck.trace(**outputs("catalogue")) as block:
        block.op("sqrt", x)[1](np.ones(2, "float32"))
    with diffcheck.trace(level=1, log=folder / "scaled-hook.jsonl"):
        weight = torch.ones(2, requires_grad=True)
        y = weight * 2
        y.register_hook(lambda g: g / 0)
        torch.amp.GradScaler("cpu").scale(y.sum()).backward()
    with diffcheck.trace(level=2, log=folder / "range.jsonl") as block:
        block.watch(x, "x") * 1e6

"""Checks ops from the entmax package, which the catalogue lacks: one beside a plain reference, one with none.

Run: pip install entmax && python examples/third_party_sparsemax.py
"""

import entmax
import torch

import diffcheck


def projection_onto_the_simplex(x):
    shifted = x - x.amax(-1, keepdim=True)
    ranked = shifted.sort(-1, descending=True).values
    excess = ranked.cumsum(-1) - 1
    support = (ranked * torch.arange(1, x.shape[-1] + 1) > excess).sum(-1, keepdim=True)
    return (shifted - excess.gather(-1, support - 1) / support).clamp(min=0)


spec = diffcheck.Spec("x[..., N]", projection_onto_the_simplex, name="sparsemax")
print(diffcheck.assert_correct(entmax.sparsemax, like=spec, dtypes="float32"))
print(diffcheck.assert_correct(entmax.entmax15, like=diffcheck.Spec("x[..., N]", name="entmax15")))

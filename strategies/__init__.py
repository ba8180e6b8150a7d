"""Hypothesis strategies for tensor code. They yield NumPy arrays and import nothing else of diffcheck."""

from .public import (
    arrays,
    broadcast_shapes,
    dtypes,
    extreme_scales,
    gradient_streams,
    inputs,
    masked_scores,
    masks,
    offsets,
    repeated_ids,
    saturating,
    shapes,
    strided,
    ties,
)

__all__ = [
    "arrays",
    "broadcast_shapes",
    "dtypes",
    "extreme_scales",
    "gradient_streams",
    "inputs",
    "masked_scores",
    "masks",
    "offsets",
    "repeated_ids",
    "saturating",
    "shapes",
    "strided",
    "ties",
]

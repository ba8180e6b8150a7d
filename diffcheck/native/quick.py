"""Reductions for the paths that every case takes. On small arrays they are several times as quick as the methods."""

from typing import Any

import numpy as np


def greatest(sizes: Any) -> float:
    """Of numbers that aren't negative: NaN if any is one, and 0 if there are none."""
    return float(sizes.flat[sizes.argmax()]) if sizes.size else 0.0


def has_any(mask: Any) -> bool:
    return mask is not np.False_ and bool(np.count_nonzero(mask))

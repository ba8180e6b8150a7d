"""A user's NumPy function as a reference. It runs on the rounding simulator as it is."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from diffcheck.native.namespace import Tensor
from diffcheck.native.simulator import Simulated, active_rounder, opaque
from diffcheck.ops.declaration import Rule, as_tuple, split_rule

_SIMULATED = "The allowance simulates rounding in each NumPy operation of the reference."
_OPAQUE = (
    "The reference makes plain arrays of its inputs (as np.asarray does), which hides its steps: the allowance is "
    "relative to each result's largest element."
)


def adapt(function: Callable[..., Any], differentiable: Collection[int], notes: list[str]) -> Callable[..., Rule]:
    notes.append(_SIMULATED)

    def checked(results: Any, args: tuple[Tensor, ...]) -> list[Tensor]:
        if not all(isinstance(each, np.ndarray | np.generic) for each in as_tuple(results)):
            raise TypeError(f"it returned {type(results).__name__}, not NumPy arrays")
        arrays, rounder = [np.asanyarray(each) for each in as_tuple(results)], active_rounder()
        for position, array in enumerate(arrays):
            if rounder is not None and array.dtype.kind == "f" and not isinstance(array, Simulated):
                arrays[position] = opaque(rounder, array, max(max(arg.shape, default=1) for arg in args))
                notes[:] = [_OPAQUE if note == _SIMULATED else note for note in notes]
        return arrays

    def reference(*args: Tensor, **options: Any) -> Rule:
        outputs, vjp = split_rule(function(*(arg.copy() for arg in args), **options))

        def gradients(*upstream: Tensor) -> list[Tensor]:
            given = as_tuple(vjp(*upstream) if vjp else ())
            # As for a subject, there may be a placeholder for each input that has no gradient.
            return checked([given[each] for each in differentiable] if len(given) == len(args) else given, args)

        return checked(outputs, args), vjp and gradients

    return reference

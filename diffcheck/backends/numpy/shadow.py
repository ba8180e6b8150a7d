"""A user's NumPy function as a reference. It runs on the rounding simulator as it is."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diffcheck.core.case import Case
from diffcheck.native.namespace import Tensor
from diffcheck.native.simulator import Simulated, active_rounder, opaque
from diffcheck.ops.declaration import Rule, as_tuple, split_rule
from diffcheck.running.subject import Callee

from .subject import of_differentiable

_SIMULATED = "The allowance simulates rounding in each NumPy operation of the reference."
_OPAQUE = (
    "The reference makes plain arrays of its inputs (as np.asarray does), which hides its steps: the allowance is "
    "relative to each result's largest element."
)


class NumpyShadow:
    def __init__(self, callee: Callee, notes: list[str]) -> None:
        self._callee, self._notes = callee, notes
        notes.append(_SIMULATED)

    def __call__(self, case: Case, inputs: Mapping[str, Tensor]) -> Rule:
        copies = {name: x if case.input(name).is_state else x.copy() for name, x in inputs.items()}
        outputs, vjp = split_rule(self._callee.on(case, copies))

        def gradients(*upstream: Tensor) -> list[Tensor]:
            return self._checked(case, of_differentiable(case, as_tuple(vjp(*upstream) if vjp else ())))

        return self._checked(case, outputs), vjp and gradients

    def _checked(self, case: Case, results: Any) -> list[Tensor]:
        if not all(isinstance(each, np.ndarray | np.generic) for each in as_tuple(results)):
            raise TypeError(f"it returned {type(results).__name__}, not NumPy arrays")
        arrays, rounder = [np.asanyarray(each) for each in as_tuple(results)], active_rounder()
        for position, array in enumerate(arrays):
            if rounder is not None and array.dtype.kind == "f" and not isinstance(array, Simulated):
                arrays[position] = opaque(rounder, array, max(max(arg.shape, default=1) for arg in case.args))
                self._notes[:] = [_OPAQUE if note == _SIMULATED else note for note in self._notes]
        return arrays

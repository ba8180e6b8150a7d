"""Runs a case on NumPy: our own references in the dtype under test, or a user's forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.native.namespace import Tensor
from diffcheck.ops.declaration import as_tuple, split_rule
from diffcheck.running.output_buffers import watching
from diffcheck.running.subject import Buffers, Subject, by_slot, fits_upstream, read_all, split
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import Placed


@dataclass(eq=False)
class NumpySubject(Subject):
    backend = "numpy"

    def _upload(self, array: Array) -> Tensor:
        return array

    def _view(self, flat: Tensor, placed: Placed) -> Tensor:
        return placed.view

    def _download(self, array: Tensor) -> Array:
        if not isinstance(array, np.ndarray | np.generic):
            raise TypeError(f"the function returned {type(array).__name__}, not a NumPy array")
        return np.array(array)

    def _run(self, case: Case, interleaved: bool) -> Outcome:
        buffers = Buffers(case, self.callee)
        flat = {name: self._upload(placed.buffer) for name, placed in buffers.placed.items()}
        inputs, upstream = split(case, map(self._view, flat.values(), buffers.placed.values()))
        with watching() as watch:
            outputs, vjp = self._forward(case, inputs)
            if interleaved:
                self._forward(case, {name: self._upload(array) for name, array in self.callee.decoy(case).items()})
            gradients = None
            if fits_upstream(case, (np.shape(output) for output in outputs)):
                gradients = self._gradients(case, vjp(*upstream) if vjp else None)
        returned = by_slot(case, (outputs, gradients)) | case.state(inputs)
        results = read_all(returned, self._download)
        if self.device != "cpu":
            for name, placed in buffers.placed.items():
                placed.buffer[...] = self._download(flat[name])
        return Outcome(results, buffers.side_effects() | watch.side_effects(returned), has_backward=vjp is not None)

    def _forward(self, case: Case, inputs: dict[str, Tensor]) -> tuple[tuple[Tensor, ...], Callable[..., Any] | None]:
        options, backward = self.callee.taken(case.options), self.callee.backward
        saved = [array.copy() if name in self.callee.in_place else array for name, array in inputs.items()]
        result, vjp = split_rule(self.callee.on(case, inputs))
        return as_tuple(result), vjp if backward is None else lambda *upstream: backward(*upstream, *saved, **options)

    def _gradients(self, case: Case, returned: Any) -> tuple[Tensor, ...]:
        return (None,) * len(case.differentiable) if returned is None else of_differentiable(case, as_tuple(returned))


def of_differentiable(case: Case, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A backward may return a placeholder for each input that has no gradient."""
    if len(gradients) == len(case.inputs):
        gradients = tuple(
            each for each, name in zip(gradients, case.inputs, strict=True) if name in case.differentiable
        )
    if len(gradients) != len(case.differentiable):
        raise TypeError(f"the backward returned {len(gradients)} gradients, not one each for {case.differentiable}")
    return gradients

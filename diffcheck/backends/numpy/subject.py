"""Runs a case on NumPy: our own references in the dtype under test, or a user's forward and backward."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.pattern import Calling
from diffcheck.core.slot import Slot
from diffcheck.native.namespace import Tensor
from diffcheck.ops.declaration import as_tuple, split_rule
from diffcheck.running.aliasing import shared_memory
from diffcheck.running.output_buffers import watching
from diffcheck.running.subject import Buffers, Subject, by_slot, fits_upstream, read_all, split
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import Placed


@dataclass(eq=False)
class NumpySubject(Subject):
    backend = "numpy"

    @property
    def callings(self) -> Collection[Calling]:
        return (Calling.ONE_TENSOR, Calling.SAME_MEMORY, Calling.TWICE, Calling.POISONED)

    def _overlap(self, a: Tensor, b: Tensor) -> bool:
        return bool(np.shares_memory(a, b))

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
        self._hold(case, inputs)
        if case.pattern.calling is Calling.SAME_MEMORY:
            self._run_decoy_in(flat, case, inputs, upstream)
        with watching() as watch:
            outputs, vjp = self._forward(case, inputs)
            early: dict[Slot, Array | None] = {}  # another call may overwrite them
            later: tuple[Tensor, ...] = ()
            if interleaved:
                early = read_all(by_slot(case, (outputs, None)), self._download)
                decoy = {name: self._upload(array) for name, array in self.callee.decoy(case).items()}
                later = self._forward(case, decoy)[0]
                self._hold(case, decoy)
            fits = fits_upstream(case, (np.shape(output) for output in outputs))
            gradients = self._backward(case, vjp, upstream) if fits else None
        returned = by_slot(case, (outputs, gradients)) | case.state(inputs)
        results = read_all(returned, self._download) | early
        kept = {name: x for name, x in inputs.items() if name not in self.callee.in_place}
        shared = shared_memory(outputs, kept, later, self._overlap)
        if self.device != "cpu":
            for name, placed in buffers.placed.items():
                placed.buffer[...] = self._download(flat[name])
        return Outcome(results, buffers.side_effects() | watch.side_effects(returned), vjp is not None, shared)

    def _run_decoy_in(
        self, flat: Mapping[Slot, Tensor], case: Case, inputs: dict[str, Tensor], upstream: Sequence[Tensor]
    ) -> None:
        own, decoy = {slot: each.copy() for slot, each in flat.items()}, case.with_inputs(self.callee.decoy(case))
        for slot, placed in Buffers(decoy, self.callee).placed.items():
            flat[slot][...] = self._upload(placed.buffer)
        outputs, vjp = self._forward(case, inputs)
        if fits_upstream(case, (np.shape(output) for output in outputs)):
            self._backward(case, vjp, upstream)
        for slot, each in own.items():
            flat[slot][...] = each

    def _forward(self, case: Case, inputs: dict[str, Tensor]) -> tuple[tuple[Tensor, ...], Callable[..., Any] | None]:
        options, backward = self.callee.taken(case.options), self.callee.backward
        saved = [array.copy() if name in self.callee.in_place else array for name, array in inputs.items()]
        result, vjp = split_rule(self.callee.on(case, inputs))
        return as_tuple(result), vjp if backward is None else lambda *upstream: backward(*upstream, *saved, **options)

    def _backward(self, case: Case, vjp: Callable[..., Any] | None, upstream: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if vjp is None or (returned := vjp(*upstream)) is None:
            return (None,) * len(case.asked)
        gradients = of_differentiable(case, as_tuple(returned))
        if case.pattern.calling is Calling.TWICE:
            gradients = tuple(None if each is None else each.copy() for each in gradients)
            with suppress(Exception):  # to refuse is as good as to repeat
                return of_differentiable(case, as_tuple(vjp(*upstream)))
        return gradients


def of_differentiable(case: Case, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A backward may return a placeholder for each input that has no gradient."""
    if len(gradients) == len(case.inputs):
        gradients = tuple(
            each for each, name in zip(gradients, case.inputs, strict=True) if name in case.differentiable
        )
    if len(gradients) != len(case.differentiable):
        raise TypeError(f"the backward returned {len(gradients)} gradients, not one each for {case.differentiable}")
    return gradients

"""Runs a case on NumPy or CuPy: our own references in the dtype under test, or a user's forward and backward."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffcheck.case import Case, Outcome
from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.ops.declaration import Op, Rule, as_tuple, split_rule, unbroadcast
from diffcheck.strategies.formats import FORMATS, Array, is_float
from diffcheck.strategies.layouts import GUARD, Placed

from .gpu_errors import context
from .output_buffers import watching
from .subject import Buffers, Subject, by_slot, decoy, fits_upstream


def has_gpu() -> bool:
    cupy = importlib.import_module("cupy")
    try:
        return bool(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError:
        return False


def native_kernel(op: Op, xp: Namespace) -> Callable[..., Rule]:
    """The reference as a kernel: half types are widened on the way in, and rounded on the way out."""

    def kernel(*args: Tensor, **options: Any) -> Rule:
        floats = [
            arg for arg, each in zip(args, op.domain.inputs, strict=True) if each.name in op.domain.differentiable
        ]
        dtype = floats[0].dtype
        wide = FORMATS[dtype.name].accumulator.dtype

        def widened(arrays: tuple[Tensor, ...]) -> list[Tensor]:
            return [array.astype(wide, copy=False) if is_float(array) else array for array in arrays]

        outputs, vjp = op.reference(xp, *widened(args), **options)

        def narrow_vjp(*upstream: Tensor) -> list[Tensor]:
            gradients = zip(as_tuple(vjp(*widened(upstream))), floats, strict=True)
            return [unbroadcast(xp, gradient, arg.shape).astype(dtype) for gradient, arg in gradients]

        return [output.astype(dtype) if is_float(output) else output for output in as_tuple(outputs)], narrow_vjp

    return kernel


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
        buffers = Buffers(case, self.callee.in_place)
        flat = {name: self._upload(placed.buffer) for name, placed in buffers.placed.items()}
        views = {name: self._view(flat[name], placed) for name, placed in buffers.placed.items()}
        inputs = {name: views.pop(name) for name in case.inputs}
        with watching() as watch:
            outputs, vjp = self._forward(case, inputs)
            if interleaved:
                self._forward(case, {name: self._upload(array) for name, array in decoy(case).items()})
            gradients = None
            if fits_upstream(case, (np.shape(output) for output in outputs)):
                gradients = self._gradients(case, vjp(*views.values()) if vjp else None)
        returned = by_slot(case, outputs, gradients)
        results = {slot: None if array is None else self._download(array) for slot, array in returned.items()}
        if self.device != "cpu":
            for name, placed in buffers.placed.items():
                placed.buffer[...] = self._download(flat[name])
        return Outcome(results, buffers.side_effects() | watch.side_effects(returned), has_backward=vjp is not None)

    def _forward(self, case: Case, inputs: dict[str, Tensor]) -> tuple[tuple[Tensor, ...], Callable[..., Any] | None]:
        options, backward = self.callee.taken(case.options), self.callee.backward
        saved = [array.copy() if name in self.callee.in_place else array for name, array in inputs.items()]
        result, vjp = split_rule(self.callee(*inputs.values(), **options))
        if backward is not None:
            return as_tuple(self.returned(result, inputs)), lambda *upstream: backward(*upstream, *saved, **options)
        return as_tuple(self.returned(result, inputs)), vjp

    def _gradients(self, case: Case, returned: Any) -> tuple[Tensor, ...]:
        gradients = (None,) * len(case.differentiable) if returned is None else as_tuple(returned)
        if len(gradients) == len(case.inputs):  # torch's habit: a None for each input that has no gradient
            gradients = tuple(
                each for each, name in zip(gradients, case.inputs, strict=True) if name in case.differentiable
            )
        if len(gradients) != len(case.differentiable):
            raise TypeError(f"the backward returned {len(gradients)} gradients, not one each for {case.differentiable}")
        return gradients


@dataclass(eq=False)
class CupySubject(NumpySubject):
    backend = "cupy"

    def _upload(self, array: Array) -> Tensor:
        return importlib.import_module("cupy").asarray(array)

    def _view(self, flat: Tensor, placed: Placed) -> Tensor:
        strides = tuple(stride * placed.buffer.itemsize for stride in placed.strides)
        as_strided = importlib.import_module("cupy").lib.stride_tricks.as_strided
        return as_strided(flat[GUARD + placed.offset :], placed.shape, strides)

    def _download(self, array: Tensor) -> Array:
        return np.asarray(array.get())

    def close(self) -> None:
        if not context.is_lost:  # other workers share the card
            importlib.import_module("cupy").get_default_memory_pool().free_all_blocks()

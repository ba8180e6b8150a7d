"""Runs a case on torch, eagerly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from diffcheck.case import Case, Outcome
from diffcheck.ops.declaration import as_tuple
from diffcheck.strategies.formats import FORMATS, Array
from diffcheck.strategies.layouts import GUARD

from .subject import Buffers, Subject, by_slot, decoy, fits_upstream

_BFLOAT16 = FORMATS["bfloat16"].dtype


def to_torch(array: Array) -> torch.Tensor:
    """A tensor that shares the array's memory."""
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.array(tensor.view(torch.int16).numpy()).view(_BFLOAT16)
    return np.array(tensor.numpy(force=True))


def has_gpu() -> bool:
    return torch.cuda.is_available()


@contextmanager
def without_tf32(wanted: bool) -> Iterator[None]:
    switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn] if wanted else []
    before = [switch.allow_tf32 for switch in switches]
    for switch in switches:
        switch.allow_tf32 = False
    try:
        yield
    finally:
        for switch, allowed in zip(switches, before, strict=True):
            switch.allow_tf32 = allowed


class TorchSubject(Subject):
    backend = "torch"
    refusals = (
        "not implemented for",
        "Expected more than 1 ",
        "is singular",
        "is not positive-definite",
        "Low precision dtypes not supported",
    )

    def _run(self, case: Case, interleaved: bool) -> Outcome:
        buffers = Buffers(case, self.callee.in_place)
        # The storage starts after the guard, so that only the "offset" layout has a storage offset.
        flat = {name: to_torch(placed.buffer[GUARD:]).to(self.device) for name, placed in buffers.placed.items()}
        views = {name: flat[name].as_strided(p.shape, p.strides, p.offset) for name, p in buffers.placed.items()}
        inputs = {name: views.pop(name) for name in case.inputs}
        with without_tf32(self.device != "cpu" and self.callee.origin is None), torch.enable_grad():
            outputs = self._forward(case, inputs)
            if interleaved:
                self._forward(case, {name: to_torch(array).to(self.device) for name, array in decoy(case).items()})
            gradients = None
            if fits_upstream(case, (output.shape for output in outputs)):
                gradients = self._backward(
                    outputs, [inputs[name] for name in case.differentiable], list(views.values())
                )
        if self.device != "cpu":
            for name, placed in buffers.placed.items():
                placed.buffer[GUARD:] = to_numpy(flat[name])
        return Outcome(by_slot(case, map(to_numpy, outputs), gradients), buffers.side_effects())

    def _forward(self, case: Case, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        for name in case.differentiable:
            inputs[name].requires_grad_(bool(case.upstream))
        # Autograd forbids writing to a leaf.
        args = {name: leaf.clone() if name in self.callee.in_place else leaf for name, leaf in inputs.items()}
        outputs = as_tuple(self.returned(self.callee(*args.values(), **case.options), args))
        for output in outputs:
            if not isinstance(output, torch.Tensor):
                raise TypeError(f"the function returned {type(output).__name__}, not a torch.Tensor")
        return outputs

    @staticmethod
    def _backward(
        outputs: tuple[torch.Tensor, ...], leaves: list[torch.Tensor], upstream: list[torch.Tensor]
    ) -> list[Array | None]:
        pairs = [pair for pair in zip(outputs, upstream, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(leaves)
        gradients = torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs], allow_unused=True)
        return [None if gradient is None else to_numpy(gradient) for gradient in gradients]

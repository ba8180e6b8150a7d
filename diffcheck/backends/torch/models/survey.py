"""A plain run of the original, which shows what it returns and the shapes in its layers."""

from typing import Any

import numpy as np
import torch

from diffcheck.backends.torch.modes import plain_modes, without_fast_paths
from diffcheck.backends.torch.subject import to_torch
from diffcheck.checking.example.call import Arguments, backend_of
from diffcheck.errors import UsageError
from diffcheck.models.places import Call, Place, Side
from diffcheck.oracle.judge import summary_with_place

from .footsteps import AS_FLOAT32
from .sides import Model, fresh
from .taps import ARRAYS, Taps, Tensors


class Survey(Taps):
    """A plain run of the original."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: dict[Place, torch.Size] = {}
        self.outputs: Tensors = {}

    def _crossing(self, call: Call, side: Side, tensors: Tensors) -> Tensors:
        self.shapes |= {Place(call, side, leaf): x.shape for leaf, x in tensors.items()}
        self.outputs = tensors
        return {}

    @plain_modes()
    def run(self, original: Model, arguments: Arguments) -> None:
        own = {**original.owner.parameters, **original.owner.buffers}
        arrays = {
            n: x.detach().to(AS_FLOAT32.get(x.dtype, x.dtype), copy=n in original.owner.buffers) for n, x in own.items()
        }
        try:
            with original.lent(arrays), without_fast_paths(), torch.no_grad():
                self.forward(original.module, original.layers, fresh(arguments, original.device, AS_FLOAT32))
        except Exception as error:
            failure = summary_with_place(error)
            raise UsageError(f"The original crashes on the inputs, in float32: {failure}. Mend it, or them.") from error
        if not self.outputs:
            raise UsageError("The original returns no tensor. Have it return one, alone or in a tuple or a dict.")


def in_torch(arguments: Arguments) -> Arguments:
    def converted(name: str, leaf: Any) -> Any:
        is_foreign = not isinstance(leaf, torch.Tensor | np.generic) and backend_of(((leaf,), {})) is not None
        if not is_foreign:
            return leaf
        tensor = to_torch(np.array(leaf))
        return tensor.long() if tensor.dtype is torch.int32 else tensor  # jax's integers have 32 bits

    args, kwargs = ARRAYS.mapped(arguments, "", converted)
    return args, kwargs

"""Finds the padded positions in a tensor of any layer."""

from typing import Any

import torch

from diffcheck.errors import UsageError


class Padding:
    def __init__(self, ignore: Any) -> None:
        self._mask = None if ignore is None else torch.as_tensor(ignore)
        if self._mask is not None and (self._mask.dtype is not torch.bool or self._mask.ndim not in (1, 2)):
            raise UsageError(
                f"ignore is {self._mask.dtype} of shape {list(self._mask.shape)}. Give a boolean mask of shape "
                "[batch, positions] that is True at the padding, such as attention_mask == 0."
            )
        if self._mask is not None and self._mask.all():
            raise UsageError("ignore is True everywhere, so nothing is left. It must be True only at the padding.")

    def require_fitting(self, shapes: list[torch.Size]) -> None:
        if self._mask is not None and not any(self._laid_out(shape) is not None for shape in shapes):
            raise UsageError(
                f"ignore has the shape {list(self._mask.shape)}, which no layer's tensors have. Give one of shape "
                "[batch, positions]."
            )

    def _laid_out(self, shape: torch.Size) -> torch.Tensor | None:
        if (mask := self._mask) is None:
            return None
        layouts = [mask, mask.flatten()]
        if mask.ndim == 2:  # with heads or channels between the two axes, or with the positions first
            layouts += [mask[:, None].expand(-1, shape[1], -1)] if len(shape) > 2 else []
            layouts += [mask.T]
        fitting = next((each for each in layouts if shape[: each.ndim] == each.shape), None)
        return None if fitting is None else fitting.reshape(*fitting.shape, *[1] * (len(shape) - fitting.ndim))

    def of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        mask = self._laid_out(tensor.shape)
        return None if mask is None else mask.to(tensor.device).expand(tensor.shape)

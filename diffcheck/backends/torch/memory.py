"""Where tensors lie, and what lies in the memory that a kernel is about to get."""

from collections.abc import Sequence

import torch

_LARGEST_SPOILT = 2**26  # bytes


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    try:
        if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr() or not (a.numel() and b.numel()):
            return False
    except RuntimeError:  # a sparse tensor, or a subclass that wraps others, has no storage of its own
        return False
    (low, a), (high, b) = sorted(((each.data_ptr(), each) for each in (a, b)), key=lambda pair: pair[0])
    # Two halves of one buffer may interleave without sharing an element.
    return low > 0 and (low == high or (a.is_contiguous() and high < low + a.nbytes))


def spoil_free_memory(like: Sequence[torch.Tensor]) -> None:
    """Or a kernel that leaves a part of `empty` unwritten could find there what the reference has just computed."""
    sizes = {each.nbytes for each in like if each.nbytes <= _LARGEST_SPOILT}
    spoilt = [torch.full((size,), 255, dtype=torch.uint8, device=like[0].device) for size in sizes]
    spoilt.clear()

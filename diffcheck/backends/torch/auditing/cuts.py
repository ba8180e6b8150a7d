"""Smaller and plainer variants of a real call. Kernels trust their shapes, so only those are offered that still fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from diffcheck.backends.torch.rounding import name_of
from diffcheck.backends.torch.tracing.internals import facts_of
from diffcheck.tracing.repro import halves

from .calls import RealCall

_INDEXED = frozenset("embedding_dense_backward index_add index_put _index_put_impl scatter_add".split())
# In these, axes that belong together have the same length.
_BY_EQUAL_LENGTHS = frozenset(
    """_log_softmax_backward_data _softmax_backward_data native_batch_norm native_batch_norm_backward native_layer_norm
    native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward nll_loss_backward nll_loss_forward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward""".split()
)
_MOST_TRIES = 400


def _cut(tensor: torch.Tensor, length: int, half: slice) -> torch.Tensor:
    return tensor[tuple(half if size == length else slice(None) for size in tensor.shape)]


def _by_equal_lengths(call: RealCall, *, keeps_last: bool) -> Iterator[RealCall]:
    """A length that an id could index stays."""
    ids = [int(each.max()) for each in call.tensors if each.dtype in (torch.int64, torch.int32) and each.numel()]
    lengths = {size for each in call.tensors for size in each.shape if size > 1}
    lengths -= {each.shape[-1] for each in call.tensors if keeps_last and each.ndim and each.is_floating_point()}
    for length in sorted(lengths, reverse=True):
        for half in (slice(length // 2), slice(length - length // 2, None)):
            if any(length // 2 <= largest < length for largest in ids):
                continue
            cut = call.changed(lambda each, length=length, half=half: _cut(each, length, half))  # type: ignore[misc]
            args = tuple(_with_length(each, length) for each in cut.args)
            yield replace(cut, args=args, upstream=tuple(_cut(each, length, half) for each in call.upstream))


def _with_length(value: Any, length: int) -> Any:
    """For a shape among the arguments."""
    is_shape = isinstance(value, list | tuple) and all(type(each) is int for each in value)
    return [each // 2 if each == length else each for each in value] if is_shape else value


def _with_fewest_rows(call: RealCall) -> Iterator[RealCall]:
    """An embedding's gradient has a row for each word of the vocabulary."""
    gradient, ids, rows, padding, *others = call.args
    used, ranks = ids.unique(return_inverse=True)
    if len(used) < rows:
        place = int((used == padding).nonzero()[0]) if padding in used else -1
        yield replace(call, args=(gradient, ranks.to(ids.dtype), len(used), place, *others))
    if (kept := ids == ids.flatten().mode().values).sum() < ids.numel():
        yield replace(call, args=(gradient[kept], ids[kept], rows, padding, *others))


def smaller(call: RealCall) -> Iterator[RealCall]:
    if call.result is None:
        yield from _by_equal_lengths(call, keeps_last=True)
        return
    name, facts = name_of(call.func), facts_of(call.func)
    if name == "embedding_dense_backward":
        yield from _with_fewest_rows(call)
    is_all_floats = all(each.is_floating_point() for each in call.tensors)
    if name in _BY_EQUAL_LENGTHS:
        yield from _by_equal_lengths(call, keeps_last=False)
    elif facts.trusts_shapes:  # and strides
        yield from (each.changed(torch.Tensor.contiguous) for each in _by_equal_lengths(call, keeps_last=False))
    elif facts.is_pointwise or name in _INDEXED or (is_all_floats and "backward" not in name):
        for cut in map(call.with_tensors, halves(call.tensors)):
            if name in _INDEXED and not all(each.is_cpu for each in cut.tensors):
                try:  # an index out of range would end a GPU's context
                    cut.changed(torch.Tensor.cpu).run()
                except (RuntimeError, IndexError):
                    continue
            yield cut


def simpler(call: RealCall) -> Iterator[RealCall]:
    for tensor in (each for each in call.tensors if each.is_floating_point() and (each != 1).any()):
        if tensor.numel() > 8:
            yield call.changed(lambda each, tensor=tensor: torch.ones_like(each) if each is tensor else each)  # type: ignore[misc]
    yield from smaller(call)
    if not all(each.is_contiguous() for each in call.tensors):
        yield call.changed(torch.Tensor.contiguous)


def shrunk(
    call: RealCall,
    variants: Callable[[RealCall], Iterator[RealCall]],
    holds: Callable[[RealCall], bool],
    least: int = 0,
) -> RealCall:
    """Moves on to each variant of which something holds, until it has no more than so many elements."""
    budget = iter(range(_MOST_TRIES))

    def accepts(variant: RealCall) -> bool:
        try:
            return holds(variant)
        except Exception:  # most cuts give shapes that the op refuses
            return False

    while not least or call.size + sum(each.numel() for each in call.run()) > least:
        tried = (each for each, _ in zip(variants(call), budget, strict=False))
        if (found := next(filter(accepts, tried), None)) is None:
            break
        call = found
    return call

"""Finds a tensor of the original among the model's by its values, however they are reshaped or transposed."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch

from .recording import Recorded

Align: TypeAlias = Callable[[torch.Tensor], torch.Tensor]  # from the model's tensor to the original's

_COMPARED, _MOST_AXES = 256, 5
_CLOSE = 0.1  # relative; whether the rest is rounding is for the accuracy test to say
_MOST_OFFSETS = 8


def unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class Twin(NamedTuple):
    recorded: Recorded
    align: Align = unchanged
    has_gradient: bool = True  # whether their gradients must be equal too
    is_by_value: bool = False


def _permuted_first(order: Sequence[int], shape: torch.Size, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.squeeze().permute(*order).reshape(shape)


def _reshaped_first(order: Sequence[int], shape: torch.Size, tensor: torch.Tensor) -> torch.Tensor:
    sizes = [size for size in shape if size > 1]
    return (
        tensor.reshape([sizes[axis] for axis in order]).movedim(tuple(range(len(order))), tuple(order)).reshape(shape)
    )


def _alignments(theirs: torch.Size, ours: torch.Size) -> Iterator[Align]:
    yield partial(torch.reshape, shape=ours)
    for shape, align in ((theirs, _permuted_first), (ours, _reshaped_first)):
        if 1 < (rank := sum(size > 1 for size in shape)) <= _MOST_AXES:
            yield from (partial(align, order, ours) for order in list(itertools.permutations(range(rank)))[1:])


def _compared(count: int) -> torch.Tensor:
    if count <= _COMPARED:
        return torch.arange(count, device="cpu")
    return torch.randint(count, (_COMPARED,), generator=torch.Generator().manual_seed(0), device="cpu")


def _taken(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return tensor.detach().take(positions.to(tensor.device)).cpu().float()


class Candidates:
    def __init__(self, preferred: Sequence[Recorded], others: Sequence[Recorded] = ()) -> None:
        """Of those that are about equally close, the first of the `preferred` is taken."""
        self._all = [each for each in (*preferred, *others) if each.values.is_floating_point()]
        self._preferred = set(preferred)
        self._tables: dict[torch.Size, tuple[list[Twin], torch.Tensor, torch.Tensor]] = {}

    def _table(self, shape: torch.Size) -> tuple[list[Twin], torch.Tensor, torch.Tensor]:
        """Each way of seeing a candidate in this shape, with some of its elements, and a weight."""
        if shape not in self._tables:
            count, twins, rows = shape.numel(), [], []
            fitting, compared = [each for each in self._all if each.values.numel() == count], _compared(count)
            ways = {
                theirs: [
                    (x, x(torch.arange(count, device="cpu").view(theirs)).take(compared))
                    for x in _alignments(theirs, shape)
                ]
                for theirs in {each.values.shape for each in fitting}
            }
            for each in fitting:
                twins += [Twin(each, x, each in self._preferred, True) for x, _ in ways[each.values.shape]]
                rows.append(_taken(each.values, torch.stack([positions for _, positions in ways[each.values.shape]])))
            weights = torch.tensor([0.5 if each.has_gradient else 1.0 for each in twins], device="cpu")
            self._tables[shape] = twins, torch.cat(rows or [weights.new_empty(0, len(compared))]), weights
        return self._tables[shape]

    def closest(self, own: torch.Tensor, ignored: torch.Tensor | None) -> Twin | None:
        twins, table, weights = self._table(own.shape)
        values = _taken(own, compared := _compared(own.numel()))
        counts = values.isfinite() if ignored is None else values.isfinite() & (_taken(ignored, compared) == 0)
        if not twins or not (values := values[counts]).any():
            return None
        scale = torch.hypot(values, values.abs()[values != 0].quantile(0.75))
        distances = ((table[:, counts] - values) / scale).square().mean(1).sqrt().nan_to_num(nan=torch.inf)
        best = int((distances * weights).argmin())
        return twins[best] if distances[best] < _CLOSE else None


def are_equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Once the original's values are rounded as the model's are."""
    return ours.shape == theirs.shape and torch.equal(ours, theirs.detach().to(ours.device, ours.dtype))


def _block(is_transposed: bool, axis: int, start: int, length: int, tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.T if is_transposed else tensor).narrow(axis, start, length)


def _blocks(ours: torch.Tensor, theirs: torch.Tensor) -> Iterator[Align]:
    """The parts of a parameter that equal the original's, as a third of a fused QKV projection does."""
    for is_transposed in (False, True)[: 1 + (ours.ndim == 2)] if ours.ndim == theirs.ndim else ():
        shape = ours.shape[::-1] if is_transposed else ours.shape
        for axis in range(ours.ndim):
            room, length = shape[axis] - theirs.shape[axis], theirs.shape[axis]
            others = (shape[each] == theirs.shape[each] for each in range(ours.ndim) if each != axis)
            if room < 0 or (axis and not room) or not all(others):
                continue
            line = (ours.T if is_transposed else ours).movedim(axis, -1)[(0,) * (ours.ndim - 1)][: room + 1]
            starts = (line == theirs[(0,) * ours.ndim].to(ours.device, ours.dtype)).nonzero()[:_MOST_OFFSETS]
            aligns = (partial(_block, is_transposed, axis, int(start), length) for start in starts)
            yield from (each for each in aligns if are_equal(each(ours), theirs))


def parameter_twins(ours: Mapping[str, Recorded], theirs: Mapping[str, torch.Tensor]) -> dict[str, Twin]:
    """By name if the values are equal too, or else by values that only one of the model's has."""
    twins = {name: Twin(ours[name]) for name, x in theirs.items() if name in ours and are_equal(ours[name].values, x)}
    by_tensor = {id(theirs[name]): twin for name, twin in reversed(twins.items())}
    taken = {each.recorded for each in twins.values()}
    left = [each for each in dict.fromkeys(ours.values()) if each not in taken]
    for tensor in {id(x): x for x in theirs.values() if id(x) not in by_tensor and x.numel()}.values():
        found = (Twin(each, align, True, True) for each in left for align in _blocks(each.values, tensor))
        if len(first_two := list(itertools.islice(found, 2))) == 1:
            by_tensor[id(tensor)] = first_two[0]
    return {name: by_tensor[id(x)] for name, x in theirs.items() if id(x) in by_tensor}

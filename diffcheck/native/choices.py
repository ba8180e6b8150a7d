"""Where scores tie, or differ only by rounding, a reference chooses the indices that the subject returned."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from diffcheck.strategies.formats import Array, Format

_TIED_WITHIN = 8  # roundoffs of the largest chosen score


def _completions(claimed: Array, own: Array, length: int) -> Iterator[Array]:
    """A subject may return only the first or the last few of a whole order."""
    if claimed.shape == own.shape:
        yield claimed
        return
    is_claimed = np.zeros((*own.shape[:-1], length), bool)
    np.put_along_axis(is_claimed, claimed, True, -1)
    last_if_claimed = np.argsort(np.take_along_axis(is_claimed, own, -1), kind="stable")
    rest = np.take_along_axis(own, last_if_claimed, -1)[..., : own.shape[-1] - claimed.shape[-1]]
    for parts in ((claimed, rest), (rest, claimed), (rest, claimed[..., ::-1])):
        yield np.concatenate(parts, -1)


def _by_rows(claimed: Array, indices: Array, axis: int) -> Array | None:
    rows = np.moveaxis(indices, axis, -1).shape[:-1]
    if claimed.ndim == indices.ndim and np.moveaxis(claimed, axis, -1).shape[:-1] == rows:
        claimed = np.moveaxis(claimed, axis, -1)
    fits = claimed.size % math.prod(rows) == 0 and 0 < claimed.size <= indices.size
    return claimed.reshape(*rows, -1).astype(np.int64) if fits else None


def chosen(
    choices: Sequence[Array], scores: Array, indices: Array, axis: int, fmt: Format, *, in_order: bool = True
) -> Array:
    """`indices` into `scores` along `axis`, with each row replaced by a subject's that is as valid."""
    if not indices.size or not scores.ndim:
        return indices
    scores, own = np.moveaxis(scores, axis, -1).astype(np.float64), np.moveaxis(indices, axis, -1)

    def picked(at: Array) -> Array:
        values = np.take_along_axis(scores, at, -1)
        return values if in_order else np.sort(values)

    result, expected, length = own, picked(own), scores.shape[-1]
    for claimed in (rows for each in choices if (rows := _by_rows(each, indices, axis)) is not None):
        is_possible = ((claimed >= 0) & (claimed < length)).all(-1) & (np.diff(np.sort(claimed)) > 0).all(-1)
        claimed = claimed.clip(0, length - 1)
        largest = np.abs(np.nan_to_num(picked(claimed), posinf=0, neginf=0)).max(-1, keepdims=True)
        slack = _TIED_WITHIN * fmt.roundoff * largest + max(fmt.subnormal, fmt.accumulator.tiny)
        for candidate in _completions(claimed, own, length):
            is_tied = ((got := picked(candidate)) == expected) | (np.abs(got - expected) <= slack)
            result = np.where((is_possible & is_tied.all(-1))[..., None], candidate, result)
    return np.moveaxis(result, -1, axis).astype(indices.dtype)

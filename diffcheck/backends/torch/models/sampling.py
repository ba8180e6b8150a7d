"""Picks the part of a result that is judged. Every element is looked at, on its device, to find the worst."""

import numpy as np
import torch

from diffcheck.native.rounding import Jump
from diffcheck.oracle.sampled import Sample
from diffcheck.strategies.formats import FORMATS, Array, coarsest, format_of

from .following import Observed
from .marks import floor_in

_TYPICAL, _TYPICAL_ROWS, _WORST_ROWS = 4096, 64, 8
_CHUNK = 2**18  # elements, to stay in the cache


def _matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, *tensor.shape[-1:] or (1,))


def _worst_of_each_row(got: torch.Tensor, own: torch.Tensor) -> tuple[Array, Array, Array]:
    """Its relative difference and its column, and whether the row has anything but zeros."""
    found, rows = [], max(_CHUNK // got.shape[1], 1)
    for ours, theirs in zip(torch.split(got, rows), torch.split(own, rows), strict=True):
        sizes = theirs.abs().nan_to_num_(0, 0, 0)
        usual = sizes.mean(1, keepdim=True)
        ratios = (ours - theirs).abs_().div_(sizes.add_(usual + 1e-30))
        if not ratios.sum().isfinite():
            ratios = torch.where(theirs.isfinite(), ratios.nan_to_num_(torch.inf), 0)
        found.append((*ratios.max(1), usual[:, 0] > 0))
    worst, columns, is_used = (torch.cat(each).numpy(force=True) for each in zip(*found, strict=True))
    return worst, columns, is_used


def _some(among: Array, count: int, generator: np.random.Generator) -> Array:
    return among if len(among) <= count else np.sort(generator.choice(among, count, replace=False))


def taken(tensor: torch.Tensor, rows: Array, columns: Array) -> Array:
    index = (torch.from_numpy(each).to(tensor.device) for each in np.ix_(rows, columns))
    return _matrix(tensor)[tuple(index)].cpu().double().numpy()


def sampled(seen: Observed, generator: np.random.Generator) -> Sample:
    got, own, ignored = seen.got, seen.own, seen.ignored
    assert got is not None
    if ignored is not None:
        got, own = got.masked_fill(ignored, 0), own.masked_fill(ignored, 0)
    worst, worst_columns, is_used = _worst_of_each_row(_matrix(got), _matrix(own))
    width = _matrix(own).shape[1]
    rows = _some(np.flatnonzero(is_used | (not is_used.any())), max(_TYPICAL_ROWS, _TYPICAL // width), generator)
    columns = _some(np.arange(width), _TYPICAL // len(rows), generator)
    typical, worst_rows = (len(rows), len(columns)), np.argsort(-worst, kind="stable")[:_WORST_ROWS]
    rows = np.concatenate([rows, np.setdiff1d(worst_rows, rows)])
    columns = np.concatenate([columns, np.setdiff1d(worst_columns[worst_rows], columns)])
    baseline = taken(own, rows, columns)
    if ignored is not None:
        baseline[taken(ignored, rows, columns) != 0] = np.nan
    fmt = coarsest(FORMATS["float32"], format_of(got.dtype))
    return Sample(
        seen.place.seen_from(seen.by.layer),
        tuple(own.shape),
        rows,
        columns,
        typical,
        fmt,
        coarsest(fmt, format_of(floor_in(seen.marks) or torch.float32)),
        taken(got, rows, columns),
        baseline,
        frozenset(each for each in seen.marks if isinstance(each, Jump)),
    )

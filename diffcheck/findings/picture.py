"""Where in a result the error lies, small enough to store and to draw."""

from dataclasses import dataclass

import numpy as np

from diffcheck.core.verdict import Mismatch

_MOST_ROWS, _MOST_COLUMNS = 40, 100
_LEAST_ELEMENTS = 4
_CEILING = 1e6  # also stands for NaN and Inf


@dataclass(frozen=True)
class Picture:
    """Error over allowance. Columns are the last axis, rows all the others; a cell has the worst of its elements."""

    slot: str
    shape: tuple[int, ...]
    rows: list[int]  # where each cell starts
    columns: list[int]
    ratios: list[list[float]]


def _starts(size: int, most: int) -> list[int]:
    return sorted({size * cell // most for cell in range(most)})


def picture(mismatch: Mismatch) -> Picture | None:
    """None where the failure has no shape: the result is tiny, or wrong throughout."""
    if (ratios := mismatch.ratios) is None or ratios.size < _LEAST_ELEMENTS or mismatch.failing.all():
        return None
    grid = ratios.reshape(-1, ratios.shape[-1])
    rows, columns = _starts(grid.shape[0], _MOST_ROWS), _starts(grid.shape[1], _MOST_COLUMNS)
    cells = np.fmin(np.maximum.reduceat(np.maximum.reduceat(grid, rows, 0), columns, 1), _CEILING)
    return Picture(str(mismatch.slot), ratios.shape, rows, columns, [[float(f"{x:.2g}") for x in row] for row in cells])

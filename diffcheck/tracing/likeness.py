"""Whether two runs' records of one tensor differ by more than rounding."""

import math
from collections import deque

from diffcheck.strategies.formats import FORMATS

from .record import Record

_MASKED_BELOW = -1e4  # masks are -1e4, -1e9, -inf or the dtype's minimum
_LOST_SHARE = 0.1  # of the elements; some underflow is normal in float16
_NOISE = 8  # roundoffs of the largest operand, for a result whose terms cancel


def _is_masked(record: Record) -> bool:
    return record.event in ("tensor", "range") and bool(record.inf or (record.min or 0) <= _MASKED_BELOW)


def _underflowed(narrow: Record, wide: Record) -> int:
    extra = 0 if narrow.zeros is None or wide.zeros is None else narrow.zeros - wide.zeros
    is_explained = narrow.dtype == "float16" != wide.dtype and (wide.underflow is None or 2 * wide.underflow >= extra)
    return extra if is_explained and extra > _LOST_SHARE * narrow.elements else 0


class Likeness:
    """It is shown the records in order, since a result carries the errors of what came before it."""

    def __init__(self, loss_scale: float | None, tolerance: float | None) -> None:
        self._loss_scale, self._tolerance = loss_scale, tolerance
        self._roundoff = FORMATS["float64"].roundoff
        self._recent: deque[float] = deque([0.0], maxlen=4)  # magnitudes, among which are the next op's operands'

    def note(self, record: Record) -> None:
        if fmt := FORMATS.get(record.dtype):
            self._roundoff = max(self._roundoff, fmt.roundoff)

    def difference(self, a: Record, b: Record) -> str | None:
        # Paddle's lines don't tell a mask from an overflow.
        are_masked = _is_masked(a) and _is_masked(b) and a.step is not None
        if bool(a.nan) != bool(b.nan):
            return f"only {'A' if a.nan else 'B'} has NaN"
        if bool(a.inf) != bool(b.inf) and not are_masked:
            return f"only {'A' if a.inf else 'B'} has Inf"
        for run, lost in (("A", _underflowed(a, b)), ("B", _underflowed(b, a))):
            if lost:
                return f"{lost} of {a.elements} values underflow to zero in {run}"
        pairs = [(a.max, b.max), (a.min, b.min), (a.mean, b.mean)][: 1 if are_masked else 3]
        if not (values := [(x, y) for x, y in pairs if x is not None and y is not None]):
            return None
        share, size = min(_distance(values, *scales) for scales in self._scales(a, b))
        is_rounding = share <= math.sqrt(self._roundoff) or share * size <= _NOISE * self._roundoff * max(self._recent)
        self._recent.append(size)
        agrees = is_rounding if self._tolerance is None else share <= self._tolerance
        return None if agrees else f"the values differ by {share:.2g} of the largest"

    def _scales(self, a: Record, b: Record) -> set[tuple[float, float]]:
        """What the two may have been multiplied by. Part of a backward pass, such as 1/x, carries no loss scale."""
        scales = {(1.0, 1.0), (a.scale or 1.0, b.scale or 1.0)}
        if self._loss_scale and (a.role == "backward" or a.op == "loss"):
            scales |= {(1.0, self._loss_scale), (self._loss_scale, 1.0)}
        return scales


def _distance(values: list[tuple[float, float]], scale_a: float, scale_b: float) -> tuple[float, float]:
    """The largest difference as a share of the largest value, and that value."""
    error = size = 0.0
    for x, y in values:
        x, y = x / scale_a, y / scale_b
        error, size = max(error, abs(x - y)), max(size, abs(x), abs(y))
    return error / size if size else 0.0, size

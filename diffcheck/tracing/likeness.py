"""Whether two runs' records of one tensor differ by more than rounding."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from diffcheck.strategies.formats import FORMATS

from .names import ADDS, EXPONENTIALS, HAS_KINK, JUMPS, NORMALISES, SCALES, SUMS, SUMS_UPSTREAM
from .record import Record
from .sketch import MASKED_BELOW

_LOST_SHARE = 0.1  # of the elements; some underflow is normal in float16
_NOISE = 8  # roundoffs of the largest operand, for a result whose terms cancel
_GAIN = 8  # by which an ordinary op may multiply its operands' difference; sound half runs of distilgpt2 reach 6
_SPREAD = 3  # for the error of a sketch, and for errors of terms that are not quite independent
_UNLIKELY = 1e-3  # so few values, on average, are on two sides of a step
_COARSEST = 0.1  # the largest share that passes for rounding in a gradient or an update, where rounding explains it


class Verdict(Enum):
    AGREES = auto()
    NOISE = auto()  # terms have cancelled, and neither run has more left than their rounding
    MAY_BE_ROUNDING = auto()
    REORDERED = auto()
    DIFFERS = auto()
    SPOILT = auto()  # by NaN, Inf or underflow


class Judgement(NamedTuple):
    verdict: Verdict
    share: float  # the difference over the tensor's size
    reason: str = ""


class Drift(NamedTuple):
    """How far apart the runs are in an operand."""

    share: float
    rms: float
    elements: int
    role: str
    is_noise: bool


def _is_masked(record: Record) -> bool:
    return record.event in ("tensor", "range") and bool(record.inf or (record.min or 0) <= MASKED_BELOW)


def _underflowed(narrow: Record, wide: Record) -> int:
    extra = 0 if narrow.zeros is None or wide.zeros is None else narrow.zeros - wide.zeros
    is_explained = narrow.dtype == "float16" != wide.dtype and (wide.underflow is None or 2 * wide.underflow >= extra)
    return extra if is_explained and extra > _LOST_SHARE * narrow.elements else 0


def _spoilt(a: Record, b: Record, are_masked: bool) -> str | None:
    if bool(a.nan) != bool(b.nan):
        return f"only {'A' if a.nan else 'B'} has NaN"
    if bool(a.inf) != bool(b.inf) and not are_masked:
        return f"only {'A' if a.inf else 'B'} has Inf"
    for run, lost in (("A", _underflowed(a, b)), ("B", _underflowed(b, a))):
        if lost:
            return f"{lost} of {a.elements} values underflow to zero in {run}"
    return None


class _Distance(NamedTuple):
    summaries: float  # the largest difference of min, max and mean, over `largest`
    largest: float
    elementwise: float  # the root mean square of the difference, over `rms`
    rms: float
    of_rms: float  # the difference of the two runs' own, over `rms`
    of_largest: float  # likewise


def _distance(a: Record, b: Record, scale_a: float, scale_b: float, are_masked: bool) -> _Distance:
    error = largest_a = largest_b = 0.0
    for x, y in [(a.max, b.max), (a.min, b.min), (a.mean, b.mean)][: 1 if are_masked else 3]:
        if x is not None and y is not None:
            x, y = x / scale_a, y / scale_b
            error, largest_a, largest_b = max(error, abs(x - y)), max(largest_a, abs(x)), max(largest_b, abs(y))
    largest = max(largest_a, largest_b)
    summaries, of_largest = (error / largest, abs(largest_a - largest_b) / largest) if largest else (0.0, 0.0)
    rms_a, rms_b = abs((a.rms or 0) / scale_a), abs((b.rms or 0) / scale_b)
    if not (a.sketch and b.sketch and (rms := max(rms_a, rms_b))):
        return _Distance(summaries, largest, 0.0, 0.0, 0.0, of_largest)
    apart = math.hypot(*(x / scale_a - y / scale_b for x, y in zip(a.sketch, b.sketch, strict=False)))
    return _Distance(summaries, largest, apart / rms, rms, abs(rms_a - rms_b) / rms, of_largest)


class Likeness:
    """It is shown the records in order, since a result carries the errors of what came before it."""

    def __init__(self, loss_scale: float | None, tolerance: float | None) -> None:
        self._loss_scale, self._tolerance = loss_scale, tolerance
        self.roundoff = FORMATS["float64"].roundoff
        self._recent: deque[float] = deque([0.0], maxlen=4)  # magnitudes, among which are the next op's operands'
        self._drift = 0.0  # the largest share so far that has passed for rounding

    @property
    def _allowed(self) -> float:
        return self._tolerance or math.sqrt(self.roundoff)

    @property
    def resolution(self) -> float:
        return self._tolerance or max(self._allowed, self._drift)

    def note(self, record: Record) -> None:
        for dtype in (record.dtype, record.operand_dtype):
            if dtype in FORMATS:
                self.roundoff = max(self.roundoff, FORMATS[dtype].roundoff)

    def judge(self, a: Record, b: Record, *operands: Sequence[Drift]) -> Judgement:
        """`operands` are those of A's op and of B's, if the logs name them."""
        # Paddle's lines don't tell a mask from an overflow.
        are_masked = _is_masked(a) and _is_masked(b) and a.step is not None
        if reason := _spoilt(a, b, are_masked):
            return Judgement(Verdict.SPOILT, 1.0, reason)
        distances = (_distance(a, b, *scales, are_masked) for scales in self._scales(a, b))
        summaries, largest, elementwise, rms, of_rms, of_largest = min(
            distances, key=lambda each: (max(each.summaries, each.elementwise), each.largest)
        )
        if self._tolerance is not None:
            elementwise *= min(rms / largest, 1) if largest else 1
        elif summaries * largest <= _NOISE * self.roundoff * max(self._recent):
            summaries = 0.0
        self._recent.append(largest)

        share, verdict = max(summaries, elementwise), Verdict.AGREES
        if share > self._allowed:
            verdict = Verdict.REORDERED if max(summaries, of_rms) <= self._allowed else Verdict.DIFFERS
            if operands and self._tolerance is None:
                # Each run is taken in its own loss scale. Terms may cancel exactly in one, so the other must do.
                larger = int((b.rms or 0) / (b.scale or 1) > (a.rms or 0) / (a.scale or 1))
                verdict = self._excuse((a, b)[larger], share, operands[larger], of_largest) or verdict
        if verdict is Verdict.AGREES:
            self._drift = max(self._drift, share)
            return Judgement(verdict, elementwise)
        if summaries > self._allowed:
            return Judgement(verdict, share, f"the values differ by {summaries:.2g} of the largest")
        return Judgement(verdict, share, f"the values differ by about {share:.2g} of their size, element by element")

    def _excuse(self, record: Record, share: float, operands: Sequence[Drift], of_largest: float) -> Verdict | None:
        """Whether rounding accounts for a difference, or may do so."""
        follows_loss, error = record.role in ("backward", "optimizer"), share * (record.rms or math.inf)
        if record.op in SUMS_UPSTREAM and len(record.shape or ()) == 1:
            record, operands = replace(record, op="sum"), [each for each in operands if each.role == "backward"]
        if follows_loss and record.op not in ADDS and any(each.is_noise for each in operands):
            return Verdict.NOISE  # such as Adam's moments for a bias whose true gradient is 0
        errors = [(each.share + self.roundoff) * each.rms for each in operands]
        if record.op in SUMS and record.op != "mean":
            terms = max((each.elements for each in operands), default=0) / (record.elements or 1)
            errors = [each * math.sqrt(max(terms, 1)) for each in errors]
        cancels = record.op in ADDS and error <= _SPREAD * sum(errors)
        if cancels and self._only_cancels(record, operands):
            return Verdict.NOISE

        inherited = max((each.share for each in operands), default=0.0)
        gain = _GAIN * (1 + max((x.rms for x in operands), default=0.0)) if record.op in EXPONENTIALS else _GAIN
        if share <= max(gain * (inherited + self.roundoff), self._jump(record)):
            return Verdict.AGREES if follows_loss and share <= _COARSEST else Verdict.MAY_BE_ROUNDING
        may_cancel = cancels or (record.op not in SCALES and error <= _SPREAD * min(errors, default=0.0))
        is_step_of_noise = record.op in NORMALISES and inherited > 0 and of_largest <= self._allowed
        return Verdict.MAY_BE_ROUNDING if may_cancel or is_step_of_noise else None

    def _only_cancels(self, record: Record, operands: Sequence[Drift]) -> bool:
        if record.role == "optimizer" and not any(each.is_noise for each in operands):
            return False  # its terms have factors, such as the learning rate, that no record shows
        # Noise in the forward pass may swamp all that follows.
        return all(x.share <= self.resolution or (x.is_noise and record.role != "forward") for x in operands)

    def _jump(self, record: Record) -> float:
        """The share that comes of values that rounding has put on the other side of a step, as of relu's slope."""
        can_jump = (
            record.op in JUMPS or record.gradient_of in HAS_KINK or record.role == "optimizer"
        )  # Adam starts as a sign
        if not can_jump or record.elements * self._drift < _UNLIKELY:
            return 0.0
        return 2 * math.sqrt(self._drift + 1 / record.elements)

    def _scales(self, a: Record, b: Record) -> set[tuple[float, float]]:
        """What the two may have been multiplied by. Part of a backward pass, such as 1/x, carries no loss scale."""
        scales = {(1.0, 1.0), (a.scale or 1.0, b.scale or 1.0)}
        if self._loss_scale and (a.role == "backward" or a.op == "loss"):
            scales |= {(1.0, self._loss_scale), (self._loss_scale, 1.0)}
        return scales

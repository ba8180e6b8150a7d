"""Draws the cases of each series until a suspicion is either gone or beyond chance."""

from collections.abc import Iterator
from typing import NamedTuple

from diffcheck.core.protocols import Oracle, Series
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Assessment
from diffcheck.errors import UsageError
from diffcheck.oracle.accuracy import Pooled, Shortfall
from diffcheck.oracle.measurement import Measurement
from diffcheck.strategies.realistic import ROUNDED_ONCE, STEPWISE

from .resolution import Accuracy, accuracy_of
from .symptom import most_telling, symptoms
from .verdict import alone, assessed, by_excuse

_STAGES = (1, 3, 8, 16)  # cases of one series; a shortfall must last through all of them
_FOR_RESOLUTION = (4, 8, 16, 32)
_FEW = 8  # elements: a result with fewer can look right by luck, so it gets a second stage anyway


class Found(NamedTuple):
    assessment: Assessment  # of one case, with an error or an excuse
    symptoms: tuple[str, ...] = ()


class _Unmeasurable(Exception):
    def __init__(self, assessment: Assessment) -> None:
        self.assessment = assessment


class Survey:
    """The accuracy test of one subject in one dtype."""

    def __init__(self, oracle: Oracle, *, warns: bool) -> None:
        """Unless it `warns`, it doesn't ask whether results are rounded once, or only if that is required."""
        self._oracle, self._asks_once = oracle, warns or ROUNDED_ONCE in oracle.require
        self._rows: dict[Slot, Accuracy] = {}
        self._settled: set[Slot] = set()
        self._excuses: set[str | None] = set()  # met so far
        self.left_out: list[str] = []  # the series that could not be measured

    @property
    def rows(self) -> list[Accuracy]:
        return list(self._rows.values())

    @property
    def blind_spot(self) -> str:
        """Why there is no verdict, if there is none. A result that is wrong, but has an excuse, is coarse too."""
        if self.rows and all(row.is_too_coarse for row in self.rows) and self._excuses <= {ROUNDED_ONCE}:
            return "rounding is so coarse that an error of 10% would pass in every result"
        if ROUNDED_ONCE in self._oracle.require and self.left_out and not self.rows:
            return f"{ROUNDED_ONCE} is required, but can't be measured with {self.left_out[0]}"
        return ""

    @property
    def resolved(self) -> list[Slot]:
        return [slot for slot, row in self._rows.items() if row.resolution is not None and not row.is_too_coarse]

    def findings(self, series: Series) -> Iterator[Found]:
        measured: list[Measurement] = []
        if series.is_spare and self.rows and not any(row.is_too_coarse for row in self.rows):
            return
        if series.case is None:
            self.left_out.append("sizes this large")
            return
        try:
            self._extend(series, measured, 1)
            if series.shows_resolution:  # first, so that the verdict rests on the same cases as the resolution
                self._resolve(series, measured)
            for baseline in series.baselines:
                if baseline == STEPWISE or self._asks_once:
                    yield from self._held_to(baseline, series, measured)
        except UsageError:  # the reference doesn't take these sizes, although it took the search's
            self.left_out.append(series.name)
        except _Unmeasurable as stopped:
            if stopped.assessment.errors:
                yield Found(stopped.assessment)
            else:
                self.left_out.append(series.name)

    def _extend(self, series: Series, measured: list[Measurement], count: int) -> None:
        while series.case is not None and len(measured) < count:
            case = series.case(len(measured))
            measurement = self._oracle.measure(case)
            if measurement is None or measurement.is_irregular:
                assessment = self._oracle.assess(case)
                if measurement is None or assessment.errors:
                    raise _Unmeasurable(assessment)
            measured.append(measurement)

    def _suspects(self, baseline: str, measured: list[Measurement], slots: list[Slot]) -> dict[Slot, list[Shortfall]]:
        pooled = (Pooled(measured, slot) for slot in slots)
        found = {each.slot: each.beside(baseline).shortfalls() for each in pooled if not each.is_rounded_correctly}
        return {slot: each for slot, each in found.items() if each and not self._is_old_news(each, measured)}

    def _is_old_news(self, shortfalls: list[Shortfall], measured: list[Measurement]) -> bool:
        """More cases would only confirm an excuse that has been reported."""
        if not self._excuses or len(measured) < _STAGES[1]:
            return False
        return by_excuse(shortfalls, measured, self._oracle.require).keys() <= self._excuses

    def _lasting(self, baseline: str, series: Series, measured: list[Measurement]) -> dict[Slot, list[Shortfall]]:
        slots = list(measured[0].readings)
        is_scarce = any(each.got.size < _FEW for each in measured[0].readings.values())
        for stage in _STAGES[1:] if is_scarce else _STAGES:
            self._extend(series, measured, stage)
            for each in measured if stage > _STAGES[1] else ():
                each.leave_out_kinks()
            if not (slots := list(suspects := self._suspects(baseline, measured, slots))):
                break
        return suspects

    def _held_to(self, baseline: str, series: Series, measured: list[Measurement]) -> Iterator[Found]:
        for shortfalls in self._lasting(baseline, series, measured).values():
            proven = [each for each in shortfalls if each.is_proven]
            for excuse, group in by_excuse(proven, measured, self._oracle.require).items() if proven else ():
                witnessed = (self._witnessed(each, measured, excuse, series) for each in most_telling(group, measured))
                if (found := next(filter(None, witnessed), None)) is not None:
                    self._excuses.add(excuse)
                    self._asks_once &= excuse is None  # any one warning says that it isn't rounded once
                    yield found

    def _witnessed(
        self, shortfall: Shortfall, measured: list[Measurement], excuse: str | None, series: Series
    ) -> Found | None:
        """By the case that shows it best. What few cases show is bad luck, such as a kink that was crossed."""
        singles = ((each, alone(each, shortfall.focus)) for each in measured)
        failing = [(each, own) for each, own in singles if own is not None and own.excess > 1]
        is_scarce = shortfall.count < _FEW * len(measured)
        if len(failing) < len(measured) / (4 if is_scarce else 2):
            return None
        witness, own = max(failing, key=lambda pair: pair[1].excess)
        if excuse is None and (plain := self._oracle.assess(witness.case)).errors:  # it shrinks much further
            return Found(plain)
        return Found(
            assessed(witness, own, excuse),
            tuple(symptoms(shortfall, measured, series, self._oracle if excuse is None else None)),
        )

    def _resolve(self, series: Series, measured: list[Measurement]) -> None:
        hopeless = set[Slot]()  # in this series
        for count in _FOR_RESOLUTION:
            if not (slots := [slot for slot in measured[0].readings if slot not in self._settled | hopeless]):
                return
            self._extend(series, measured, count)
            for slot in slots:
                row, is_settled = accuracy_of(measured, slot)
                hopeless |= {slot} if row.resolution == 1 else set()
                rivals = (self._rows.get(slot, row), row)
                self._rows[slot] = min(rivals, key=lambda each: each.resolution or 2)
                self._settled |= {slot} if is_settled and not row.is_too_coarse else set()

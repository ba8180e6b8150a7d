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
_COSTLY_STAGES = (3, 4, 8, 16)  # the resolution has taken four already
_FOR_RESOLUTION = (4, 8, 16, 32)
_PLENTY, _PLAINLY = 1000, 1.2  # elements, and times the bound: then a few costly cases are proof enough
_FEW = 8  # elements: a result with fewer can look right by luck, so it gets a second stage anyway
_TOO_LARGE, _BUT_ORDINARY = "sizes this large", ", but for a sample of each result on ordinary values"
_CANT_TELL = "its rounding can't be simulated at these sizes. Allow smaller ones"

_Suspects = dict[Slot, list[Shortfall]]


class Found(NamedTuple):
    assessment: Assessment  # of one case, with an error or an excuse
    symptoms: tuple[str, ...] = ()


class _Unmeasurable(Exception):
    def __init__(self, assessment: Assessment) -> None:
        self.assessment = assessment


def _is_plain(shortfall: Shortfall) -> bool:
    return shortfall.is_proven and shortfall.count >= _PLENTY and shortfall.excess >= _PLAINLY


class Survey:
    """The accuracy test of one subject in one dtype."""

    def __init__(self, oracle: Oracle, *, warns: bool) -> None:
        """Unless it `warns`, it doesn't ask whether results are rounded once, or only if that is required."""
        self._oracle, self._asks_once = oracle, warns or ROUNDED_ONCE in oracle.require
        self._rows: dict[Slot, Accuracy] = {}
        self._settled: set[Slot] = set()
        self._excuses: set[str | None] = set()  # met so far
        self._left_out: list[str] = []
        self._is_sketchy = False  # it rests on costly cases
        self._open_suspicion = ""  # that a costly series raised, if it could not be followed up

    @property
    def left_out(self) -> list[str]:
        """The series that could not be measured."""
        return [_TOO_LARGE + _BUT_ORDINARY if x == _TOO_LARGE and self._is_sketchy else x for x in self._left_out]

    @property
    def rows(self) -> list[Accuracy]:
        return list(self._rows.values())

    @property
    def blind_spot(self) -> str:
        """Why there is no verdict, if there is none. A result that is wrong, but has an excuse, is coarse too."""
        if self._open_suspicion:
            return self._open_suspicion
        rows = [] if self._is_sketchy else self.rows
        if rows and all(row.is_too_coarse for row in rows) and self._excuses <= {ROUNDED_ONCE}:
            return "rounding is so coarse that an error of 10% would pass in every result"
        if ROUNDED_ONCE in self._oracle.require and self._left_out and not rows:
            return f"{ROUNDED_ONCE} is required, but can't be measured with {self._left_out[0]}"
        return ""

    @property
    def resolved(self) -> list[Slot]:
        return [slot for slot, row in self._rows.items() if row.resolution is not None and not row.is_too_coarse]

    def findings(self, series: Series) -> Iterator[Found]:
        measured: list[Measurement] = []
        if series.is_spare and self.rows and not any(row.is_too_coarse for row in self.rows):
            return
        if series.case is None:
            self._left_out.append(_TOO_LARGE)
            return
        try:
            if series.is_costly:
                self._left_out.append(_TOO_LARGE)
            self._extend(series, measured, 1)
            self._is_sketchy |= series.is_costly and not self.rows
            if series.shows_resolution:  # first, so that the verdict rests on the same cases as the resolution
                self._resolve(series, measured)
            for baseline in series.baselines:
                if baseline == STEPWISE or self._asks_once:
                    yield from self._held_to(baseline, series, measured)
            if series.is_costly:
                self._open_suspicion = ""
                # A closer look may have changed their baseline.
                self._rows |= {slot: accuracy_of(measured, slot)[0] for slot in measured[0].readings}
        except UsageError:  # the reference doesn't take these sizes, although it took the search's
            self._left_out.append(series.name)
        except _Unmeasurable as stopped:
            if stopped.assessment.errors:
                yield Found(stopped.assessment)
            else:
                self._left_out.append(series.name)

    def _extend(self, series: Series, measured: list[Measurement], count: int) -> None:
        while series.case is not None and len(measured) < count:
            case = series.case(len(measured))
            measurement = self._oracle.measure(case)
            if measurement is None or measurement.is_irregular:
                assessment = self._oracle.assess(case)
                if measurement is None or assessment.errors:
                    raise _Unmeasurable(assessment)
            measured.append(measurement)

    def _suspects(self, baseline: str, measured: list[Measurement], slots: list[Slot]) -> _Suspects:
        pooled = (Pooled(measured, slot) for slot in slots)
        found = {each.slot: each.beside(baseline).shortfalls() for each in pooled if not each.is_rounded_correctly}
        return {slot: each for slot, each in found.items() if each and not self._is_old_news(each, measured)}

    def _is_old_news(self, shortfalls: list[Shortfall], measured: list[Measurement]) -> bool:
        """More cases would only confirm an excuse that has been reported."""
        if not self._excuses or len(measured) < _STAGES[1]:
            return False
        return by_excuse(shortfalls, measured, self._oracle.require).keys() <= self._excuses

    def _lasting(self, baseline: str, series: Series, measured: list[Measurement]) -> _Suspects:
        slots = list(measured[0].readings)
        is_scarce = any(each.got.size < _FEW for each in measured[0].readings.values())
        for stage in _COSTLY_STAGES if series.is_costly else _STAGES[1:] if is_scarce else _STAGES:
            self._extend(series, measured, stage)
            for each in measured if stage > _STAGES[1] else ():
                each.look_closer()
            if not (slots := list(suspects := self._suspects(baseline, measured, slots))):
                break
            if series.is_costly:
                self._open_suspicion = f"the {slots[0]} looks inaccurate, but {_CANT_TELL}"
                if stage > _STAGES[1] and (plain := self._plain_errors(suspects, measured)):
                    return plain
        return suspects

    def _plain_errors(self, suspects: _Suspects, measured: list[Measurement]) -> _Suspects:
        plain = {slot: list(filter(_is_plain, each)) for slot, each in suspects.items()}
        return {slot: x for slot, x in plain.items() if x and None in by_excuse(x, measured, self._oracle.require)}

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
        for count in _FOR_RESOLUTION[: 1 if series.is_costly else None]:
            if not (slots := [slot for slot in measured[0].readings if slot not in self._settled | hopeless]):
                return
            self._extend(series, measured, count)
            for slot in slots:
                row, is_settled = accuracy_of(measured, slot)
                hopeless |= {slot} if row.resolution == 1 else set()
                rivals = (self._rows.get(slot, row), row)
                self._rows[slot] = min(rivals, key=lambda each: each.resolution or 2)
                self._settled |= {slot} if is_settled and not row.is_too_coarse else set()

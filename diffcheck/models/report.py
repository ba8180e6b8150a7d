"""What `check_model` and `audit` return."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from diffcheck.checking.example.pairing import listed
from diffcheck.checking.report import Report
from diffcheck.core.verdict import Status
from diffcheck.search.accuracy.resolution import COARSEST, Accuracy

from .places import Result

_WHOLE_MODEL = "(the model)"
_MARKS = {Status.FAILED: "FAILED", Status.KNOWN: "warning"}


def title_of(layer: str) -> str:
    return layer or _WHOLE_MODEL


@dataclass(frozen=True)
class Layer:
    """The own code of one module, in one dtype. A pass in which it computes nothing that was judged has None."""

    layer: str
    dtype: str
    status: str  # "passed", "failed", "known" if it has a warning, or "undecided" if nothing was judged
    excess: float | None  # the largest in the forward pass
    backward_excess: float | None
    resolution: float | None  # the coarsest of its results that rounding doesn't swamp; 0.01 is 1%


def _largest(numbers: Iterable[float]) -> float | None:
    return max((each for each in numbers if math.isfinite(each)), default=None)


def _status(results: Sequence[Result]) -> Status:
    if any(each.mismatch for each in results):
        return Status.FAILED if any(each.is_error for each in results) else Status.KNOWN
    return Status.PASSED if any(each.judgement.resolution <= COARSEST for each in results) else Status.UNDECIDED


@dataclass(repr=False)
class ModelReport(Report):
    """Its counts are those of results."""

    layers: list[Layer] = field(default_factory=list)  # for each dtype, in the order in which they are called
    stacks: set[str] = field(default_factory=set)  # not public: the modules that hold repeated layers

    def pattern_of(self, name: str) -> str:
        """Not public. The same for the layers that a model repeats."""
        parts = name.split(".")
        return ".".join("*" if x.isdigit() and ".".join(parts[:at]) in self.stacks else x for at, x in enumerate(parts))

    def add_run(self, dtype: str, layers: Sequence[str], results: Sequence[Result], *, is_compiled: bool) -> None:
        dtype = f"compiled {dtype}" if is_compiled else dtype
        by_layer: dict[str, list[Result]] = {name: [] for name in layers}
        for each in results:
            by_layer.setdefault(each.by.layer, []).append(each)
            self.counts[_status([each])] += 1
        for name, own in by_layer.items():
            forward, backward = (
                _largest(each.judgement.excess for each in own if each.place.is_gradient == way)
                for way in (False, True)
            )
            fine = _largest(x for each in own if 0 < (x := each.judgement.resolution) <= COARSEST)
            self.layers.append(Layer(name, dtype, str(_status(own)), forward, backward, fine))
        for name, way in (("outputs", False), ("gradients", True)):
            of_pass = (each.judgement for each in results if each.place.is_gradient == way and each.sample)
            if told := [each for each in of_pass if each.resolution <= COARSEST]:
                excess, resolution = _largest(x.excess for x in told), _largest(x.resolution for x in told)
                self.accuracy.append(Accuracy(dtype, name, excess or 0.0, math.nan, resolution or None))
        if coarse := [each for each in results if _status([each]) is Status.UNDECIDED]:
            names = (f"the {x.place.seen_from(x.by.layer)} in {title_of(self.pattern_of(x.by.layer))}" for x in coarse)
            self.not_tested.append(f"{listed(dict.fromkeys(names))}: rounding in {dtype} would hide an error of 10%")

    def _table(self) -> Iterator[str]:
        """A line for all the layers that differ only in their numbers."""
        dtypes, alike = list(dict.fromkeys(each.dtype for each in self.layers)), dict[str, list[Layer]]()
        for each in (each for each in self.layers if each.status != Status.UNDECIDED):
            alike.setdefault(title_of(self.pattern_of(each.layer)), []).append(each)
        width = max(map(len, [*alike, "largest excess"]))
        yield f"  {'':{width}}" + "".join(f"{dtype:>22}" for dtype in dtypes)
        yield f"  {'largest excess':{width}}" + f"{'forward':>12}{'backward':>10}" * len(dtypes)
        for name, rows in alike.items():
            cells = ""
            for own in ([each for each in rows if each.dtype == dtype] for dtype in dtypes):
                columns = ([each.excess for each in own], [each.backward_excess for each in own])
                largest = (_largest(x for x in column if x is not None) for column in columns)
                cells += "{:>12}{:>10}".format(*("-" if x is None else times(x) for x in largest))
            counts = ((word, len({x.layer for x in rows if x.status == status})) for status, word in _MARKS.items())
            marks = (f"  {word} in {count} layer{'s' if count > 1 else ''}" for word, count in counts if count)
            yield f"  {name:{width}}{cells}{''.join(marks)}"

    @property
    def warning_lines(self) -> list[str]:
        return [f"  warning: {each.headline}: {each.excuse_text}" for each in self.warnings]

    def view(self) -> dict[str, Any]:
        """Not public. For the report page."""
        rows = [vars(each) | {"layer": title_of(each.layer)} for each in self.layers]
        return {"report": self, "verdict": repr(self), "rows": rows}

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *(self._table() if self.layers else ())])


@dataclass(repr=False)
class AuditReport(Report):
    """Its counts are those of the calls that were judged."""

    ops: Counter[str] = field(default_factory=Counter)  # not public: those calls, by name


def times(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio < 10 else f"{float(f'{ratio:.2g}'):,.0f}" if ratio < 1e9 else f"{ratio:.0e}"

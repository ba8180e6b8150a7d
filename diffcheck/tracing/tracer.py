"""What all frameworks share: filters, records, counts, and the decision to raise."""

import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from diffcheck.native.namespace import Tensor
from diffcheck.strategies.formats import FORMATS, format_name

from .blame import Origin, Trail, blame
from .call import Call, Site, Sources, Taint, warn
from .error import NonFiniteError, explain
from .log import LogWriter, fields_of
from .measure import Kind, first_index, is_inexact, kinds_in, summarise
from .record import Record, Summary
from .repro import save_repro, with_copies
from .scaling import Scaler
from .settings import Settings
from .sketch import sketch_of

KEPT_RECORDS = 1000
NOTHING_CHECKED = "diffcheck checked nothing"

logger = logging.getLogger("diffcheck.trace")


class _Active(threading.local):
    tracer: "Tracer | None" = None
    is_replaying = False  # a jax callback is then an ordinary call


active = _Active()
if hasattr(os, "register_at_fork"):  # a data loader's workers must not write to the parent's log
    os.register_at_fork(after_in_child=lambda: setattr(active, "tracer", None))


@contextmanager
def activated(tracer: "Tracer | None") -> Iterator[None]:
    """Makes `tracer` the one that sees this thread's ops. With None, nothing sees them."""
    outer, active.tracer = active.tracer, tracer
    try:
        yield
    finally:
        active.tracer = outer


_running: list["Tracer"] = []  # in any thread


@contextmanager
def running(tracer: "Tracer") -> Iterator[None]:
    """Meanwhile a check counts for `tracer`, also if an inner block, another thread or compiled code makes it."""
    _running.append(tracer)
    try:
        yield
    finally:
        _running.remove(tracer)


def note_check() -> None:
    for tracer in tuple(_running):
        tracer.has_checked = True


class Seen(NamedTuple):
    """What a framework is to remember of an array, and to pass on when it is an operand."""

    taint: Taint
    sources: Sources


def _narrowest_operand(call: Call, dtype: str) -> str | None:
    """An input that was rounded before the block shows nowhere else."""
    names = (format_name(each.array.dtype) for each in call.operands if each.array is not None and not each.is_constant)
    known = [name for name in (dtype, *names) if name in FORMATS]
    narrowest = max(known, key=lambda name: FORMATS[name].roundoff, default=dtype)
    return None if narrowest == dtype else narrowest


class Tracer:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.records: deque[Record] = deque(maxlen=KEPT_RECORDS)
        self.counts: Counter[tuple[str, str, str]] = Counter()
        self.findings = 0
        self.step = 0
        self._emitted = 0
        self.counts_steps = True  # until the user does
        self.saw_backward = False
        self.has_checked = False  # whether anything was looked at that could have raised
        self.has_filtered = False  # whether a filter has left anything out
        self.unjudged: list[str] = []  # why finding nothing is no verdict, though something was checked
        self._warned: set[str] = set()
        self._unseen: set[str] = set()
        self.scale: float | None = None
        self.scaler = Scaler()
        self.watches = settings.steps[0] == 0  # whether this step is in the window
        # Results that are not finite, and that no op has read. In code without a loss, they are the outputs.
        self.unread: dict[int, Taint] = {}
        self.memories: list[Callable[[Tensor], Taint | None]] = []  # what each framework knows of an array
        self._log = LogWriter(settings.log, settings.level) if settings.log else None
        self._unmatched = set(settings.only_ops)
        self._told: dict[tuple[str, str, str | None, int | None], Path | None] = {}  # with each origin's repro

    def next_step(self) -> None:
        self.step += 1
        if self.saw_backward:
            self.unread.clear()
        self.watches = self.settings.steps[0] <= self.step < self.settings.steps[1]
        if self.step == self.settings.steps[1]:  # whatever becomes of the run, its log has all that was asked for
            self.close(is_finished=True)

    def wants(self, call: Call, name: str | None) -> bool:
        """Whether the steps and the filters let this result be checked. If so, it counts as checked."""
        ops, names = (call.op, call.site.gradient_of), [name, call.site.module, *(each.name for each in call.operands)]
        matched = [each for each in self.settings.only_ops if each.matches(ops, names)]
        self._unmatched.difference_update(matched)
        if not self.watches:
            return False
        is_skipped = any(each.matches(ops, names) for each in self.settings.skip_ops)
        if is_skipped or call.site.role not in self.settings.roles or (self.settings.only_ops and not matched):
            self.has_filtered = True
            return False
        self.note_check()
        return True

    def note_check(self) -> None:
        self.has_checked = True
        note_check()

    @property
    def sees_finite_results(self) -> bool:
        """Whether `observe` has a use for a result that is known to be finite."""
        return self.settings.level >= 2 or bool(self._unmatched)

    def observe(self, call: Call, result: Tensor, name: str | None = None) -> Seen:
        """Takes note of one result of an op, and says how what it holds came to be there."""
        kinds, is_wanted, level = kinds_in(result), self.wants(call, name), self.settings.level
        taint = blame(call, result, kinds, lambda: self._origin(call, result, name, is_wanted)) if kinds else {}
        live = [trail for trail in taint.values() if not trail.is_idle]
        born = [each for trail in live for each in (trail.origin, *trail.rivals) if not each.is_logged]
        own = [each.record for each in born if each.record.op == call.op]
        for origin in born:
            self._log_origin(origin)
        if live and self.settings.immediate:
            self.report(live)
        if is_wanted and not own and is_inexact(result) and (level >= 2 or (level and live)):
            record = self._record("echo" if live else "tensor", call, result, name)
            if not live and (record.overflow or record.underflow):
                record.event = "range"
            if record.event != "tensor" or level == 3:
                self._emit(record)
                own = [record]
        return Seen(taint, tuple(each.number for each in own if each.number is not None) or call.sources)

    def taint_of(self, array: Tensor, known: Taint, call: Call, name: str | None) -> Taint:
        """What `array` holds now. Whatever `known` doesn't account for is put down to `call`."""
        kinds = kinds_in(array)
        if all(kind in known for kind in kinds):
            return {kind: known[kind] for kind in kinds}
        outside = Trail(Origin(self._record("origin", call, array, name), not self.wants(call, name)), True)
        return {kind: known.get(kind, outside) for kind in kinds}

    def arrive(self, what: str, call: Call, array: Tensor, name: str | None, taint: Taint) -> None:
        """An array is a loss, a gradient, a parameter or an output: a place where NaN and Inf do harm."""
        if taint:
            self.report(list(taint.values()), (what, call, array, name))
        elif self.settings.level == 3 and self.wants(call, name):
            self._emit(self._record("tensor", call, array, name))

    def report(self, trails: list[Trail], at: tuple[str, Call, Tensor, str | None] | None = None) -> None:
        """Raises at level 0. Other levels say so, once for each line that is to blame."""
        if not (heard := [trail for trail in trails if not trail.origin.is_muted]):
            return
        trail = min(heard, key=lambda each: (each.is_idle, each.origin.birth, -len(each.turns)))
        origin, lines, reached = trail.origin, explain(trail), None
        self._log_origin(origin)
        if at:
            what, call, array, name = at
            self._emit(reached := self._record("reached", call, array, name))
            index = f", first at {list(first_index(array))}" if array.ndim else ""
            lines.append(f"  it reached {what} at step {self.step}: {reached.contents()}{index}")
        self.findings += 1
        self.unread.clear()
        key = (origin.record.op, origin.record.role, origin.record.file, origin.record.line)
        if is_new := key not in self._told:
            folder = self.settings.repro
            self._told[key] = save_repro(folder, origin.call) if folder and origin.call else None
        lines += [f"  repro: {repro}"] if (repro := self._told[key]) else []
        if not self.settings.level:
            raise NonFiniteError("\n".join(lines), origin.record, reached, repro)
        if is_new:
            logger.warning("\n".join(lines))

    def note_unseen(self, what: str, site: Site) -> None:
        """Logs that code has run otherwise than written, or unwatched. `compare` then gives no verdict."""
        if self.settings.level == 3 and what not in self._unseen:
            self._unseen.add(what)
            nothing = Summary("", None, 0, 0, 0, None, None, None, None)
            self._emit(Record(**fields_of(nothing), **site._asdict(), event="unseen", op=what, step=self.step))

    def note_unjudged(self, message: str) -> None:
        if message not in self.unjudged:
            self.unjudged.append(message)
            warn(message)

    def warn_of_skipped_steps(self) -> None:
        if not self.findings and (doubt := self.scaler.doubt()):
            self.note_unjudged(doubt)

    def note_unread(self, taint: Taint) -> None:
        if any(not trail.is_idle for trail in taint.values()):
            self.unread[id(taint)] = taint
            if len(self.unread) > KEPT_RECORDS:
                del self.unread[next(iter(self.unread))]

    def note_read(self, taint: Taint | None) -> None:
        self.unread.pop(id(taint), None)

    def unread_trails(self) -> list[Trail]:
        return [trail for taint in self.unread.values() for trail in taint.values() if not trail.is_idle]

    def resume(self) -> None:
        if self._log and self.step < self.settings.steps[1]:
            self._log.resume()

    def close(self, *, is_finished: bool = False) -> None:
        if self._log:
            self._log.close(is_finished=is_finished)

    def warn_of_idle_filters(self) -> None:
        if self._unmatched:
            unmatched = ", ".join(sorted(map(str, self._unmatched)))
            self.warn_once(f"only_ops: no op matched {unmatched}. The op counts list the names.")

    @property
    def window_is_ahead(self) -> bool:
        return self.step < self.settings.steps[0] or (self.step == self.settings.steps[0] > 0 and not self.counts)

    def why_nothing_was_checked(self) -> str:
        if self.window_is_ahead:
            return (
                f"the steps to trace start at {self.settings.steps[0]}, but no op ran that late. Choose earlier steps; "
                "without an optimizer, count them with block.step()."
            )
        if self.has_filtered:
            return "the filters left out every op. Widen them, and look at the DIFFCHECK_TRACE_ variables too."
        return (
            "no op on floating-point arrays ran where the tracer sees it. Run torch in this thread; for jax, wrap a "
            "function that returns arrays in diffcheck.traced; for NumPy, use block.watch."
        )

    def warn_if_nothing_was_checked(self) -> None:
        if not self.has_checked:
            self.warn_once(f"{NOTHING_CHECKED}: {self.why_nothing_was_checked()}")

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _record(self, event: str, call: Call, array: Tensor, name: str | None) -> Record:
        fields = fields_of(summarise(array, name, call.device)) | call.site._asdict()
        scale = self.scale if call.site.role == "backward" or call.op == "loss" else None
        record = Record(**fields, event=event, op=call.op, step=self.step, scale=scale)
        if self.settings.level == 3:
            record.reads, record.operand_dtype = call.sources, _narrowest_operand(call, record.dtype)
            record.rms, record.sketch = sketch_of(array, may_hold_mask=call.site.role in ("forward", "loss"))
        return record

    def _origin(self, call: Call, result: Tensor, name: str | None, is_wanted: bool) -> Origin:
        record = self._record("origin", call, result, name)
        if any(each.is_constant and Kind.MINUS_INF in kinds_in(each.array) for each in call.operands):
            return Origin(record, not is_wanted)  # a mask is written at every step, and its inputs explain nothing
        known = (each for each in call.operands if each.array is not None)
        inputs = [summarise(each.array, each.name, None if each.is_constant else call.device) for each in known]
        kept = with_copies(call) if self.settings.repro and is_wanted else None
        return Origin(replace(record, inputs=tuple(inputs)), not is_wanted, call=kept)

    def _log_origin(self, origin: Origin) -> None:
        if not origin.is_logged and not origin.is_muted:
            self._emit(origin.record)
        origin.is_logged = True

    def _emit(self, record: Record) -> None:
        record.number = self._emitted if self.settings.level == 3 else None
        self._emitted += 1
        self.records.append(record)
        if self._log:
            self._log.write(record)
        elif self.settings.level == 3 or (self.settings.level and record.event in ("origin", "range")):
            logger.warning("%s", record)

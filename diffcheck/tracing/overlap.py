"""Whether two logs have enough in common for their agreement to mean something."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .align import Pair
from .log import LogReader
from .names import FILLS, LAST_RESULT
from .outcome import JUDGE_THE_MODEL
from .record import Record

_LEAST_SHARE = 0.5  # of each log's records, that must have a partner
_LONGEST_ENDING = 0.1  # of the pairs: ops that only one run has, at the end of a whole log
_IF_UNSEEN = {
    "compile": (
        "torch.compile ran eagerly, so the compiled code was never run. "
        f"Judge it with {JUDGE_THE_MODEL}, or trace the program without it."
    ),
    "jax": "jax code ran that the tracer didn't see. Wrap it in diffcheck.traced.",
}


def can_pair(record: Record) -> bool:
    """Each precision has its own casts and constants, and each kind of optimizer its own temporaries."""
    is_temporary = record.role == "optimizer" and record.name is None and record.op != "parameter"
    return not (record.op == "cast" or record.op in FILLS or is_temporary or record.event == "unseen")


@dataclass
class _Side:
    log: LogReader
    paired: int = 0
    unpaired: int = 0
    ending: int = 0  # records since the last pair
    step: int | None = None  # of the latest record
    first_own_step: int | None = None  # the first step of which nothing was paired
    step_is_paired: bool = False
    unseen: Record | None = None

    def note(self, record: Record, has_partner: bool) -> None:
        if record.step != self.step:
            self.end_step()
            self.step, self.step_is_paired = record.step, False
        self.step_is_paired |= has_partner
        self.ending = 0 if has_partner else self.ending + 1
        if has_partner:
            self.paired += 1
        elif record.role != "optimizer" or record.op == "parameter":  # a fused step shares no other op with a plain one
            self.unpaired += 1

    def end_step(self) -> None:
        if not self.step_is_paired and self.first_own_step is None:
            self.first_own_step = self.step


class Overlap:
    def __init__(self, logs: Sequence[LogReader], *, follows_results: bool) -> None:
        """Unless the caller follows each result that has no partner, no log may end with one."""
        self._sides, self._follows_results = [_Side(log) for log in logs], follows_results

    def note(self, pair: Pair) -> None:
        for side, record in zip(self._sides, pair, strict=True):
            if record and record.event == "unseen":
                side.unseen = side.unseen or record
            elif record and can_pair(record) and (all(pair) or record.op != LAST_RESULT):
                side.note(record, has_partner=all(pair))

    def gaps(self) -> Iterator[str]:
        """What was left uncompared, with the remedy. The logs must have been read to their ends."""
        for side, other in (self._sides, self._sides[::-1]):
            side.end_step()
            path, other_path = side.log.path, other.log.path
            if side.log.loss:
                yield side.log.loss
            elif side.log.is_unfinished:
                yield f"{path} is of a run that failed, was stopped or is still going. Let it finish, or give --steps."
            if unseen := side.unseen:
                line = f", from {unseen.file} line {unseen.line}" if unseen.file else ""
                yield f"In {path}{line}: {_IF_UNSEEN.get(unseen.op, 'code ran that the tracer could not see.')}"
            if not side.paired or other.log.is_partial or side.unseen or other.unseen:
                continue  # that explains whatever this one has alone
            if side.ending > (_LONGEST_ENDING * side.paired if other.log.is_whole and self._follows_results else 0):
                yield (
                    f"{path} has {side.ending} more records after the last that it shares with {other_path}, which "
                    "may be cut short. Log the same steps of both runs, to their ends."
                )
            elif side.first_own_step is not None:
                yield f"Nothing of step {side.first_own_step} in {path} is in {other_path}. Log the same steps of both."
            elif side.paired < _LEAST_SHARE * (count := side.paired + side.unpaired):
                yield (
                    f"Only {side.paired} of {count} records of {path} have a partner in {other_path}. Log one program "
                    "twice, at level 3 and with the same filters."
                )

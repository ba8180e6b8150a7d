"""Finds where the logs of two runs first part."""

from collections.abc import Hashable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from diffcheck.errors import UsageError

from .align import Pair, align
from .flow import Flow
from .likeness import Likeness
from .log import LogReader
from .outcome import Comparison, Difference
from .overlap import Overlap, can_pair
from .record import Record


def _key(record: Record, are_ours: bool) -> Hashable:
    """What must be equal in two records of one tensor. Some records are never paired."""
    if not can_pair(record):
        return object()
    # A name in the forward or backward pass may be lost to a cast.
    name = record.name if record.role == "optimizer" or record.op == "gradient" else None
    where = (record.step, record.role, record.module, record.gradient_of, name) if are_ours else ()
    return record.op, record.elements, where


def _peek(log: LogReader) -> tuple[Record | None, Iterator[Record]]:
    records = iter(log)
    first = next(records, None)
    return first, chain([first] if first else [], records)


def compare_logs(
    a: Path, b: Path, loss_scale: float | None = None, tolerance: float | None = None, *, keeps_curve: bool = False
) -> Comparison:
    logs = LogReader(a), LogReader(b)
    (first_a, left), (first_b, right) = map(_peek, logs)
    firsts = [each for each in (first_a, first_b) if each]
    are_ours = all(each.step is not None for each in firsts)  # and not Paddle's
    are_numbered = all(each.number is not None for each in firsts)  # since version 2, at level 3
    result, likeness = Comparison(keeps_curve, sees_positions=are_numbered), Likeness(loss_scale, tolerance)
    overlap, flow = Overlap(logs, follows_results=are_numbered), Flow(likeness, result) if are_numbered else None
    born: Pair = (None, None)
    for pair in align(left, right, partial(_key, are_ours=are_ours)):
        overlap.note(pair)
        for record in filter(None, pair):
            likeness.note(record)
        if pair[0] is None or pair[1] is None:
            result.alone[pair[0] is None] += 1
            if flow:
                flow.alone(pair[0] is None, record)
            if not any(born) and not record.is_finite:
                born = pair
            continue
        if flow:
            flow.paired(pair[0], pair[1], born)
        elif difference := result.count(pair[0], pair[1], likeness.judge(pair[0], pair[1]), born):
            result.add([difference], 1)
        born = (None, None)
    if flow:
        flow.finish()
    # The run stopped there, or logged nothing else. If the other's log is cut short, that may have had it too.
    if any(born) and not result.first_non_finite and not logs[born[0] is not None].is_partial:
        result.add([Difference(result.pairs, "only one run has this tensor, and it is not finite", born)], 1)
    result.gaps, result.unvouched = list(overlap.gaps()), [log.path for log in logs if not log.is_whole]
    result.resolution = likeness.resolution
    if not result.pairs and not result.differing:
        remedies = result.gaps or ["Log the same steps of one program, at level 3."]
        raise UsageError(" ".join([f"{a} and {b} have no op in common.", *remedies]))
    return result

"""Runs the searches of one check: its stored cases first, then each dtype, and then on while there is time."""

import copy
import itertools
import math
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from diffcheck.core.protocols import Budget
from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.findings.finding import Finding
from diffcheck.findings.store import fixture_paths
from diffcheck.search.check import Check
from diffcheck.search.explore import Reported, Search, examples_by_dtype, explore
from diffcheck.search.replay import replay_case

from . import scope
from .prepare import Prepared
from .progress import progress
from .report import Report
from .searches import fitting
from .tally import tally

USUAL_EXAMPLES = 200
_LEAST_TO_SHRINK = 2.0  # seconds past the deadline; a finding is worth more than punctuality

_Turn = tuple[Prepared, str, Budget]  # a search in one dtype


def _replay_first(planned: Sequence[Prepared], folder: Path, report: Report, reported: Reported) -> None:
    """The folder's fixtures of this op, backend and path."""
    first, count = planned[0].search.oracle, 0
    for path in fixture_paths(folder) if folder.exists() else ():
        try:
            stored = fixture.load(path)
            if (stored.case.op, stored.backend, stored.path) != (
                first.name,
                first.subject.backend,
                first.subject.route.name,
            ):
                continue
            if (found := fitting(planned, stored, path)) is None:
                report.not_tested.append(f"{path}, which doesn't fit this function's limits")
                continue
            replayed, count = replay_case(*found), count + 1
        except UsageError as error:
            report.problems.append(str(error))
            continue
        report.counts[replayed.status] += 1
        if replayed.finding is not None and replayed.finding.excuse is None:
            report.findings.append(replayed.finding)
            reported.add(replayed.finding.mismatches)
        elif replayed.finding is not None:
            report.warn([replayed.finding])
    if count:
        report.notes.append(f"{count} stored case{' was' if count == 1 else 's were'} replayed first.")


def _turns(planned: Sequence[Prepared], budget: Budget, report: Report) -> list[_Turn]:
    turns = []
    for prepared in planned:
        examples = min(budget.examples, math.ceil(max(budget.examples, USUAL_EXAMPLES) * prepared.share))
        if examples < budget.examples and len(planned) == 1:
            report.notes.append(f"For the cost of this reference, the examples were cut to {examples}.")
        reach = budget.examples / USUAL_EXAMPLES * prepared.share**0.5
        for dtype, count in examples_by_dtype(examples, prepared.dtypes).items():
            own = reach if dtype == prepared.dtypes[0] else reach / 3
            turns.append((prepared, dtype, replace(budget, examples=prepared.examples or count, reach=own)))
    return turns


def _take_turns(turns: Sequence[_Turn], deadline: float, reported: Reported, run: Callable[..., Check]) -> list[Check]:
    """Each gets an equal part of the time that is left. Then they go on with fresh seeds, until it is up."""
    checks: list[Check] = []
    for place, (prepared, dtype, budget) in enumerate(turns):
        if reported.is_enough:
            break
        now = time.monotonic()
        checks.append(
            run(prepared.search, dtype, replace(budget, deadline=now + (deadline - now) / (len(turns) - place)))
        )
    seeds = random.Random(turns[0][2].seed if turns else 0)
    further = [
        (turn, x) for turn, x in zip(turns, checks, strict=False) if x.cut_short or (x.cases and not turn[0].examples)
    ]
    for (prepared, dtype, budget), checked in itertools.cycle(sorted(further, key=lambda pair: not pair[1].cut_short)):
        if deadline == math.inf or time.monotonic() > deadline or reported.findings:
            break
        again = replace(budget, seed=seeds.getrandbits(32), steers=True, measures=bool(checked.cut_short))
        checked.absorb(run(prepared.search, dtype, again))
    return checks


def folder_for(out: str | os.PathLike[str] | None) -> Path | None:
    """Where cases are kept: there, or else in the folder of the running pytest test."""
    return Path(out) if out is not None else scope.active[-1].folder if scope.active else None


@contextmanager
def _reporting_if_interrupted(report: Report) -> Iterator[list[Check]]:
    """The KeyboardInterrupt gets a `report` of the rounds so far. With a subclass, Python would exit with 1."""
    rounds: list[Check] = []
    try:
        yield rounds
    except KeyboardInterrupt as stop:
        for checked in rounds:
            report.checks.append(checked)
            report.findings += checked.findings
            report.counts.update({str(status): count for status, count in checked.counts.items()})
        report.problems.append("the check was interrupted")
        stop.report = report  # type: ignore[attr-defined]
        if report.findings:
            stop.add_note(str(report))
        raise


def run_check(planned: Sequence[Prepared], budget: Budget, out: str | os.PathLike[str] | None) -> Report:
    test, folder = scope.active[-1] if scope.active and out is None else None, folder_for(out)
    first, reported = planned[0].search.oracle, Reported()
    report = Report(f"{first.subject.callee.origin} as {first.name} on {first.subject.backend}")

    def keep(finding: Finding) -> None:
        if test is not None:
            test.findings.append(finding)
        elif folder is not None:
            try:
                finding.save(folder)
            except UsageError as error:
                report.notes.append(f"Findings were not saved in {folder}. {error}")

    with _reporting_if_interrupted(report) as rounds, ExitStack() as running:
        for prepared in planned:
            running.enter_context(prepared.search.oracle.subject)
        if folder is not None:
            _replay_first(planned, folder, report, reported)
        turns = _turns(planned, replace(budget, shrinking_ends=budget.deadline + _LEAST_TO_SHRINK), report)
        show = running.enter_context(progress(report.subject))

        def on_progress(check: Check, part: str) -> None:
            if not rounds or rounds[-1] is not check:
                rounds.append(check)
            show(check, part)

        def run(search: Search, dtype: str, its_budget: Budget) -> Check:
            # A copy, since it will absorb later rounds, which `rounds` lists too.
            return copy.copy(explore(search, dtype, its_budget, reported, keep, on_progress))

        checks = _take_turns(turns, budget.deadline, reported, run)
    for prepared in planned:
        tally(prepared, [each for turn, each in zip(turns, checks, strict=False) if turn[0] is prepared], report)
    report.not_tested = list(
        dict.fromkeys([*(text for each in planned for text in each.not_tested), *report.not_tested])
    )
    report.problems = list(dict.fromkeys([*(text for each in planned for text in each.problems), *report.problems]))
    notes = (text for each in planned for text in (*each.notes, *each.search.oracle.subject.notes))
    report.notes = list(dict.fromkeys([*report.notes, *notes]))
    return report

"""Gathers the workers' reports on the controller. Each finding is written as it arrives, so none is lost."""

from typing import Any

import pytest

from diffcheck.errors import UsageError
from diffcheck.report.records import Record, keep, replay_command
from diffcheck.report.results import Results

from .selection import Selection
from .workers import RERUN

_NAMED = 10  # of the checks that never ran
_OURS = ("test_target[", "test_hunt[", "test_known_deviation[", "test_baseline[")


class Collector:
    def __init__(self, selection: Selection, results: Results) -> None:
        self._selection, self._results = selection, results
        self._collected: set[str] = set()
        self._finished: set[str] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._collected.update(ids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.outcome) == RERUN:
            return
        if report.when == "call" or not report.passed:
            self._finished.add(report.nodeid)
        sent, results = getattr(report, "diffcheck", None), self._results
        if sent is None:
            name = report.nodeid.partition("::")[2]
            if report.failed and name.startswith(_OURS):
                results.problems.append(f"{name} did not finish:\n{report.longreprtext}")  # our bug, or a dead worker
            return
        for check in sent["checks"]:
            results.add_check(check)
        results.notes += sent["notes"]
        results.problems += sent["problems"]
        results.fixed += sent["fixed"]
        for finding in sent["findings"]:
            if "files" in finding:
                self._keep(finding)
            results.add_finding({key: value for key, value in finding.items() if key != "files"})

    def _keep(self, finding: Record) -> None:
        try:
            path = keep(finding, self._selection.out)
        except UsageError as error:
            finding["message"] += f"\n  not saved: {error}"
            return
        finding["fixture"] = str(path)
        finding["message"] += f"\n  replay: {replay_command(path, self._selection.modules)}"

    def pytest_keyboard_interrupt(self) -> None:
        self._results.interrupted = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        left = sorted(each.partition("::")[2] for each in self._collected - self._finished)
        if left and not (self._results.interrupted or session.config.option.maxfail):
            more = f" and {len(left) - _NAMED} more" if len(left) > _NAMED else ""
            self._results.problems.append(f"No worker was left to run {', '.join(left[:_NAMED])}{more}.")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if self._results.checks and self._results.is_clean:
            self._results.require_a_judged_case()
            if self._results.problems:
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        results = self._results
        for line in [*results.notes, *results.fixed_lines(), *results.messages(), *results.problems]:
            terminalreporter.line(line)

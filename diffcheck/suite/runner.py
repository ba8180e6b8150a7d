"""`diffcheck run`: the suite under pytest and xdist, with a progress bar in place of pytest's output."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from diffcheck.report.records import Results

from .plugin import RESULTS
from .selection import Selection

_MOST_AUTOMATIC_WORKERS = 8  # each holds up to a gigabyte, and takes seconds to import the frameworks


class _Watcher:
    def __init__(self, progress: Progress, seed: int) -> None:
        self._progress, self._task = progress, progress.add_task("checking", total=None)
        self.results = Results(seed)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.results = session.config.stash[RESULTS]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._progress.update(self._task, total=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._progress.update(self._task, total=len(ids))

    def pytest_runtest_logfinish(self) -> None:
        self._progress.update(self._task, advance=1, description=f"{len(self.results.errors)} findings")

    def pytest_internalerror(self, excrepr: Any) -> None:
        self.results.problems.append(str(excrepr))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.results.problems += [report.longreprtext] if report.failed else []


def run_suite(chosen: Selection, given: Mapping[str, Any], workers: str, console: Console) -> Results:
    """`given` are the settings from which `chosen` was selected."""
    suite = Path(__file__).parent
    lists = {name: ",".join(getattr(chosen, name)) for name in ("ops", "backends", "dtypes")}
    settings = lists | {name: getattr(chosen, name) for name in ("device", "seed", "out")}
    settings |= {name: given[name] for name in ("paths", "effort", "examples", "time") if given[name] is not None}
    arguments = [str(suite / "test_catalogue.py"), f"--config-file={suite / 'isolated.ini'}", f"--rootdir={suite}"]
    arguments += ["--noconftest", "--import-mode=importlib", "--assert=plain", "--capture=no"]
    for plugin in ("no:cacheprovider", "no:terminal", "xdist.plugin", "diffcheck.suite.plugin"):
        arguments += ["-p", plugin]
    arguments += [f"--{name}={value}" for name, value in settings.items()]
    arguments += [f"--module={module}" for module in chosen.modules] + ["--strict-deviations"] * chosen.strict
    arguments += [
        f"--numprocesses={workers}",
        f"--maxprocesses={_MOST_AUTOMATIC_WORKERS if workers == 'auto' else workers}",
    ]
    arguments += ["--dist=worksteal"] * (workers != "0")
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}

    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        watcher = _Watcher(progress, chosen.seed)
        status = pytest.main(arguments, plugins=[watcher])
    results = watcher.results
    if not (results.errors or results.problems or results.interrupted) and (status != 0 or not results.checks):
        results.problems.append(
            f"The suite ran {len(results.checks)} checks and ended with pytest status {int(status)}."
        )
    return results

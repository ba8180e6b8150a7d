"""`diffcheck run`: the suite under pytest and xdist, with a progress bar in place of pytest's output."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
from execnet import HostNotFound
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from diffcheck.errors import UsageError
from diffcheck.report.results import Results

from .plugin import RESULTS, read_baseline
from .selection import Selection

_MOST_AUTOMATIC_WORKERS = 8  # each holds up to a gigabyte, and takes seconds to import the frameworks
_MOST_RESTARTS = 200


class _Watcher:
    def __init__(self, progress: Progress, seed: int) -> None:
        self._progress, self._task = progress, progress.add_task("checking", total=None)
        self.results = Results(seed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.results = session.config.stash[RESULTS]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._progress.update(self._task, total=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._progress.update(self._task, total=len(ids))

    def pytest_runtest_logfinish(self) -> None:
        self._progress.update(self._task, advance=1, description=f"{len(self.results.errors)} findings")

    def pytest_internalerror(self, excrepr: Any, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        problem = str(excrepr)
        if refusal := re.search(r"UsageError: (.*)", str(excinfo.value)):
            problem = f"A worker can't start: {refusal[1]}"
        elif isinstance(excinfo.value, OSError | EOFError | HostNotFound):
            problem = f"A worker can't be reached: {excinfo.exconly()}. Check --tx, and that its machine is up."
        if "no active workers" not in problem and problem not in self.results.problems:  # what is left gets named
            self.results.problems.append(problem)
        return True  # or pytest would print it too

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.results.problems += [report.longreprtext] if report.failed else []


def _gateway(spec: str) -> str:
    if not re.match(r"(\d+\*)?(popen($|//)|(ssh|socket|vagrant_ssh)=\S)", spec):
        raise UsageError(f"--tx {spec} names no worker. Write ssh=HOST or socket=HOST:PORT, with 4* in front for four.")
    return f"--tx={spec}//env:PYTEST_ADDOPTS=//env:PYTEST_PLUGINS="


def _arguments(chosen: Selection, given: Mapping[str, Any], workers: str, remote: Sequence[str]) -> list[str]:
    """Workers get the same ones, so for remote ones they name no file of this machine."""
    settings = {name: ",".join(getattr(chosen, name)) for name in ("ops", "backends", "dtypes")}
    settings |= {name: getattr(chosen, name) for name in ("device", "seed", "out")}
    settings |= {name: given[name] for name in ("paths", "effort", "examples", "time", "shard") if given[name]}
    settings |= {"baseline": given["baseline"]} if given.get("baseline") else {}  # only the controller reads it
    no_settings = os.devnull if remote else Path(__file__).with_name("isolated.ini")
    arguments = ["--pyargs", "diffcheck.suite.test_catalogue", f"--config-file={no_settings}", "--no-defaults"]
    arguments += [
        "--noconftest",
        "--disable-plugin-autoload",
        "--import-mode=importlib",
        "--assert=plain",
        "--capture=no",
    ]
    for plugin in ("no:cacheprovider", "no:terminal", "xdist.plugin", "diffcheck.suite.plugin"):
        arguments += ["-p", plugin]
    arguments += [f"--{name}={value}" for name, value in settings.items()]
    arguments += [f"--module={module}" for module in chosen.modules]
    arguments += [f"--require={name}" for name in chosen.require]
    arguments += ["--strict-deviations"] if chosen.strict else []
    if not remote and workers == "0":
        return arguments
    most = _MOST_AUTOMATIC_WORKERS if workers == "auto" else workers
    arguments += map(_gateway, remote) if remote else [f"--numprocesses={workers}", f"--maxprocesses={most}"]
    return [*arguments, "--dist=worksteal", f"--max-worker-restart={_MOST_RESTARTS}"]


def run_suite(chosen: Selection, given: Mapping[str, Any], workers: str, remote: Sequence[str]) -> Results:
    """`given` are the settings from which `chosen` was selected."""
    read_baseline(given.get("baseline"), chosen)  # pytest would turn its errors into a failed run
    arguments, console = _arguments(chosen, given, workers, remote), Console()
    os.environ |= {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        watcher = _Watcher(progress, chosen.seed)
        status = pytest.main(arguments, plugins=[watcher])
    results = watcher.results
    is_empty_shard = chosen.shard is not None and status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    if results.is_clean and (status != 0 or not results.checks) and not is_empty_shard:
        results.problems.append(
            f"The suite ran {len(results.checks)} checks and ended with pytest status {int(status)}."
        )
    return results

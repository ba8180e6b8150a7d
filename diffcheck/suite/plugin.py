"""The suite's pytest options, its parameters, and the controller's side of the results."""

import math
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.findings.known_deviations import DEVIATIONS
from diffcheck.findings.known_step_deviations import STEP_DEVIATIONS
from diffcheck.frameworks.backends import why_unavailable
from diffcheck.frameworks.paths import PATH_NAMES
from diffcheck.oracle.verdict import Status
from diffcheck.report.records import Record, Results, keep, replay_command
from diffcheck.search.replay import replay_own

from .hunt import SLICE_SECONDS, Hunt
from .selection import DEFAULT_OUT, EFFORTS, Selection, select

SELECTION = pytest.StashKey[Selection]()
RESULTS = pytest.StashKey[Results]()
OUTBOX = pytest.StashKey[Record]()  # what a test sends to the controller, inside its report


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("diffcheck suite").addoption
    add("--ops", help="ops and optimizers to check, separated by commas (default: all)")
    add("--backends", help="numpy, cupy, torch, jax (default: those installed)")
    add("--paths", help=f"{', '.join(PATH_NAMES)}, or all (default: by effort)")
    add("--dtypes", help="float64, float32, bfloat16, float16 (default: all)")
    add("--device", default="cpu", help="cpu or cuda")
    add("--effort", default="default", help=", ".join(EFFORTS))
    add("--examples", type=int, help="judged cases per op and backend (default: by effort)")
    add("--seed", type=int, default=0)
    add("--time", help="hunt for this long with fresh seeds, such as 30m, in place of one pass")
    add("--strict-deviations", action="store_true", help="fail on known deviations too")
    add("--out", default=DEFAULT_OUT, help="where findings are written; tests/regressions keeps them as tests")
    add("--module", action="append", default=[], help="import this module, for the ops that it declares")


class Collector:
    """Runs on the controller. Each finding is written as it arrives, so an interrupted run loses none."""

    def __init__(self, selection: Selection, results: Results) -> None:
        self._selection, self._results = selection, results

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sent, results = getattr(report, "diffcheck", None), self._results
        if sent is None:
            if report.failed and "test_catalogue.py" in report.nodeid:  # a bug of ours, or a worker that died
                results.problems.append(f"{report.nodeid.partition('::')[2]} did not finish:\n{report.longreprtext}")
            return
        for check in sent["checks"]:
            results.add_check(check)
        results.notes += sent["notes"]
        results.problems += sent["problems"]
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

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in [*self._results.notes, *self._results.messages()]:
            terminalreporter.line(line)


def pytest_configure(config: pytest.Config) -> None:
    # Workers fill the cores already, and a sum split over threads would round differently on each machine.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    names = ("backends", "paths", "dtypes", "device", "effort", "examples", "seed", "time", "out")
    option = config.option
    try:
        settings = {name: getattr(option, name) for name in names}
        selection = select(ops=option.ops, strict=option.strict_deviations, modules=option.module, **settings)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.stash[SELECTION] = selection
    if not hasattr(config, "workerinput"):
        config.stash[RESULTS] = Results(selection.seed)
        config.pluginmanager.register(Collector(selection, config.stash[RESULTS]))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not metafunc.module.__name__.endswith("test_catalogue"):
        return
    chosen = metafunc.config.stash[SELECTION]
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", chosen.targets(), ids="-".join)
    if "time_slice" in metafunc.fixturenames and chosen.time is not None:
        metafunc.parametrize("time_slice", range(_workers(metafunc.config)[1] * math.ceil(chosen.time / SLICE_SECONDS)))
    if "deviation" in metafunc.fixturenames:
        relevant = [
            each
            for each in (*DEVIATIONS, *STEP_DEVIATIONS)
            if set(each.ops) & set(chosen.ops) and any((each.backend, path) in chosen.paths for path in each.paths)
        ]
        metafunc.parametrize("deviation", relevant, ids=[each.name for each in relevant])


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> list[pytest.Item] | None:
    """A run either passes over every target once, or hunts."""
    left_out = "test_hunt" if collector.config.stash[SELECTION].time is None else "test_target"
    return [] if collector.name == "test_catalogue.py" and name == left_out else None


def _workers(config: pytest.Config) -> tuple[int, int]:
    """This worker's number, and how many there are."""
    given = getattr(config, "workerinput", {"workerid": "gw0", "workercount": 1})
    return int(given["workerid"].removeprefix("gw")), given["workercount"]


@pytest.fixture(scope="session")
def hunt(pytestconfig: pytest.Config) -> Hunt:
    return Hunt(pytestconfig.stash[SELECTION], *_workers(pytestconfig))


@pytest.fixture
def outbox(request: pytest.FixtureRequest) -> Record:
    empty: Record = {"checks": [], "findings": [], "notes": [], "problems": []}
    request.node.stash[OUTBOX] = empty
    return empty


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and any((sent := item.stash.get(OUTBOX, {})).values()):
        report.diffcheck = sent
    return report


class FixtureItem(pytest.Item):
    """A stored case must not fail, except as a known deviation."""

    def runtest(self) -> None:
        try:
            stored = fixture.load(self.path)
            if stored.subject is not None:
                pytest.skip(f"replayed by the check of {stored.subject}")
            if reason := why_unavailable(stored.backend, stored.device, stored.path):
                pytest.skip(reason)
            replayed = replay_own(stored, self.path, strict=self.config.stash[SELECTION].strict)
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if replayed.status is Status.FAILED:
            pytest.fail(f"{replayed.finding}\n  replay: {replay_command(self.path)}", pytrace=False)
        if replayed.status is Status.UNSUPPORTED:
            pytest.skip(f"the case is {replayed.status} here")

    def repr_failure(self, excinfo: Any, style: Any = None) -> Any:
        return excinfo.value.msg if isinstance(excinfo.value, pytest.fail.Exception) else super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class FixtureFile(pytest.File):
    def collect(self) -> Iterator[FixtureItem]:
        yield FixtureItem.from_parent(self, name="replay")


def pytest_collect_file(parent: pytest.Collector, file_path: Path) -> FixtureFile | None:
    is_regression = file_path.suffix == ".json" and file_path.parent.name == "regressions"
    return FixtureFile.from_parent(parent, path=file_path) if is_regression else None

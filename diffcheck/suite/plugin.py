"""The suite's pytest options, its parameters, and the controller's side of the results."""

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
from diffcheck.ops import CATALOGUE, Op
from diffcheck.optim import OPTIMIZERS, Optimizer
from diffcheck.oracle.verdict import Status
from diffcheck.report.records import Record, Results, keep, replay_command
from diffcheck.search.replay import replay_own

from .selection import DEFAULT_OUT, EFFORTS, Selection, select

SELECTION = pytest.StashKey[Selection]()
RESULTS = pytest.StashKey[Results]()
OUTBOX = pytest.StashKey[Record]()  # what a test sends to the controller, inside its report


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("diffcheck suite").addoption
    add("--ops", help="ops and optimizers to check, separated by commas (default: all)")
    add("--backends", help="numpy, cupy, torch, jax (default: those installed)")
    add("--dtypes", help="float64, float32, bfloat16, float16 (default: all)")
    add("--device", default="cpu", help="cpu or cuda")
    add("--effort", default="default", help=", ".join(EFFORTS))
    add("--examples", type=int, help="judged cases per op and backend (default: by effort)")
    add("--seed", type=int, default=0)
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
        results.checks += sent["checks"]
        results.notes += sent["notes"]
        results.problems += sent["problems"]
        for finding in sent["findings"]:
            if "files" in finding:
                self._keep(finding)
            results.findings.append({key: value for key, value in finding.items() if key != "files"})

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
        for line in [*self._results.notes, *(finding["message"] for finding in self._results.errors)]:
            terminalreporter.line(line)


def pytest_configure(config: pytest.Config) -> None:
    # Workers fill the cores already, and a sum split over threads would round differently on each machine.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    names = ("backends", "dtypes", "device", "effort", "examples", "seed", "out")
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
    if "op_check" in metafunc.fixturenames:
        declared: dict[str, Op | Optimizer] = {**OPTIMIZERS, **CATALOGUE}
        pairs = [(op, backend) for backend in chosen.backends for op in chosen.ops]
        bound = [(op, backend) for op, backend in pairs if backend in ("numpy", "cupy", *declared[op].bindings)]
        metafunc.parametrize("op_check", [(*pair, dtype) for pair in bound for dtype in chosen.dtypes], ids="-".join)
    if "deviation" in metafunc.fixturenames:
        relevant = [
            each
            for each in (*DEVIATIONS, *STEP_DEVIATIONS)
            if each.backend in chosen.backends and set(each.ops) & set(chosen.ops)
        ]
        metafunc.parametrize("deviation", relevant, ids=[each.name for each in relevant])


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
            if reason := why_unavailable(stored.backend, stored.device):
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

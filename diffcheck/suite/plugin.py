"""The suite's pytest options and parameters."""

import argparse
import math
import os
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from diffcheck.errors import UsageError
from diffcheck.findings.deviation import all_deviations
from diffcheck.findings.store import may_be_fixture
from diffcheck.report import baseline
from diffcheck.report.records import Record
from diffcheck.report.results import Results
from diffcheck.report.results import target as target_of
from diffcheck.running.gpu_errors import context
from diffcheck.running.recorder import recorder
from diffcheck.running.registry import backends, path_names
from diffcheck.running.signals import terminating_as_interrupt

from .collector import Collector
from .defaults import project_defaults
from .gpus import capacities
from .hunt import SLICE_SECONDS, Hunt
from .known import Known
from .regressions import FixtureFile
from .selection import DEFAULT_OUT, EFFORTS, Selection, select
from .workers import Workers

SELECTION = pytest.StashKey[Selection]()
RESULTS = pytest.StashKey[Results]()
BASELINE = pytest.StashKey[baseline.Baseline | None]()
KNOWN = pytest.StashKey[Known]()
OUTBOX = pytest.StashKey[Record]()  # what a test sends to the controller, inside its report

_SPARE_SLICES = 8  # an error ends one early; those that are left at the deadline take no time
_DEFAULTS: dict[str, Any] = dict.fromkeys(("backends", "paths", "dtypes", "examples"))
_DEFAULTS |= {"device": "cpu", "effort": "default", "seed": 0, "strict": False, "out": DEFAULT_OUT, "modules": []}
_DEFAULTS |= {"require": []}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("diffcheck suite").addoption
    add("--ops", help="ops and optimizers to check, separated by commas (default: all)")
    add("--backends", help=f"{', '.join(backends())} or a plug-in (default: the built-in ones that are installed)")
    add("--paths", help=f"{', '.join(path_names())}, or all (default: by effort)")
    add("--dtypes", help="float64, float32, bfloat16, float16 (default: all)")
    add("--device", help="cpu (the default), cuda, or another of torch's")
    add("--effort", help=", ".join(EFFORTS))
    add("--examples", type=int, help="judged cases per op and backend (default: by effort)")
    add("--seed", type=int, help="default: 0")
    add("--time", help="hunt for this long with fresh seeds, such as 30m, in place of one pass")
    add("--shard", metavar="I/N", help="run only the Ith of N parts, from 1")
    add("--baseline", metavar="FILE", help="what `diffcheck run --json` saved: fail only on what is new since then")
    add("--strict-deviations", action="store_true", default=None, help="fail on known deviations too")
    add("--require", action="append", help="fail where a result lacks this property: rounded-once")
    add("--out", help="where findings are written; tests/regressions keeps them as tests")
    add("--module", dest="modules", action="append", help="import this module, for the ops that it declares")
    add("--no-defaults", action="store_true", help=argparse.SUPPRESS)  # `diffcheck run` has applied them already


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    by_cores = yield
    if _with_defaults(config).device != "cuda":
        return by_cores
    return max(min(by_cores, sum(capacities().values())), 1)


def _with_defaults(config: pytest.Config) -> Any:
    """The options, with the project's default, or else ours, for each that was not given."""
    option = config.option
    try:
        project = {} if option.no_defaults else project_defaults()
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    for name, usual in _DEFAULTS.items():
        if getattr(option, attribute := "strict_deviations" if name == "strict" else name) is None:
            setattr(option, attribute, project.get(name, usual))
    return option


def read_baseline(path: str | Path | None, chosen: Selection) -> baseline.Baseline | None:
    return None if path is None else baseline.load(Path(path), chosen.device, set(chosen.targets()), chosen.shard)


def pytest_configure(config: pytest.Config) -> None:
    # Workers fill the cores already, and a sum split over threads would round differently on each machine.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    worker, option = getattr(config, "workerinput", None), _with_defaults(config)
    if worker and "gpu" in worker:
        os.environ["CUDA_VISIBLE_DEVICES"] = worker["gpu"]
    settings = {name: getattr(option, name) for name in (*_DEFAULTS, "ops", "time", "shard") if name != "strict"}
    is_remote = worker is None and any(each != "popen" for each in getattr(option, "tx", ()))
    try:
        selection = select(**settings, strict=option.strict_deviations, runs_here=not is_remote)
        earlier = worker["baseline"] if worker else read_baseline(option.baseline, selection)
    except UsageError as error:
        raise (UsageError if worker else pytest.UsageError)(str(error)) from None
    config.stash[SELECTION], config.stash[BASELINE] = selection, earlier
    config.stash[KNOWN] = Known(selection, earlier)
    if worker or not getattr(option, "numprocesses", None):
        stderr, watching = os.dup(2), ExitStack()  # pytest captures nothing at this point
        watching.callback(os.close, stderr)
        watching.enter_context(recorder.watching(selection.out, stderr))
        watching.enter_context(terminating_as_interrupt())
        config.add_cleanup(watching.close)
    if worker is None:
        results = config.stash[RESULTS] = Results(selection.seed, selection.settings, selection.shard)
        if earlier is not None:
            results.settings = results.settings | {"baseline": earlier["digest"]}
            results.notes += earlier["notes"]
        config.pluginmanager.register(Collector(selection, results))
        config.pluginmanager.register(Workers(selection.device, results))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["baseline"] = node.config.stash[BASELINE]


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A hunt's slices of time are in every shard: it is the targets that they share out."""
    chosen, kept, others = config.stash[SELECTION], list[pytest.Item](), list[pytest.Item]()
    for item in items:
        is_kept = item.name.startswith("test_hunt[") or chosen.is_in_shard(item.path.name + item.name)
        (kept if is_kept else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if context.is_lost and hasattr(item.config, "workerinput"):
        os._exit(1)  # only a new process gets a new context; the controller starts one, and queues this item again


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not metafunc.module.__name__.endswith("test_catalogue"):
        return
    chosen = metafunc.config.stash[SELECTION]
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", chosen.targets(), ids="-".join)
    if "earlier" in metafunc.fixturenames:
        targets, findings = set(chosen.targets()), metafunc.config.stash[KNOWN].findings
        ours = {number: target_of(each) for number, each in enumerate(findings) if target_of(each) in targets}
        metafunc.parametrize("earlier", ours, ids=["-".join([*each, str(number)]) for number, each in ours.items()])
    if "time_slice" in metafunc.fixturenames and chosen.time is not None:
        slices = math.ceil(chosen.time / SLICE_SECONDS) + _SPARE_SLICES
        metafunc.parametrize("time_slice", range(_workers(metafunc.config)[1] * slices))
    if "deviation" in metafunc.fixturenames:
        relevant = [
            each
            for each in all_deviations()
            if set(each.ops) & set(chosen.ops)
            and any(name == each.backend and each.is_on(path) for name, path in chosen.paths)
        ]
        metafunc.parametrize("deviation", relevant, ids=[each.name for each in relevant])


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> list[pytest.Item] | None:
    """A run either passes over every target once, or hunts."""
    stash = collector.config.stash
    left_out = ["test_hunt" if stash[SELECTION].time is None else "test_target"]
    if not stash[KNOWN].findings:
        left_out.append("test_baseline")
    return [] if collector.name == "test_catalogue.py" and name in left_out else None


def _workers(config: pytest.Config) -> tuple[int, int]:
    """This worker's number, and how many there are."""
    given = getattr(config, "workerinput", {"workerid": "gw0", "workercount": 1})
    return int(given["workerid"].removeprefix("gw")), given["workercount"]


@pytest.fixture(scope="session")
def hunt(pytestconfig: pytest.Config) -> Hunt:
    return Hunt(pytestconfig.stash[SELECTION], pytestconfig.stash[KNOWN], *_workers(pytestconfig))


@pytest.fixture
def outbox(request: pytest.FixtureRequest) -> Record:
    empty: Record = {"checks": [], "findings": [], "notes": [], "problems": [], "fixed": []}
    request.node.stash[OUTBOX] = empty
    return empty


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and any((sent := item.stash.get(OUTBOX, {})).values()):
        if report.failed and call.excinfo and not call.excinfo.errisinstance(pytest.fail.Exception):
            sent["problems"].append(f"{item.name} did not finish:\n{report.longreprtext}")
        report.diffcheck = sent
    return report


def pytest_collect_file(parent: pytest.Collector, file_path: Path) -> FixtureFile | None:
    is_regression = file_path.suffix == ".json" and file_path.parent.name == "regressions" and may_be_fixture(file_path)
    return FixtureFile.from_parent(parent, path=file_path) if is_regression else None

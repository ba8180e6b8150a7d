"""The controller's care of xdist's workers: their GPUs, and what happens when one dies."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import pytest

from diffcheck.report.results import Results

from .gpus import capacities, least_loaded

RERUN = "rerun"
_SHOWN_OF_AN_ERROR = 500  # characters, from its end


def _place(node: Any) -> str:
    return str(node.gateway.spec.ssh or node.gateway.spec.socket or "this machine")


class Workers:
    def __init__(self, device: str, results: Results) -> None:
        self._results = results
        self._capacity = capacities() if device == "cuda" else {}
        self._taken: Counter[str] = Counter()
        self._has_collected: set[Any] = set()
        self._rerun: set[str] = set()
        self._has_started = False
        self._shut_down: Callable[[], None] = lambda: None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """xdist ends the whole run if it can't replace a worker, as when a remote machine is gone.

        It has no hook for that. This is the one use of its private API.
        """
        if (distributor := session.config.pluginmanager.getplugin("dsession")) is None:
            return
        clone, self._shut_down = distributor._clone_node, distributor.triggershutdown

        def clone_if_possible(node: Any) -> None:
            if node not in self._has_collected:  # another one would fail to start in the same way
                self._shut_down()
                return
            try:
                clone(node)
            except Exception as error:
                self._results.notes.append(f"A worker on {_place(node)} died and could not be replaced: {error}")

        distributor._clone_node = clone_if_possible

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self) -> None:
        self._has_started = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self) -> None:
        if self._has_started:
            self._shut_down()  # or the other workers would wait for the one that failed

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self._capacity and node.gateway.spec.popen:
            node.workerinput["gpu"] = least_loaded(self._capacity, self._taken)
            self._taken[node.workerinput["gpu"]] += 1

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self._has_collected.add(node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._taken[node.workerinput.get("gpu", "")] -= 1
        if error and node not in self._has_collected:
            cause = str(error).strip()[-_SHOWN_OF_AN_ERROR:]
            self._results.problems.append(f"The worker on {_place(node)} did not start: {cause}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None:
        """What a dead worker held gets one more try. If that dies too, the report stays a failure.

        So does that of a hunt's slice: another try would draw other cases, and hide the one that was fatal.
        """
        if crashitem not in self._rerun and "::test_hunt[" not in crashitem:
            self._rerun.add(crashitem)
            sched.mark_test_pending(crashitem)
            report.outcome = RERUN
            self._results.notes.append(f"A worker ended at {crashitem.partition('::')[2]}, which was queued again.")

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        return (RERUN, "R", "RERUN") if report.outcome == RERUN else None

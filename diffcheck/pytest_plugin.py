"""Loaded by pytest wherever diffcheck is installed: a failing test's findings become its fixtures."""

import hashlib
import os
import re
from collections.abc import Generator
from typing import Any

import pytest

from diffcheck.checking import scope
from diffcheck.errors import UsageError

_SCOPE = pytest.StashKey[scope.Scope]()
_FOLDER = "diffcheck_out"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        _FOLDER, "where diffcheck keeps failing cases, relative to each test file", default="diffcheck-fixtures"
    )


def pytest_configure(config: pytest.Config) -> None:
    if scope.stderr is None:  # pytest captures nothing at this point
        scope.stderr = os.dup(2)


def _folder_name(item: pytest.Item) -> str:
    name = item.nodeid.partition("::")[2] or item.name
    plain = re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")[:80]
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    folder = item.path.parent / item.config.getini(_FOLDER) / item.path.stem / _folder_name(item)
    scope.active.append(item.stash.setdefault(_SCOPE, scope.Scope(folder)))
    try:
        return (yield)
    except KeyboardInterrupt:
        _keep(scope.active[-1])
        raise
    finally:
        scope.active.pop()


def _keep(test: scope.Scope) -> list[str]:
    try:
        return [f"{finding.headline}\n  kept as {finding.save(test.folder)}" for finding in test.findings]
    except UsageError as error:
        return [str(error)]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and (test := item.stash.get(_SCOPE, None)) is not None:
        del item.stash[_SCOPE]
        # A test that expects findings passes, and leaves no files behind.
        if report.failed and test.findings:
            report.sections.append(
                ("diffcheck", "\n".join([*_keep(test), "This test replays them first from now on."]))
            )
    return report

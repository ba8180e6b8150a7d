"""Each fixture in a folder named `regressions` is a test."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from diffcheck.core.verdict import Status
from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.report.records import replay_command
from diffcheck.running.registry import why_unavailable
from diffcheck.search.replay import replay_own


class FixtureItem(pytest.Item):
    """A stored case must pass, or fail only as a known deviation."""

    def runtest(self) -> None:
        try:
            stored = fixture.load(self.path)
            if stored.subject is not None:
                pytest.skip(f"replayed by the check of {stored.subject}")
            if reason := why_unavailable(stored.backend, stored.device, stored.path):
                pytest.skip(reason)
            replayed = replay_own(stored, self.path, strict=self.config.option.strict_deviations)
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if replayed.status is Status.FAILED:
            pytest.fail(f"{replayed.finding}\n  replay: {replay_command(self.path)}", pytrace=False)
        if reason := replayed.why_no_verdict(stored):
            (pytest.skip if replayed.status is Status.UNSUPPORTED else pytest.fail)(f"no verdict: {reason}")

    def repr_failure(self, excinfo: Any, style: Any = None) -> Any:
        return excinfo.value.msg if isinstance(excinfo.value, pytest.fail.Exception) else super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class FixtureFile(pytest.File):
    def collect(self) -> Iterator[FixtureItem]:
        yield FixtureItem.from_parent(self, name="replay")

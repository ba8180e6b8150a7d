"""Replays a folder of fixtures on a user's function or optimizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from diffcheck.errors import UsageError
from diffcheck.findings import fixture
from diffcheck.findings.store import fixture_paths
from diffcheck.search.explore import Search
from diffcheck.search.replay import Replayed


class Ready(Protocol):
    """A user's function or optimizer, ready to be checked."""

    @property
    def search(self) -> Search: ...

    @property
    def dtypes(self) -> Sequence[str]: ...

    @property
    def gradients(self) -> bool: ...

    @property
    def not_tested(self) -> list[str]: ...

    @property
    def notes(self) -> list[str]: ...

    def replay(self, stored: fixture.Fixture, path: Path) -> Replayed | None: ...


def replay_folder(prepared: Ready, folder: Path) -> tuple[list[Replayed], list[str], list[str]]:
    """What the fixtures of this op, backend and path give; the errors of unreadable ones; and those left out."""
    replayed, errors, left_out = [], [], []
    wanted = (prepared.search.name, prepared.search.subject.backend, prepared.search.subject.path)
    for path in fixture_paths(folder) if folder.exists() else ():
        try:
            stored = fixture.load(path)
            ours = (stored.case.op, stored.backend, stored.path) == wanted
            if ours and (result := prepared.replay(stored, path)) is not None:
                replayed.append(result)
            elif ours:
                left_out.append(f"{path}, which doesn't fit this function's limits")
        except UsageError as error:
            errors.append(str(error))
    return replayed, errors, left_out

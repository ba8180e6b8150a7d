"""Cases on which a framework is right, or wrong in a known way, and which are easily taken for a new fault."""

from pathlib import Path

import pytest

from diffcheck.findings import fixture
from diffcheck.search.replay import replay_own

CASES = sorted(Path(__file__).with_name("hard_cases").glob("*.json"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_it_is_no_error(path):
    stored = fixture.load(path)
    pytest.importorskip(stored.backend)
    assert replay_own(stored, path).status != "failed"

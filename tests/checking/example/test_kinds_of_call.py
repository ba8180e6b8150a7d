import pytest

from diffcheck import check

torch = pytest.importorskip("torch")
from example_kernels import KINDS  # noqa: E402


def checked(function, kind, **settings):
    torch.manual_seed(0)
    return check(function, like=kind.reference, inputs=kind.inputs(), **settings)


@pytest.mark.slow
@pytest.mark.rarer
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_sound_rewrite_passes(kind):
    report = checked(kind.sound, kind, examples=30)
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.long
def test_a_fault_is_found(kind, monkeypatch):
    monkeypatch.setattr("diffcheck.search.explore._MAX_FINDINGS", 1)
    monkeypatch.setattr("diffcheck.search.shrink._ARRAY_BUDGET", 60)
    assert checked(kind.faulty, kind).findings


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float8 inputs", "in place", "offsets"])
def test_a_fixture_replays(name, tmp_path):
    kind = KINDS[name]
    assert checked(kind.faulty, kind, out=tmp_path, examples=20).findings
    again = checked(kind.sound, kind, out=tmp_path, examples=5)
    assert again.ok and "replayed first" in str(again)

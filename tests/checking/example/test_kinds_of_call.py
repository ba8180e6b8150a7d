import pytest

from diffcheck import check

torch = pytest.importorskip("torch")
from example_kernels import KINDS  # noqa: E402

pytestmark = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def checked(function, kind, **settings):
    torch.manual_seed(0)
    return check(function, like=kind.reference, inputs=kind.inputs(), **settings)


def test_a_sound_rewrite_passes(kind):
    report = checked(kind.sound, kind, examples=50)
    assert report.ok, report


@pytest.mark.slow
def test_a_fault_is_found_and_its_fixture_replays(kind, tmp_path):
    assert checked(kind.faulty, kind, out=tmp_path).findings
    again = checked(kind.faulty, kind, out=tmp_path, examples=1)
    assert again.findings and "stored cases were replayed first" in str(again)

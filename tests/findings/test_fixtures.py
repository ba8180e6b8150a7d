import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import ROOT, make_case
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from diffcheck import UsageError
from diffcheck.cli import main
from diffcheck.findings import fixture, store
from diffcheck.search.replay import replay_own
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.layouts import LAYOUTS

CASE = make_case("embedding", table=[[1.5], [-0.0]], ids=[0, 1, 1], layouts={"table": "step 2"})


def files(case):
    saved = fixture.Fixture(case, "numpy")
    return store.Files(saved.name, fixture.encode(saved, {}))


def edited(tmp_path, change, case=CASE):
    path = store.save(tmp_path, files(case))
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from([(), (0, 2), (3, 5), (600,)]),
    st.sampled_from(LAYOUTS),
    st.integers(0),
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_bits_survive(tmp_path, dtype, shape, layout, seed):
    kind = FORMATS[dtype].dtype
    x = (
        np.frombuffer(np.random.default_rng(seed).bytes(int(np.prod(shape)) * kind.itemsize), kind)
        .reshape(shape)
        .copy()
    )
    x.flat[1:5] = [np.nan, -0.0, np.inf, -np.inf]
    case = make_case("relu", dtype, x=np.zeros(shape), layouts={"x": layout}).with_inputs({"x": x})
    loaded = fixture.load(store.save(tmp_path, files(case))).case
    assert (loaded.args[0].tobytes(), loaded.args[0].shape, loaded.args[0].dtype) == (x.tobytes(), shape, kind)
    assert loaded.input("x").layout == layout


def test_a_small_fixture_is_readable_and_a_large_one_has_its_arrays_beside_it(tmp_path):
    assert '"values": [1.5, "-0.0"]' in store.save(tmp_path, files(CASE)).read_text()
    large = store.save(tmp_path, files(make_case("relu", x=np.ones(5000))))
    assert large.stat().st_size < 1000
    large.with_suffix(".safetensors").unlink()
    with pytest.raises(UsageError, match="damaged fixture.*safetensors"):
        fixture.load(large)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_fixture_as_an_editor_saves_it_reads_the_same(tmp_path, encoding):
    path = store.save(tmp_path, files(CASE))
    text = json.dumps(json.loads(path.read_text()), indent=8, sort_keys=True).replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert fixture.load(path).name == path.stem


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=3), "format version 3.*Upgrade"),
        (lambda d: d.pop("format"), "not a fixture"),
        (lambda d: d.pop("inputs"), '"inputs" is missing'),
        (lambda d: d.update(dtype="float8"), "Unknown dtype"),
        (lambda d: d.update(op="embeding"), "Did you mean embedding"),
        (lambda d: d["inputs"][0].update(shape=[10**6, 10**6]), "too large"),
        (lambda d: d["inputs"][0].update(shape=[-2, -1]), "whole numbers"),
        (lambda d: d["inputs"][0].update(values=[1]), "has 1 values"),
        (lambda d: d["inputs"][0].update(values=[1, "two"]), "not a number"),
        (lambda d: d["inputs"][0].update(shape=[2]), "can't have 1 axes"),
        (lambda d: d["inputs"][0].update(dtype="float16"), "can't have dtype"),
        (lambda d: d["inputs"][1].update(values=[0, 1, 2]), "ids is out of range"),
        (lambda d: d["inputs"][1].update(values=[0, 1, 2**70]), "damaged"),
        (lambda d: d["inputs"].reverse(), "takes table, ids"),
        (lambda d: d["upstream"][0].update(shape=[1, 3]), "upstream gradients must"),
        (lambda d: d.update(options={"axis": 1}), "Unknown option"),
    ],
)
def test_a_bad_fixture_is_named_with_its_cause(tmp_path, change, message):
    path = edited(tmp_path, change)
    with pytest.raises(UsageError, match=f"{path.name}.*{message}"):
        replay_own(fixture.load(path), path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"format": ', "damaged"), (b"[" * 10**6, "damaged"), (b"\xff\x00\xfe", "damaged"), (b" " * 2**23, "too large")],
    ids=["cut short", "deeply nested", "binary", "huge"],
)
def test_other_content_is_refused(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(UsageError, match=f"a.json: {message}"):
        fixture.load(tmp_path / "a.json")


@pytest.mark.slow
@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_a_damaged_fixture_gives_a_clear_error_or_a_verdict(tmp_path, data):
    """Where a byte is changed, the file may well be another valid case. Where it is cut, it never is."""
    saved = (ROOT / "tests" / "regressions").glob("*-numpy-*.json")
    whole = data.draw(st.sampled_from(sorted(saved))).read_bytes().rstrip()
    at, is_cut = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.booleans())
    junk = data.draw(st.sampled_from([b"", b"-", b"9" * 30, b'"', b"[", b"null", b"\xff", b"1e999", b"0"]))
    (path := tmp_path / "damaged.json").write_bytes(whole[:at] + (b"" if is_cut else junk + whole[at + 1 :]))
    result = CliRunner().invoke(main, ["replay", str(path)])
    assert isinstance(result.exception, SystemExit | None), result.exception
    assert "damaged.json" in result.output
    assert result.exit_code == 2 or not is_cut


def test_an_option_that_the_op_has_gained_takes_its_default(tmp_path):
    case = make_case("sum", x=[1, 2], options={"axis": 0, "keepdims": False})
    path = edited(tmp_path, lambda d: d["options"].pop("keepdims"), case)
    assert replay_own(fixture.load(path), path).status == "passed"


def test_a_different_fixture_is_never_overwritten(tmp_path):
    path = edited(tmp_path, lambda d: d["inputs"][0].update(values=[7, 8]))
    before = path.read_bytes()
    second = store.save(tmp_path, files(CASE))
    assert second != path and path.read_bytes() == before
    assert store.save(tmp_path, files(CASE)) == second


def test_parallel_writers_leave_one_whole_fixture(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(lambda _: store.save(tmp_path, files(CASE)), range(64)))
    assert list(tmp_path.iterdir()) == [path]
    assert fixture.load(path).name == path.stem


def test_an_interrupted_write_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*paths):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.save(tmp_path, files(CASE))
    assert not list(tmp_path.iterdir())

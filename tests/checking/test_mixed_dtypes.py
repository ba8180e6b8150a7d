"""Inputs and outputs that each have a dtype of their own."""

import json

import mixed_kernels
import numpy as np
import pytest
from helpers import SUPPORT, make_case, with_gradient

from diffcheck import Limits, Spec, UsageError, check
from diffcheck.core.case import Case
from diffcheck.findings import fixture
from diffcheck.strategies.formats import FLOATS

LIMITS = {"numpy": Limits(), "torch": Limits(), "jax": Limits(sizes={"B": 3, "N": 2})}


def checked(function, framework, **settings):
    spec = Spec(mixed_kernels.SPEC, mixed_kernels.reference, framework=framework)
    return check(
        function, spec, framework=framework, dtypes="bfloat16", examples=30, limits=LIMITS[framework], **settings
    )


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_it_runs_shrinks_saves_and_replays(framework, tmp_path, monkeypatch, python):
    pytest.importorskip(framework)
    finding = checked(mixed_kernels.kernel, framework, out=tmp_path).findings[0]
    assert finding.title == "wrong output 2" and "(float8_e4m3fn)" in str(finding)
    assert len(finding.case.args[0]) == 3 and finding.case.args[0].size <= 6
    path = finding.save(tmp_path)
    stored, dtypes = fixture.load(path).case, ["bfloat16", "float32", "float16"]
    assert [each.dtype.name for each in stored.args] == [*dtypes, "float8_e4m3fn"]
    assert [each.dtype.name for each in stored.upstream] == ([] if framework == "numpy" else dtypes)
    assert json.loads(path.read_text())["version"] == 2
    assert "replayed first" in str(again := checked(mixed_kernels.kernel, framework, out=tmp_path))
    assert again.findings[0].case.signature == finding.case.signature
    result = python(path.with_suffix(".py"))
    assert (result.returncode, result.stdout[:4]) == (1, "got "), result.stderr
    monkeypatch.setenv("FIXED", "1")
    assert checked(mixed_kernels.kernel, framework, out=tmp_path).ok


@pytest.mark.slow
def test_the_command_replays_it(cli, tmp_path):
    path = checked(mixed_kernels.kernel, "numpy").findings[0].save(tmp_path)
    named = ("--subject=mixed_kernels:kernel", f"--spec={mixed_kernels.SPEC}", "--reference=mixed_kernels:reference")
    results = [cli("replay", path, *named, PYTHONPATH=str(SUPPORT), **each) for each in ({}, {"FIXED": "1"})]
    assert [each.returncode for each in results] == [1, 0], results


def test_an_output_in_another_dtype_than_the_references_is_an_error(torch):
    def kernel(*args):
        y, total, mean = mixed_kernels.reference(*args)
        return y, total.to(y.dtype), mean

    assert checked(kernel, "torch").findings[0].title == "wrong dtype of output 1"


def test_without_a_reference_the_gradients_are_still_checked(torch):
    def kernel(x, w, change=lambda g: g):
        return x * with_gradient(w, change).float()

    spec = Spec("x[N], w[N]: float64")
    assert check(kernel, spec, examples=20).ok
    assert "gradient of w" in check(lambda x, w: kernel(x, w, lambda g: g * 1.1), spec, examples=20).findings[0].title


def test_a_float8_output_is_judged_to_its_last_bit(torch):
    def quantise(x, scale, top=448):
        return (x / scale).clamp(-top, top).to(torch.float8_e4m3fn)

    spec, settings = Spec("x[N], scale[1]: fixed float32 positive", quantise), {"dtypes": "float32", "examples": 40}
    for top in (448, 416):
        report = check(
            lambda x, scale, top=top: quantise(x, scale, top), spec, limits=Limits(forward_only=True), **settings
        )
        assert (report.ok, bool(report.findings)) == (top == 448, top != 448), report


def test_a_large_float8_array_is_stored_bit_for_bit(tmp_path):
    x = np.arange(1024).astype(np.uint8).view(FLOATS["float8_e5m2"].dtype)
    for suffix, content in fixture.encode(fixture.Fixture(Case.of("a", "float32", {"x": x}, {}), "numpy"), {}).items():
        (tmp_path / f"case{suffix}").write_bytes(content)
    (loaded,) = fixture.load(tmp_path / "case.json").case.args
    assert (loaded.dtype, loaded.tobytes()) == (x.dtype, x.tobytes())


def test_a_case_in_one_dtype_is_still_stored_as_version_1():
    assert json.loads(fixture.encode(fixture.Fixture(make_case("tanh", x=[1]), "numpy"), {})[".json"])["version"] == 1


@pytest.mark.parametrize(
    "text", ["x[N]: float32", "x[N], w[N]: fixed bfloat16 positive", "x[N]: float16 between(0, 1)"]
)
def test_a_spec_is_shown_as_it_was_written(text):
    assert ", ".join(map(str, Spec(text).domain.inputs)) == text


@pytest.mark.parametrize("text", ["x[N], i[N]: float32 ids(N)", "x[N]: float12", "x[N]:", "x[N]: float8_e5m2"])
def test_a_dtype_that_makes_no_sense_is_refused(text):
    with pytest.raises(UsageError, match="A spec looks like"):
        Spec(text)

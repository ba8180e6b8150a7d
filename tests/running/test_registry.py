"""A backend can be added from outside the package."""

import importlib
import sys

import pytest
import toy
from helpers import SUPPORT, only_finding

import diffcheck
from diffcheck.running.registry import backends


@pytest.fixture
def toy_backend(monkeypatch):
    monkeypatch.delitem(sys.modules, "toy_backend", raising=False)
    importlib.import_module("toy_backend")
    yield
    del backends()["toy"]


def test_a_function_is_checked_on_it(toy_backend, tmp_path, python):
    assert diffcheck.check(toy.sin, "sin", framework="toy", dtypes="float32").ok
    finding = only_finding(diffcheck.check(lambda x: toy.sin(toy.sin(x)), "sin", framework="toy", dtypes="float32"))
    assert finding.headline.endswith("on toy, float32: wrong output") and "toy's own" in str(finding)


@pytest.mark.slow
def test_its_own_ops_are_run_stored_replayed_and_reproduced(cli, python, tmp_path):
    found = {"PYTHONPATH": str(SUPPORT)}
    result = cli("run", "sin,cos,tanh", "--module=toy_backend", "--backends=toy", "--dtypes=float32", "-n0", **found)
    assert result.returncode == 1 and "cos on toy, float32: wrong gradient of x" in result.stdout, result
    (path,) = tmp_path.rglob("*.json")
    for command in (["-m", "diffcheck", "replay", path, "--module=toy_backend"], [path.with_suffix(".py")]):
        assert [python(*command, **found | each).returncode for each in ({}, {"FIXED": "1"})] == [1, 0]


def test_what_it_lacks_is_a_usage_error(toy_backend):
    with pytest.raises(diffcheck.UsageError, match="Unknown framework 'toy'"):
        diffcheck.Spec("x[N]", toy.sin, framework="toy")
    with pytest.raises(diffcheck.UsageError, match="Unknown path of toy"):
        diffcheck.check(toy.sin, "sin", framework="toy", path="compile")


def test_listing_the_backends_and_their_deviations_imports_no_framework(python):
    code = "from diffcheck.findings.deviation import all_deviations as a; import sys; a(); print(*sys.modules)"
    loaded = python("-c", code).stdout.split()
    assert "diffcheck.backends.torch.deviations" in loaded and not {"torch", "jax", "cupy"} & set(loaded)

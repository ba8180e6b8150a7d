"""Updated state and stated layouts, on cases made by hand."""

import importlib
import json
import sys

import numpy as np
import pytest
from helpers import make_subject

from diffcheck import UsageError
from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.findings import fixture
from diffcheck.ops.declaration import Op
from diffcheck.running.registry import find_backend
from diffcheck.running.subject import Callee
from diffcheck.search.calls.oracle import CallOracle
from diffcheck.search.replay import replay_case
from diffcheck.strategies.domain import Domain

KERNELS = """
import os

def averaging(x, mean):
    mean += (x.detach() if hasattr(x, "detach") else x) / 4
    return x * 2

def forgetful(x, mean):
    return averaging(x, mean) if "FIXED" in os.environ else x * 2
"""
ONE = np.float32([1, 2])
WITH_STATE = Case.of("custom", "float32", {"x": ONE, "mean": ONE * 3}, {}, fixed=["mean"])
WITH_STATE = WITH_STATE.with_value(Slot.input("mean"), is_state=True)


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    (tmp_path / "case_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "case_kernels", raising=False)
    return importlib.import_module("case_kernels")


def replayed(framework, function, reference, case):
    backend = find_backend(framework)
    op = Op("custom", Domain(()), None, shadow=backend.shadow(Callee(reference), []))
    oracle = CallOracle(op, make_subject(framework, Callee(function, "kernel")), strict=True)
    return replay_case(oracle, case if backend.native_on else case.with_upstream([ONE]))


@pytest.mark.parametrize(
    ("framework", "case", "names", "title"),
    [
        *((each, WITH_STATE, ("averaging", "forgetful"), "wrong new value of mean") for each in ("numpy", "torch")),
    ],
)
def test_it_is_judged_stored_and_reproduced(framework, case, names, title, kernels, tmp_path, python):
    pytest.importorskip(framework)
    sound, faulty = (getattr(kernels, name) for name in names)
    assert replayed(framework, sound, sound, case).status == "passed"
    finding = replayed(framework, faulty, sound, case).finding
    assert finding.title == title
    path = finding.save(tmp_path)
    stored = fixture.load(path).case
    assert json.loads(path.read_text())["version"] == 2
    assert stored.state(case.inputs).keys() == case.state(case.inputs).keys()
    if framework == "numpy":
        assert [python(path.with_suffix(".py"), **each).returncode for each in ({}, {"FIXED": "1"})] == [1, 0]
    assert case.args[-1].tolist() == [3, 6]  # no run has written to the case itself


@pytest.mark.parametrize("layout", ["axes 1", "axes 0, 0", "strides 999999999", "strides -1", "strides"])
def test_a_damaged_layout_is_refused(layout, tmp_path):
    case = Case.of("custom", "float32", {"x": np.arange(9, dtype="float32")}, {})
    document = json.loads(fixture.encode(fixture.Fixture(case, "numpy"), {})[".json"])
    document["inputs"][0]["layout"] = layout
    (tmp_path / "case.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match=r"damaged fixture: (Unknown layout|the strides of x span)"):
        fixture.load(tmp_path / "case.json")

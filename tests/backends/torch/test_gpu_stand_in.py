"""Runs the tests that need a GPU on the stand-in for one, but for those that need CUDA's own kernels or errors."""

import os
import shutil
import sys

import pytest
import torch_gpu_stand_in
from helpers import ROOT, SUPPORT, lacks_tool

pytestmark = pytest.mark.slow

QUICKER = "module_passes or may_name or keeps_on_the_cpu or may_autocast or isolated or tracer or whole_model"
SLOWER = "each_kind_of_call or truth_of_a_large_example"


@pytest.fixture(scope="module")
def search_path(tmp_path_factory):
    """With it, each new Python process has the device."""
    if pytest.importorskip("torch").version.cuda or sys.platform != "linux":
        pytest.skip("it takes a CPU build of torch for Linux")
    if not shutil.which("c++"):
        lacks_tool("there is no C++ compiler")
    folder = tmp_path_factory.mktemp("gpu")
    library = torch_gpu_stand_in.build(folder)
    (folder / "sitecustomize.py").write_text(f"import torch_gpu_stand_in\ntorch_gpu_stand_in.install({str(library)!r})")
    return os.pathsep.join([str(folder), str(SUPPORT), os.environ.get("PYTHONPATH", "")])


@pytest.mark.parametrize("chosen", [QUICKER, pytest.param(SLOWER, marks=pytest.mark.long)], ids=["quicker", "slower"])
def test_what_users_do(chosen, search_path, python):
    arguments = ["-q", "-p", "no:cacheprovider", ROOT / "tests" / "test_on_a_gpu.py", "-k", chosen]
    result = python("-m", "pytest", *arguments, PYTHONPATH=search_path)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.long
def test_the_catalogue(search_path, cli):
    settings = ["--device=cuda", "--backends=torch", "--effort=quick", "--dtypes=float32", "-n0"]
    result = cli("run", *settings, PYTHONPATH=search_path)
    assert "0 findings" in result.stdout and "No case was judged of gru, lstm, lstm_with_state." in result.stdout, (
        result
    )

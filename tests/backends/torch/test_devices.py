"""Devices other than the CPU and CUDA. torch's lazy device is one that needs no hardware."""

import sys
from types import SimpleNamespace

import pytest

import diffcheck
from diffcheck.findings import fixture
from diffcheck.suite.selection import chosen_backends

LAZY = "import torch._lazy.ts_backend\ntorch._lazy.ts_backend.init()\n"


@pytest.mark.parametrize(
    ("device", "said"),
    [
        ("tpu", "Unknown device 'tpu'.*--module"),
        ("a'b", "Unknown device"),
        ("cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("meta", "can't copy a tensor to meta and back"),
    ],
)
def test_one_that_cannot_be_used(torch, device, said):
    with pytest.raises(diffcheck.UsageError, match=said):
        chosen_backends(None, device)
    with pytest.raises(diffcheck.UsageError, match=said):
        diffcheck.check(lambda x: x.exp(), "exp", device=device)


def test_a_repro_imports_the_package_that_adds_the_device(torch, monkeypatch):
    from diffcheck.backends.torch.dialect import TorchDialect

    monkeypatch.setattr(torch, "npu", sys.modules["json.decoder"], raising=False)
    assert TorchDialect().arrays(SimpleNamespace(device="npu:1"), None).startswith("import json.decoder\n")
    assert "import" not in TorchDialect().arrays(SimpleNamespace(device="mps"), None)


@pytest.mark.slow
def test_a_fault_of_the_device_alone_is_found_stored_and_reproduced(torch, cli, python, tmp_path):
    pytest.importorskip("torch._lazy.ts_backend")
    planted = "plain = torch.sin\ntorch.sin = lambda x: plain(x) * (1 if x.is_cpu else 2)\n"
    (tmp_path / "device.py").write_text(LAZY + planted)
    settings = ("--module=device", "--dtypes=float32", "--effort=quick", "--examples=6", "-n0")
    result = cli("run", "sin,exp", "--device=lazy", *settings)
    assert "sin on torch (lazy), float32: wrong output" in result.stdout and "6 ok" in result.stdout, result
    (path,) = tmp_path.glob("diffcheck-findings/*.json")
    assert fixture.load(path).device == "lazy"
    repro = python("-c", f"import device, runpy; runpy.run_path({str(path.with_suffix('.py'))!r})")
    assert repro.returncode == 1 and repro.stdout.startswith("got "), repro

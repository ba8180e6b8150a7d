"""A plan that torch reuses can corrupt memory on a CPU with AMX. Whether it reuses one shows on any x86 CPU."""

import platform

import pytest

THERE_AND_BACK = """import torch, diffcheck
assert diffcheck.check(torch.exp, "exp", dtypes=["float64"], examples=1).ok
for channels in (3, 4, 3):
    print("next call", flush=True)
    torch.conv2d(torch.ones(1, channels, 5, 5).to_mkldnn(), torch.ones(2, channels, 3, 3))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fault is one of x86 processors")
@pytest.mark.parametrize(("users_own", "plans_again"), [({}, True), ({"LRU_CACHE_CAPACITY": "1024"}, False)])
def test_torch_plans_a_call_again_after_another_shape(torch, python, monkeypatch, users_own, plans_again):
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    # While it plans, oneDNN names each kernel that it passes over. With AVX2 as its best, there always are some.
    listening = {"ONEDNN_VERBOSE": "dispatch", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = python("-c", THERE_AND_BACK, **listening, **users_own)
    assert done.returncode == 0, done.stderr
    planned = ["create:dispatch,convolution" in call for call in done.stdout.split("next call")[1:]]
    assert planned == [True, True, plans_again]

"""What a GPU runner needs, tested without one: a stand-in for CuPy, and for nvidia-smi."""

import json
import os
from collections import Counter

import numpy as np
import pytest
from helpers import SUPPORT, only_finding

from diffcheck import Limits, check
from diffcheck.findings import fixture
from diffcheck.suite.gpus import capacities, least_loaded

CARDS = "0, GPU-aaa, 6500\n1, GPU-bbb, 3100\n2, GPU-ccc, 900\n3, GPU-ddd, [N/A]\n"
# Ops that fail as kernels do on a GPU. After the assert, every op of that process fails.
ON_THE_STAND_IN = """
import os, sys, cupy_stand_in, diffcheck
from diffcheck.backends.cupy import CupyBackend

sys.modules.update(cupy_stand_in.modules())
CupyBackend.is_installed, CupyBackend.has_gpu = True, lambda self: True
poisoned = []

def doubled(xp, x, error=None):
    if xp.exp is not __import__("numpy").exp:
        open(f"{os.getpid()}.gpu", "w").write(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        poisoned.extend([error] * ("assert" in str(error)))
        if error or poisoned:
            raise error or poisoned[0]
    return x * 2, lambda g: g * 2

class OutOfMemoryError(MemoryError):
    pass

errors = {"asserts": RuntimeError("CUDA error: device-side assert triggered"), "fills": OutOfMemoryError("8 GB")}
for name in ("asserts", "fills", *(f"sound{number}" for number in range(4))):
    diffcheck.op("x[...]", name=name)(lambda xp, x, error=errors.get(name): doubled(xp, x, error))
"""
RUN = ("run", "--device=cuda", "--backends=cupy", "--dtypes=float32", "--module=gpu_ops", "--json=r.json")
SOUND = [f"sound{number}" for number in range(4)]


@pytest.fixture
def runner(tmp_path, monkeypatch):
    (tmp_path / "gpu_ops.py").write_text(ON_THE_STAND_IN)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{CARDS}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_workers_are_counted_by_free_memory_and_spread_by_it(runner, monkeypatch):
    assert capacities() == {"GPU-aaa": 2, "GPU-bbb": 1, "GPU-ccc": 0, "GPU-ddd": 1}
    taken = Counter()
    for _ in range(4):
        taken[least_loaded(capacities(), taken)] += 1
    assert taken == +Counter(capacities())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1, GPU-aa,MIG-x")
    assert capacities() == {"1": 1, "GPU-aa": 2, "MIG-x": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("visible", "used"), [("0,1", ["0", "1"]), ("1,2", ["1"])])
def test_auto_starts_as_many_workers_as_the_gpus_hold(runner, cli, tmp_path, visible, used):
    result = cli(*RUN, *SOUND, CUDA_VISIBLE_DEVICES=visible, PYTEST_XDIST_AUTO_NUM_WORKERS="2")
    assert result.returncode == 0, result.stdout + result.stderr
    assert sorted(each.read_text() for each in tmp_path.glob("*.gpu")) == used


@pytest.mark.slow
def test_a_full_card_or_a_lost_context_fails_that_check_alone(runner, cli, tmp_path):
    result = cli(*RUN, "asserts", "fills", *SOUND, "-n1")
    assert result.returncode == 1
    results = json.loads((tmp_path / "r.json").read_text())
    (finding,), (problem,) = results["findings"], results["problems"]
    assert finding["name"] == "asserts" and "destroyed the GPU context" in finding["message"]
    assert problem.startswith("fills on cupy") and "ran out of memory" in problem
    assert [each["name"] for each in results["checks"] if each["counts"]["passed"] >= 72] == SOUND


@pytest.mark.slow
def test_after_a_lost_context_a_users_later_checks_run_in_a_new_process(runner, python, tmp_path):
    (tmp_path / "kernels.py").write_text(
        "import gpu_ops, cupy\n"
        "def asserts(x): return gpu_ops.doubled(cupy, x, gpu_ops.errors['asserts'])\n"
        "def sound(x): return gpu_ops.doubled(cupy, x)\n"
    )
    code = "import diffcheck, kernels\nfor each in kernels.asserts, kernels.sound:\n"
    result = python("-c", code + "    print(repr(diffcheck.check(each, 'sound0', framework='cupy', examples=20)))")
    assert ["FAILED" in line for line in result.stdout.splitlines()] == [True, False], result.stderr
    assert ": ok" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cupy", "torch", "jax"])
def test_asking_for_a_gpu_never_runs_on_the_cpu(backend, cli):
    result = cli("run", "relu", "--device=cuda", f"--backends={backend}", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 2
    assert "sees no CUDA GPU" in result.stderr or "is not installed" in result.stderr


def embedding_with_atomic_adds(lost_updates):
    random = np.random.default_rng(0)

    def embedding(table, ids):
        def backward(g):
            order, gradient = random.permutation(ids.size), np.zeros_like(table)
            order = order[random.random(ids.size) >= lost_updates]
            np.add.at(gradient, ids.ravel()[order], g.reshape(ids.size, table.shape[1])[order])
            return gradient

        return table[ids], backward

    return embedding


def test_atomic_adds_in_any_order_are_no_fault_but_a_lost_update_is():
    settings = {"like": "embedding", "framework": "numpy", "dtypes": "float32"}
    assert check(embedding_with_atomic_adds(0), **settings).ok
    assert not check(embedding_with_atomic_adds(0.01), **settings).ok


SWITCHES = """
import torch
from diffcheck.backends.torch.modes import gpu_precision
matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn

def state():
    def read(get):
        try:
            return get()
        except RuntimeError:
            return "refused"
    new = [each.fp32_precision for each in (matmul, cudnn.conv, cudnn.rnn, torch.backends.mkldnn.matmul)]
    old = [torch.get_float32_matmul_precision, lambda: matmul.allow_tf32, lambda: cudnn.allow_tf32]
    return [*new, *map(read, old), matmul.allow_bf16_reduced_precision_reduction]

for users in ("", "torch.set_float32_matmul_precision('medium')", "matmul.allow_tf32 = cudnn.allow_tf32 = False",
              "matmul.fp32_precision = cudnn.conv.fp32_precision = 'tf32'", "torch.backends.fp32_precision = 'tf32'"):
    exec(users)
    before = state()
    for tf32 in (False, True):
        with gpu_precision("cuda", tf32=tf32):
            assert (matmul.allow_tf32, cudnn.allow_tf32, state()[-1]) == (tf32, tf32, False), (users, state())
            assert all((each == "tf32") == tf32 for each in state()[:3]), (users, state())
        assert all(was in (now, "refused") for was, now in zip(before, state())), (users, before, state())
"""


@pytest.mark.slow
def test_torchs_precision_switches_are_set_and_restored_whichever_way_the_user_set_them(torch, python):
    result = python("-c", SWITCHES)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_tf32_is_recorded_in_the_fixture_and_set_by_the_repro(framework, tmp_path, monkeypatch):
    pytest.importorskip(framework)
    settings = {"framework": framework, "dtypes": "float32", "limits": Limits(forward_only=True), "examples": 5}
    finding = only_finding(check(lambda x: x + 1, "relu", precision="tf32", **settings))
    assert fixture.load(finding.save(tmp_path)).precision == ("tf32",)
    finding.subject.device = "cuda"
    assert {"torch": "allow_tf32 = True", "jax": "'tensorfloat32'"}[framework] in finding.repro()
    finding.subject.tf32 = False
    assert {"torch": "allow_tf32 = False", "jax": "'highest'"}[framework] in finding.repro()

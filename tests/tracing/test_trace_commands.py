"""check_numerics under compilers, repros, and real processes."""

import math
import re
import runpy
import sys

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner
from trace_helpers import caught, marked

import diffcheck
from diffcheck.cli import main

SCRIPT = """
import sys, torch
from layer import Model

assert __name__ == "__main__"
for fault in sys.argv[2:]:
    model = Model(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), eps=0 if fault == "optimizer" else 1e-8, fused=True)
    y = model(torch.tensor([1.0, 0.0]), fault)
    torch.nn.functional.mse_loss(y, torch.full([2], 1e30 if fault == "loss" else 0.0)).backward()  # loss
    optimizer.step()  # optimizer
print("finished", sys.argv[1])
sys.exit(0)
"""
LAYER = """
import torch

class Model(torch.nn.Linear):
    def forward(self, x, fault):
        x = super().forward(x) / (fault != "forward")  # forward
        return x + (x * 0 + (fault != "backward")).sqrt()  # backward
"""
ORIGINS = {
    "forward": ("divide, forward", "layer.py"),
    "backward": ("divide, backward (the gradient of sqrt)", "layer.py"),
    "loss": ("mse_loss, loss", "train.py"),
    "optimizer": ("fused_adam, optimizer", "train.py"),
}


@pytest.fixture
def script(tmp_path, torch):
    (folder := tmp_path / "project").mkdir()
    (folder / "layer.py").write_text(LAYER)
    (folder / "train.py").write_bytes(b"\xef\xbb\xbf" + SCRIPT.replace("\n", "\r\n").encode())
    return folder / "train.py"


@pytest.fixture
def in_process(monkeypatch):
    """Spares a test the seconds that torch takes to import."""
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda *arguments: CliRunner().invoke(main, ["trace", *map(str, arguments)])
    sys.modules.pop("layer", None)


@pytest.mark.slow
def test_an_unmodified_script_in_a_real_process(cli, script):
    result = cli("trace", "--counts", script, "--level", "none", *ORIGINS, DIFFCHECK_TRACE_LEVEL="1")
    assert result.returncode == 1
    for step, (role, (op, name)) in enumerate(ORIGINS.items(), 1):
        file = script.with_name(name)
        assert re.search(
            rf"born in {re.escape(f'{op}, from {file} line {marked(role, file)},')}.* step {step}", result.stderr
        )
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["finished", "--level"] in rows
    assert ["fused_adam", "optimizer", "float32", "5"] in rows


def test_level_0_stops_a_script_and_a_filter_makes_it_clean(in_process, script):
    result = in_process(script, "", "backward")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "NonFiniteError: Inf born in divide, backward" in result.stderr
    result = in_process("--skip-ops=div", script, "", "backward")
    assert (result.exit_code, result.output) == (0, "finished \n")


def test_wrong_usage(in_process, tmp_path):
    (tmp_path / "fails.py").write_text("raise KeyError('gone')")
    for arguments, message in [
        (["missing.py"], "does not exist"),
        (["--skip-roles=backwrd", tmp_path / "fails.py"], "Did you mean backward"),
        ([tmp_path / "fails.py"], "KeyError: 'gone'"),
    ]:
        result = in_process(*arguments)
        assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.slow
def test_jax_alone_in_a_fresh_process(python, jax):
    code = "import sys; sys.modules['torch'] = None; import diffcheck, jax\n"
    code += (
        "with diffcheck.trace():\n  diffcheck.traced(jax.jit(jax.grad(\n    lambda x: x ** 0.5)))(jax.numpy.zeros(()))"
    )
    assert "born in pow, backward (the gradient of pow), from <string> line 4" in python("-c", code).stderr


def test_the_log_of_a_process_that_dies_and_has_no_framework(python, tmp_path):
    code = """import os, sys; sys.modules.update(torch=None, jax=None); import diffcheck, numpy as np
with diffcheck.trace(1, log="run.jsonl") as block:
    np.log(block.watch(np.zeros(1))) + 1
    try:
        diffcheck.traced(abs)
    except diffcheck.UsageError as error:
        print(error, flush=True)
    os._exit(9)"""
    result = python("-c", code)
    assert (result.returncode, "traced needs jax" in result.stdout) == (9, True)
    assert [(each.op, each.line) for each in diffcheck.read_trace(tmp_path / "run.jsonl")] == [("log", 3), ("add", 3)]


@pytest.mark.slow
def test_check_numerics_inside_torch_compile(python, torch):
    # In a fresh process, so that its first use is inside the compiled function.
    code = """import diffcheck, torch
def f(x):
    diffcheck.check_numerics(x.log(), op="log", name="hidden")
    return x * 2
f = torch.compile(f, fullgraph=True, backend="aot_eager")
f(torch.ones(2, requires_grad=True)).sum().backward()
print("healthy")
f(torch.zeros(2, requires_grad=True))"""
    result = python("-c", code)
    assert result.stdout == "healthy\n"
    assert "NonFiniteError: Inf born in log, forward" in result.stderr
    assert "hidden, float32 [2] on cpu: 2 Inf" in result.stderr


@pytest.mark.slow
def test_check_numerics_inside_jax_jit(python, jax):
    code = """import sys; sys.modules["torch"] = None; import diffcheck, jax
f = jax.jit(jax.vmap(jax.grad(lambda x: diffcheck.check_numerics(jax.numpy.log(x), op="log", name="hidden"))))
print(f(jax.numpy.ones(2)))
try:
    f(jax.numpy.arange(2.0)).block_until_ready()
except jax.errors.JaxRuntimeError as error:
    print(error)
print(diffcheck.traced(jax.numpy.exp)(0.0))
with diffcheck.trace():
    for step in range(9):
        print("step", step)
        f(jax.numpy.arange(2.0)).block_until_ready()"""
    result = python("-c", code)
    assert result.stdout.startswith("[1. 1.]\n")
    assert "NonFiniteError: Inf born in log, forward, from <string> line 2" in result.stdout
    assert result.stdout.endswith("1.0\nstep 0\nstep 1\n")
    assert "\ndiffcheck.tracing.error.NonFiniteError: Inf born in log" in result.stderr


def test_a_block_takes_over_a_compiled_check(jax):
    function = jax.jit(lambda x: diffcheck.check_numerics(1 / x, op="divide"))
    assert caught(lambda: function(np.zeros(2))).origin.inf == 2
    with diffcheck.trace(1) as block:
        function(np.zeros(2))
    assert block.findings == 1


def test_check_numerics_returns_its_array_and_names_the_origin(torch):
    x = torch.ones(2, requires_grad=True)
    assert diffcheck.check_numerics(x) is x
    assert caught(lambda: diffcheck.check_numerics((x - 1).log() + 1, op="add")).origin.op == "log"


def hard(*shape):
    values = np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)
    values.flat[values.size // 3] = 0
    return values


def torch_optimizer(torch):
    weight = torch.tensor(hard(9, 7), requires_grad=True)
    weight.grad = weight.detach().clone()
    torch.optim.Adam([weight], eps=0, foreach=True).step()


FAULTS = {  # each with the number of elements that its inputs shrink to
    "torch divide": (lambda torch, _: torch.ones(8, 30, 1).bfloat16() / torch.tensor(hard(30, 30)).bfloat16(), 2),
    "torch matmul": (lambda torch, _: torch.tensor(hard(16, 16)).mul(1e20) @ torch.full((16, 16), 1e20), 2),
    "torch softmax": (lambda torch, _: torch.full((5, 9), -math.inf).softmax(1), 1),
    "torch in place": (lambda torch, _: torch.tensor(hard(40)).log_(), 1),
    "torch foreach": (lambda torch, _: torch_optimizer(torch), 3),
    "jax divide": (lambda jax, _: diffcheck.traced(lambda x: 1 / x)(hard(6, 6)), 1),
    "jax matmul": (lambda jax, _: diffcheck.traced(lambda x: jax.numpy.matmul(x, x))(hard(4, 4) * 1e20), 2),
    "numpy log": (lambda np, block: np.log(block.watch(hard(50, 3))), 1),
    "numpy backward": (lambda np, block: block.op("pow", hard(9), np.float32(0.5))[1](np.ones(9, np.float32)), 3),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_repro_is_shrunk_and_fails_by_itself(name, tmp_path, python):
    run, elements = FAULTS[name]
    framework = pytest.importorskip(name.split()[0])
    with pytest.raises(diffcheck.NonFiniteError) as raised, diffcheck.trace(repro=tmp_path / "it's here") as block:
        run(framework, block)
    script, stored = raised.value.repro, raised.value.repro.with_suffix(".safetensors")
    assert f"repro: {script}" in str(raised.value)
    arrays = safetensors.numpy.load_file(stored)
    assert sum(each.size for each in arrays.values()) == elements

    assert ("diffcheck" in script.read_text().replace(__file__, "")) == (name == "numpy backward")
    if name.startswith("jax"):  # its script changes jax's configuration
        result = python(script)
        assert (result.returncode, "result:" in result.stdout) == (1, True), result.stderr
        return
    assert exit_status(script) == 1
    safetensors.numpy.save_file({key: np.ones_like(each) for key, each in arrays.items()}, stored)
    assert exit_status(script) == 0


def exit_status(script):
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script))
    return stop.value.code

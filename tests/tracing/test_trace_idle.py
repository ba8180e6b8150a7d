"""A trace that has checked nothing doesn't pass for a clean one."""

import gc
import math
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import diffcheck
from diffcheck.cli import main

pytestmark = pytest.mark.filterwarnings("error:diffcheck checked nothing")

TRAINS = """import torch
w = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([w], 0.1)
for _ in range(2):
    w.exp().sum().backward()
    optimizer.step()
"""
IN_A_THREAD = "import diffcheck, threading, torch\n{}\n(thread := threading.Thread(target=work)).start(); thread.join()"


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(code, *flags):
        for framework in ("torch", "jax"):
            if framework in code:
                pytest.importorskip(framework)
        (tmp_path / "script.py").write_text(code)
        return CliRunner().invoke(main, ["trace", *flags, str(tmp_path / "script.py")], catch_exceptions=False)

    return run


@pytest.mark.filterwarnings("ignore:only_ops")
@pytest.mark.parametrize(
    ("code", "flags", "cause"),
    [
        ("", "", "no op on floating-point arrays"),
        ("import sys; sys.exit(0)\n" + TRAINS, "", "no op on floating-point arrays"),
        ("import torch; torch.arange(3) + 1", "", "no op on floating-point arrays"),
        ("import jax; jax.numpy.log(-1.0)", "", "diffcheck.traced"),
        (IN_A_THREAD.format("def work(): torch.zeros(1).log()"), "", "in this thread"),
        (TRAINS, "--steps=2:", "start at 2"),
        (TRAINS, "--steps=100 --level=3", "start at 100"),
        (TRAINS, "--only-ops=epx", "left out every op"),
        (TRAINS, "--skip-ops=*", "left out every op"),
        ("import torch; torch.zeros(1).log()", "--only-roles=backward", "left out every op"),
        ("import sys; sys.exit('')\n", "", "exited with ''"),
    ],
)
def test_the_command_fails(trace, code, flags, cause):
    result = trace(code, *flags.split())
    assert (result.exit_code, cause in result.stderr) == (2, True), result.output


@pytest.mark.parametrize(
    ("code", "flags"),
    [
        (TRAINS + "raise SystemExit", ""),
        (TRAINS, "--steps=1: --only-roles=optimizer"),
        (TRAINS, "--only-ops=exp"),
        ("import diffcheck, torch\nwith diffcheck.trace(): torch.ones(1)", ""),
        (IN_A_THREAD.format("def work():\n  with diffcheck.trace(): torch.ones(1)"), ""),
        ("import diffcheck; diffcheck.check_numerics(1.0)", ""),
        ("import diffcheck, jax; diffcheck.traced(jax.numpy.exp)(1.0)", ""),
        ("import diffcheck, jax; diffcheck.traced(jax.numpy.exp, level=1)(jax.numpy.ones(1))", ""),
        ("import diffcheck, jax; diffcheck.traced(lambda x: x + x * x)(jax.numpy.ones(1))", "--level=1 --skip-ops=mul"),
        ("import diffcheck, jax; jax.jit(diffcheck.traced(jax.numpy.exp))(1.0)", ""),
        ("import diffcheck, jax; jax.jit(lambda x: diffcheck.check_numerics(x))(1.0)", ""),
    ],
)
def test_every_way_to_check_counts(trace, code, flags):
    result = trace(code, *flags.split())
    assert (result.exit_code, result.output) == (0, "")


def test_an_exit_with_0_hides_no_harm(trace):
    assert trace("import sys, torch; x = torch.zeros(1).log(); sys.exit(0)").exit_code == 1


def test_a_block_warns_at_its_line():
    with pytest.warns(UserWarning, match="checked nothing.*block.watch") as caught, diffcheck.trace():
        np.log(np.zeros(1))
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="left out every op"), diffcheck.trace(skip_roles="forward") as block:
        np.log(block.watch(np.zeros(1)))


def test_a_block_waits_for_steps_that_are_ahead():
    def run(steps):
        block = diffcheck.trace(steps="2:")
        for _ in range(steps):
            with block:
                block.watch(np.ones(1)) + 1
                block.step()
        return block.counts.total()

    assert run(3) == 1
    with pytest.warns(UserWarning, match="start at 2"):
        run(2)
        gc.collect()


def test_a_traced_function_warns(jax):
    x = jax.numpy.zeros(1)
    with pytest.warns(UserWarning, match="function that returns arrays"):
        diffcheck.traced(lambda x: None)(x)
    with pytest.warns(UserWarning, match="no op matched lgo"), pytest.warns(UserWarning, match="left out every op"):
        diffcheck.traced(jax.numpy.log, only_ops="lgo")(x)
    with pytest.warns(UserWarning, match="start at 5"):
        diffcheck.traced(jax.numpy.log, steps=5)(x)
        gc.collect()
    assert diffcheck.traced(lambda x: diffcheck.check_numerics(x).size)(x) == 1


def test_check_numerics_says_what_it_lets_pass(monkeypatch):
    with pytest.warns(UserWarning, match="Convert them"):
        diffcheck.check_numerics(np.array([math.nan], object))
    monkeypatch.setenv("DIFFCHECK_TRACE_STEPS", "100:")
    with pytest.warns(UserWarning, match="let a NaN or Inf pass"):
        diffcheck.check_numerics(math.nan)


def test_check_numerics_warns_of_a_tensor_that_it_cannot_read(torch):
    with pytest.warns(UserWarning, match="can't read this Tensor of torch.float8"):
        diffcheck.check_numerics(torch.tensor([math.nan]).to(torch.float8_e5m2))
    assert diffcheck.check_numerics(torch.arange(2)).tolist() == [0, 1]

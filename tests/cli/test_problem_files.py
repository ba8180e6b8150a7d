"""KernelBench's format, and example calls on the command line."""

import shlex

import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.fc = torch.nn.Linear(features, features)

    def forward(self, x):
        return self.fc(x).tanh()

batch_size = {batch}
features = {features}

def get_inputs():
    return [torch.rand(batch_size, features)]

def get_init_inputs():
    return [features]
"""
SOLUTION = """
import os
import torch

features = {features}

class ModelNew(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.linear = torch.nn.Linear(size, size)

    def forward(self, x):
        y = torch.addmm(self.linear.bias, x.reshape(-1, features), self.linear.weight.T).tanh()
        return y * 1.01 if "FIXED" not in os.environ and ({wrong}) else y
"""


@pytest.fixture
def checked(cli, tmp_path):
    def run(wrong="False", batch=4, features=8):
        (tmp_path / "1_problem.py").write_text(
            PROBLEM.format(batch=batch, features=features), "utf-8-sig", newline="\r\n"
        )
        (tmp_path / "solution.py").write_text(SOLUTION.format(wrong=wrong, features=features))
        return cli("check", "solution.py", "--like", "1_problem.py", "--examples", 40)

    return run


@pytest.mark.long
def test_a_finding_at_smaller_sizes_replays_and_reproduces(checked, cli, python, tmp_path):
    result = checked("True", batch=2**20, features=2**16)
    assert result.returncode == 1 and "searched with each size cut to at most" in result.stdout
    assert "not tested: the problem's own sizes" in result.stdout
    command = shlex.split(result.stdout.partition("replay: diffcheck ")[2].splitlines()[0])
    assert [cli(*command, **each).returncode for each in ({}, {"FIXED": "1"})] == [1, 0]
    script = (tmp_path / command[1]).with_suffix(".py")
    assert [python(script, **each).returncode for each in ({}, {"FIXED": "1"})] == [1, 0]


@pytest.mark.long
def test_the_problems_own_sizes_run_once(checked):
    sound = checked(batch=1024, features=512)
    assert sound.returncode == 0 and "It also ran once at its own sizes." in sound.stdout, sound.stderr
    assert checked("x.shape[1] == 1536", batch=2, features=1536).returncode == 1


def test_a_file_of_another_format_is_an_error(cli, tmp_path):
    (tmp_path / "kernel.py").write_text("def f(x): return x")
    result = cli("check", "kernel.py", "--like", "kernel.py")
    assert result.returncode == 2 and "has no Model and no get_inputs" in result.stderr
    assert "can't be read" in cli("check", "kernel.py", "--like", "absent.py").stderr


def test_a_reference_and_its_example_by_name(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\nINPUTS = (np.float32([1, -2]),)\ndef plain(x): return abs(x)\ndef fast(x): return x + 0"
    )
    result = cli(
        "check",
        "mine:fast",
        "--like",
        "mine:plain",
        "--inputs",
        "mine:INPUTS",
        "--html",
        "page.html",
        "--json",
        "results.json",
    )
    command = shlex.split(result.stdout.partition("replay: diffcheck ")[2].splitlines()[0])
    assert result.returncode == cli(*command).returncode == 1
    assert "wrong output" in (tmp_path / "page.html").read_text() and cli("report", "results.json").stdout

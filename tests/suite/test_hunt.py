import json

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import make_subject

from diffcheck.cli import main
from diffcheck.core.protocols import Budget
from diffcheck.ops import CATALOGUE
from diffcheck.running.subject import Callee
from diffcheck.search.calls.oracle import CallOracle
from diffcheck.search.calls.source import CallSource
from diffcheck.search.explore import Search, explore
from diffcheck.suite.selection import seconds

OPS = """
import diffcheck

@diffcheck.op("x[...]")
def wrong_in_every_dtype(xp, x):
    return x * x, lambda g: g * x * 2 if x.dtype == "float64" else g * x * 9

@diffcheck.op("x[...]")
def broken(xp, x):
    raise KeyError("in the reference")
"""


def tanh_that_drifts(x):
    """Its error grows towards a size that no recipe aims at, and is a failure only near there."""
    wide = x.astype(np.float64)
    distance = np.log10(np.abs(wide).mean() / 4e11) if wide.size else np.inf
    y = np.tanh(wide)
    return (y * (1 + 2.1e-6 / (1 + (distance / 2) ** 2))).astype(x.dtype), lambda g: (g * (1 - y * y)).astype(x.dtype)


@pytest.mark.slow
def test_steering_climbs_to_a_fault_that_the_same_number_of_plain_cases_misses():
    def caught(steers):
        oracle = CallOracle(CATALOGUE["tanh"], make_subject("numpy", Callee(tanh_that_drifts, "subject"), "cpu"))
        return sum(
            bool(
                explore(
                    Search(CallSource(oracle.declared, oracle.subject), oracle),
                    "float32",
                    Budget(150, seed, steers=steers),
                ).findings
            )
            for seed in range(8)
        )

    assert caught(steers=True) >= caught(steers=False) + 3


@pytest.mark.slow
def test_a_hunt_comes_back_with_fresh_seeds_and_groups_what_has_one_cause(cli, tmp_path):
    (tmp_path / "mine.py").write_text(OPS)
    names = ("relu", "wrong_in_every_dtype", "sgd", "--module=mine", "--backends=numpy", "--dtypes=float32,float16")
    result = cli("run", *names, "--time=12s", "--seed=5", "-n2", "--json=r.json")
    assert result.returncode == 1, result.stdout + result.stderr
    results = json.loads((tmp_path / "r.json").read_text())
    assert len(results["checks"]) == 6
    assert {(each["name"], each["dtype"]) for each in results["findings"]} == {
        ("wrong_in_every_dtype", dtype) for dtype in ("float32", "float16")
    }
    assert "Seed 5: 1 finding." in result.stdout and "likewise in float16" in result.stdout
    assert max(check["cases"] for check in results["checks"]) > 2 * 60


@pytest.mark.slow
def test_an_error_in_one_check_is_reported_and_the_hunt_goes_on(cli, tmp_path):
    (tmp_path / "mine.py").write_text(OPS)
    names = ("broken", "relu", "--module=mine", "--backends=numpy", "--dtypes=float32")
    assert cli("run", *names, "--time=3s", "--seed=5", "-n0", "--json=r.json").returncode == 1
    results = json.loads((tmp_path / "r.json").read_text())
    assert ["in the reference" in each for each in results["problems"]] == [True]
    assert results["checks"][0]["cases"] > 2 * 60


@pytest.mark.slow
def test_a_hunt_without_a_seed_says_which_it_took(cli):
    results = [cli("run", "relu", "--backends=numpy", "--time=0.2", "-n0") for _ in range(2)]
    assert [each.returncode for each in results] == [0, 0]
    assert len({each.stdout.split("Seed ")[1] for each in results}) == 2


@pytest.mark.parametrize(("text", "count"), [("90", 90), ("90s", 90), ("30m", 1800), (" 30 min", 1800), ("1.5H", 5400)])
def test_durations(text, count):
    assert seconds(text) == count


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--time=0"], "90s, 30m or 2h"),
        (["--time=soon"], "90s, 30m or 2h"),
        (["--time=9999h"], "up to a week"),
        (["--paths=compiled"], "compile"),
        (["--paths=vmap", "--backends=numpy"], "Add the backend"),
    ],
)
def test_wrong_usage(arguments, says):
    result = CliRunner().invoke(main, ["run", "relu", *arguments])
    assert result.exit_code == 2
    assert says in result.output

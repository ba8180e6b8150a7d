"""The whole path: a fault is found, shrunk, saved, replayed as failing, and replayed as passing once it is gone."""

import planted_kernels
import pytest
from click.testing import CliRunner
from helpers import WITHOUT_DIFFCHECK, elements

import diffcheck
from diffcheck.cli import main

# kernel, op, framework, the most elements that its minimal case may have, and what the finding is called
PLANTED = [
    ("assigning_scatter", "embedding", "numpy", 3, "wrong gradient of table"),
    ("swapped_gates", "lstm", "torch", 13, "wrong output"),
    ("truncated_bptt", "lstm", "torch", 17, "wrong gradient of"),
    ("floored_derivative", "sigmoid", "numpy", 1, "wrong gradient of x"),
    ("softmax_without_max", "softmax", "torch", 1, "wrong"),
    ("one_pass_variance", "var", "jax", 2, "wrong output"),
    ("dropped_tail", "sum", "torch", 17, "wrong output"),
    ("zero_gradient", "tanh", "numpy", 1, "wrong gradient of x"),
    ("ignored_strides", "tanh", "torch", 4, "wrong output"),
    ("changed_input", "tanh", "torch", 1, "x was changed"),
    ("write_beside_the_input", "tanh", "numpy", 1, "x had memory round it overwritten"),
    ("shared_workspace", "tanh", "numpy", 2, "a second run gives another result"),
    ("stray_squeeze", "tanh", "torch", 1, "wrong shape of output"),
    ("wrong_dtype", "tanh", "torch", 1, "wrong dtype of output"),
    ("no_gradient", "tanh", "torch", 1, "no gradient of x"),
    ("crash_on_matrices", "tanh", "torch", 1, "crashes with RuntimeError"),
    ("unnormalised_gradient", "amax", "numpy", 2, "sums to the upstream gradient"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "like", "framework", "most", "title"), PLANTED, ids=[row[0] for row in PLANTED])
def test_found_shrunk_kept_and_replayed(name, like, framework, most, title, tmp_path, monkeypatch, python):
    pytest.importorskip(framework)
    kernel, settings = getattr(planted_kernels, name), {"framework": framework, "dtypes": ["float32"], "examples": 40}
    finding = diffcheck.check(kernel, like, **settings).findings[0]
    assert title in str(finding).splitlines()[0]
    assert elements(finding) <= most

    path = finding.save(tmp_path)
    replay = ["replay", str(path), "--subject", f"planted_kernels:{name}"]
    repro = ["-c", WITHOUT_DIFFCHECK, path.with_suffix(".py")]
    assert CliRunner().invoke(main, replay).exit_code == 1
    failing = python(*repro)
    assert failing.returncode == 1
    assert "matrices" in failing.stderr if "crash" in name else "expected" in failing.stdout, failing.stderr

    monkeypatch.setenv("FIXED", "1")
    assert CliRunner().invoke(main, replay).exit_code == 0
    passing = python(*repro)
    assert passing.returncode == 0, passing.stdout + passing.stderr
    if framework != "jax":  # it compiles every shape; test_check.py has sound jax kernels
        assert diffcheck.check(kernel, like, **settings).ok


def test_the_same_seed_gives_the_same_finding():
    first, second = (
        diffcheck.check(planted_kernels.floored_derivative, "sigmoid", dtypes="float32", seed=5) for _ in "12"
    )
    assert first.findings[0].repro() == second.findings[0].repro()
    assert first.counts == second.counts


def test_a_lambda_gets_a_fixture_and_a_repro_with_one_line_to_fill_in(tmp_path, python):
    finding = diffcheck.check(lambda x: -x, "relu", framework="numpy").findings[0]
    script = finding.save(tmp_path).with_suffix(".py")
    (line,) = [line for line in script.read_text().splitlines() if "FILL IN" in line]
    script.write_text(script.read_text().replace(line, "subject = lambda x: -x"))
    assert "expected" in python(script).stdout


def test_names_stay_text_in_a_repro(tmp_path, python):
    def kernel(x):
        return -x

    kernel.__name__ = 'a"""\nraise SystemExit("escaped")\n"""'
    script = diffcheck.check(kernel, "relu", framework="numpy").findings[0].save(tmp_path).with_suffix(".py")
    assert "'NoneType' object is not callable" in python(script).stderr

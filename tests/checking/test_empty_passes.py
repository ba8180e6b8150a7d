"""Nothing is ok, and nothing exits 0, without having been judged."""

import json
import shlex
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import WITHOUT_DIFFCHECK, with_gradient

import diffcheck
from diffcheck import Limits, Spec, UsageError, check, check_optimizer

QUICK = {"dtypes": "float32", "examples": 30}
KERNELS = """
import os, sys
import numpy as np

MENDED = "MENDED" in os.environ

def exits(x):
    return np.tanh(x) if MENDED else sys.exit()

def raises(x):
    if not MENDED:
        raise RuntimeError("not written yet")
    return np.tanh(x)

def raising_backward(g, x):
    raise RuntimeError("not written yet")

def backward(g, x):
    return g

def tanh(x):
    return np.tanh(x)

def a_fifth_off(x):
    return (np.tanh(x.astype(np.float32)) * (1 if MENDED else 1.1)).astype(x.dtype)
"""


@pytest.fixture
def kernels(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)


def replay_command(result):
    return shlex.split(result.stdout.split("replay: diffcheck ")[1].splitlines()[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "wrong"),
    [
        *(("silu", each) for each in ("output", "gradient of x")),
        *(("rms_norm", each) for each in ("output", "gradient of x", "gradient of weight")),
        *(("attention", each) for each in ("output", "gradient of q", "gradient of k", "gradient of v")),
    ],
)
def test_a_fifth_too_much_in_bfloat16_is_an_error(op, wrong, torch):
    def off(name, x):
        return with_gradient(x, lambda g: g * 1.2) if wrong == f"gradient of {name}" else x

    def output(y):
        return with_gradient(y, lambda g: g / 1.2) * 1.2 if wrong == "output" else y

    functional = torch.nn.functional
    kernel = {
        "silu": lambda x: output(functional.silu(off("x", x))),
        "rms_norm": lambda x, weight: output(functional.rms_norm(off("x", x), x.shape[-1:], off("weight", weight))),
        "attention": lambda q, k, v: output(functional.scaled_dot_product_attention(*map(off, "qkv", (q, k, v)))),
    }[op]
    assert wrong in check(kernel, op, dtypes="bfloat16", examples=3).findings[0].title


def test_one_ordinary_case_outside_the_allowance_is_no_failure():
    seen = []

    def tanh(x):
        seen.append(x.tobytes())
        return np.tanh(x) * np.float32(1 + 1e-6 * (seen[-1] == seen[1]))  # the first call is a probe

    report = check(tanh, "tanh", framework="numpy", **QUICK)
    assert report.ok and report.counts["undecided"] == 1


@pytest.mark.slow
def test_a_failure_inside_the_margin_replays_as_one(kernels, cli, python, tmp_path):
    found = cli("check", "kernels:a_fifth_off", "--like=tanh", "--framework=numpy", "--dtypes=bfloat16")
    assert found.returncode == 1 and "keep landing outside the allowance" in found.stdout
    command = replay_command(found)
    saved = tmp_path / command[1]
    assert "failed" in cli(*command).stdout
    assert (cli(*command).returncode, cli(*command, MENDED="1").returncode) == (1, 0)
    repro = ("-c", WITHOUT_DIFFCHECK, saved.with_suffix(".py"))
    assert (python(*repro).returncode, python(*repro, MENDED="1").returncode) == (1, 0)

    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"tight": False}))
    undecided = cli(*command)
    assert undecided.returncode == 1 and "no verdict: a result is outside its allowance" in undecided.stdout


def test_an_optimizer_that_keeps_landing_outside_the_allowance_fails(torch):
    report = check_optimizer(lambda params, lr: torch.optim.SGD(params, lr * 1.15), "sgd", dtypes="bfloat16")
    assert "keep landing" in report.findings[0].diagnosis[0]


def test_known_cases_add_up_to_no_pass():
    def norm(x):
        return np.sqrt((x * x).sum(-1))

    report = check(norm, "vector_norm", limits=Limits(values=(1e25, 1e30)), **QUICK)
    assert report.counts["known"] and not report.findings
    assert not report.ok and "cases passed" in report.problems[0]


def test_a_check_with_no_result_to_compare_is_no_pass():
    report = check(np.tanh, Spec("x[N]", lambda x: (), framework="numpy"), framework="numpy", **QUICK)
    assert not report.ok


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("path", ["forward", "second"])
def test_the_paths_that_take_tangents_judge_the_values_too(path, framework, tmp_path, python, monkeypatch):
    pytest.importorskip(framework)
    module = f"shifted_{framework}"
    source = f"import os, {'torch as xp' if framework == 'torch' else 'jax.numpy as xp'}\n"
    (tmp_path / f"{module}.py").write_text(source + "def f(x): return xp.tanh(x) + 100 * ('MENDED' not in os.environ)")
    monkeypatch.syspath_prepend(tmp_path)
    limits = Limits(sizes={"...": 2}, ranks=1)
    finding = check(__import__(module).f, "tanh", framework=framework, path=path, limits=limits, **QUICK).findings[0]
    assert finding.title == "wrong output"
    repro = ("-c", WITHOUT_DIFFCHECK, finding.save(tmp_path).with_suffix(".py"))
    assert (python(*repro).returncode, python(*repro, MENDED="1").returncode) == (1, 0)


def test_the_second_path_judges_the_first_gradient(torch):
    report = check(lambda x: torch.tanh(with_gradient(x, lambda g: g + 1)), "tanh", path="second", **QUICK)
    assert report.findings[0].title == "wrong gradient of x"


@pytest.mark.slow
@pytest.mark.parametrize("environment", [{"CXX": "false"}, {"TORCHDYNAMO_DISABLE": "1"}], ids=str)
@pytest.mark.long
def test_a_compiler_that_does_not_work_is_a_missing_requirement(environment, torch, cli, tmp_path):
    (tmp_path / "wrong.py").write_text("import torch\ndef f(x): return 2 * torch.tanh(x) + 1")
    result = cli("check", "wrong:f", "--like=tanh", "--path=compile", **environment)
    assert result.returncode == 2 and "C++ compiler" in result.stderr, result.stdout + result.stderr
    result = cli("run", "tanh", "--backends=torch", "--paths=compile", **environment)
    assert result.returncode == 2 and "C++ compiler" in result.stderr, result.stdout + result.stderr


def test_a_backward_that_returns_none_is_a_missing_gradient():
    assert check(lambda x: (np.tanh(x), lambda g: None), "tanh", **QUICK).findings[0].title == "no gradient of x"
    report = check(lambda a, b: a * b, "multiply", backward=lambda g, a, b: None, **QUICK)
    assert report.findings[0].title.startswith("no gradient of")


@pytest.mark.slow
def test_a_function_that_exits_has_crashed(kernels, cli, python, tmp_path):
    found = cli("check", "kernels:exits", "--like=tanh", "--framework=numpy")
    assert found.returncode == 1 and "it called sys.exit()" in found.stdout
    command = replay_command(found)
    assert (cli(*command).returncode, cli(*command, MENDED="1").returncode) == (1, 0)
    repro = (tmp_path / command[1]).with_suffix(".py")
    assert (python(repro).returncode, python(repro, MENDED="1").returncode) == (1, 0)


def test_other_code_that_exits_is_an_error(torch):
    def exits(*arrays):
        sys.exit(0)

    assert check(np.tanh, "tanh", backward=exits, **QUICK).findings
    assert check_optimizer(lambda params, lr: sys.exit(), "sgd", **QUICK).findings
    with pytest.raises(UsageError, match=r"sys.exit\(0\)"):
        check(np.tanh, Spec("x[N]", exits), **QUICK)
    with pytest.raises(UsageError, match=r"sys.exit\(0\)"):
        check(np.tanh, "tanh", limits=Limits(intended=diffcheck.Intended("why", "output", exits)), **QUICK)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    ["check quits:f --like tanh", "run tanh --module quits", "list --module quits", "stability quits:factory"],
)
def test_a_module_that_exits_on_import_is_an_error(arguments, cli, tmp_path):
    (tmp_path / "quits.py").write_text("import sys\nsys.exit()")
    result = cli(*arguments.split())
    assert result.returncode == 2 and "Can't import 'quits': it called sys.exit()" in result.stderr


@pytest.mark.slow
def test_a_declared_reference_that_exits_is_no_pass(cli, tmp_path):
    source = "import sys, diffcheck\n@diffcheck.op('x[...]')\ndef quitter(xp, x):\n    sys.exit(0)"
    (tmp_path / "ops.py").write_text(source)
    assert cli("run", "quitter", "--module=ops", "-n0").returncode == 1
    assert cli("export", "quitter", "--module=ops").returncode == 2


@pytest.mark.slow
@pytest.mark.long
def test_a_run_that_judges_nothing_is_no_pass_but_a_shard_of_it_may_be(torch, cli):
    arguments = ("run", "cholesky", "--backends=torch", "--dtypes=bfloat16", "-n0")
    whole = cli(*arguments)
    assert whole.returncode == 1 and "No case was judged. cholesky:" in whole.stdout
    assert [cli(*arguments, f"--shard={n}/2", f"--json={n}.json").returncode for n in (1, 2)] == [0, 0]
    assert cli("merge", "1.json", "2.json").returncode == 1
    beside = cli(*arguments, "relu")
    assert beside.returncode == 0 and "No case was judged of cholesky." in beside.stdout


@pytest.mark.slow
def test_a_suite_that_judges_nothing_is_no_pass_under_pytest(torch, pytester):
    arguments = ("-p", "diffcheck.suite.plugin", "--pyargs", "diffcheck.suite.test_catalogue", "--ops=cholesky")
    result = pytester.runpytest_subprocess(*arguments, "--backends=torch", "--dtypes=bfloat16")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["No case was judged.*"])


@pytest.mark.slow
def test_an_export_of_no_vectors_is_an_error(cli, tmp_path):
    source = "import diffcheck\nLIMITS = diffcheck.Limits(values=(100, 200), sizes={'...': 2})"
    (tmp_path / "narrow.py").write_text(source)
    result = cli("export", "exp", "--limits=narrow:LIMITS", "--dtypes=float32", "--examples=5")
    assert result.returncode == 2 and "No case of exp" in result.stderr


@pytest.mark.slow
def test_a_fixture_that_can_not_be_judged_is_no_pass(cli, tmp_path):
    finding = check(lambda x: np.exp(x) * 2, "exp", framework="numpy", **QUICK).findings[0]
    beyond = replace(finding, case=finding.case.with_inputs({"x": np.full_like(finding.case.args[0], 100)}))
    result = cli("replay", beyond.save(tmp_path), "--subject=numpy:exp")
    assert result.returncode == 1 and "none of its values can be judged" in result.stdout


@pytest.mark.slow
def test_the_fixture_of_a_forward_only_kernel_that_raised_passes_once_it_is_mended(kernels, cli):
    arguments = ("check", "kernels:raises", "--like=tanh", "--framework=numpy", "--examples=20")
    command = replay_command(cli(*arguments))
    assert (cli(*command).returncode, cli(*command, MENDED="1").returncode) == (1, 0)
    again = cli(*arguments, MENDED="1")
    assert again.returncode == 0 and "1 stored case was" in again.stdout


@pytest.mark.slow
@pytest.mark.parametrize("backward", ["backward", "raising_backward"])
def test_the_fixture_of_a_backward_does_not_pass_without_one(backward, kernels, cli):
    command = replay_command(cli("check", "kernels:tanh", "--like=tanh", f"--backward=kernels:{backward}"))
    result = cli(*(each for each in command if not each.startswith("--backward")))
    assert result.returncode == 1 and "no gradient of x" in result.stdout


def test_a_forward_only_kernel_that_raises_on_some_shapes_is_not_asked_for_gradients():
    def tanh(x):
        assert x.ndim != 1
        return np.tanh(x)

    assert [each.title for each in check(tanh, "tanh", framework="numpy").findings] == ["crashes with AssertionError"]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_reentrant_checkpoint_is_no_finding_and_no_pass(is_reentrant, torch):
    from torch.utils.checkpoint import checkpoint

    report = check(lambda x: checkpoint(torch.tanh, x, use_reentrant=is_reentrant), "tanh", **QUICK)
    assert not report.findings and report.ok != is_reentrant
    assert ("Pass use_reentrant=False" in str(report)) == is_reentrant

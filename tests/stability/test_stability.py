import json
import math
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from diffcheck import UsageError, check_stability
from diffcheck.cli import main
from diffcheck.optim import OPTIMIZERS
from diffcheck.stability.scenarios import SCENARIOS
from diffcheck.strategies.formats import FORMATS


def only(optimizer, scenario, **settings):
    (result,) = check_stability(optimizer, scenario, **{"framework": "numpy"} | settings).results
    return result


def problem(name):
    return SCENARIOS[name](np.random.default_rng(0), FORMATS["float32"], 100)


def test_the_scenarios_are_as_documented():
    def scale(name, step):
        return problem(name).gradient(problem(name).start, step).std()

    assert [round(np.log10(scale("extreme", step))) for step in (0, 19, 20, 99)] == [0, 0, 1, 4]
    assert scale("vanishing", 99) < FORMATS["float32"].subnormal
    assert scale("limits", 99) > FORMATS["float32"].max / 32
    for name in ("ill-conditioned", "rotated"):
        hessian = np.array([problem(name).gradient(unit.reshape(2, 5), 0).ravel() for unit in np.eye(10)])
        assert np.linalg.eigvalsh(hessian) == pytest.approx([0.001] * 9 + [1000])
        assert (np.count_nonzero(hessian) > 10) == (name == "rotated")
    assert problem("noisy").start.size == 50
    sparse = problem("sparse")
    first, second = (sparse.gradient(sparse.start, step) != 0 for step in (0, 1))
    assert (first.size, first.sum(), second.sum()) == (100, 10, 10)
    assert (first != second).any()


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_sgd_explodes_on_the_quadratic_at_too_high_a_rate_only(backend):
    pytest.importorskip(backend)
    fast, slow = (only("sgd", "ill-conditioned", framework=backend, hyperparameters={"lr": lr}) for lr in (0.01, 0.001))
    assert (fast.passed, fast.cause, fast.step, fast.blame) == (False, "exploded", 11, "hyperparameters")
    assert fast.max_param_norm > 1e10
    assert "the hyperparameters are the cause" in str(fast)
    assert slow.passed
    assert len(slow.losses) == 101
    assert slow.final_loss < slow.losses[0] / 1000


def test_an_optimizer_that_never_moves_its_parameters_fails_every_scenario(torch):
    def on_copies(params, lr):
        return torch.optim.Adam([each.detach().clone() for each in params], lr)

    report = check_stability(on_copies, like="adam", tolerance=0, min_progress=0)
    assert not report
    assert [(each.cause, each.blame) for each in report.results] == [("too little progress", "implementation")] * 7


def test_a_users_optimizer_needs_no_reference_and_keeps_its_own_defaults(torch):
    assert check_stability(torch.optim.Adam, ["noisy", "sparse"]).ok
    result = only(lambda params, lr=0.01: torch.optim.SGD(params, lr), "rotated", framework=None, like="sgd")
    assert (result.cause, result.blame) == ("exploded", "hyperparameters")


def test_going_non_finite_is_reported_with_its_step_and_count(torch):
    result = only("adam", "sparse", framework="torch", dtype="float16")
    assert (result.cause, result.step) == ("went non-finite", 1)
    assert result.non_finite >= 90


def test_a_crash_fails_and_a_refusal_is_no_pass(torch):
    class Broken(torch.optim.SGD):
        def step(self):
            raise RuntimeError("no kernel")

    assert "crashed at step 1" in str(only(Broken, "noisy", framework="torch"))
    report = check_stability(lambda params: torch.optim.SGD(params, -1), "noisy")
    assert (report.ok, report.results[0].cause) == (False, "unsupported")


@pytest.mark.parametrize(
    ("settings", "cause", "blame"),
    [
        ({}, None, None),
        ({"tolerance": 1.0}, "too little progress", "hyperparameters"),
        ({"min_progress": 0.5}, "too little progress", "hyperparameters"),
        ({"max_norm": 1.0}, "exploded", "hyperparameters"),
        ({"dtype": "bfloat16", "hyperparameters": {"lr": 1e-7}}, "too little progress", "dtype"),
    ],
)
def test_each_setting_counts(settings, cause, blame):
    result = only("adam", "noisy", **settings)
    assert (result.cause, result.blame) == (cause, blame)


@pytest.mark.parametrize(
    ("optimizer", "settings", "message"),
    [
        ("sgd", {"scenarios": "noise"}, "Valid names: extreme, ill-conditioned, limits, noisy"),
        ("sgd", {"hyperparameters": {"momentum": 1.5}}, "1.5 is no valid momentum.*momentum: from 0 to below 1"),
        ("sgd", {"hyperparameters": {"betas": (0.9, 0.99)}}, "Unknown hyperparameter 'betas'.*lr: 0 or more"),
        ("sgd", {"hyperparameters": {"lr": float("nan")}}, "no valid lr"),
        ("sgd", {"steps": 0}, "from 1 to"),
        ("sgd", {"tolerance": -1}, "from 0 up"),
        ("sgd", {"dtype": "int8"}, "Valid names: bfloat16"),
        ("adm", {}, "Did you mean adam"),
    ],
)
def test_wrong_usage(optimizer, settings, message):
    with pytest.raises(UsageError, match=message):
        check_stability(optimizer, **settings)


def test_the_command_prints_a_table_and_keeps_the_curves(tmp_path):
    arguments = ["stability", "sgd", "adam", "--backends", "numpy", "--json", tmp_path / "curves.json"]
    result = CliRunner().invoke(main, [*map(str, arguments), "--scenario", "ill-conditioned,noisy", "--lr", "0.01"])
    assert result.exit_code == 1
    assert ["sgd", "numpy", "exploded"] in [line.split()[:3] for line in result.output.splitlines()]
    document = json.loads((tmp_path / "curves.json").read_text())
    assert (document["format"], document["version"]) == ("diffcheck-stability", 1)
    assert [(each["passed"], len(each["losses"])) for each in document["results"]] == [(False, 12), *[(True, 101)] * 3]


@pytest.mark.parametrize(
    ("arguments", "status", "printed"),
    [
        ("adam --set betas=0.8,0.9 --set amsgrad=true --scenario noisy", 0, "1 passed"),
        ("sgd", 0, "The reference shares 1 of the 1 failures"),
        ("sgd --scenario limits", 1, "the hyperparameters are the cause"),
        ("adam --set betas", 2, "NAME=VALUE"),
        ("adam --set lr=fast", 2, "'fast' is no valid lr"),
        ("--scenario sprase", 2, "Did you mean sparse"),
    ],
)
def test_the_commands_arguments(arguments, status, printed):
    result = CliRunner().invoke(main, ["stability", "--backends", "numpy", *arguments.split()])
    assert (result.exit_code, printed in result.output) == (status, True), result.output


@pytest.fixture
def factories(torch, tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(
        "import torch\n"
        "def overshoots(params, lr=1e-3): return torch.optim.SGD(params, lr * 1e14)\n"
        "def takes_anything(params, lr=0.01, clip=None): return torch.optim.SGD(params, lr)\n"
        "def refuses(params): raise ValueError('only vectors')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("factories", None)


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("flags", "section", "name", "stored"),
    [
        ("--max-norm=inf", "settings", "max_norm", "inf"),
        ("--tolerance=inf", "settings", "tolerance", "inf"),
        ("--lr=nan", "hyperparameters", "lr", "nan"),
        ("--set=clip=-1e999", "hyperparameters", "clip", "-inf"),
        ("--set=clip=1,{(1,2):[1e999]}", "hyperparameters", "clip", [1, {"(1, 2)": ["inf"]}]),
    ],
)
def test_saved_results_are_strict_json(factories, tmp_path, flags, section, name, stored):
    arguments = ["stability", "factories:takes_anything", "--scenario=noisy", flags, f"--json={tmp_path / 'out'}"]
    CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert strict((tmp_path / "out").read_text())[section][name] == stored


@pytest.mark.parametrize("infinity", ['"inf"', "Infinity"])
def test_a_page_is_made_of_either_spelling_of_infinity(tmp_path, infinity):
    pytest.importorskip("plotly")
    saved, page = tmp_path / "saved.json", tmp_path / "page.html"
    flags = ["--backends=numpy", "--scenario=ill-conditioned", "--lr=9", "--max-norm=inf", f"--json={saved}"]
    CliRunner().invoke(main, ["stability", "sgd", *flags])
    document = strict(saved.read_text())
    document["results"][0]["losses"][-1] = math.inf
    saved.write_text(json.dumps(document).replace("Infinity", '"inf"').replace('"inf"', infinity))
    assert CliRunner().invoke(main, ["report", str(saved), f"--html={page}"]).exit_code == 0
    (trial,) = strict(re.search(r'data-chart="losses"><script[^>]*>(.*?)</script>', page.read_text("utf-8"))[1])
    assert (trial["cause"], trial["losses"][-1]) == ("went non-finite", "inf")


@pytest.mark.parametrize("code", [None, 0, 3])
def test_an_optimizer_that_exits_has_crashed(torch, code):
    class Quits(torch.optim.SGD):
        def step(self):
            sys.exit(code)

    for factory in (Quits, lambda params: sys.exit(code)):
        report = check_stability(factory, "noisy", framework="torch")
        assert (report.ok, report.results[0].cause, f"sys.exit({code})" in str(report)) == (False, "crashed", True)


def test_no_scenario_means_all():
    assert len(check_stability("adam", [], framework="numpy", steps=2).results) == len(SCENARIOS)


def test_one_optimizers_pass_does_not_cover_for_another(factories, monkeypatch):
    result = CliRunner().invoke(main, ["stability", "adam", "factories:refuses", "--scenario=noisy"])
    assert (result.exit_code, "factories:refuses refused every scenario" in result.output) == (1, True)
    monkeypatch.setitem(OPTIMIZERS, "sgd", replace(OPTIMIZERS["sgd"], bindings={}))
    result = CliRunner().invoke(main, ["stability", "adam", "sgd", "--backends=torch", "--scenario=noisy"])
    assert (result.exit_code, "sgd has no torch binding" in result.output) == (2, True)


@pytest.mark.parametrize(("like", "blamed"), [(["--like=sgd"], "implementation is the cause"), ([], "exploded")])
def test_with_no_scenario_named_a_failure_counts_unless_the_reference_shares_it(like, blamed, factories):
    result = CliRunner().invoke(main, ["stability", "factories:overshoots", "--steps=20", *like])
    assert (result.exit_code, blamed in result.output) == (1, True), result.output

"""A framework that a plug-in describes is run, checked, replayed and reproduced."""

import os
import threading

import numpy as np
import pytest
import tiny
from helpers import SUPPORT, only_finding

import diffcheck
from diffcheck.core.case import Case, Unsupported
from diffcheck.plugin import Plugin
from diffcheck.running.registry import find_backend
from diffcheck.running.subject import Callee

FEW = {"dtypes": "float32", "examples": 8}


@pytest.mark.slow
def test_a_run_finds_the_planted_faults_and_their_repros_need_no_diffcheck(install, cli, python, tmp_path):
    install("tiny", "tiny_plugin:Tiny")
    found = {"PYTHONPATH": os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")])}
    names = "sin,cos,abs,square,relu,leaky_relu,flip,tanh,sgd"
    result = cli("run", names, "--backends=tiny", "--dtypes=float32", "--effort=quick", "--examples=8", "-n0", **found)
    for expected in (
        "cos on tiny, float32: wrong gradient of x",
        "abs on tiny, float32: crashes with ProcessDied\n  x = -1.",
        "square on tiny, float32: x was changed",
        "leaky_relu on tiny, float32: wrong output",
        "sgd on tiny, float32: wrong parameter",
        "tiny has no binding for tanh.",
        "kept their defaults: leaky_relu(negative_slope), sgd(momentum,",
        "tiny refused flip: it doesn't take the arguments of the array API standard",
    ):
        assert expected in result.stdout, result
    assert result.returncode == 1 and not any(f"{name} on tiny" in result.stdout for name in ("sin", "\nrelu", "flip"))
    for path in {each.name.split("-")[0]: each for each in tmp_path.glob("diffcheck-findings/*.py")}.values():
        assert "diffcheck" not in path.read_text()
        faulty, fixed = (python(path, **found | each) for each in ({}, {"FIXED": "1"}))
        assert faulty.returncode and not faulty.stderr and not fixed.returncode, (faulty, fixed)
    assert cli("replay", *tmp_path.glob("diffcheck-findings/cos*.json"), **found).returncode == 1


def test_a_function_is_taken_for_the_framework_that_it_names(install):
    install("tiny", "tiny_plugin:Tiny")
    report = diffcheck.check(lambda x: tiny.sin(x), "sin", dtypes="float32,float64", examples=8)
    assert report.ok and report.subject.endswith("on tiny")
    assert "other layouts than contiguous" in report.not_tested
    assert any("float64 comes back as float32" in each for each in report.not_tested)


def test_a_crash_of_a_users_function_is_a_finding_unasked(plugin):
    finding = only_finding(
        diffcheck.check(
            lambda x: tiny.abs(x),
            "relu6",
            framework="tiny",
            dtypes="float32",
            examples=1,
            limits=diffcheck.Limits(values=(-3, -2)),
        )
    )
    assert "crashes with ProcessDied" in finding.headline


@pytest.mark.slow
def test_isolation_that_is_asked_for(plugin):
    report = diffcheck.check(tiny.cos, "cos", framework="tiny", isolate=True, strict=True, **FEW)
    assert "wrong gradient of x" in only_finding(report).headline


def test_against_a_numpy_reference(plugin, python, tmp_path):
    example = (tiny.Tensor(np.linspace(-1, 1, 4, dtype=np.float32)),)
    assert diffcheck.check(tiny.sin, np.sin, inputs=example, examples=8).ok
    finding = only_finding(diffcheck.check(tiny.cos, np.cos, inputs=example, examples=8))
    assert "the gradient of x disagrees" in finding.headline
    result = python(finding.save(tmp_path).with_suffix(".py"), PYTHONPATH=str(SUPPORT))
    assert result.returncode == 1 and result.stdout.startswith("got ")


@pytest.mark.slow
def test_a_repro_in_bfloat16(plugin, python, tmp_path):
    report = diffcheck.check(tiny.sin, "cos", framework="tiny", dtypes="bfloat16", examples=4)
    result = python(report.findings[0].save(tmp_path).with_suffix(".py"), PYTHONPATH=str(SUPPORT))
    assert result.returncode == 1 and result.stdout.startswith("got "), result


def test_a_users_optimizer(plugin):
    report = diffcheck.check_optimizer(lambda params, lr: 3 * lr, "sgd", framework="tiny", **FEW)
    assert "on tiny, float32: wrong parameter" in report.findings[0].headline


def test_a_property_that_it_cannot_judge_is_no_pass(plugin):
    report = diffcheck.check(tiny.sin, "sin", framework="tiny", require="fresh-outputs", **FEW)
    assert not report.ok and report.problems == ["fresh-outputs is required, but tiny can't judge it"]


def test_without_a_vjp_only_the_forward_pass_is_checked(plugin):
    class Forward(plugin):
        name, package, vjp = "forward", "tiny", Plugin.vjp

    report = diffcheck.check(tiny.cos, "cos", framework="forward", **FEW)
    assert report.ok and any("gradient" in each for each in report.not_tested)
    assert diffcheck.check(tiny.sin, "cos", framework="forward", **FEW).findings


def subject_of(function, origin=None):
    return find_backend("tiny").subject(Callee(function, origin), "cpu", find_backend("tiny").route())


def case_of(*values):
    return Case.of("sin", "float32", {"x": np.array(values, np.float32)}, {})


def test_a_function_that_waits_for_a_thread_runs_unguarded_and_says_so(plugin, monkeypatch):
    monkeypatch.setattr("diffcheck.adapter.guard._STILL_SECONDS", 0.03)
    home = os.getpid()

    def waiting(x):
        return tiny.sin(x) if os.getpid() == home else threading.Event().wait()

    with subject_of(waiting, "waiting") as subject:
        assert subject.run(case_of(0)).results and "doesn't run in a forked process" in subject.notes[0]


def test_a_framework_that_dies_of_any_fork_is_not_blamed(plugin):
    class Fragile(plugin):
        name, package = "tiny", "tiny"

        @staticmethod
        def after_fork():
            os._exit(1)

    with subject_of(tiny.sin) as subject:
        assert subject.run(case_of(0)).results and subject.notes


def test_a_death_that_an_earlier_call_caused_is_told_apart(plugin):
    calls = []

    def damaging(x):
        calls.append(x)
        return os._exit(3) if calls[1:] else x

    with subject_of(damaging) as subject:
        subject.run(case_of(0))
        with pytest.raises(Exception, match="exit status 3, but not as the first call"):
            subject.run(case_of(0))


def test_a_case_on_which_an_op_is_too_slow_is_not_judged(plugin, monkeypatch):
    monkeypatch.setattr("diffcheck.adapter.guard._STILL_SECONDS", 0.03)
    monkeypatch.setattr("diffcheck.adapter.guard._MOST_WORK", 0.05)
    with subject_of(tiny.slow_sin) as subject:
        with pytest.raises(Unsupported, match="too slow"):
            subject.run(case_of(*range(2000)))
        assert subject.run(case_of(0)).results

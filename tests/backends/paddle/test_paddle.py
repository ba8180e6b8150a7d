"""Paddle's faults are found unaided. A test of one skips where it has been fixed."""

import numpy as np
import pytest
from helpers import only_finding

import diffcheck
from diffcheck.findings import fixture
from diffcheck.ops import CATALOGUE
from diffcheck.optim import OPTIMIZERS
from diffcheck.running.registry import find_backend
from diffcheck.search.calls.generate import ordinary_case
from diffcheck.search.replay import own_search, replay_own

pytestmark = pytest.mark.slow
FEW = {"dtypes": "float32", "examples": 24}


def test_each_binding_is_right_on_an_ordinary_case(paddle):
    backend = find_backend("paddle")
    bound = [op for op in CATALOGUE.values() if backend.implements(op)]
    assert len(bound) >= 60 and all(backend.implements(OPTIMIZERS[name]) for name in ("sgd", "adam", "adamw"))
    statuses = {}
    for op in bound:
        oracle = own_search(op.name, "paddle").oracle
        with oracle.subject:
            statuses[op.name] = str(oracle.assess(ordinary_case(op, "float32", gradients=True)).verdict.status)
    assert {name for name, status in statuses.items() if status != "passed"} == set()


def test_a_run_writes_repros_that_fail_alone(paddle, cli, python, tmp_path):
    if paddle.nn.functional.log_softmax(paddle.to_tensor([0.0, -100]))[1] == -100:
        pytest.skip("log_softmax no longer clamps")
    result = cli("run", "log_softmax,prod,exp", "--backends=paddle", "--dtypes=float32", "--effort=quick", "-n0")
    assert result.returncode == 1 and "Seed 0: 3 findings." in result.stdout, result  # the clamp spoils a gradient too
    assert "got -64" in result.stdout and "gradient of x at [0]: got nan, expected 1" in result.stdout
    (path,) = tmp_path.glob("diffcheck-findings/prod*.py")
    repro = python(path)
    assert repro.returncode == 1 and repro.stdout.startswith("got nan, expected 1.0")
    assert replay_own(fixture.load(stored := path.with_suffix(".json")), stored).finding is not None


def test_a_function_against_the_catalogue(paddle):
    report = diffcheck.check(lambda x: paddle.tanh(x), "tanh", dtypes="float32,bfloat16", examples=24)
    assert report.ok and report.subject.endswith("on paddle")
    assert any(each.startswith("bfloat16, which is refused") for each in report.not_tested)
    detached = diffcheck.check(lambda x: x * paddle.assign(x).detach(), "square", framework="paddle", **FEW)
    assert "wrong gradient of x" in only_finding(detached).headline


@pytest.mark.parametrize("reference", ["torch", "numpy"])
def test_a_function_against_a_reference(paddle, reference):
    xp, example = pytest.importorskip(reference), (paddle.to_tensor(np.linspace(-1, 1, 6, dtype=np.float32)),)
    assert diffcheck.check(lambda x: paddle.sin(x) * x, lambda x: xp.sin(x) * x, inputs=example, **FEW).ok
    example = (xp.linspace(-1, 1, 6, dtype=xp.float32),)  # the reference's arrays serve too
    report = diffcheck.check(lambda x: paddle.sin(x) * x.detach(), lambda x: xp.sin(x) * x, inputs=example, **FEW)
    headline = only_finding(report).headline
    assert "on paddle, float32" in headline and "gradient of x" in headline


def test_an_optimizer(paddle):
    def descent(params, lr):
        return paddle.optimizer.SGD(lr, params)

    assert diffcheck.check_optimizer(descent, "sgd", **FEW, framework="paddle").ok
    report = diffcheck.check_optimizer(lambda params, lr: paddle.optimizer.Momentum(lr, 0.5, params), "sgd", **FEW)
    assert "on paddle, float32: wrong parameter" in report.findings[0].headline

"""A large case that is plainly wrong fails after a few samples. Here the limit is lowered, so that small ones count."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_case, only_finding, softmax

from diffcheck import Limits, check
from diffcheck.checking.prepare import Request, prepare
from diffcheck.core.slot import OUTPUT
from diffcheck.core.verdict import SAVED_LOGSUMEXP, Kind, Mismatch
from diffcheck.native.precision import STRICT
from diffcheck.ops import CATALOGUE
from diffcheck.oracle import blockwise
from diffcheck.oracle.allowance import FULL_SAMPLES, GLANCE_SAMPLES, QUICK_SAMPLES
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.neighbours import Neighbours
from diffcheck.search.calls.conditions import Conditions
from diffcheck.search.calls.oracle import CallOracle
from diffcheck.search.calls.source import CallSource
from diffcheck.search.excuses import FaultModel, explained_by
from diffcheck.search.triage import quietly
from diffcheck.strategies.formats import FORMATS

ROWS = np.random.default_rng(0).normal(size=(400, 50))


@pytest.fixture(autouse=True)
def all_is_large(monkeypatch):
    monkeypatch.setattr("diffcheck.oracle.blocks.BLOCK_ELEMENTS", 10_000)


def assessed(function, x=ROWS, upstream=None, **how):
    oracle = prepare(Request(function, "softmax", framework="numpy", dtypes="float32")).search.oracle
    case = make_case("softmax", x=x, upstream=x[::-1], options={"axis": -1})
    return oracle.assess(case if upstream else case.with_upstream(), **how)


def scaled(part, gain, of_gradient=1.0):
    def function(x):
        y, vjp = softmax(x)
        y = y.copy()
        y[part] *= gain
        return y, lambda g: vjp(g) * of_gradient

    return function


@pytest.mark.parametrize(
    ("part", "gain", "most"),
    [(np.s_[:2], 1.0001, QUICK_SAMPLES), (np.s_[:1, :1], 1.1, QUICK_SAMPLES), (np.s_[:1, :1], 1.0001, FULL_SAMPLES)],
    ids=["many elements", "one that is far off", "one that is near"],
)
def test_only_a_doubtful_failure_takes_every_sample(part, gain, most):
    verdict = assessed(scaled(part, gain)).verdict
    assert verdict.status == "failed" and most - QUICK_SAMPLES < verdict.samples <= most


def test_a_result_that_is_still_in_doubt_is_called_neither_wrong_nor_right():
    function = scaled(np.s_[:1, :1], 1.0001, of_gradient=2.0)
    assert len(assessed(function, upstream=True, quick=True).errors) == 2
    verdict = assessed(function, upstream=True).verdict
    assert [str(each.slot) for each in verdict.mismatches] == list(map(str, verdict.compared)) == ["gradient of x"]


def test_an_excuse_that_needs_more_samples_gets_them():
    def from_logsumexp(x):
        top = x.max(-1, keepdims=True)
        return np.exp(x - (top + np.log(np.exp(x - top).sum(-1, keepdims=True))))

    x = np.random.default_rng(0).normal(size=(20_000, 1)) * 1e5 + np.zeros(2)
    assert assessed(from_logsumexp, x, quick=True).errors
    assessment = assessed(from_logsumexp, x)
    assert not assessment.errors and {excuse for excuse, _ in assessment.excused} == {SAVED_LOGSUMEXP}


@pytest.mark.parametrize(("gain", "is_settled"), [(1, False), (1.5, True)])
def test_an_error_within_the_noise_of_a_known_fault_is_not_settled(gain, is_settled):
    op, case = CATALOGUE["exp"], make_case("exp", x=ROWS).with_upstream()
    model = FaultModel("coarse", "coarse", op, replace(STRICT, computed_in="bfloat16"))
    expectation = Expectation(op, case, samples=QUICK_SAMPLES)
    expectation.neighbours, expectation.excuser = Neighbours(), partial(explained_by, [model], samples=GLANCE_SAMPLES)
    coarse = FORMATS["bfloat16"].round(np.exp(ROWS) * gain).astype(np.float32)
    with quietly():
        (mismatch,) = expectation.compare({OUTPUT: coarse}).mismatches
    assert mismatch.excess > 64 and mismatch.is_settled == is_settled


def test_the_sums_over_all_blocks_take_no_sample_after_it(torch, monkeypatch):
    def twice(logits, target):
        return 2 * torch.nn.functional.cross_entropy(logits, target)

    oracle = prepare(Request(twice, "cross_entropy", dtypes="float32")).search.oracle
    monkeypatch.setattr(blockwise._Sums, "_simulate", None)
    errors = oracle.assess(make_case("cross_entropy", logits=ROWS, target=np.arange(400) % 50)).errors
    assert [str(each.slot) for each in errors] == ["gradient of logits"]


def test_shrinking_counts_the_scores_of_attention():
    def cost(length):
        q = np.ones((1, 1, length, 1))
        return CallSource(CATALOGUE["attention"], None).cost(make_case("attention", q=q, k=q, v=q))

    assert cost(8) == 1 and 200 < cost(4096) < 1000


def test_a_case_that_is_too_large_to_shrink_is_judged_once(monkeypatch):
    monkeypatch.setattr("diffcheck.search.calls.source._LARGEST_SHRUNK", 10_000)
    judged, assess = [], CallOracle.assess
    monkeypatch.setattr(CallOracle, "assess", lambda *given, **how: judged.append(1) or assess(*given, **how))
    limits = Limits(sizes={"...": 400, "N": 50}, ranks=2)
    report = check(scaled(np.s_[:2], 2), "softmax", framework="numpy", dtypes="float32", examples=1, limits=limits)
    assert "too large to shrink" in only_finding(report).diagnosis[-1] and len(judged) == 1


@pytest.mark.parametrize(("most", "is_varied"), [(2**25, True), (10_000, False)])
def test_the_values_of_a_huge_input_are_not_varied(most, is_varied, monkeypatch):
    monkeypatch.setattr("diffcheck.search.calls.conditions._LARGEST_VARIED", most)
    case = make_case("softmax", x=ROWS, options={"axis": -1})
    probe = SimpleNamespace(case=case, mismatch=Mismatch(Kind.VALUE, OUTPUT), passes=lambda case: True)
    assert bool(list(Conditions(CATALOGUE["softmax"], probe).values())) == is_varied


@pytest.mark.parametrize("step", ["shrink", "diagnose"])
def test_a_finding_is_kept_when_the_memory_runs_out_after_it(step, monkeypatch):
    monkeypatch.setattr(f"diffcheck.search.explore.{step}", lambda *given: np.empty(2**60, np.uint8))
    report = check(lambda x: 2 * np.exp(x), "exp", framework="numpy", dtypes="float32", examples=1)
    assert only_finding(report).diagnosis == ("the memory ran out, so the case is not shrunk",)

from dataclasses import replace

import numpy as np
import pytest
from helpers import WITHOUT_DIFFCHECK, make_case

from diffcheck.case import Outcome
from diffcheck.findings import fixture
from diffcheck.findings.known_deviations import DEVIATIONS
from diffcheck.ops import CATALOGUE
from diffcheck.oracle.expectation import Expectation
from diffcheck.search.explore import Budget, explore
from diffcheck.search.generate import ordinary_case
from diffcheck.search.replay import own_triage, replay_case

each_deviation = pytest.mark.parametrize("deviation", DEVIATIONS, ids=lambda each: each.name)


def triage_and_case(deviation):
    pytest.importorskip(deviation.backend)
    case = fixture.load(deviation.fixture).case
    return own_triage(CATALOGUE[case.op], deviation.backend, "cpu"), case


@each_deviation
def test_its_fixture_needs_this_very_deviation(deviation):
    triage, case = triage_and_case(deviation)
    replayed = replay_case(triage, case)
    if replayed.finding is None:
        pytest.skip("it doesn't reproduce with this version or processor")
    assert replayed.finding.excuse == deviation.name
    assert replay_case(replace(triage, deviations=[]), case).status == "failed"
    assert replay_case(replace(triage, strict=True), case).status == "failed"


@each_deviation
def test_it_does_not_mask_another_fault_in_its_ops(deviation, monkeypatch):
    pytest.importorskip(deviation.backend)
    dtype = "float16" if deviation.dtypes == ("bfloat16", "float16") else deviation.dtypes[0]
    for name in deviation.ops:
        triage = own_triage(CATALOGUE[name], deviation.backend, "cpu")

        def negated(case, run=triage.subject.run, **settings):
            return Outcome({slot: np.asarray(-values) for slot, values in run(case, **settings).results.items()})

        monkeypatch.setattr(triage.subject, "run", negated)
        assessment = triage.assess(ordinary_case(triage.op, dtype))
        assert {each.slot for each in assessment.errors} >= assessment.verdict.exercised != set()
        assert not assessment.excused


@pytest.mark.parametrize(
    ("backend", "op", "dtype", "deviation"),
    [
        ("torch", "embedding", "bfloat16", "torch-half-precision-accumulator"),
        ("torch", "logsumexp", "bfloat16", "torch-backward-from-rounded-logsumexp"),
        ("torch", "attention", "float32", "torch-backward-from-rounded-logsumexp"),
        ("jax", "hypot", "float32", "jax-division-derivative-squares"),
        ("jax", "hypot", "float16", "jax-division-derivative-squares"),
    ],
)
def test_the_search_meets_live_faults_by_itself_and_goes_on(backend, op, dtype, deviation):
    pytest.importorskip(backend)
    check = explore(own_triage(CATALOGUE[op], backend, "cpu"), dtype, Budget(100, signatures=2))
    assert deviation in check.excused
    assert (check.cases, check.findings) == (100, [])


@pytest.mark.parametrize(
    ("case", "slot", "right"),
    [
        (make_case("embedding", "bfloat16", table=[[0]], ids=[0] * 512), "gradient of table", [[512]]),
        (
            make_case("logsumexp", "bfloat16", x=[256, 256], options={"axis": 0, "keepdims": False}),
            "gradient of x",
            [0.5, 0.5],
        ),
        (make_case("hypot", a=3e20, b=4e20), "gradient of b", 0.8),
        (make_case("hypot", "float16", a=300, b=400), "gradient of b", 0.8),
        (
            make_case("layer_norm", x=[10001, 10002], weight=[1, 1], bias=[0, 0], options={"eps": 1e-12}),
            "output",
            [-1, 1],
        ),
    ],
)
def test_the_reference_has_the_right_value(case, slot, right):
    assert Expectation(CATALOGUE[case.op], case).truth[slot] == pytest.approx(np.array(right))


@pytest.mark.parametrize(
    "name",
    ["torch-group-norm-one-pass-variance", "torch-half-precision-accumulator", "jax-norm-powers-leave-the-range"],
)
def test_the_repro_of_a_framework_fault_runs_without_diffcheck(name, tmp_path, python):
    triage, case = triage_and_case(next(each for each in DEVIATIONS if each.name == name))
    finding = replay_case(replace(triage, strict=True), case).finding
    result = python("-c", WITHOUT_DIFFCHECK, finding.save(tmp_path).with_suffix(".py"))
    assert result.returncode == 1
    assert float(result.stdout.split()[1].rstrip(",")) == finding.mismatches[0].got, result.stderr

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from helpers import DEVIATIONS, WITHOUT_DIFFCHECK, make_case, skip_if_unavailable

from diffcheck.core.case import Outcome
from diffcheck.core.protocols import Budget
from diffcheck.core.slot import OUTPUT, Slot
from diffcheck.findings import fixture
from diffcheck.ops import CATALOGUE
from diffcheck.oracle.expectation import Expectation
from diffcheck.search.calls.generate import ordinary_case
from diffcheck.search.explore import explore
from diffcheck.search.replay import own_search, replay_case

each_deviation = pytest.mark.parametrize("deviation", DEVIATIONS, ids=lambda each: each.name)


def oracle_and_case(deviation):
    stored = fixture.load(deviation.fixture)
    skip_if_unavailable(stored.backend, "cpu", stored.path)
    source, oracle = own_search(stored.case.op, stored.backend, path=stored.path)
    return oracle, source.validated(stored.case)


@pytest.mark.slow
@pytest.mark.parametrize("deviation", [each for each in DEVIATIONS if not each.is_fatal], ids=lambda each: each.name)
def test_its_fixture_needs_this_very_deviation(deviation, monkeypatch):
    oracle, case = oracle_and_case(deviation)
    run = cache(partial(oracle.subject.run, case))  # memory that was never set differs from run to run
    monkeypatch.setattr(oracle.subject, "run", lambda case, **settings: run(**settings))
    replayed = replay_case(oracle, case)
    if replayed.finding is None:
        pytest.skip("it doesn't reproduce with this version or processor")
    assert replayed.finding.excuse == deviation.name
    assert replay_case(replace(oracle, deviations=[]), case).status == "failed"
    assert replay_case(replace(oracle, strict=True), case).status == "failed"


@pytest.mark.slow
@each_deviation
@pytest.mark.long
def test_it_does_not_mask_another_fault_in_its_ops(deviation, monkeypatch):
    """In ordinary cases every result is negated. Each that this changes must be an error, whatever else is excused."""
    route = oracle_and_case(deviation)[0].subject.route
    dtype = next(each for each in ("float32", "float16", "float64", "bfloat16") if each in deviation.dtypes)
    for name in deviation.ops:
        # The native kernel stands in for the framework's, so that each of these many ops need not be compiled.
        search = (
            own_search(name, deviation.backend, path=route.name) if route.has_tangents else own_search(name, "numpy")
        )
        oracle = replace(search.oracle, deviations=[replace(deviation, paths=None)])
        monkeypatch.setattr(oracle.subject, "callee", replace(oracle.subject.callee, origin="planted"))

        def negated(case, run=oracle.subject.run, **settings):
            return Outcome({slot: np.asarray(-values) for slot, values in run(case, **settings).results.items()})

        case = ordinary_case(oracle.declared, dtype, gradients=route.has_upstream)
        sound = replace(oracle, deviations=[]).assess(case)
        monkeypatch.setattr(oracle.subject, "run", negated)
        alone, beside = (each.assess(case) for each in (replace(oracle, deviations=[]), oracle))
        assert not sound.errors
        assert {each.slot for each in beside.errors} == {each.slot for each in alone.errors} != set(), name


@pytest.mark.parametrize(
    "name",
    [
        "torch-embedding-bag-counts-another-row",
        "torch-scatter-reduce-counts-the-excluded",
        "jax-logsumexp-drops-zero-weights",
    ],
)
def test_it_does_not_mask_another_fault_on_its_very_case(name, monkeypatch):
    oracle, case = oracle_and_case(next(each for each in DEVIATIONS if each.name == name))

    def shifted(case, run=oracle.subject.run, **settings):
        return Outcome(
            {slot: np.asarray(values + np.float32(0.01)) for slot, values in run(case, **settings).results.items()}
        )

    monkeypatch.setattr(oracle.subject, "run", shifted)
    assessment = oracle.assess(case)
    assert any(each.slot.is_gradient for each in assessment.errors)
    assert not assessment.excused


@pytest.mark.parametrize("deviation", [each for each in DEVIATIONS if each.is_fatal], ids=lambda each: each.name)
def test_a_fatal_case_is_run_only_when_strict_and_never_beside_another_subject(deviation, monkeypatch):
    oracle, case = oracle_and_case(deviation)
    calls = []

    def run(self, case, **settings):
        calls.append(case)
        raise RuntimeError

    monkeypatch.setattr(type(oracle.subject), "run", run)
    assert deviation.name in oracle.assess(case).verdict.reason
    native = replace(own_search(oracle.name, "numpy").oracle, baseline=oracle.subject, deviations=[deviation])
    sound = native.subject.run(case).results
    wrong = Outcome({slot: values + values.dtype.type(100) for slot, values in sound.items()})
    monkeypatch.setattr(native.subject, "run", lambda case, **settings: wrong)
    assert replay_case(native, case).status == "failed"
    assert not calls
    assert replace(oracle, strict=True).assess(case).errors
    assert oracle.assess(replace(case.with_upstream(), options=case.options | {"padding": 0})).errors


@pytest.mark.parametrize(
    ("op", "size", "taps", "stride", "padding", "is_fatal"),
    [
        ("conv1d", 1, 1, 2, 1, True),
        ("conv1d", 1, 1, 2, 2, False),
        ("conv1d", 1, 2, 2, 1, False),
        ("conv1d", 2, 1, 2, 1, False),
        ("conv_transpose1d", 2, 1, 2, 1, True),
        ("conv_transpose1d", 3, 1, 2, 1, False),
    ],
)
def test_only_a_convolution_that_ignores_its_input_is_kept_from_torch(op, size, taps, stride, padding, is_fatal):
    geometry = {"stride": stride, "padding": padding, "groups": 1}
    case = make_case(op, "bfloat16", x=np.ones((1, 1, size)), weight=np.ones((1, 1, taps)), bias=[0], options=geometry)
    assert any(each.when(case) for each in DEVIATIONS if each.is_fatal and op in each.ops) == is_fatal
    assert Expectation(CATALOGUE[op], case).truth[OUTPUT].any() != is_fatal


def test_a_known_crash_does_not_mask_another_on_its_very_case(monkeypatch):
    name = "torch-convolution-refuses-its-own-weight-gradient"
    oracle, case = oracle_and_case(next(each for each in DEVIATIONS if each.name == name))

    def crashing(case, **settings):
        raise RuntimeError("index out of bounds")

    monkeypatch.setattr(oracle.subject, "run", crashing)
    assessment = oracle.assess(case)
    assert [each.detail.partition(" (")[0] for each in assessment.errors] == ["RuntimeError: index out of bounds"]
    assert not assessment.excused


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "op", "dtype", "deviation"),
    [
        ("torch", "embedding", "bfloat16", "torch-half-precision-accumulator"),
        ("torch", "logsumexp", "bfloat16", "torch-backward-from-rounded-logsumexp"),
        ("torch", "attention", "float32", "torch-backward-from-rounded-logsumexp"),
        ("torch", "biased_attention", "float32", "torch-backward-from-rounded-logsumexp"),
        ("torch", "embedding_bag", "float32", "torch-embedding-bag-counts-another-row"),
        ("jax", "weighted_logsumexp", "float32", "jax-logsumexp-drops-zero-weights"),
        ("jax", "standardize", "float32", "jax-standardize-one-pass-variance"),
        ("jax", "hypot", "float32", "jax-division-derivative-squares"),
        ("jax", "hypot", "float16", "jax-division-derivative-squares"),
    ],
)
def test_the_search_meets_live_faults_by_itself_and_goes_on(backend, op, dtype, deviation, live):
    live(deviation)
    check = explore(own_search(op, backend), dtype, Budget(100, signatures=2))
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
        (
            make_case(
                "biased_attention",
                q=[[[[0]]]],
                k=np.zeros((1, 1, 4, 1)),
                v=np.ones((1, 1, 4, 1)),
                bias=np.full((1, 1, 1, 4), -1e9),
            ),
            "gradient of v",
            np.full((1, 1, 4, 1), 0.25),
        ),
        (
            make_case(
                "embedding_bag", table=[[0], [0]], ids=[[0, 0, 1]], options={"mode": "sum", "scale_grad_by_freq": True}
            ),
            "gradient of table",
            [[1], [1]],
        ),
        (make_case("avg_pool1d", x=[[[1, 2, 3]]], options={"ceil_mode": True}), "gradient of x", [[[0.5, 0.5, 1]]]),
        (make_case("weighted_logsumexp", x=[0, 0], b=[2, 0], options={"axis": 0}), "gradient of b", [0.5, 0.5]),
        (make_case("standardize", x=[10001, 10002], options={"axis": 0, "eps": 1e-12}), "output", [-1, 1]),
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
    assert Expectation(CATALOGUE[case.op], case).truth[Slot.parse(slot)] == pytest.approx(np.array(right))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["torch-group-norm-one-pass-variance", "torch-half-precision-accumulator", "jax-norm-powers-leave-the-range"],
)
def test_the_repro_of_a_framework_fault_runs_without_diffcheck(name, tmp_path, python, live):
    live(name)
    oracle, case = oracle_and_case(next(each for each in DEVIATIONS if each.name == name))
    finding = replay_case(replace(oracle, strict=True), case).finding
    result = python("-c", WITHOUT_DIFFCHECK, finding.save(tmp_path).with_suffix(".py"))
    assert result.returncode == 1
    assert float(result.stdout.split()[1].rstrip(",")) == finding.mismatches[0].got, result.stderr

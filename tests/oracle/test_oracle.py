import itertools

import numpy as np
import pytest
from helpers import assess, make_case, softmax

import diffcheck
from diffcheck.core.protocols import Budget
from diffcheck.core.slot import OUTPUT
from diffcheck.core.verdict import Kind, Status
from diffcheck.native.precision import Precision
from diffcheck.ops import CATALOGUE
from diffcheck.oracle.allowance import FAILS_AT
from diffcheck.oracle.expectation import Expectation
from diffcheck.search.explore import explore
from diffcheck.search.replay import own_search
from diffcheck.search.triage import quietly

SUM = {"axis": -1, "keepdims": False}


def status(function, case, **settings):
    return assess(function, case, **settings).verdict.status


def sum_plus(error):
    return lambda x, **_: (x.sum() + np.float32(error), lambda g: g * np.ones_like(x))


def test_a_tiny_wrong_gradient_fails_and_a_large_rounding_error_passes():
    """Any fixed tolerance gets one of these wrong."""
    tiny = make_case("exp", x=-14)
    assert status(lambda x: (np.exp(x), lambda g: 2 * g * np.exp(x)), tiny) is Status.FAILED
    assert status(sum_plus(0.25), make_case("sum", x=[1e6, -1e6, 1], options=SUM)) is Status.PASSED


@pytest.mark.parametrize(("x", "expected"), [(-85, Status.PASSED), (-80, Status.FAILED)])
def test_a_gradient_may_be_flushed_only_where_the_upstream_gradient_brings_a_factor_to_underflow(x, expected):
    def silu_with_flushed_gradient(x):
        return x / (1 + np.exp(-x)), lambda g: 0 * g

    assert status(silu_with_flushed_gradient, make_case("silu", x=x, upstream=0.07)) is expected


def test_between_one_and_four_allowances_is_undecided():
    case = make_case("sum", x=[1e3, -1e3, 1], options=SUM)
    expectation = Expectation(CATALOGUE["sum"], case)
    expectation.allowance.complete()
    allowance = float(expectation.allowance.bounds[OUTPUT])
    verdicts = [status(sum_plus(allowance * times), case) for times in (0.9, 2, FAILS_AT * 1.1)]
    assert verdicts == [Status.PASSED, Status.UNDECIDED, Status.FAILED]


def test_a_correctly_rounded_result_needs_no_sample():
    expectation = Expectation(CATALOGUE["tanh"], make_case("tanh", x=[0.1, 0.5]))
    rounded = {slot: values.astype(np.float32) for slot, values in expectation.truth.items()}
    assert expectation.compare(rounded).status is Status.PASSED
    assert expectation.allowance.samples == 0


@pytest.mark.parametrize(
    ("case", "function", "expected"),
    [
        (make_case("exp", "float16", x=12), lambda x: (np.exp(x), lambda g: g * 0), Status.OUT_OF_RANGE),
        (make_case("sum", x=[3e38, 3e38, -3e38], options=SUM), sum_plus(0), Status.OUT_OF_RANGE),
        (make_case("log", x=0), lambda x: (np.log(x), lambda g: g / x), Status.PASSED),
        (make_case("log", x=0), lambda x: (np.log(x + 1e-30), lambda g: g / x), Status.FAILED),
        (make_case("divide", a=0, b=0), lambda a, b: (a * 0, lambda g: (g / b, g)), Status.UNDECIDED),
        (make_case("exp", x=[1, 100]), lambda x: (np.exp(x) * 2, lambda g: g), Status.FAILED),
        (make_case("exp", x=-88), lambda x: (x * 0, lambda g: g * 0), Status.PASSED),
    ],
    ids=[
        "result overflows",
        "intermediate overflows",
        "inf agrees",
        "inf missed",
        "nan",
        "beside an overflow",
        "flushed",
    ],
)
def test_range_rules(case, function, expected):
    assert status(function, case) is expected


@pytest.mark.parametrize(
    ("slope", "chosen"), [(0, "lowest"), (0.5, "middle"), (1, "highest"), (1.5, None), (np.nan, None)]
)
def test_any_subgradient_agrees_and_is_recorded(slope, chosen):
    def relu(x):
        return np.maximum(x, 0), lambda g: g * np.where(x == 0, slope, x > 0).astype(x.dtype)

    verdict = assess(relu, make_case("relu", x=[0, 1, -1], upstream=[-2, 1, 1])).verdict
    assert verdict.status is (Status.PASSED if chosen else Status.FAILED)
    assert verdict.conventions == ({f"gradient of x at a kink: the {chosen} subgradient"} if chosen else set())


def test_runs_may_differ_within_the_allowance_but_not_beyond():
    def wobbling(size):
        errors = iter([0, size])
        return lambda x, **options: sum_plus(next(errors, 0))(x)

    case = make_case("sum", x=[1e3, -1e3, 1], options=SUM)
    assert status(wobbling(1e-4), case) is Status.PASSED
    assert [each.kind for each in assess(wobbling(1.0), case).errors] == [Kind.UNREPEATABLE]


def _tf32(values):
    return ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def test_precision_models_accept_their_own_error_only():
    def matmul(a, b):
        return _tf32(a) @ _tf32(b), lambda g: (g @ b.T, a.T @ g)

    def tanh(x):
        return 2 / (1 + np.exp(-2 * x)) - 1, lambda g: g * (1 - np.tanh(x) ** 2)

    product, near_zero = make_case("matmul", a=[[0.1234567]], b=[[0.7654321]]), make_case("tanh", x=1e-4)
    for function, case, accepted in ((matmul, product, "tf32"), (tanh, near_zero, "fast-math")):
        for name in ("strict", "tf32", "fast-math"):
            expected = Status.PASSED if name == accepted else Status.FAILED
            assert status(function, case, precision=Precision.named([name])) is expected


def test_a_long_search_seldom_compiles_a_signature_again(jax, monkeypatch):
    from diffcheck.backends.jax.subject import JaxSubject

    compiled = []

    def compile_nothing(subject, case):
        compiled.append(repr(([array.shape for array in case.args], case.options)))
        return lambda *arguments: [((), None)]

    monkeypatch.setattr(JaxSubject, "_compile", compile_nothing)
    source, oracle = own_search("cross_entropy", "jax")
    with quietly():
        for attempt in itertools.islice(source.draws("float32", Budget(1200)), 1200):
            oracle.subject.run(attempt.case)
    assert 80 < len(set(compiled)) <= len(compiled) < 1.5 * len(set(compiled))


def test_a_compiled_signature_that_decides_nothing_is_replaced(jax):
    """With this seed the first three have too few elements for a variance."""
    check = explore(own_search("var", "jax"), "float64", Budget(34, seed=5, signatures=1))
    assert check.counts[Status.UNDECIDED] > 34
    assert check.cases >= 34 and not check.inconclusive


def test_no_pass_when_every_case_is_out_of_range():
    limits = diffcheck.Limits(values=(100, 200))
    report = diffcheck.check(np.exp, "exp", framework="numpy", dtypes="float32", limits=limits, examples=20)
    assert not report.ok and not report.findings
    assert "could be judged" in report.problems[0]


def test_no_pass_when_every_gradient_is_zero():
    limits = diffcheck.Limits(sizes={"N": 1})
    report = diffcheck.check(softmax, "softmax", framework="numpy", dtypes="float32", limits=limits, examples=20)
    assert not report.ok
    assert "gradient of x from all zeros" in report.problems[0]
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        diffcheck.assert_correct(softmax, "softmax", framework="numpy", dtypes="float32", limits=limits, examples=20)

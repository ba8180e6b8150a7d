"""The references against what is independent of them: mpmath, finite differences and closed forms."""

import itertools
from dataclasses import replace

import mpmath
import numpy as np
import pytest
from helpers import make_case, search_of

from diffcheck.core.protocols import Budget
from diffcheck.core.slot import OUTPUT, Slot
from diffcheck.core.verdict import Kind, Status
from diffcheck.ops import CATALOGUE
from diffcheck.oracle.expectation import Expectation
from diffcheck.running.registry import own_subject
from diffcheck.search.explore import explore
from diffcheck.search.replay import own_search

mp = mpmath.mp


def _gelu_tanh(x):
    return x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))


EXACT = [
    ("exp", {}, mp.exp),
    ("log", {}, mp.log),
    ("relu", {}, lambda x: max(x, 0)),
    ("sigmoid", {}, lambda x: 1 / (1 + mp.exp(-x))),
    ("tanh", {}, mp.tanh),
    ("softplus", {}, lambda x: mp.log(1 + mp.exp(x))),
    ("silu", {}, lambda x: x / (1 + mp.exp(-x))),
    ("gelu", {"approximate": "none"}, lambda x: x * mp.ncdf(x)),
    ("gelu", {"approximate": "tanh"}, _gelu_tanh),
    ("add", {}, lambda a, b: a + b),
    ("multiply", {}, lambda a, b: a * b),
    ("divide", {}, lambda a, b: a / b),
    ("pow", {}, lambda a, b: a**b),
    ("logaddexp", {}, lambda a, b: mp.log(mp.exp(a) + mp.exp(b))),
    ("hypot", {}, mp.hypot),
]
POINTS = [sign * size for size in (1e-20, 1e-4, 0.3, 1.0, 2.5, 7.0, 21.0, 90.0) for sign in (1, -1)]


@pytest.mark.parametrize(("name", "options", "exact"), EXACT, ids=[row[0] for row in EXACT])
def test_pointwise_values_and_derivatives_match_mpmath(name, options, exact):
    op = CATALOGUE[name]
    names = op.domain.floats
    points = [
        p
        for p in itertools.product(POINTS[:: len(names) * 2 - 1], repeat=len(names))
        if p[0] > 0 or name not in ("log", "pow")
    ]
    points = [p for p in points if name != "pow" or abs(p[1] * np.log(p[0])) < 600]
    case = make_case(name, "float64", options=options, **dict(zip(names, np.transpose(points), strict=True)))
    with mpmath.workdps(150):
        results = {OUTPUT: [exact(*map(mp.mpf, point)) for point in points]}
        for orders, input_name in zip(np.eye(len(names), dtype=int).tolist(), names, strict=True):
            results[Slot.gradient(input_name)] = [mp.diff(exact, point, orders) for point in points]
    results = {slot: np.array(values, float) for slot, values in results.items()}
    assert Expectation(op, case).compare(results).status is Status.PASSED
    assert Expectation(op, case).compare({k: v * (1 + 1e-9) for k, v in results.items()}).status is Status.FAILED


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
@pytest.mark.long
def test_finite_differences_expose_a_reference_gradient_that_is_one_percent_off(name):
    """The suite's numpy float64 check is this one, on the references as they are."""
    op = CATALOGUE[name]

    def off(xp, *args, **options):
        outputs, vjp = op.reference(xp, *args, **options)
        return outputs, lambda *upstream: vjp(*(g * 1.01 for g in upstream))

    wrong = replace(op, reference=off)
    (finding,) = explore(search_of(wrong, own_subject(wrong, "numpy")), "float64", Budget(4)).findings[:1]
    assert finding.mismatches[0].kind is Kind.SLOPE


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
@pytest.mark.long
def test_few_cases_are_out_of_range(name):
    """A careless reference would be a hidden tolerance. Only ops whose answers really overflow may exceed a tenth."""
    counts = explore(own_search(name, "numpy"), "float32", Budget(100)).counts
    assert counts[Status.OUT_OF_RANGE] / counts.total() < (0.2 if name in ("exp", "pow", "prod") else 0.1)


@pytest.mark.parametrize(
    ("case", "totals"),
    [
        (make_case("softmax", x=[1e8, 1e8], upstream=[1, 3], options={"axis": 0}), [1, 0]),
        (make_case("log_softmax", x=[1e8, 1e8], upstream=[1, 3], options={"axis": 0}), [0]),
        (make_case("logsumexp", x=[1e8, 1e8], upstream=3, options={"axis": 0, "keepdims": False}), [3]),
        (make_case("logcumsumexp", x=[1e8, 1e8], upstream=[1, 3], options={"axis": 0}), [4]),
        (make_case("logaddexp", a=1e8, b=1e8, upstream=3), [3]),
        (
            make_case(
                "attention", q=[[[[1e8]]]], k=[[[[1], [1]]]], v=[[[[1], [2]]]], upstream=3, options={"causal": False}
            ),
            [3],
        ),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_invariants_hold_and_catch_what_conditioning_excuses(case, totals):
    op = CATALOGUE[case.op]
    truth = Expectation(op, case).truth
    assert [total.item() for total in op.totals(truth, case.options).values()] == pytest.approx(totals)
    slot = op.invariants[-1].parts[0]
    skewed = {key: np.asarray(value + 0.25 * (key == slot), np.float32) for key, value in truth.items()}
    assert [each.kind for each in Expectation(op, case).compare(skewed).mismatches] == [Kind.INVARIANT]


def test_references_stay_in_range_where_the_answer_does():
    case = make_case("rms_norm", x=[3e30, -3e30], weight=[1, 1], options={"eps": 1e-5})
    expectation = Expectation(CATALOGUE["rms_norm"], case)
    expectation.allowance.complete()
    assert not expectation.allowance.overflowed
    assert expectation.truth[OUTPUT] == pytest.approx([1, -1])

"""Cases too large to simulate, beside a user's reference. Here the limits are lowered, so that small ones count.

A quick verdict rests on the reruns alone.
"""

import re
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import example_verdict as verdict
from helpers import only_finding

from diffcheck import Intended, Limits, check
from diffcheck.ops.declaration import Op

AS_GIVEN = Limits(sizes="example")


@pytest.fixture(autouse=True)
def all_is_out_of_reach(torch, monkeypatch):
    for name in ("oracle._LARGEST_SHADOWED", "costly.MOST_WORK", "costly._MOST_COSTLY_WORK"):
        monkeypatch.setattr(f"diffcheck.search.calls.{name}", 0)
    monkeypatch.setattr(Op, "is_slow_on", lambda op, case: True)
    torch.manual_seed(0)


def without_a_gradient_at(place, x):
    kept = x.new_ones(x.shape).bool()
    kept[place] = False
    return x.where(kept, x.detach())


@pytest.mark.parametrize("place", [np.s_[-1], np.s_[:, -1]], ids=["row", "column"])
def test_a_lost_slice_of_small_elements_fails(place, torch):
    def loss(logits, target):
        return torch.nn.functional.cross_entropy(logits.float(), target)

    def faulty(logits, target):
        return loss(without_a_gradient_at(place, logits), target)

    (mismatch,) = verdict(faulty, loss, torch.randn(200, 1000).bfloat16(), torch.randint(999, (200,))).mismatches
    assert str(mismatch.slot) == "gradient of logits" and mismatch.failing.sum() == mismatch.failing[place].sum()


def test_a_few_wrong_elements_that_stay_in_their_place_fail(torch):
    def faulty(x):
        return (x + (x - x.detach()) * 100 * torch.eye(200, 3).bfloat16().matmul(torch.eye(3, 200).bfloat16())).sin()

    (mismatch,) = verdict(faulty, torch.sin, torch.randn(200, 200).bfloat16()).mismatches
    assert str(mismatch.slot) == "gradient of x" and mismatch.failing.sum() == 3


def widened(function):
    return lambda *inputs: function(*(x.float() for x in inputs)).to(inputs[0].dtype)


def rms_norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


def test_elements_that_cross_a_kink_pass_and_so_does_their_sum(torch):
    def clipped(x, w):
        return (x * w + 0.3).clamp(-1, 1)

    assert verdict(clipped, widened(clipped), torch.randn(200, 200).half(), torch.randn(200).half()).status == "passed"


def test_columns_that_saturate_do_not_fail(torch):
    x = torch.full((200, 200), 5.5) + torch.randn(200, 200) / 20
    x[:, :1], x[:, -20:] = 0, x[:, -20:] + 0.9  # there the sigmoid rounds to 1, and its gradient to 0
    assert verdict(torch.sigmoid, widened(torch.sigmoid), x.bfloat16()).status == "undecided"


@pytest.mark.parametrize(("scale", "gain", "status"), [(1, 1, "passed"), (1, 2, "failed"), (300, 1, "undecided")])
def test_a_fault_is_no_pass_where_one_rounding_would_change_everything(scale, gain, status, torch):
    def wave(x):
        return (x * 1.3).sin()

    x = torch.randn(200, 200).bfloat16() * scale
    found = verdict(widened(lambda x: wave(x.clamp(-100, 100)) * gain), widened(wave), x)
    assert found.status == status and bool(found.exercised) == (status == "passed")


def test_an_error_counts_against_its_own_row_and_not_the_largest_element(torch):
    def without_the_norms_gradient(x, w):
        return x * (x.detach().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w

    x, w = torch.randn(128, 256).bfloat16(), torch.randn(256).bfloat16()
    x[0] /= 100
    (mismatch,) = verdict(widened(without_the_norms_gradient), widened(rms_norm), x, w).mismatches
    assert str(mismatch.slot) == "gradient of arg0" and abs(mismatch.got - mismatch.expected) > mismatch.allowed > 0


def test_the_only_row_with_a_gradient_is_not_taken_for_a_rare_one(torch):
    upstream = np.zeros((200, 100))
    upstream[-1] = 1
    found = verdict(lambda x: x.sin() + x - x.detach(), torch.sin, torch.randn(200, 100), upstream=upstream, quick=True)
    assert found.status == "failed"


def test_the_references_own_overflow_is_not_held_against_a_kernel(torch, monkeypatch):
    inputs = torch.randn(100, 200).half() * 300, torch.randn(200).half()
    assert verdict(widened(rms_norm), rms_norm, *inputs, quick=True).status != "failed"
    assert verdict(rms_norm, widened(rms_norm), *inputs).status == "failed"
    monkeypatch.setattr("diffcheck.oracle.variants.require_room", Mock(side_effect=MemoryError))  # for float32
    assert verdict(widened(rms_norm), rms_norm, *inputs, quick=True).status == "failed"


@pytest.mark.parametrize(("lost", "status"), [(0, "undecided"), (1, "failed")])
def test_a_row_is_simulated_before_it_fails(lost, status, torch):
    """The weight is as long as the rows are many, and must not be cut with them."""

    def saturating(x, w):
        return (x * w).tanh()

    def kernel(x, w):
        return saturating(x, w) + lost * (x - x.detach())

    inputs = (torch.rand(100, 100) + 3).bfloat16(), torch.ones(100).bfloat16()
    assert verdict(kernel, widened(saturating), *inputs, quick=True).status == "failed"
    assert verdict(kernel, widened(saturating), *inputs).status == status


@pytest.mark.parametrize(("lost", "status"), [(0, "passed"), (1, "failed")])
def test_a_case_without_rows_is_simulated_whole_if_that_is_within_reach(lost, status, torch, monkeypatch):
    def total(x):
        return (x + 39).sin().mean()

    def kernel(x):
        return total(x) + 20 * lost * (x - x.detach()).mean()

    x = (torch.rand(100, 100) / 4 + 0.15).bfloat16()
    assert verdict(kernel, widened(total), x).status == "failed"
    monkeypatch.setattr("diffcheck.search.calls.costly._MOST_COSTLY_WORK", 70_000)
    assert verdict(kernel, widened(total), x).status == status


@pytest.mark.parametrize("error", [1e-4, 1e-2])
def test_a_weights_gradient_that_is_slightly_off_fails(error, torch):
    def kernel(x, w):
        return rms_norm(x, w + (w - w.detach()) * error)

    assert verdict(kernel, rms_norm, torch.randn(100, 200), torch.randn(200)).status == "failed"


def test_a_reference_that_gives_no_number_is_no_pass(torch):
    assert verdict(lambda x: x * 2, lambda x: (x - 100).sqrt(), torch.randn(100, 100)).status == "undecided"


def test_outputs_near_the_largest_number_excuse_no_nan_beside_them(torch):
    x = torch.randn(100, 100).half()
    x[0, 0], x[-1, -1] = 20, 40_000
    assert verdict(lambda x: x * x.exp() / (1 + x.exp()), lambda x: x * x.sigmoid(), x).status == "failed"


def test_one_saturated_element_is_not_taken_for_a_row(torch):
    def signs(x):
        return (x * 0.1).cumsum(-1).tanh()

    x = torch.randn(2048, 256).bfloat16() * 1e10
    assert verdict(signs, widened(signs), x, quick=True).status == "failed"
    assert verdict(signs, widened(signs), x).status == "undecided"


def test_a_head_is_tried_where_one_query_of_it_seems_to_stand_alone(torch):
    def attention(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def fused(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], scale=1)[0]

    q, k, v = (torch.randn(2, 64, 32) * 5 + 80 for _ in range(3))
    v = v[:, :1].repeat(1, 64, 1)  # so any query gets the same from its own key alone
    assert verdict(fused, attention, q, k, v, quick=True).status == "failed"
    assert verdict(fused, attention, q, k, v).status == "undecided"


def test_a_total_of_millions_of_terms_is_still_judged(torch):
    found = verdict(lambda x: x.square().mean() + 0.02, lambda x: x.square().mean(), torch.randn(2048, 1024))
    assert [str(each.slot) for each in found.mismatches] == ["output"]


def test_no_row_is_cut_out_of_rows_that_affect_each_other(torch):
    def centred(x):
        return x - x.mean(0)

    found = verdict(lambda x: centred(x) * (torch.arange(100) > 0)[:, None], centred, torch.randn(100, 100))
    assert found.status == "failed"  # a row alone is 0, as the lost one is


def test_a_rerun_that_leaves_the_domain_excuses_no_number(torch):
    def angle(x):
        return x.softmax(-1) + (1 - x.abs().max()).sqrt().detach()

    x = torch.randn(100, 100).clamp(-1, 1)
    assert verdict(lambda x: angle(x) * 2, angle, x, quick=True).status == "failed"


def test_a_mask_of_minus_infinity_is_no_overflow(torch):
    def masked(x):
        return (x * 2).masked_fill(torch.eye(100).bool(), -torch.inf)

    assert verdict(lambda x: masked(x * 2 - x.detach()), masked, torch.randn(100, 100)).status == "failed"


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (lambda x, w: rms_norm(x, w.detach()), "missing"),
        (lambda x, w: rms_norm(x, w)[1:], "shape"),
        (lambda x, w: (rms_norm(x, w), x + 1), "shape"),
        (lambda x, w: rms_norm(x, w).double(), "dtype"),
        (lambda x, w: rms_norm(x, w) / (x != x.max()), "value"),
    ],
)
def test_other_kinds_of_failure(kernel, kind, torch):
    assert verdict(kernel, rms_norm, torch.randn(100, 200), torch.randn(200)).mismatches[0].kind == kind


def test_an_intended_difference_passes(torch):
    def kernel(x):
        return x.sin() + (x.detach() > 1)

    limits = Limits(sizes="example", intended=Intended("a step", "output", lambda x: x > 1))
    assert verdict(kernel, lambda x: x.sin(), torch.randn(100, 100), limits=limits).status == "passed"


def test_the_accuracy_test_needs_no_shadow(torch, monkeypatch):
    monkeypatch.setattr("diffcheck.oracle.measurement.rounded_run", None)
    settings = {"inputs": (torch.randn(100, 256).bfloat16(), torch.randn(256).bfloat16()), "limits": AS_GIVEN}
    report = check(rms_norm, widened(rms_norm), examples=2, **settings)
    assert report.ok and all(0 < row.resolution < 0.02 for row in report.accuracy) and len(report.accuracy) == 3
    finding = only_finding(check(lambda x, w: rms_norm(x, w) * 1.02, widened(rms_norm), examples=2, **settings))
    assert re.match(r"(1.9|2|2.1)% too large throughout", finding.diagnosis[0])

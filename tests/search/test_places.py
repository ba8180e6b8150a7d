"""Cases too large to simulate, beside a user's reference. Here the limits are lowered, so that small ones count."""

import numpy as np
import pytest

from diffcheck import Limits
from diffcheck.checking.prepare import Request
from diffcheck.checking.searches import searches
from diffcheck.core.protocols import Budget
from diffcheck.search.triage import quietly


@pytest.fixture
def verdict(torch, monkeypatch):
    monkeypatch.setattr("diffcheck.search.calls.oracle._LARGEST_SHADOWED", 0)
    monkeypatch.setattr("diffcheck.search.calls.oracle.is_within_reach", lambda *given: False)
    torch.manual_seed(0)

    def of_the_example(function, reference, *inputs):
        (prepared,) = searches(Request(function, reference, inputs=inputs, limits=Limits(sizes="example")), Budget(2))
        source, oracle = prepared.search
        monkeypatch.setitem(vars(oracle.declared), "most_work", 0)
        with quietly():
            return oracle.assess(next(source.draws("bfloat16", Budget(2))).case).verdict

    return of_the_example


def without_a_gradient_at(place, x):
    kept = x.new_ones(x.shape).bool()
    kept[place] = False
    return x.where(kept, x.detach())


@pytest.mark.parametrize("place", [np.s_[-1], np.s_[:, -1]], ids=["row", "column"])
def test_a_lost_slice_of_small_elements_fails(place, verdict, torch):
    def loss(logits, target):
        return torch.nn.functional.cross_entropy(logits.float(), target)

    def faulty(logits, target):
        return loss(without_a_gradient_at(place, logits), target)

    (mismatch,) = verdict(faulty, loss, torch.randn(200, 1000).bfloat16(), torch.randint(999, (200,))).mismatches
    assert str(mismatch.slot) == "gradient of logits" and mismatch.failing.sum() == mismatch.failing[place].sum()


def test_a_few_wrong_elements_that_stay_in_their_place_fail(verdict, torch):
    def faulty(x):
        return (x + (x - x.detach()) * 100 * torch.eye(200, 3).bfloat16().matmul(torch.eye(3, 200).bfloat16())).sin()

    (mismatch,) = verdict(faulty, torch.sin, torch.randn(200, 200).bfloat16()).mismatches
    assert str(mismatch.slot) == "gradient of x" and mismatch.failing.sum() == 3


def widened(function):
    return lambda *inputs: function(*(x.float() for x in inputs)).bfloat16()


def test_elements_that_cross_a_kink_pass(verdict, torch):
    def clipped(x):
        return (x * 1.1 + 0.3).clamp(-1, 1)

    assert verdict(clipped, widened(clipped), torch.randn(200, 200).bfloat16() * 3).status == "passed"


def test_columns_that_saturate_pass(verdict, torch):
    x = torch.full((200, 200), 5.5) + torch.randn(200, 200) / 20
    x[:, :1], x[:, -20:] = 0, x[:, -20:] + 0.9  # there the sigmoid rounds to 1, and its gradient to 0
    assert verdict(torch.sigmoid, widened(torch.sigmoid), x.bfloat16()).status == "passed"


@pytest.mark.parametrize(("scale", "gain", "status"), [(1, 1, "passed"), (1, 2, "failed"), (300, 1, "failed")])
def test_a_fault_fails_also_where_the_case_is_ill_conditioned(scale, gain, status, verdict, torch):
    def wave(x):
        return (x * 1.3).sin()

    x = torch.randn(200, 200).bfloat16() * scale
    assert verdict(widened(lambda x: wave(x.clamp(-100, 100)) * gain), widened(wave), x).status == status

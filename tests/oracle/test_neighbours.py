"""The elements of a large result share their allowance. Here a block is small, so that the tests are quick."""

import numpy as np
import pytest
from helpers import make_case

from diffcheck.core.slot import OUTPUT, Slot
from diffcheck.native.precision import STRICT
from diffcheck.ops import CATALOGUE
from diffcheck.oracle import blocks
from diffcheck.oracle.allowance import Allowance, evaluate
from diffcheck.oracle.blockwise import Blockwise
from diffcheck.running.registry import own_subject

GRADIENT = Slot.gradient("logits")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 4096)


def judged(case, spoil=lambda results: None):
    op = CATALOGUE[case.op]
    results = own_subject(op, "numpy").run(case).results
    spoil(results)
    return Blockwise(op, case, STRICT, 48).compare(results)


def loss(logits=None):
    logits = np.random.default_rng(0).normal(size=(40, 4096)) if logits is None else logits
    return make_case("cross_entropy", logits=logits, target=np.zeros(len(logits), int))


def attention(**inputs):
    drawn = dict(zip(("q", "k", "v", "upstream"), np.random.default_rng(0).normal(size=(4, 1, 8, 64, 64)), strict=True))
    return make_case("attention", **drawn | inputs, options={"causal": True, "scale": None})


def test_most_blocks_of_a_sound_result_are_not_simulated(monkeypatch):
    drawn, draw, case = [], Allowance.draw, loss()
    monkeypatch.setattr(Allowance, "draw", lambda self, index: drawn.append(index) or draw(self, index))

    def a_little_off(results):  # beyond its own roundoff, so that no element passes without more ado
        results[GRADIENT] = case.format.round(evaluate(CATALOGUE[case.op], case)[GRADIENT])
        results[GRADIENT][:, 1:] *= np.float32(1 + 12 * case.format.roundoff)

    assert judged(case, a_little_off).status == "passed" and 0 < len(drawn) < 10


def test_a_result_that_cancels_takes_one_sample_for_a_block():
    verdict = judged(attention())
    assert verdict.status == "passed" and verdict.samples == 1


@pytest.mark.parametrize(
    ("place", "gain"),
    [((39, 4095), 1.01), ((39, 0), 1 + 1e-5), ((20, 7), 0)],
    ids=["a usual element", "the target, which is far more accurate than the rest", "a dropped one"],
)
def test_one_wrong_element_is_found_in_a_later_block(place, gain):
    def spoil(results):
        results[GRADIENT][place] *= gain

    found = judged(loss(), spoil).mismatches[0]
    assert (found.slot, found.index, found.failing.sum()) == (GRADIENT, place, 1)


def test_a_noisy_row_lends_nothing_much_to_a_quiet_one():
    x = np.random.default_rng(0).normal(size=(8, 4096))
    x[0] += 1e4

    def spoil(results):
        results[OUTPUT][0] *= np.float32(1 + 1e-6) ** np.float32([1, -1] * 2048)
        results[OUTPUT][-1, 5] *= np.float32(1.001)

    case = make_case("softmax", x=x, upstream=x * 0, options={"axis": -1})
    assert [each.index for each in judged(case, spoil).mismatches] == [(7, 5)]


def test_an_exact_zero_borrows_nothing():
    upstream = np.random.default_rng(1).normal(size=(1, 8, 64, 64))
    upstream[..., 3] = 0

    def leak(results):
        results[Slot.gradient("v")][0, -1, 9, 3] = 1e-9

    assert judged(attention(upstream=upstream), leak).mismatches[0].index == (0, 7, 9, 3)

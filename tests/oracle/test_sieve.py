"""The cheap tests of a large result, on the host and on the stand-in for a GPU. Here a part is tiny."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_case

from diffcheck.backends.cupy.simulator import Gpu
from diffcheck.core.case import Outcome
from diffcheck.core.slot import OUTPUT, Slot
from diffcheck.core.verdict import Kind
from diffcheck.native.precision import STRICT
from diffcheck.native.processors import HOST
from diffcheck.ops import CATALOGUE
from diffcheck.oracle import blocks, blockwise
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.blockwise import Blockwise
from diffcheck.oracle.glance import Glance, agree, passes_in_parts
from diffcheck.oracle.sieve import needs_no_sample
from diffcheck.search.quiet import quietly
from diffcheck.strategies.formats import FORMATS

LOGITS, ROWS = Slot.gradient("logits"), 64


@pytest.fixture(autouse=True)
def tiny_parts(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 4096)
    with quietly():
        yield


@pytest.fixture(params=["host", "gpu"])
def on(request):
    if request.param == "host":
        return HOST
    request.getfixturevalue("stand_in")
    return Gpu()


def right_results(name, dtype, **given):
    op, case = CATALOGUE[name], make_case(name, **given).converted(FORMATS[dtype])
    return op, case, {slot: case.format.round(values) for slot, values in evaluate(op, case).items()}


def loss(dtype="bfloat16"):
    rng = np.random.default_rng(0)
    return right_results(
        "cross_entropy", dtype, logits=rng.normal(size=(ROWS, 2048)), target=rng.integers(9, size=ROWS)
    )


def changed(results, slot, index, factor):
    values = results[slot].copy()
    values[index] = values[index].astype(float) * factor
    return results | {slot: values}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_blocks_that_pass_stay_on_the_gpu(dtype, stand_in, monkeypatch):
    (op, case, right), downloaded, download = loss(dtype), [], Gpu.download
    monkeypatch.setattr(Gpu, "download", lambda self, array: downloaded.append(array.size) or download(self, array))
    verdict = Blockwise(op, case, STRICT, 12, Gpu()).compare(right)
    assert verdict.status == "passed" and verdict.exercised == {OUTPUT, LOGITS}
    assert sum(downloaded) < right[LOGITS].size / 10


@pytest.mark.parametrize("factor", [1.001, 0, np.nan, np.inf])
def test_one_wrong_element_in_a_late_block_is_found(factor, on):
    op, case, right = loss("float32")
    (found,) = Blockwise(op, case, STRICT, 12, on).compare(changed(right, LOGITS, (50, 2047), factor)).mismatches
    assert (found.slot, found.index, found.failing.sum()) == (LOGITS, (50, 2047), 1)


def test_the_rows_of_cleared_blocks_count_in_a_sum(on):
    op, case, right = loss("float32")
    (found,) = Blockwise(op, case, STRICT, 12, on).compare(changed(right, OUTPUT, (), 1 - 1 / ROWS)).mismatches
    assert (found.slot, found.kind) == (OUTPUT, Kind.VALUE)


@pytest.mark.parametrize("roundoffs", [7, 100, 400, 1500, 10_000])
def test_clearing_changes_no_verdict(roundoffs, on, monkeypatch):
    """The first block needs a sample, so that the others have their neighbours' allowance."""
    op, case, right = loss("float32")
    spoilt = changed(right, LOGITS, (0, slice(100, 110)), 1 + 11 * case.format.roundoff)
    spoilt = changed(spoilt, LOGITS, (40, slice(9, None)), 1 + roundoffs * case.format.roundoff)
    verdicts = [Blockwise(op, case, STRICT, 12, on).compare(spoilt)]
    monkeypatch.setattr(blockwise, "needs_no_sample", lambda *given: False)
    verdicts.append(Blockwise(op, case, STRICT, 12, on).compare(spoilt))
    assert len({(each.status, each.samples, *(x.key for x in each.mismatches)) for each in verdicts}) == 1
    assert bool(verdicts[0].mismatches) == (roundoffs == 10_000)


def test_errors_that_the_neighbours_allow_must_not_add_up_in_an_invariant(on):
    op, case, right = loss("float32")
    truth, generous = {LOGITS: on.upload(evaluate(op, case)[LOGITS])}, SimpleNamespace(lent=lambda *given: 1.0)
    signs = np.resize([1, -1], 2000)
    cancelling, adding_up = (changed(right, LOGITS, (3, slice(48, None)), 1 + 1e-5 * each) for each in (signs, 1))
    assert needs_no_sample(op, case, {LOGITS: cancelling[LOGITS]}, truth, generous, on)
    assert not needs_no_sample(op, case, {LOGITS: adding_up[LOGITS]}, truth, generous, on)


def elementwise(dtype, scale=1.0):
    x, upstream = np.random.default_rng(0).normal(size=(2, 20, 1000))
    op, case, right = right_results("sin", dtype, x=x, upstream=upstream)
    return op, case, {slot: case.format.round(each.astype(float) * scale) for slot, each in right.items()}


@pytest.mark.parametrize("dtype", list(FORMATS))
def test_what_passes_in_parts_passes_at_a_glance(dtype, on):
    op, case, theirs = elementwise(dtype)
    place, outcomes = (19, np.abs(theirs[OUTPUT][19]).argmax()), []
    for factor in (*(1 + count * case.format.roundoff for count in (2, 10, 30, 100, 1000, 10_000)), np.nan, np.inf):
        ours = changed(theirs, OUTPUT, place, factor)
        glance = Glance(op, case, STRICT, theirs).compare(ours)
        outcomes.append(passes_in_parts(op, case, STRICT, Outcome(ours), theirs, on))
        assert outcomes[-1] == (glance.status == "passed")
    assert outcomes[0] and not any(outcomes[-3:])


def test_only_whole_plain_results_pass_in_parts(on):
    op, case, theirs = elementwise("float32")
    zeros = theirs | {OUTPUT: theirs[OUTPUT] * 0}
    for ours, standard in (
        (Outcome(theirs, {Slot.input("x"): "was changed"}), theirs),
        (Outcome({OUTPUT: theirs[OUTPUT]}), theirs),
        (Outcome(theirs | {Slot.gradient("x"): None}), theirs),
        (Outcome(theirs | {OUTPUT: theirs[OUTPUT].astype(float)}), theirs),
        (Outcome(zeros), zeros),
    ):
        assert not passes_in_parts(op, case, STRICT, ours, standard, on)


def test_an_overflow_of_the_comparison_passes_nothing(on):
    op, case, theirs = elementwise("bfloat16", 8e37)
    ours = Outcome(changed(theirs, OUTPUT, ..., 0.5))
    assert not passes_in_parts(op, case, replace(STRICT, tf32=True), ours, theirs, on)
    assert not agree(case, ours, [lambda: theirs], on)


def test_results_that_later_blocks_leave_out_do_not_count_as_compared():
    x, upstream = np.random.default_rng(0).normal(size=(2, ROWS, 1024))
    op, case, right = right_results("softmax", "float32", x=x, upstream=upstream, options={"axis": -1})
    gradient = Slot.gradient("x")
    for row, compared in ((0, {gradient}), (-1, {OUTPUT, gradient})):
        verdict = Blockwise(op, case, STRICT, 4).compare(changed(right, gradient, row, 2))
        assert verdict.mismatches and verdict.compared == compared

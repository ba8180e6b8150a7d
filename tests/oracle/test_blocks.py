"""Large cases are judged block by block. Here a block is tiny, so that small cases take that way."""

import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from helpers import SUPPORT, make_case, softmax

from diffcheck import Limits, check
from diffcheck.backends.cupy.simulator import Gpu
from diffcheck.checking.prepare import Request, prepare
from diffcheck.core.protocols import Budget
from diffcheck.core.slot import OUTPUT
from diffcheck.findings import repro
from diffcheck.native.precision import STRICT
from diffcheck.ops import CATALOGUE
from diffcheck.oracle import blocks
from diffcheck.oracle.blockwise import Blockwise
from diffcheck.oracle.expectation import Expectation
from diffcheck.running.registry import own_subject
from diffcheck.search.calls.generate import build_case, first_recipe, output_shapes, recipes
from diffcheck.search.calls.source import CallSource
from diffcheck.search.explore import explore
from diffcheck.search.replay import own_search
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.triggers import Trigger
from diffcheck.strategies.values import ONE_SIGNED

WITH_ROWS = [name for name, op in CATALOGUE.items() if op.rows]


@pytest.fixture
def block_of(monkeypatch):
    return lambda elements: monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", elements)


def divisible_cases(op):
    cases = (build_case(op, each.recipe) for each in recipes(op.domain, FORMATS["float32"], "blocks", 40))
    return (case for case in cases if blocks.is_large(op, case) and 1 < len(blocks.Blocks(op, case)) < 20)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_ROWS)
def test_blocks_accept_the_whole_reference_and_place_a_fault_in_each_result(name, block_of):
    op, placed = CATALOGUE[name], 0
    block_of(12)
    for case in itertools.islice(divisible_cases(op), 12):
        whole = Expectation(op, case)
        right = {slot: case.format.round(values) for slot, values in whole.truth.items()}
        assert output_shapes(op, case) == {OUTPUT: right[OUTPUT].shape}
        assert not Blockwise(op, case, STRICT, 12).compare(right).mismatches
        for slot, values in right.items():
            last = tuple(size - 1 for size in values.shape)
            spoilt = right | {slot: values.copy()}
            spoilt[slot][last] = np.nan
            if whole.compare(spoilt).mismatches:
                (found,) = Blockwise(op, case, STRICT, 4).compare(spoilt).mismatches
                assert (found.slot, found.index, found.failing.sum()) == (slot, last, 1)
                placed += 1
    assert placed > 12


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cross_entropy", "layer_norm", "attention"])
def test_sound_kernels_pass_in_blocks(name, block_of, torch):
    block_of(2000)
    checked = explore(own_search(name, "torch"), "float32", Budget(45))
    assert not checked.findings and not checked.inconclusive


def test_a_mean_is_over_the_targets_kept_in_all_blocks(block_of):
    block_of(6)
    logits, target = np.random.default_rng(0).normal(size=(6, 3)), [0, 1, -100, -100, -100, 2]
    case, op = make_case("cross_entropy", logits=logits, target=target), CATALOGUE["cross_entropy"]
    right = own_subject(op, "numpy").run(case).results
    assert Blockwise(op, case, STRICT, 12).compare(right).status == "passed"
    over_all_rows = {slot: values * np.float32(0.5) for slot, values in right.items()}
    wrong = Blockwise(op, case, STRICT, 12).compare(over_all_rows).mismatches
    assert [str(each.slot) for each in wrong] == ["output", "gradient of logits"]


def test_memory_is_that_of_a_block(block_of):
    block_of(10_000)
    x = np.random.default_rng(0).normal(size=(400, 1000))
    case, op, peaks = make_case("softmax", x=x, upstream=x, options={"axis": -1}), CATALOGUE["softmax"], []
    results = own_subject(op, "numpy").run(case).results
    for kind in (Expectation, Blockwise):
        tracemalloc.start()
        assert kind(op, case, STRICT, 12).compare(results).status == "passed"
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] / 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cross_entropy", "attention", "matmul"])
def test_on_a_gpu_a_large_reference_runs_on_cupy(name, block_of, stand_in, monkeypatch):
    block_of(2000)
    downloads, download = [], Gpu.download
    monkeypatch.setattr("diffcheck.search.calls.oracle.why_unavailable", lambda *where: None)
    monkeypatch.setattr(Gpu, "download", lambda self, array: downloads.append(array.dtype) or download(self, array))
    checked = explore(own_search(name, "cupy", "cuda"), "float32", Budget(45))
    assert not checked.findings and not checked.inconclusive
    assert np.float64 in downloads


def drops_the_last_row(x):
    y, vjp = softmax(x)
    y = y.copy()
    y[63:] = 0
    return y, vjp


@pytest.mark.slow
@pytest.mark.long
def test_a_large_finding_has_a_repro_that_reads_its_fixture(block_of, monkeypatch, python, tmp_path):
    block_of(500)
    monkeypatch.setattr(repro, "EMBEDDED_ELEMENTS", 1000)
    limits = Limits(sizes={"...": 64, "N": 40}, ranks=2)
    finding = check(drops_the_last_row, "softmax", framework="numpy", dtypes="bfloat16", limits=limits).findings[0]
    assert finding.mismatches[0].index[0] == 63
    assert "safetensors" in finding.repro()
    result = python(finding.save(tmp_path).with_suffix(".py"), PYTHONPATH=str(SUPPORT))
    assert (result.returncode, result.stdout[:8]) == (1, "got 0.0,"), result.stderr


def test_a_large_input_is_drawn_in_parts(monkeypatch):
    monkeypatch.setattr("diffcheck.strategies.recipes._DRAWN_AT_ONCE", 100)
    op = CATALOGUE["softmax"]
    domain = replace(op.domain, sizes={"...": (50,), "N": (30,)}, batch_ranks=(2,))
    recipe = first_recipe(domain, "float32", Trigger(values=ONE_SIGNED))
    tracemalloc.start()
    x = recipe.inputs()["x"]
    assert tracemalloc.get_traced_memory()[1] < 3 * x.nbytes
    tracemalloc.stop()
    assert x.shape == recipe.signature.shapes["x"] and len(np.unique(x)) > 0.9 * x.size


@pytest.mark.rarer
@pytest.mark.parametrize("is_sound", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_rarer_calls_of_a_huge_case_need_no_whole_reference(is_sound, block_of, monkeypatch, torch):
    block_of(500)
    monkeypatch.setattr("diffcheck.strategies.formats._LARGEST_COPIED", 100)
    op, sizes = CATALOGUE["softmax"], []
    reference = op.reference
    monkeypatch.setitem(vars(op), "reference", lambda xp, x, axis: sizes.append(x.size) or reference(xp, x, axis))

    def kernel(x):
        return x.softmax(-1) if is_sound or torch.is_grad_enabled() else x.softmax(-1).flip(0)

    limits = Limits(sizes={"...": 40, "N": 400}, ranks=2, contiguous=True)
    report = check(kernel, "softmax", framework="torch", dtypes="float32", examples=2, limits=limits)
    assert report.ok == is_sound and "no_grad" in report.reached, report
    if is_sound:
        assert {"keeps-nan", "backward-twice", "same memory"} <= set(report.reached) and max(sizes) <= 500


def test_a_write_to_a_large_input_is_seen_by_its_checksum(monkeypatch):
    monkeypatch.setattr("diffcheck.strategies.formats._LARGEST_COPIED", 0)

    def kernel(x):
        result = softmax(x.copy())
        x[..., -1] = 7
        return result

    report = check(kernel, "softmax", framework="numpy", dtypes="bfloat16", examples=4)
    assert report.findings[0].mismatches[0].detail == "was changed"


def test_an_op_whose_cases_are_all_large_still_gets_an_empty_one(block_of):
    block_of(100)
    op = CATALOGUE["cross_entropy"]
    op = replace(op, domain=replace(op.domain, sizes={"C": (200,)}, may_be_empty=("N",)))
    source = CallSource(op, own_subject(op, "numpy"))
    draws = itertools.islice(source.reach("float32", Budget(2, reach=1.0)).draws, 40)
    assert any(not len(each.case.args[0]) for each in draws)


def test_the_shape_of_a_large_output_is_known_without_working_out_a_row(block_of):
    block_of(12)
    sizes, op = [], CATALOGUE["grouped_attention"]
    watched = replace(
        op, reference=lambda xp, q, *x, **options: sizes.append(q.size) or op.reference(xp, q, *x, **options)
    )
    case = next(divisible_cases(op))
    assert output_shapes(watched, case) == {OUTPUT: case.inputs["q"].shape}
    assert sizes == [0]


def test_a_reference_need_not_take_empty_arrays(block_of):
    block_of(12)
    op = replace(CATALOGUE["softmax"], reference=lambda xp, x, axis: ((x - x.max())[..., :2], None))
    assert output_shapes(op, make_case("softmax", x=np.ones((5, 6)), options={"axis": -1})) == {OUTPUT: (5, 2)}


@pytest.mark.parametrize(("elements", "begins_with_a_backward"), [(12, False), (10**6, True)])
def test_a_large_backward_is_left_to_the_search(elements, begins_with_a_backward, block_of, torch):
    block_of(elements)
    gradients = []

    def doubled_gradient(x):
        y = x.softmax(-1)
        if y.requires_grad:
            y.register_hook(lambda g: gradients.append(g) or 2 * g)
        return y

    limits = Limits(sizes={"N": 64})
    search = prepare(Request(doubled_gradient, "softmax", dtypes="float32", limits=limits)).search
    assert bool(gradients) == begins_with_a_backward
    assert "gradient of x" in str(explore(search, "float32", Budget(5)).findings[0])

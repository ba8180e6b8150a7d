"""A kernel that takes only production sizes. Here the limits are lowered, so that small arrays count as such."""

import re

import numpy as np
import pytest
from half_kernels import tanh, tanh_too_large
from helpers import WITHOUT_DIFFCHECK, only_finding

from diffcheck import Limits, check
from diffcheck.checking.prepare import Request
from diffcheck.checking.replay import replay_file
from diffcheck.checking.searches import searches
from diffcheck.core.protocols import Budget
from diffcheck.errors import Refused
from diffcheck.findings import fixture
from diffcheck.native import shadowing
from diffcheck.native.precision import STRICT
from diffcheck.oracle import measurement, thinning

ONE_SIZE = Limits(sizes={"...": 150}, ranks=2, contiguous=True)
SETTINGS = {"framework": "numpy", "dtypes": "bfloat16", "examples": 2, "limits": ONE_SIZE}
SKETCHY = "accuracy in bfloat16 with sizes this large, but for a sample of each result on ordinary values"


@pytest.fixture(autouse=True)
def all_is_costly(monkeypatch):
    monkeypatch.setattr("diffcheck.oracle.blocks.BLOCK_ELEMENTS", 10_000)
    monkeypatch.setattr("diffcheck.search.calls.costly.MOST_WORK", 0)
    monkeypatch.setattr("diffcheck.search.calls.realistic.MOST_WORK", 0)


def rms_norm(x, w):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * w


def stepwise_rms_norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


def example(torch):
    torch.manual_seed(0)
    inputs = torch.randn(100, 256).bfloat16(), torch.randn(256).bfloat16()
    return {"like": rms_norm, "inputs": inputs, "limits": Limits(sizes="example")}


def test_a_sample_has_the_ends_of_each_axis():
    values = np.arange(3 * 500 * 4000).reshape(3, 500, 4000)
    sample = thinning.thinned(values)
    assert 4000 < sample.size <= 2**14 and sample[0, 0, 0] == 0 and len(np.unique(sample)) == sample.size
    assert (sample[:, -12:, -12:] == values[:, -12:, -12:]).all()


def test_a_sound_kernel_is_measured_without_any_simulation(monkeypatch):
    monkeypatch.setattr(measurement, "rounded_run", None)
    report = check(tanh, "tanh", **SETTINGS)
    assert report.ok and SKETCHY in report.not_tested and all(0 < row.resolution < 0.01 for row in report.accuracy)
    assert "can't be measured" in check(tanh, "tanh", require="rounded-once", **SETTINGS).problems[0]


def test_the_last_block_is_judged_apart():
    finding = only_finding(check(lambda x: tanh(x, 1 + 0.025 * (np.arange(150) >= 134)), "tanh", **SETTINGS))
    assert "only in the last block along axis -1" in finding.diagnosis[0]


def test_a_finding_is_replayed_and_has_a_repro(tmp_path, python):
    path = only_finding(check(tanh_too_large, "tanh", **SETTINGS)).save(tmp_path)
    replayed = (
        replay_file(fixture.load(path), path, fn, like=None, limits=None, strict=False) for fn in (tanh_too_large, tanh)
    )
    assert [each.status for each in replayed] == ["failed", "passed"]
    script = path.with_suffix(".py")
    failing = python("-c", WITHOUT_DIFFCHECK, script)
    assert (failing.returncode, failing.stderr) == (1, "") and "np.ix_" in script.read_text()
    script.write_text(script.read_text().replace(".tanh_too_large\n", ".tanh\n"))
    assert python("-c", WITHOUT_DIFFCHECK, script).returncode == 0


@pytest.mark.slow
def test_against_a_users_reference(torch):
    report = check(stepwise_rms_norm, examples=2, **example(torch))
    assert report.ok and SKETCHY in report.not_tested and len(report.accuracy) == 3, report
    finding = only_finding(check(lambda x, w: rms_norm(x, w) * 1.02, examples=2, **example(torch)))
    assert re.match(r"(1.9|2|2.1)% too large throughout", finding.diagnosis[0])


@pytest.mark.slow
def test_a_kernel_that_is_noisier_than_the_reference_but_sound_passes(torch, monkeypatch):
    runs, run = [], measurement.rounded_run
    monkeypatch.setattr(measurement, "rounded_run", lambda *given: runs.append(1) or run(*given))

    def exact(x, w):
        return stepwise_rms_norm(x.float() + 20, w.float()).sub(w).to(x.dtype)

    def stepwise(x, w):
        return stepwise_rms_norm(x + 20, w) - w

    report = check(stepwise, examples=2, **example(torch) | {"like": exact})
    assert report.ok and runs and report.accuracy[0].excess < 4, report


@pytest.mark.slow
def test_a_few_large_elements_excuse_no_bias_in_the_others(torch):
    def reference(logits, target):
        return torch.nn.functional.cross_entropy(logits.float(), target, reduction="none")

    def loss(logits, target):
        return reference(logits * 1.02 - logits.detach() * 0.02, target)

    torch.manual_seed(0)
    inputs = torch.randn(8, 20_000).bfloat16(), torch.randint(20_000, (8,))
    report = check(loss, reference, inputs=inputs, examples=2, limits=Limits(sizes="example"))
    assert only_finding(report).title == "inaccurate gradient of logits"


def test_a_reference_that_would_fill_the_memory_is_left_out(torch, monkeypatch):
    (prepared,) = searches(Request(stepwise_rms_norm, **example(torch)), Budget(2))
    series = next(prepared.search.source.series("bfloat16", Budget(2)))
    monkeypatch.setattr(shadowing, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(shadowing, "_ROOM_FOR", 2**40)
    with pytest.raises(ValueError, match="MemoryError: a step takes"):
        prepared.search.oracle.measure(series.case(0))


def test_the_truth_alone_is_taken_to_the_gpu(torch, monkeypatch):
    (prepared,) = searches(Request(stepwise_rms_norm, **example(torch)), Budget(2))
    op, case = prepared.search.oracle.declared, next(prepared.search.source.draws("bfloat16", Budget(2))).case
    moved, to = [], torch.Tensor.to

    def staying(tensor, *args, **kwargs):
        return moved.append(tensor.dtype) or tensor if args == ("cuda",) else to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", staying)
    with shadowing.shadowing_on("cuda"):
        measurement.rounded_run(op, case, STRICT, "stepwise")
        assert not moved
        measurement.evaluate(op, case)
    assert moved == [torch.float64] * 3


def test_a_suspect_that_cannot_be_simulated_is_no_pass(monkeypatch):
    def refusing(*run):
        raise Refused("MemoryError")

    monkeypatch.setattr(measurement, "rounded_run", refusing)
    report = check(tanh_too_large, "tanh", **SETTINGS)
    assert not report.ok and not report.findings and "the output looks inaccurate" in report.problems[0]


@pytest.mark.parametrize(("gain", "fails"), [(1, False), (2, True)])
def test_a_result_that_cancels_throughout_is_not_failed_at_a_glance(gain, fails, torch, monkeypatch):
    monkeypatch.setattr("diffcheck.search.calls.oracle._LARGEST_SHADOWED", 0)
    (prepared,) = searches(Request(lambda x, w: stepwise_rms_norm(x, w) * gain, **example(torch)), Budget(2))
    oracle, case = prepared.search.oracle, next(prepared.search.source.draws("bfloat16", Budget(2))).case
    monkeypatch.setitem(vars(oracle.declared), "most_work", 0)
    shifted = {name: case.format.round(x.astype(float) + 200) for name, x in case.inputs.items()}
    case = case.with_inputs(shifted).with_upstream([np.ones_like(case.upstream[0])])
    assert bool(oracle.assess(case, quick=True).errors) == bool(oracle.assess(case).errors) == fails


def test_a_large_kernel_that_is_slightly_off_is_measured_after_its_first_case(monkeypatch):
    monkeypatch.setattr("diffcheck.search.explore._LARGE", 10_000)
    report = check(lambda x: tanh(x, 1.1), "tanh", **SETTINGS | {"examples": 30})
    assert only_finding(report).diagnosis[0] == "10% too large throughout"
    assert sum(report.counts.values()) == 2


def test_a_large_example_is_compared_in_parts(torch, monkeypatch):
    def last_row_is_lost(x, w):
        return torch.cat([rms_norm(x, w)[:-1], x[-1:] * 0])

    monkeypatch.setattr("diffcheck.search.calls.oracle._SIZABLE", 0)
    statuses = []
    for function in (last_row_is_lost, stepwise_rms_norm):
        (prepared,) = searches(Request(function, **example(torch)), Budget(2))
        oracle, case = prepared.search.oracle, next(prepared.search.source.draws("bfloat16", Budget(2))).case
        monkeypatch.setitem(vars(oracle.declared), "most_work", 0)
        statuses.append(oracle.assess(case, quick=True).verdict.status)
        monkeypatch.setattr("diffcheck.search.calls.oracle.Glance", None)
    assert statuses == ["failed", "passed"]

"""The accuracy test: faults too small for any one element to show, and the sound kernels that come closest to them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from half_kernels import (
    blocked_product,
    descent,
    product_with_narrow_totals,
    tanh,
    tanh_that_truncates,
    tanh_too_large,
)
from helpers import WITHOUT_DIFFCHECK, elements, only_finding, with_gradient

from diffcheck import Limits, Spec, UsageError, check, check_optimizer
from diffcheck.findings import fixture
from diffcheck.search.accuracy.resolution import percent

FEW = {"framework": "numpy", "dtypes": "bfloat16", "examples": 10}
MATRICES = Limits(ranks=2, forward_only=True)


def gained(gain=1.0, backward_gain=1.0):
    return lambda x: tanh(x, gain, backward_gain)


def resolution(report, result):
    return next(row.resolution for row in report.accuracy if row.result == result)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "finest", "coarsest"), [("bfloat16", 0.005, 0.01), ("float16", 0.0006, 0.0013)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_stated_resolution_is_caught_and_half_of_it_is_not(dtype, finest, coarsest, sign):
    settings = FEW | {"dtypes": dtype}
    report = check(gained(), "tanh", **settings)
    assert report.ok and not report.warnings
    assert [(row.dtype, row.result) for row in report.accuracy] == [(dtype, "output"), (dtype, "gradient of x")]
    assert all(
        row.excess < 1.1 and abs(row.bias) < 0.1 and finest < row.resolution < coarsest for row in report.accuracy
    )
    assert f"ok: would have caught an error of {percent(max(r.resolution for r in report.accuracy))} in {dtype}" in str(
        report
    )
    error = sign * resolution(report, "gradient of x")
    assert only_finding(check(gained(1, 1 + error), "tanh", **settings)).title == "inaccurate gradient of x"
    assert check(gained(1, 1 + error / 2), "tanh", **settings).ok


@pytest.mark.parametrize(
    ("gain", "says"),
    [
        (lambda x: 1.02, "2% too large throughout"),
        (lambda x: 0.987, "1.3% too small throughout"),
        (lambda x: 1 + 0.03 * (x < 0), "3% too large, only where the"),
        (lambda x: 1 + 0.05 * (np.arange(x.size) >= max(x.size - 16, 64)).reshape(x.shape), "only in the last block"),
    ],
)
def test_the_diagnosis_says_what_was_seen(gain, says):
    finding = only_finding(check(lambda x: tanh(x, gain(x)), "tanh", **FEW))
    assert says in finding.diagnosis[0]
    assert elements(finding) <= 400


def test_noise_without_a_bias_is_an_excess():
    finding = only_finding(check(lambda x: tanh(x, 1 + 0.015 * np.sin(1e4 * x.astype("f4"))), "tanh", **FEW))
    assert "times as noisy as a stepwise kernel throughout" in finding.diagnosis[0]


def test_a_total_kept_in_half_grows_with_its_dimension():
    assert check(blocked_product, "matmul", limits=MATRICES, **FEW).ok
    finding = only_finding(check(product_with_narrow_totals, "matmul", limits=MATRICES, **FEW))
    assert "the error grows with K, as if summed in bfloat16" in finding.diagnosis


def test_a_single_number_that_is_off_is_found_over_many_cases():
    def loss(x, target, gain):
        return np.asarray(np.mean(np.square(x.astype("f4") - target.astype("f4"))) * gain).astype(x.dtype)

    assert check(lambda x, target: loss(x, target, 1), "mse_loss", **FEW).ok
    assert only_finding(check(lambda x, target: loss(x, target, 1.012), "mse_loss", **FEW)).title == "inaccurate output"


def test_a_store_that_truncates_is_a_warning_until_it_is_required():
    report = check(tanh_that_truncates, "tanh", strict=True, **FEW)
    assert report.ok and [each.severity for each in report.warnings] == ["warning"]
    assert "always rounds toward zero" in str(report) and 'require=["rounded-once"]' in str(report)
    finding = only_finding(check(tanh_that_truncates, "tanh", require=["rounded-once"], **FEW))
    assert finding.diagnosis[0] == "always rounds toward zero"
    assert check(gained(), "tanh", require="rounded-once", **FEW).ok


def test_a_step_that_cancels_after_it_is_rounded_is_a_warning():
    def from_the_stored_output(x):
        y = np.tanh(x.astype("f4")).astype(x.dtype)
        return y, lambda g: (g.astype("f4") * (1 - np.square(y.astype("f4")))).astype(x.dtype)

    report = check(from_the_stored_output, "tanh", **FEW)
    assert report.ok and report.warnings[0].title == "inaccurate gradient of x"


def test_what_is_required_must_exist_and_be_measurable():
    with pytest.raises(UsageError, match="rounded-once"):
        check(gained(), "tanh", require="rounded_once", **FEW)
    with pytest.raises(UsageError, match="needs a reference"):
        check(gained(), Spec("x[N]"), require="rounded-once", **FEW)


def test_sizes_too_large_to_measure_are_not_tested_and_give_no_verdict_if_required(monkeypatch):
    monkeypatch.setattr("diffcheck.oracle.blocks.BLOCK_ELEMENTS", 0)
    report = check(gained(), "tanh", **FEW)
    assert report.ok and "would have caught" not in str(report)
    assert "accuracy in bfloat16 with sizes this large" in report.not_tested
    assert "can't be measured" in check(gained(), "tanh", require="rounded-once", **FEW).problems[0]


def test_exact_results_have_no_resolution():
    report = check(lambda x: np.where(x > 0, x, np.zeros_like(x)), "relu", **FEW)
    assert [row.resolution for row in report.accuracy] == [None]
    assert "ok: exact in bfloat16" in str(report)


@pytest.mark.parametrize("has_a_fine_result", [True, False])
def test_a_result_that_rounding_swamps_is_not_tested(has_a_fine_result):
    def cancelling(x):
        coarse = (x + np.asarray(120, x.dtype)) - np.asarray(120, x.dtype)
        return (coarse, x * x) if has_a_fine_result else coarse

    report = check(cancelling, Spec("x[N]", cancelling, framework="numpy"), **FEW | {"examples": 40})
    assert any(each.startswith("errors of 10% in the output") for each in report.not_tested)
    assert report.ok == has_a_fine_result and not report.findings


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
@pytest.mark.parametrize(("gains", "title"), [((1, 1), None), ((1.02, 1), "output"), ((1, 0.98), "gradient of x")])
def test_against_each_kind_of_reference(framework, gains, title):
    """The NumPy one has no backward, so finite differences give the gradient's size."""
    reference = pytest.importorskip(framework.replace("jax", "jax.numpy")).tanh
    report = check(gained(*gains), Spec("x[N]", lambda x: reference(x), framework=framework), **FEW)
    assert [each.title for each in report.findings] == ([f"inaccurate {title}"] if title else [])
    assert title or (report.ok and [row.resolution < 0.01 for row in report.accuracy] == [True, True])


@pytest.mark.slow
@pytest.mark.parametrize("gain", [1, 1.02])
def test_a_cast_to_half_in_a_float32_reference_hides_no_fault(gain, torch):
    def reference(x, w):
        return (x.bfloat16() @ w.bfloat16()).float()

    report = check(lambda x, w: x @ w * gain, Spec("x[M, K], w[K, N]", reference), dtypes="float32", examples=10)
    assert report.ok == (gain == 1)
    assert (
        0.002 < resolution(report, "output") < 0.01 if report.ok else "2% too large" in report.findings[0].diagnosis[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_positions_that_the_reference_takes_in_float32_may_not_be_taken_in_half(dtype, torch):
    def waves(x, counted_in=torch.float32):
        angles = torch.arange(x.shape[-1]).to(counted_in).float() / 64
        return (x.float() * angles.cos()).to(x.dtype)

    spec = Spec("x[B, L]", lambda x: waves(x))
    report = check(lambda x: waves(x, getattr(torch, dtype)), spec, dtypes="bfloat16", examples=10)
    assert bool(report.findings) == (dtype == "bfloat16"), report


def test_the_precision_models_apply_to_the_baselines():
    def tf32(a, b):
        return np.matmul(*((each.view("u4") + 0x1000 & 0xFFFFE000).view("f4") for each in map(np.array, (a, b))))

    settings = FEW | {"dtypes": "float32", "limits": replace(MATRICES, values=(-10, 10))}
    fine = check(lambda a, b: a @ b, "matmul", **settings)
    coarse = check(tf32, "matmul", precision="tf32", require="rounded-once", **settings)
    assert fine.ok and coarse.ok and check(tf32, "matmul", **settings).findings
    assert resolution(fine, "output") < 1e-5 < 1e-3 < resolution(coarse, "output")


def test_float32_is_held_to_a_wider_bound_than_half():
    settings = FEW | {"dtypes": "float32"}
    assert check(gained(1 + 2**-22), "tanh", **settings).ok
    assert check(gained(1 + 2**-19), "tanh", **settings).findings


@pytest.mark.parametrize(("gain", "is_excused"), [(1, True), (1.03, False)])
def test_the_frameworks_own_error_excuses_as_much_and_no_more(gain, is_excused, torch, live):
    live("torch-half-precision-partial-results")

    def loss(x, target):
        return torch.nn.functional.nll_loss(x, target, reduction="sum") * gain

    limits = Limits(options={"reduction": "sum"}, forward_only=True)
    report = check(loss, "nll_loss", dtypes="bfloat16", examples=10, limits=limits)
    assert report.ok == is_excused
    assert not is_excused or "shared with the framework" in str(report)
    assert check(loss, "nll_loss", dtypes="bfloat16", examples=10, limits=limits, require="rounded-once").findings


@pytest.mark.parametrize("gain", [1, 1.02])
@pytest.mark.parametrize(("spec", "select"), [("x[N]", lambda x: x[x > 0]), ("x[]", lambda x: x)])
def test_results_of_any_shape(spec, select, gain):
    reference = Spec(spec, lambda x: np.tanh(select(x)), framework="numpy")
    report = check(lambda x: tanh(select(x), gain)[0], reference, **FEW)
    assert (report.ok, bool(report.findings)) == (gain == 1, gain != 1)


def test_sizes_that_only_the_accuracy_test_brings_to_a_reference_are_not_tested():
    def reference(x):
        assert len(x) != 4351
        return np.tanh(x)

    report = check(lambda x: tanh(x)[0], Spec("x[N]", reference, framework="numpy"), **FEW)
    assert report.ok and "accuracy in bfloat16 with a long dimension" in str(report)


@pytest.mark.slow
def test_the_noise_of_a_known_deviation_hides_no_bias(torch):
    def attention(q, k, v, bias):
        wide = (q.float(), with_gradient(k.float(), lambda g: g * 1.01), v.float(), bias.float())
        return torch.nn.functional.scaled_dot_product_attention(*wide).to(q.dtype)

    report = check(attention, "biased_attention", dtypes="bfloat16", examples=10)
    assert only_finding(report).title == "inaccurate gradient of k"


def test_ties_are_no_inaccuracy():
    def unstable_sort(x):
        order = x.shape[-1] - 1 - np.argsort(np.flip(x.astype("f4"), -1), -1, kind="stable")
        return np.take_along_axis(x, order, -1), lambda g: np.take_along_axis(g, np.argsort(order, -1), -1)

    report = check(unstable_sort, "sort", **FEW)
    assert report.ok and not report.warnings, report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faulty", "sound", "like", "settings"),
    [
        (tanh_too_large, gained(), "tanh", {}),
        (tanh_that_truncates, gained(), "tanh", {"require": "rounded-once"}),
        (product_with_narrow_totals, blocked_product, "matmul", {"limits": MATRICES}),
    ],
)
def test_a_finding_is_saved_and_replayed_and_has_a_repro(faulty, sound, like, settings, tmp_path, python):
    from diffcheck.checking.replay import replay_file

    path = only_finding(check(faulty, like, **settings, **FEW)).save(tmp_path)
    stored = fixture.load(path)
    assert json.loads(path.read_text())["version"] == 2
    statuses = [replay_file(stored, path, fn, like=None, limits=None, strict=False).status for fn in (faulty, sound)]
    assert statuses == ["failed", "passed"]
    script = path.with_suffix(".py")
    failing = python("-c", WITHOUT_DIFFCHECK, script)
    assert (failing.returncode, failing.stderr) == (1, "") and "allowed error" in failing.stdout
    script.write_text(
        script.read_text().replace(f".{faulty.__name__}\n", f".{'tanh' if like == 'tanh' else sound.__name__}\n")
    )
    assert python("-c", WITHOUT_DIFFCHECK, script).returncode == 0


@pytest.mark.parametrize("change", [{"result": "no such"}, {"statistic": "median"}, {"baseline": 3}])
def test_a_damaged_accuracy_entry_is_refused(change, tmp_path):
    path = only_finding(check(tanh_too_large, "tanh", **FEW)).save(tmp_path)
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {"accuracy": document["accuracy"] | change}))
    with pytest.raises(UsageError, match="damaged fixture"):
        fixture.load(path)


@pytest.mark.slow
def test_an_optimizer_whose_steps_are_2_percent_too_large(torch, tmp_path, python):
    from half_kernels import descent_too_fast

    report = check_optimizer(descent, "sgd", dtypes="bfloat16", examples=10)
    assert report.ok and report.accuracy[0].resolution < 0.012
    finding = only_finding(check_optimizer(descent_too_fast, "sgd", dtypes="bfloat16", examples=10))
    assert finding.diagnosis[0] == "the steps are 2% too large throughout"
    script = finding.save(tmp_path).with_suffix(".py")
    failing = python(script)
    assert (failing.returncode, failing.stderr) == (1, "")
    script.write_text(script.read_text().replace(".descent_too_fast\n", ".descent\n"))
    assert python(script).returncode == 0


@pytest.mark.slow
@pytest.mark.long
def test_require_on_the_command_line(cli, tmp_path):
    from helpers import SUPPORT

    mine = ("check", f"{SUPPORT / 'half_kernels.py'}:tanh_that_truncates", "--like=tanh", "--dtypes=bfloat16")
    assert [cli(*mine, *more).returncode for more in ((), ("--require=rounded-once",))] == [0, 1]
    own = ("run", "tanh", "--backends=torch", "--dtypes=bfloat16", "-n0", "--effort=quick", "--json=results.json")
    pytest.importorskip("torch")
    plain = cli(*own)
    assert plain.returncode == 0 and "would have caught an error of 0." in plain.stdout
    (checked,) = json.loads((tmp_path / "results.json").read_text())["checks"]
    assert [row["result"] for row in checked["accuracy"]] == ["output", "gradient of x"]
    required = cli(*own, "--require=rounded-once", "--out=found")
    assert required.returncode == 1 and "inaccurate gradient of x" in required.stdout
    assert cli("replay", "found").returncode == 1


@pytest.mark.parametrize(
    ("share", "shown"), [(0.00761, "0.77%"), (0.0123, "1.3%"), (1.01e-6, "0.00011%"), (0.099, "9.9%")]
)
def test_a_resolution_is_rounded_up(share, shown):
    assert percent(share) == shown

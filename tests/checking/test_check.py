"""`check` on functions as users write them."""

import functools

import numpy as np
import pytest
from helpers import naive_softmax, only_finding, softmax

import diffcheck
from diffcheck import UsageError, check

QUICK = {"dtypes": "float32", "examples": 40}


def test_a_sound_torch_function_passes_with_defaults(torch):
    report = check(lambda x, axis: torch.softmax(x, axis), like="softmax")
    assert report.ok and report and report.findings == []
    assert report.cases == 200
    assert "dtypes float64" in report.not_tested


def test_the_framework_is_the_one_in_which_the_function_runs(torch, jax):
    functions = {"torch": lambda x: torch.tanh(x), "jax": lambda x: jax.numpy.tanh(x), "numpy": lambda x: np.tanh(x)}
    for framework, function in functions.items():
        report = check(function, "tanh", dtypes="float32", examples=3)
        assert report.ok and report.subject.endswith(f"on {framework}")


def test_a_crash_in_the_backward_is_not_taken_for_another_framework(torch):
    class Multiply(torch.autograd.Function):  # its forward would run on NumPy arrays too
        @staticmethod
        def forward(context, a, b):
            return a * b

        @staticmethod
        def backward(context, g):
            raise NotImplementedError

    assert "on torch, float32: crashes with NotImplementedError" in str(check(Multiply, "multiply").findings[0])


def test_an_autograd_function_with_an_option(torch):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(context, x, axis):
            context.y = x.softmax(axis)
            return context.y.clone()

        @staticmethod
        def backward(context, g):
            return context.y * (g - (g * context.y).sum(-1, keepdim=True)), None

    for function in (Softmax, Softmax.apply):
        assert "only when axis is not the last one" in only_finding(check(function, "softmax", **QUICK)).diagnosis


def test_modules_built_ins_and_partials(torch):
    assert check(torch.nn.GELU(), "gelu", **QUICK).ok
    assert check(torch.sigmoid, "sigmoid", dtypes=[torch.bfloat16], examples=20).ok

    def causal_only(q, k, v, causal):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert check(functools.partial(causal_only, causal=True), "attention", dtypes="float32", examples=10).ok


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_custom_vjp(jax, factor):
    @jax.custom_vjp
    def tanh(x):
        return jax.numpy.tanh(x)

    tanh.defvjp(lambda x: (tanh(x),) * 2, lambda y, g: (g * (1 - y * y) * factor,))
    assert check(tanh, "tanh", framework="jax", **QUICK).ok == (factor == 1)


def test_a_jax_function_that_needs_values_runs_without_jit(jax):
    limits = diffcheck.Limits(ranks=1, sizes={"...": 3})
    report = check(lambda x: x if (x > 0).all() else jax.nn.relu(x), "relu", framework="jax", limits=limits, **QUICK)
    assert report.ok and "without jit" in str(report)


def test_a_jax_loop_that_unrolls_without_end_is_cut_short_and_reported(jax, monkeypatch):
    monkeypatch.setattr("diffcheck.backends.jax.subject._MOST_TRACED", 100)

    def blocked_sum(x):
        return sum(x[start : start + 64].sum() for start in range(0, len(x), 64))

    report = check(blocked_sum, "sum", framework="jax", limits=diffcheck.Limits(ranks=1), **QUICK)
    assert report.ok and "Some long cases were left out" in str(report)


def test_numpy_with_a_separate_backward_or_none():
    assert check(np.tanh, "tanh", backward=lambda g, x: g * (1 - np.tanh(x) ** 2), **QUICK).ok
    assert not check(np.tanh, "tanh", backward=lambda g, x: g * (1 - np.tanh(x)), **QUICK).ok
    assert "gradients" in check(np.tanh, "tanh", framework="numpy", **QUICK).not_tested


def test_a_failure_that_the_framework_shares_is_a_warning_unless_strict(torch, live):
    live("torch-backward-from-rounded-logsumexp")

    def logsumexp(x):
        return torch.logsumexp(x, -1)

    report = check(logsumexp, "logsumexp", **QUICK)
    assert report.ok and "exp(x - result)" in str(report.warnings[0])
    assert not check(logsumexp, "logsumexp", strict=True, **QUICK).ok


def test_sharing_needs_no_known_deviation_and_hides_no_other_failure(torch, live, monkeypatch):
    live("torch-backward-from-rounded-logsumexp")
    monkeypatch.setattr("diffcheck.checking.prepare.deviations_for", lambda *of, borrows: [])
    report = check(lambda x: torch.logsumexp(x, -1), "logsumexp", **QUICK)
    assert report.ok and "shared with the framework" in str(report)
    finding = check(lambda x: torch.logsumexp(x, -1).clamp(max=50), "logsumexp", **QUICK).findings[0]
    assert finding.case.args[0].size == 1


def test_what_the_framework_refuses_is_unsupported(torch):
    def group_norm(x, weight, bias, num_groups):
        return torch.nn.functional.group_norm(x, num_groups, weight, bias)

    report = check(group_norm, "group_norm", limits=diffcheck.Limits(sizes={"N": 1}, ranks=2), **QUICK)
    assert report.ok and report.counts["unsupported"] > 0


def test_assert_correct_shows_the_finding():
    assert diffcheck.assert_correct(softmax, "softmax", framework="numpy", **QUICK).cases == 40
    with pytest.raises(
        AssertionError, match=r"(?s)wrong output.*got nan, expected 1, allowed error.*beside it: numpy 1"
    ):
        diffcheck.assert_correct(naive_softmax, "softmax", framework="numpy", **QUICK)


def test_fixtures_are_kept_and_replayed_first(tmp_path):
    first = only_finding(check(naive_softmax, "softmax", framework="numpy", out=tmp_path, **QUICK))
    (tmp_path / "broken.json").write_text("{")
    again = check(naive_softmax, "softmax", framework="numpy", out=tmp_path, dtypes="float32", examples=1)
    assert only_finding(again).case.args[0] == first.case.args[0]
    assert "broken.json: damaged" in again.problems[0]
    (tmp_path / "broken.json").unlink()
    limits = diffcheck.Limits(values=(-5, 5))
    limited = check(naive_softmax, "softmax", framework="numpy", out=tmp_path, limits=limits, **QUICK)
    assert limited.ok and "doesn't fit this function's limits" in str(limited)


@pytest.mark.slow
def test_a_users_op_joins_the_catalogue(tmp_path, cli):
    (tmp_path / "my_ops.py").write_text(
        "import diffcheck\n"
        "@diffcheck.op('x[...]', power=(2, 3), torch=lambda x, power: x * x)\n"
        "def monomial(xp, x, power):\n"
        "    return x**power, lambda g: g * power * x ** (power - 1)\n"
    )
    assert "monomial(x[...], power=)" in cli("list", "--module", "my_ops").stdout
    assert cli("run", "monomial", "--module", "my_ops", "--backends", "numpy", "-n", "0").returncode == 0


@pytest.mark.parametrize(
    ("function", "like", "settings", "message"),
    [
        (lambda x: x, "sofmax", {}, "Did you mean softmax"),
        (lambda x: x, "layer_norm", {}, r"takes x\[..., N\], weight\[N\], bias\[N\] by position, and may name eps"),
        (lambda x, dim: x, "softmax", {}, "Rename dim to axis"),
        (lambda x, eps: x, "rms_norm", {}, "doesn't fit rms_norm"),
        (np.add, "tanh", {"framework": "numpy"}, "doesn't fit tanh"),
        (3, "tanh", {}, "can't be called"),
        (np.tanh, np.tanh, {}, "name of an op"),
        (np.tanh, "tanh", {"dtypes": ["float23"]}, "Did you mean float32"),
        (np.tanh, "tanh", {"dtypes": []}, "dtypes is empty"),
        (np.tanh, "tanh", {"framework": "pytorch"}, "Did you mean torch"),
        (np.tanh, "tanh", {"precision": "fast"}, "Did you mean fast-math"),
        (np.tanh, "tanh", {"examples": 0}, "at least 1"),
        (np.tanh, "tanh", {"backward": lambda g: g}, "upstream gradient first"),
        (np.tanh, "tanh", {"backward": np.add, "framework": "jax"}, "for NumPy and CuPy"),
        (np.tanh, "tanh", {"limits": {"contiguous": True}}, "diffcheck.Limits"),
        (np.tanh, "tanh", {"framework": "numpy", "device": "cuda"}, "doesn't run on cuda"),
    ],
)
def test_misuse_is_an_error_and_never_a_finding(function, like, settings, message):
    with pytest.raises(UsageError, match=message):
        check(function, like, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["inference_mode", "no_grad", "autocast"])
def test_the_callers_modes_of_torch_change_nothing(mode, torch):
    def matmul(a, b):
        return torch.matmul(a, b)

    with torch.autocast("cpu") if mode == "autocast" else getattr(torch, mode)():
        for like in ("matmul", diffcheck.Spec("a[M, K], b[K, N]", matmul)):
            report = check(matmul, like, **QUICK)
            assert report.ok and not report.warnings and "gradients" not in str(report), report
            assert check(lambda a, b: matmul(a, b.detach()), like, **QUICK).findings
        assert diffcheck.check_optimizer(lambda params, lr: torch.optim.SGD(params, lr), "sgd", **QUICK).ok
        assert torch.is_autocast_enabled("cpu") == (mode == "autocast")
        assert torch.is_grad_enabled() == (mode == "autocast")


@pytest.mark.parametrize("timeout", [1e9, float("inf")])
def test_a_timeout_may_be_endless(timeout):
    assert check(np.tanh, "tanh", framework="numpy", isolate=True, timeout=timeout, **QUICK).ok

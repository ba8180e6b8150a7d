"""A user's reference never fails against itself, and what it can't judge is said."""

import numpy as np
import pytest

from diffcheck import Limits, Spec, UsageError, check

QUICK = {"dtypes": "float32", "examples": 30}


def namespace(name):
    return pytest.importorskip({"jax": "jax.numpy"}.get(name, name))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
@pytest.mark.parametrize(
    ("inputs", "formula"),
    [("x[..., N]", lambda xp, x: xp.sqrt((x * x).sum(-1))), ("x[...]", lambda xp, x: xp.log1p(xp.exp(x)))],
    ids=["norm", "softplus"],
)
def test_its_overflow_is_a_warning(inputs, formula, framework):
    xp = namespace(framework)

    def function(x):
        return formula(xp, x)

    limits = Limits(ranks=1, sizes={"N" if "N" in inputs else "...": 3})
    spec = Spec(inputs, function, framework=framework)
    report = check(function, spec, framework=framework, dtypes="float16", examples=40, limits=limits)
    assert report.ok and "the reference itself does the same" in str(report), report


def test_its_overflow_is_a_warning_also_where_nothing_can_be_judged():
    def softplus(x):
        return np.log1p(np.exp(x))

    report = check(softplus, Spec("x[...]", softplus, framework="numpy"), **QUICK)
    assert report.ok and "got inf, although the right value is finite" in str(report.warnings[0])


def test_its_overflow_excuses_no_other_value():
    def kernel(x):
        return np.nan_to_num(np.log1p(np.exp(x)), posinf=1000)

    assert check(kernel, Spec("x[...]", lambda x: np.log1p(np.exp(x)), framework="numpy"), dtypes="float16").findings


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_its_nan_is_a_warning(strict, torch, tmp_path, python):
    def merge(a, log_a, b, log_b):
        total = torch.logaddexp(log_a, log_b)
        return a * (log_a - total).exp()[:, None] + b * (log_b - total).exp()[:, None]

    spec = Spec("a[N, D], log_a[N]: logits, b[N, D], log_b[N]: logits", merge)
    report = check(merge, spec, strict=strict, **QUICK | {"examples": 60})
    (warning,) = (each for each in report.warnings if "gives NaN" in str(each))
    assert report.ok and (np.isinf(warning.case.args[1]) & np.isinf(warning.case.args[3])).any()
    assert "'not finite'" in warning.repro()


def test_a_reference_that_gives_no_nan_has_no_warning():
    assert not check(np.tanh, Spec("x[...]", np.tanh, framework="numpy"), **QUICK).warnings


def test_the_dtype_that_it_returns_is_right(torch):
    def total(x):
        return x.float().sum(-1)

    spec = Spec("x[..., N]", total)
    assert check(total, spec, dtypes="bfloat16", examples=30).ok
    assert check(lambda x: total(x) * 2, spec, dtypes="bfloat16", examples=30).findings[0].title == "wrong output"
    assert "dtype" in check(lambda x: total(x).double(), spec, dtypes="bfloat16", examples=30).findings[0].title


def test_a_dtype_that_it_refuses_is_not_tested():
    def inverse(a):
        return np.linalg.inv(a)

    spec, limits = Spec("a[N, N]: definite", inverse, framework="numpy"), Limits(sizes={"N": 2})
    report = check(inverse, spec, dtypes=["float32", "float16"], examples=40, limits=limits)
    assert report.ok and "float16, which is refused: the reference raises TypeError" in str(report)
    assert not check(inverse, spec, dtypes="float16", examples=40, limits=limits).ok


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_an_input_without_a_gradient(framework):
    xp = namespace(framework)

    def reference(t, x):
        y = xp.multiply(x, t)
        return (y, lambda g: (None, g * t)) if framework == "numpy" else y

    spec = Spec("t[N]: fixed, x[N]", reference, framework=framework)
    settings = {"framework": framework, "limits": Limits(sizes={"N": 3}), **QUICK}
    report = check(reference, spec, **settings)
    assert report.ok and "gradients" not in report.not_tested
    assert check(lambda t, x: reference(t * 2, x), spec, **settings).findings


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_length_at_which_it_would_not_fit_in_memory_is_left_out(framework):
    xp, lengths = namespace(framework), set()

    def pairwise(x):
        return xp.tanh(x[:, None, None] - x[:, None] + x).mean((1, 2))

    def kernel(x):
        lengths.add(len(x))
        return x * 0

    limits = Limits(forward_only=True)
    report = check(kernel, Spec("x[N]", pairwise, framework=framework), framework=framework, limits=limits, **QUICK)
    assert "sizes of N above 322, for which the reference needs too much memory" in report.not_tested
    assert max(lengths) <= 322


def test_a_quadratic_reference_keeps_the_lengths_that_fit():
    lengths = set()

    def rank(x):
        lengths.add(len(x))
        return (x[:, None] > x).sum(1).astype(x.dtype)

    report = check(rank, Spec("x[N]", rank, framework="numpy"), framework="numpy", dtypes="float16", examples=30)
    assert report.ok and 4099 <= max(lengths) <= 5792 and "sizes of N above 5,792" in str(report)


def test_a_linear_reference_keeps_every_length():
    report = check(np.tanh, Spec("x[..., N]", np.tanh, framework="numpy"), **QUICK)
    assert "sizes" not in str(report)


def test_a_backward_that_raises_is_named():
    def reference(x):
        return np.tanh(x), lambda g: g.no_such_method()

    with pytest.raises(UsageError, match="The reference .* fails in numpy .*no_such_method"):
        check(lambda x: (np.tanh(x), lambda g: g), Spec("x[N]", reference, framework="numpy"), **QUICK)

"""What a declaration can say beyond shapes: inputs without a gradient, intervals, and sizes that go with options."""

import itertools

import numpy as np
import pytest
from helpers import only_finding

import diffcheck
from diffcheck.ops import CATALOGUE
from diffcheck.ops.declaration import make_domain
from diffcheck.search.calls.generate import build_case, recipes
from diffcheck.search.calls.slicing import dimension_sizes
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.spec import parse_spec


def cases(name, dtype="float32", count=100):
    op = CATALOGUE[name]
    return [
        build_case(op, each.recipe) for each in itertools.islice(recipes(op.domain, FORMATS[dtype], "", count), count)
    ]


@pytest.mark.parametrize(
    "text", ["t[N]: fixed", "t[N]: fixed positive", "t[N]: fixed between(0, 1)", "t[N]: between(-1, inf)"]
)
def test_a_domain_reads_back_as_it_was_written(text):
    assert str(parse_spec(f"x[N], {text}")[1]) == text


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ("x[N]: between(1, 0)", "two ascending numbers"),
        ("x[N]: between(0)", "two ascending numbers"),
        ("x[M, N]: definite", "must be the same"),
        ("x[N]: fixed", "with a gradient"),
    ],
)
def test_a_malformed_domain_is_a_clear_error(spec, says):
    with pytest.raises(diffcheck.UsageError, match=says):
        diffcheck.Spec(spec)


def test_a_requirement_names_only_what_exists():
    with pytest.raises(diffcheck.UsageError, match="dimension or option"):
        make_domain("x[N]", {"k": (1, 2)}, requires=lambda N, K: K <= N)


def test_a_fixed_input_gets_no_gradient_and_needs_none(torch):
    def loss(x, target):
        assert not target.requires_grad
        return torch.nn.functional.binary_cross_entropy_with_logits(x, target)

    diffcheck.assert_correct(loss, "binary_cross_entropy_with_logits", examples=30)


def test_an_interval_is_reached_on_its_ends_and_never_left():
    values = np.concatenate([case.args[0].ravel() for case in cases("atanh")])
    assert (values.min(), values.max()) == (-1, 1)
    assert (np.abs(values) < 0.9).mean() > 0.3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_definite_matrices_are_so_in_their_dtype(dtype):
    for a in (case.args[0].astype(np.float64) for case in cases("cholesky", dtype)):
        assert (a == a.mT).all() and (np.linalg.eigvalsh(a) > 0).all()


def test_a_convolution_meets_every_geometry_and_only_valid_ones():
    domain, drawn = CATALOGUE["conv1d"].domain, cases("conv1d", count=200)
    assert all(domain.accepts(dimension_sizes(domain, case), case.options) for case in drawn)
    assert len({tuple(case.options[name] for name in ("stride", "padding", "dilation")) for case in drawn}) == 18
    assert any(case.args[1].shape[-1] > case.args[0].shape[-1] for case in drawn)  # it fits only with the padding


def test_shrinking_keeps_a_case_valid_and_finds_the_option(torch):
    def conv(x, weight, bias, padding, dilation):
        y = torch.nn.functional.conv1d(x, weight, bias, padding=padding, dilation=dilation)
        return y.flip(-1) if dilation > 1 and weight.shape[-1] > 1 else y

    finding = only_finding(diffcheck.check(conv, "conv1d", dtypes=["float32"]))
    assert finding.case.options["dilation"] == 2
    assert sum(array.size for array in finding.case.args) <= 8


def test_limits_that_leave_no_valid_call_are_a_clear_error():
    limits = diffcheck.Limits(sizes={"N": 2}, options={"k": 3})
    with pytest.raises(diffcheck.UsageError, match="no allowed values of N, k go together"):
        diffcheck.check(lambda x, k: np.sort(x)[..., :k], "topk", framework="numpy", limits=limits)


def test_any_share_of_a_tie_passes_but_a_gradient_for_each_of_the_equals_does_not():
    def amax(share):
        def kernel(x):
            y = x.max(-1, keepdims=True)
            return y[..., 0], lambda g: (g[..., None] * share(x == y)).astype(x.dtype)

        return diffcheck.check(kernel, "amax", framework="numpy", dtypes=["float32"])

    assert amax(lambda tied: tied & (tied.cumsum(-1) == 1)).ok
    assert amax(lambda tied: tied / tied.sum(-1, keepdims=True)).ok
    assert "sums to the upstream gradient" in str(only_finding(amax(lambda tied: tied)))


@pytest.mark.slow
def test_only_a_matrix_that_is_as_good_as_singular_may_be_called_so():
    def picky(a, b):
        if (np.linalg.cond(a.astype(np.float64)) > 20).any():
            raise np.linalg.LinAlgError("Singular matrix")
        return np.linalg.solve(a, b)

    settings = {"framework": "numpy", "dtypes": ["float32"], "examples": 60}
    assert diffcheck.check(lambda a, b: np.linalg.solve(a, b), "solve", **settings).ok
    assert "crashes with LinAlgError" in str(diffcheck.check(picky, "solve", **settings).findings[0])


@pytest.mark.parametrize("requires", [lambda N: N >= 2, lambda n: n >= 2], ids=["dimension", "option"])
@pytest.mark.parametrize("names_it", [True, False])
def test_a_size_option_follows_a_dimension_that_had_to_grow(requires, names_it, monkeypatch):
    monkeypatch.setitem(CATALOGUE, "scaled", None)  # so that it is removed afterwards
    del CATALOGUE["scaled"]

    @diffcheck.op("x[M, N]", n=diffcheck.SizeOf("N"), requires=requires)
    def scaled(xp, x, n):
        assert n == x.shape[1] >= 2
        return x / n, lambda g: g / n

    kernel = (lambda x, n: x / n) if names_it else (lambda x: x / x.shape[1])
    assert diffcheck.check(kernel, "scaled", framework="numpy", dtypes="float32").ok
    assert diffcheck.check(lambda x, n: x, "scaled", framework="numpy").findings[0].case.options == {"n": 2}


def test_a_requirement_that_can_not_be_asked_is_an_error_and_no_hang():
    with pytest.raises(diffcheck.UsageError, match="chosen after the shapes"):
        make_domain("x[N]", {"k": diffcheck.FromShape(lambda shape: [1])}, requires=lambda N, k: k <= N)
    with pytest.raises(ZeroDivisionError):
        next(recipes(make_domain("x[N]", {}, requires=lambda N: N / 0), FORMATS["float32"], "", 1))

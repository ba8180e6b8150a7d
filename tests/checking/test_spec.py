"""Ops that aren't in the catalogue."""

import numpy as np
import pytest
import scipy.special
from helpers import elements

from diffcheck import Limits, Spec, UsageError, check

GATED = "x[..., N], gate[N]"


def gated(x, gate, bug=None):
    """x * sigmoid(gate) and its mean square: two outputs."""
    opened = 1 / (1 + np.exp(-gate))
    y = x * opened

    def backward(by_y, by_power):
        total = by_y + by_power[..., None] * y * (2 / (x.shape[-1] + (bug == "gradient")))
        return total * opened, (total * x).reshape(-1, len(gate)).sum(0) * (opened * (1 - opened))

    return (y, (y * y).mean(-1) * np.float32(1.01 if bug == "output" else 1)), backward


def _reference(framework):
    if framework == "numpy":
        return lambda x, gate: (y := x * scipy.special.expit(gate), (y * y).mean(-1))
    if framework == "numpy with a backward":
        return lambda x, gate: gated(x, gate)
    module = pytest.importorskip(framework)
    sigmoid = module.sigmoid if framework == "torch" else module.nn.sigmoid
    return lambda x, gate: (y := x * sigmoid(gate), (y * y).mean(-1))


@pytest.mark.slow
@pytest.mark.parametrize("bug", [None, "output", "gradient"])
@pytest.mark.parametrize("framework", ["numpy", "numpy with a backward", "torch", "jax", None])
def test_several_outputs_against_each_kind_of_reference(framework, bug):
    spec = Spec(GATED, framework and _reference(framework))
    report = check(lambda x, gate: gated(x, gate, bug), spec, framework="numpy", dtypes="float32", examples=60)
    assert report.ok == (bug is None), report
    assert ("With no reference" if framework is None else "simulates rounding") in str(report)
    assert all(elements(finding) <= 4 for finding in report.findings)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_a_references_own_cancellation_is_allowed_for(framework):
    """1 + erf cancels for negative x. Only simulating the reference's steps shows that."""
    module = pytest.importorskip(framework)
    erf = {"numpy": lambda: scipy.special.erf, "torch": lambda: module.erf, "jax": lambda: module.lax.erf}[framework]()
    spec, limits = Spec("x[N]", lambda x: 1 + erf(x), framework=framework), Limits(forward_only=True)

    def run(floor):
        return check(
            lambda x: np.maximum(1 + scipy.special.erf(x), floor),
            spec,
            framework="numpy",
            dtypes="float32",
            limits=limits,
        )

    assert run(0).ok
    assert not run(1e-4).ok


@pytest.mark.slow
def test_fused_torch_ops_are_seen_into_and_casts_do_not_narrow_the_truth(torch):
    functional = torch.nn.functional

    def reference(x, w, ids):
        return (
            functional.gelu(functional.layer_norm(x.float(), x.shape[-1:]) @ w.float().T)[ids].softmax(-1).to(x.dtype)
        )

    spec = Spec("x[B, N], w[M, N]: weight, ids[K]: ids(B)", reference)
    report = check(reference, spec, examples=40, limits=Limits(values=(-100, 100)))
    assert report.ok and "hidden" not in str(report), report
    assert not check(lambda x, w, ids: reference(x, w * 1.001, ids), spec, examples=40).ok


@pytest.mark.slow
def test_jax_primitives_agree_with_jax(jax):
    jnp = jax.numpy

    def function(x, w, ids):
        mixed = jax.nn.softmax(jnp.einsum("bn,mn->bm", x, w))[ids][:, ::-1].T
        stepped = jax.lax.scan(lambda carry, row: (carry / 2 + row,) * 2, mixed[0], mixed)[1]
        return jnp.concatenate([jnp.cumsum(stepped, 1), jnp.where(mixed > 2, 0, mixed**2)]).reshape(-1)[1:]

    limits = Limits(sizes={"B": 3, "N": 2, "M": 4, "K": 5}, values=(-5, 5))
    report = check(
        function,
        Spec("x[B, N], w[M, N], ids[K]: ids(B)", function),
        framework="jax",
        dtypes="float32",
        limits=limits,
        examples=20,
    )
    assert report.ok and "The steps of scan are hidden" in str(report), report


def test_a_reference_that_hides_its_steps_is_reported():
    spec = Spec("x[N]", lambda x: np.tanh(np.asarray(x)))
    assert "hides its steps" in str(check(np.tanh, spec, framework="numpy", dtypes="float32", examples=60))


@pytest.mark.slow
@pytest.mark.parametrize("floor", [0, 1e-2])
def test_finite_differences_work_for_a_float32_only_kernel(torch, floor):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, p, keep):
            assert p.dtype == torch.float32 and ((p > 0) & (p < 1)).all()
            context.saved = p.detach(), keep
            return (p * p * keep).sum(-1)

        @staticmethod
        def backward(context, g):
            p, keep = context.saved
            return g[..., None] * 2 * p.clamp(min=floor) * keep, None

    report = check(Kernel, Spec("p[..., N]: probability, keep[..., N]: mask"))
    assert report.ok == (floor == 0), report


@pytest.mark.parametrize(
    ("function", "title"),
    [
        (lambda x: x.detach().sin(), "no gradient of x"),
        (lambda x: x.sin().reshape(2), "crashes with RuntimeError"),
        (lambda x: x.sin() + x.new_empty(x.shape).uniform_(), "a second run gives another result"),
        (lambda x: x.where(x > 20, x.exp().log1p()), "disagrees with finite differences"),
    ],
)
def test_other_findings_need_no_reference(torch, function, title):
    assert title in check(function, Spec("x[N]"), framework="torch").findings[0].title


def test_options_are_drawn_from_their_lists():
    spec = Spec("x[N]", lambda x, slope: np.where(x > 0, x, slope * x), options={"slope": [0.01, 0.2]})
    report = check(lambda x, slope: np.where(x > 0, x, 0.01 * x), spec, framework="numpy", dtypes="float32")
    assert "equals custom with slope=0.01" in report.findings[0].diagnosis


@pytest.mark.parametrize("values", [0.5, [], [np.tanh], [[1, 2]]])
def test_option_values_must_be_listed_and_storable(values):
    with pytest.raises(UsageError, match="Option slope"):
        Spec("x[N]", options={"slope": values})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("x[N", "Can't read the spec from 'x\\[N'"),
        ("x[N], x[N]", "names x twice"),
        ("x[N + 1]", "not a dimension"),
        ("x[..., N, ...]", "more than one"),
        ("x[N]: positiv", "unknown or incomplete domain"),
        ("x[N], i[N]: ids", "unknown or incomplete domain"),
        ("x[N], i[N]: ids(V)", "no dimension of any input"),
        ("m[N]: mask", "no floating-point input"),
        ("", "1 to 2000"),
        ("x[N], " * 1000, "1 to 2000"),
    ],
)
def test_a_malformed_spec_shows_the_grammar(inputs, message):
    with pytest.raises(UsageError, match=f"{message}.*A spec looks like"):
        Spec(inputs)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Spec("x[N]", lambda a, b: a), "The reference .* doesn't fit"),
        (Spec("x[N]", lambda x: x.reshape(7), framework="numpy"), "fails in numpy on shapes"),
        (Spec("x[N]"), "nothing to check"),
        (Spec("x[999999, 999999]", np.tanh), "the limit is"),
    ],
)
def test_an_unusable_spec_is_a_usage_error(spec, message):
    with pytest.raises(UsageError, match=message):
        check(np.tanh, spec, framework="numpy")

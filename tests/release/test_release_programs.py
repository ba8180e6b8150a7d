"""Programs as the first release's manual teaches them. They hold outcomes, not wording or the number of cases."""

import functools
import importlib
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import diffcheck
from diffcheck import Limits, Spec
from diffcheck import strategies as dc

FEW = {"dtypes": ["float32"], "examples": 24}
ONE_SHAPE = Limits(sizes={"...": 8}, ranks=1)  # jax compiles each shape


def kernels(framework):
    pytest.importorskip(framework)
    return importlib.import_module(f"release_{framework}")


def assert_found_until_mended(mend, check):
    report = check()
    assert report.findings and not report.ok and not report
    mend()
    mended = check()
    assert mended.ok and mended and mended.cases > 0, str(mended)
    return report


def test_a_torch_function_and_its_report(mend, tmp_path):
    report = assert_found_until_mended(mend, lambda: diffcheck.check(kernels("torch").Sigmoid, like="sigmoid", **FEW))
    finding = report.findings[0]
    assert isinstance(report, diffcheck.Report) and isinstance(finding, diffcheck.Finding)
    assert report.counts["failed"] > 0 and not report.problems and len(report.findings) <= 3
    assert all(isinstance(each, str) for each in (*report.not_tested, *report.notes, *finding.diagnosis))
    (x,) = finding.case.args
    assert isinstance(x, np.ndarray) and abs(x).max() > 9
    assert (finding.case.dtype, dict(finding.case.options)) == ("float32", {})
    assert "gradient of x" in str(finding) and str(finding) in str(report)
    saved = finding.save(tmp_path / "kept")
    assert saved.suffix == ".json" and saved.with_suffix(".py").read_text() == finding.repro()


def test_what_a_torch_subject_may_be(mend):
    torch, sigmoid = pytest.importorskip("torch"), kernels("torch").Sigmoid
    mend()
    for subject in (torch.sigmoid, torch.nn.Sigmoid(), sigmoid.apply):
        assert diffcheck.check(subject, "sigmoid", dtypes=[torch.float32], examples=6).ok


@pytest.mark.parametrize("path", ["forward", "second"])
def test_a_path(path, mend):
    multiply = kernels("torch").multiply
    assert_found_until_mended(mend, lambda: diffcheck.check(multiply, like="multiply", path=path, examples=8))


def test_a_jax_function(mend):
    tanh = kernels("jax").tanh
    assert_found_until_mended(mend, lambda: diffcheck.check(tanh, like="tanh", limits=ONE_SHAPE, **FEW))


def test_numpy_with_a_backward(mend):
    numpy = kernels("numpy")
    assert_found_until_mended(
        mend, lambda: diffcheck.check(numpy.lookup, "embedding", backward=numpy.scatter_add, **FEW)
    )


def test_numpy_that_returns_its_backward(mend):
    softplus = kernels("numpy").softplus
    with pytest.raises(AssertionError):
        diffcheck.assert_correct(softplus, like="softplus", **FEW)
    mend()
    assert diffcheck.assert_correct(softplus, like="softplus", **FEW).ok


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_a_sound_kernel_passes_strictly_with_every_keyword(framework, mend):
    flip = kernels(framework).flip
    mend()
    report = diffcheck.assert_correct(
        flip,
        like="flip",
        framework=framework,
        dtypes=["float32"],
        examples=3,
        seed=1,
        strict=True,
        device="cpu",
        path="jit" if framework == "jax" else "eager",
        backward=None,
        limits=Limits(sizes={"N": 4, "...": 2}, ranks=2, contiguous=True),
        precision=["tf32", "fast-math"],
        isolate=False,
        timeout=5,
        out="kept",
    )
    assert report.ok and not report.warnings and not list(Path().rglob("*.json"))


def test_a_seed_gives_the_same_cases():
    def cases(seed):
        seen = []

        def recording(x):
            seen.append(x.tobytes())
            return abs(x)

        diffcheck.assert_correct(recording, "abs", framework="numpy", seed=seed, **FEW)
        return seen

    assert cases(1) == cases(1) != cases(2)


def test_limits_are_kept_to():
    def narrow(x, weight):
        assert x.ndim in (2, 3) and x.shape[-1] in (8, 16, 24) and set(x.shape[:-1]) <= {1, 4}
        assert x.flags.c_contiguous and abs(x).max() <= 50
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * weight

    sizes = {"N": range(8, 25, 8), "...": [1, 4]}
    limits = Limits(sizes=sizes, ranks=[2, 3], contiguous=True, options={"eps": 1e-3}, values=(-50, 50))
    assert diffcheck.assert_correct(narrow, "rms_norm", framework="numpy", limits=limits, strict=True, **FEW).not_tested


def test_limits_on_broadcasting_gradients_and_overwriting():
    def add_into(a, b):
        assert a.shape == b.shape and (a >= 0).all() and (a <= 1).all()
        a += b
        return a, lambda g: (g * 0, g * 0)

    stated = {"broadcast": False, "values": {"a": (0, 1)}, "forward_only": True, "in_place": ["a"], "contiguous": True}
    assert diffcheck.check(add_into, "add", framework="numpy", limits=Limits(**stated), **FEW).ok
    for left_out in ("forward_only", "in_place"):
        limits = Limits(**{name: value for name, value in stated.items() if name != left_out})
        assert diffcheck.check(add_into, "add", framework="numpy", limits=limits, **FEW).findings


def test_an_intended_deviation():
    def sigmoid(x):
        y = 1 / (1 + np.exp(-x))
        return y, lambda g: g * np.maximum(y * (1 - y), 1e-4)

    floor = diffcheck.Intended("the derivative is floored at 1e-4", of="gradient of x", where=lambda x: abs(x) > 9)
    assert diffcheck.check(sigmoid, like="sigmoid", **FEW).findings
    report = diffcheck.assert_correct(sigmoid, like="sigmoid", limits=Limits(intended=floor), **FEW)
    assert "floored at 1e-4" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("has_reference", [True, False])
def test_a_spec(has_reference, mend):
    torch = kernels("torch")
    spec = Spec("x[..., N], gate[..., N]", reference=torch.plain_swiglu if has_reference else None)
    assert_found_until_mended(mend, lambda: diffcheck.check(torch.swiglu, like=spec, dtypes=["float32"], examples=12))


def test_a_spec_with_a_jax_reference(mend):
    tanh = kernels("jax").tanh
    spec = Spec("x[4]", pytest.importorskip("jax.numpy").tanh, framework="jax")
    assert_found_until_mended(mend, lambda: diffcheck.check(tanh, spec, framework="jax", dtypes="float32", examples=6))


def test_a_spec_with_options_and_two_outputs(mend):
    numpy = kernels("numpy")
    assert_found_until_mended(mend, lambda: diffcheck.check(numpy.split, like=numpy.SPLIT, **FEW))


@pytest.mark.parametrize("name", ["abs_leaving_a_gap", "abs_past_the_end"])
def test_output_buffers(name, mend):
    kernel = getattr(kernels("numpy"), name)
    assert_found_until_mended(mend, lambda: diffcheck.check(kernel, like="abs", framework="numpy", **FEW))


def dying(x):
    if (x < 0).any() and "MENDED" not in os.environ:
        os._exit(1)
    return abs(x)


def test_isolation(mend):
    few = {"framework": "numpy", "dtypes": "float32", "examples": 4, "limits": ONE_SHAPE}
    assert_found_until_mended(mend, lambda: diffcheck.check(dying, like="abs", isolate=True, timeout=60, **few))


def test_out_keeps_findings_and_replays_them():
    check = functools.partial(diffcheck.check, kernels("numpy").softplus, "softplus", dtypes="float32", out="kept")
    assert check(examples=40).findings
    (fixture, *_) = Path("kept").glob("softplus-numpy-float32-*.json")
    assert fixture.with_suffix(".py").exists()
    assert check(examples=1).findings  # too few to find it again


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: diffcheck.check(np.abs, like="no such op"),
        lambda: diffcheck.check(lambda: 0, like="abs"),
        lambda: diffcheck.check(np.abs, like="abs", limits=Limits(sizes={"Q": 3})),
        lambda: Spec("x[N"),
    ],
    ids=["op", "signature", "limit", "spec"],
)
def test_wrong_usage(mistake):
    with pytest.raises(diffcheck.UsageError):
        mistake()


@pytest.mark.slow
def test_a_declared_op_can_be_checked_against(child):
    program = """
import diffcheck, release_ops
settings = {"like": "shrink", "framework": "numpy", "dtypes": "float32", "examples": 12}
diffcheck.assert_correct(lambda x, lambd: x - x.clip(-lambd, lambd), **settings)
print(diffcheck.check(lambda x, lambd: x - x.clip(0, lambd), **settings).ok)
"""
    assert child(0, "-c", program).strip() == "False"


def test_a_torch_optimizer(mend):
    check = functools.partial(diffcheck.check_optimizer, kernels("torch").MyAdam, like="adam", **FEW)
    assert check(conventions="eps inside the root").ok
    report = assert_found_until_mended(mend, check)
    assert "matches Adam with eps inside the root" in report.findings[0].diagnosis


def test_an_optimizer_with_limits():
    torch = pytest.importorskip("torch")

    def factory(params, lr):
        params = list(params)
        assert all(each.ndim == 2 for each in params if isinstance(each, torch.Tensor))
        return torch.optim.SGD(params, lr, momentum=0.9, foreach=False)

    limits = Limits(options={"momentum": 0.9}, ranks=2, contiguous=True, in_place="gradients")
    report = diffcheck.check_optimizer(factory, "sgd", limits=limits, strict=True, dtypes="float32", examples=8)
    assert report.ok and report.counts["passed"]


@pytest.mark.slow
def test_an_optax_optimizer(mend):
    check = functools.partial(diffcheck.check_optimizer, kernels("jax").sgd, "sgd", dtypes="float32", examples=4)
    assert_found_until_mended(mend, lambda: check(limits=Limits(options={"momentum": 0.9}, ranks=1)))


def test_stability():
    report = diffcheck.check_stability("sgd", "ill-conditioned", framework="numpy", hyperparameters={"lr": 0.01})
    result = report.results[0]
    assert (report.ok, result.cause, result.step, result.blame) == (False, "exploded", 11, "hyperparameters")
    assert not result.passed and result.max_param_norm > 1e10 and result.non_finite == 0

    report = diffcheck.check_stability("adam", ["noisy", "rotated"], framework="numpy", steps=10)
    assert report.ok and len(report.results) == 2
    for result in report.results:
        assert result.passed and len(result.losses) == 11 and result.final_loss == result.losses[-1] < result.losses[0]


def test_the_stability_of_a_factory():
    torch = pytest.importorskip("torch")

    def uphill(params, lr):
        return torch.optim.SGD(params, lr, maximize=True)

    (result,) = diffcheck.check_stability(uphill, "noisy", like="sgd", steps=10).results
    assert (result.cause, result.blame) == ("too little progress", "implementation")


def test_tracing_torch():
    torch = pytest.importorskip("torch")
    weight = torch.tensor([0.0, 0.0, 0.0, 4.0], requires_grad=True)
    with pytest.raises(diffcheck.NonFiniteError) as caught, diffcheck.trace(repro="repros"):
        weight.sqrt().sum().backward()
    origin, reached = caught.value.origin, caught.value.reached
    assert (origin.event, origin.op, origin.role, origin.gradient_of) == ("origin", "divide", "backward", "sqrt")
    assert (origin.inf, origin.nan, origin.shape, origin.step, Path(origin.file).name) == (
        3,
        0,
        (4,),
        0,
        Path(__file__).name,
    )
    assert (reached.event, reached.op) == ("reached", "gradient")
    assert Path(caught.value.repro).is_file()

    with diffcheck.trace() as block:
        (weight.detach() + 1).sqrt()
    assert not block.findings and isinstance(block.counts, Counter) and block.counts["sqrt", "forward", "float32"] == 1


def test_tracing_jax():
    jax = pytest.importorskip("jax")

    @diffcheck.traced
    @jax.jit
    @jax.grad
    def slope(x):
        return jax.lax.scan(lambda total, row: (total + jax.numpy.sqrt(row), None), 0.0, x)[0]

    assert slope(jax.numpy.ones(3)).tolist() == [0.5] * 3
    with pytest.raises(diffcheck.NonFiniteError) as caught:
        slope(jax.numpy.arange(3.0))
    assert (caught.value.origin.role, caught.value.origin.gradient_of) == ("backward", "sqrt")


TRACE_OPTIONS = {
    "level": 1,
    "only_ops": "log,divide",
    "skip_ops": "divide",
    "only_roles": "forward",
    "skip_roles": "backward",
    "steps": "1:",
    "immediate": False,
    "log": "run.jsonl",
    "repro": "repros",
}


def origins_in_the_log():
    return [(each.op, each.step) for each in diffcheck.read_trace("run.jsonl") if each.event == "origin"]


def test_each_option_of_trace():
    with diffcheck.trace(**TRACE_OPTIONS) as block:
        for _ in range(2):
            x = block.watch(np.zeros(2), "x")
            np.log(x), 1 / x
            block.step()
    assert origins_in_the_log() == [("log", 1)]


def test_each_option_of_traced():
    jnp = pytest.importorskip("jax.numpy")
    function = diffcheck.traced(lambda x: (jnp.log(x), 1 / x), **TRACE_OPTIONS)
    for _ in range(2):
        function(jnp.zeros(2))
    assert origins_in_the_log() == [("log", 1)]
    assert function.findings and function.records and function.counts


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("LEVEL", "1"),
        ("ONLY_OPS", "exp"),
        ("SKIP_OPS", "log"),
        ("ONLY_ROLES", "backward"),
        ("SKIP_ROLES", "forward"),
        ("STEPS", "5:"),
    ],
)
def test_the_tracers_variables(variable, value, monkeypatch):
    def raises():
        try:
            with diffcheck.trace() as block:
                np.log(np.exp(block.watch(np.zeros(2))) - 1)
        except diffcheck.NonFiniteError:
            return True
        return False

    assert raises()
    monkeypatch.setenv(f"DIFFCHECK_TRACE_{variable}", value)
    assert not raises()


def test_tracing_an_op_of_the_catalogue():
    with diffcheck.trace(level=1) as block:
        x = block.watch(np.array([0.0, 4.0]), "x")
        y, vjp = block.op("pow", x * 0.25, np.array(0.5))
        gradients = vjp(np.ones(2))
    assert y.tolist() == [0, 1] and gradients[0].tolist() == [np.inf, 0.5]
    assert (block.records[0].op, block.records[0].role) == ("pow", "backward")


@pytest.mark.parametrize("module", ["numpy", "torch", "jax.numpy"])
def test_check_numerics(module):
    x = pytest.importorskip(module).ones(2)
    assert diffcheck.check_numerics(x) is x
    with pytest.raises(diffcheck.NonFiniteError) as caught:
        diffcheck.check_numerics(x * float("inf"), op="add", name="out")
    assert (caught.value.origin.op, caught.value.origin.name, caught.value.origin.inf) == ("add", "out", 2)


def test_reading_logs():
    with diffcheck.trace(level=1, log="run.jsonl"):
        diffcheck.check_numerics(float("inf"), op="exp")
    assert [(each.event, each.inf) for each in diffcheck.read_trace("run.jsonl")] == [("origin", 1), ("reached", 1)]

    Path("paddle.log").write_text(
        "[PRECISION] [ERROR] in [device=gpu:0, op=exp, tensor=, dtype=fp16], numel=8, num_nan=0, num_inf=2, "
        "num_zero=0, max=inf, min=1.000000e+00, mean=inf\n"
    )
    assert [(each.op, each.dtype, each.inf) for each in diffcheck.read_trace("paddle.log")] == [("exp", "float16", 2)]


def for_all(strategy, holds):
    @settings(max_examples=8, derandomize=True, deadline=None, database=None)
    @given(strategy)
    def run(value):
        assert holds(value)

    run()


def test_the_manuals_property():
    def rows_sum_to_one(x):
        powers = np.exp(x - x.max(-1, keepdims=True))
        return np.allclose((powers / powers.sum(-1, keepdims=True)).sum(-1, dtype=float), 1, rtol=1e-3)

    for_all(dc.strided(dc.saturating(dc.shapes("..., N"))), rows_sum_to_one)


@pytest.mark.parametrize("name", ["arrays", "saturating", "extreme_scales", "offsets", "ties", "masked_scores"])
def test_a_strategy_of_values(name):
    strategy = getattr(dc, name)
    for_all(strategy((2, 3), "float16"), lambda x: x.shape == (2, 3) and x.dtype == np.float16 and (x < np.inf).all())
    for_all(strategy(shape=dc.shapes("A, B"), dtype=dc.dtypes()), lambda x: isinstance(x, np.ndarray) and x.ndim == 2)


def test_the_other_strategies():
    for_all(dc.dtypes(), lambda name: name in ("float32", "float64", "bfloat16", "float16"))
    for_all(dc.broadcast_shapes(count=3), lambda shapes: len(shapes) == 3 and np.broadcast_shapes(*shapes) is not None)
    for_all(dc.repeated_ids(5, (7,)), lambda ids: ids.dtype == np.int64 and set(ids) <= set(range(5)))
    for_all(dc.masks((2, 3)), lambda mask: mask.dtype == bool and mask.shape == (2, 3))
    for_all(dc.gradient_streams((2,), "float32", steps=5), lambda stream: stream.shape == (5, 2))


@pytest.mark.parametrize(
    ("spec", "holds"),
    [
        ("x[..., N], w[N]: weight", lambda x, w: x.shape[-1:] == w.shape and np.isfinite(w).all()),
        ("x[3, 4*H]: real, h[H]: fixed", lambda x, h: x.shape == (3, 4 * len(h))),
        ("a[*], b[*]: fixed logits", lambda a, b: (a + b).ndim == max(a.ndim, b.ndim)),
        ("a[N]: positive, b[N]: nonnegative, c[N]: base", lambda a, b, c: (a > 0).all() and (b >= 0).all()),
        ("p[N]: probability, q[2, N]: distribution", lambda p, q: (p < 1).all() and np.allclose(q.sum(-1), 1, 1e-3)),
        ("a[3, 3]: definite", lambda a: (np.linalg.eigvalsh(a.astype(float)) > 0).all()),
        ("a[N]: between(-1, 2), b[N]: between(1, inf)", lambda a, b: (abs(a - 0.5) <= 1.5).all() and (b >= 1).all()),
        ("keep[N]: mask, ids[4]: ids(N), x[N]", lambda keep, ids, x: keep.dtype == bool and ids.max() < len(keep)),
    ],
)
def test_the_spec_language(spec, holds):
    for_all(dc.inputs(spec, "float32"), lambda arrays: holds(*arrays))

"""Each execution path shows a fault that only it has, records itself, and runs the frameworks' own ops."""

import json

import pytest
from helpers import WITHOUT_DIFFCHECK, skip_if_unavailable

import diffcheck
from diffcheck.core.protocols import Budget
from diffcheck.findings import fixture
from diffcheck.ops import CATALOGUE
from diffcheck.oracle.judge import Trial
from diffcheck.running.registry import find_backend, own_subject
from diffcheck.search.calls.generate import ordinary_case
from diffcheck.search.explore import explore
from diffcheck.search.replay import own_search

KERNELS = {
    "torch": """
import torch

class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].detach().cos()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0].cos() * 1.001

def forward(x):
    return Sin.apply(x)

second = forward

def compile(x):
    return x.sin() * (1.01 if torch.compiler.is_compiling() else 1)

def sdpa_math(x):
    return x.sin() * (1 if torch.backends.cuda.flash_sdp_enabled() else 1.01)
""",
    "jax": """
import jax, jax.numpy as jnp

@jax.custom_jvp
def second(x):
    return jnp.sin(x)

second.defjvps(lambda tangent, y, x: tangent * jax.lax.stop_gradient(jnp.cos(x)))

@jax.custom_batching.custom_vmap
def gain(x):
    return jnp.ones_like(x)

gain.def_vmap(lambda size, batched, x: (jnp.full_like(x, 1.01), True))

def vmap(x):
    return jnp.sin(x) * gain(jax.lax.stop_gradient(x))

def eager(x):
    return jnp.sin(x) * (1 if isinstance(jnp.ones(1) + 1, jax.core.Tracer) else 1.01)

@jax.custom_jvp
def forward(x):
    return jnp.sin(x)

def scaled(tangent):
    # A linear solve has one rule for itself and another for its transpose.
    return jax.lax.custom_linear_solve(lambda v: v, tangent, lambda _, v: v * 1.001, lambda _, v: v)

forward.defjvps(lambda tangent, y, x: scaled(tangent) * jnp.cos(x))
""",
}
SMALL = diffcheck.Limits(sizes={"...": 2}, ranks=1)  # one signature, so that little is compiled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "path"),
    [("torch", path) for path in ("compile", "forward", "second", "sdpa-math")]
    + [("jax", path) for path in ("eager", "vmap", "forward", "second")],
)
def test_a_fault_of_one_path_is_found_there_alone_and_replays_there(backend, path, tmp_path, python, monkeypatch):
    skip_if_unavailable(backend, "cpu", path)
    (tmp_path / f"{backend}_kernels.py").write_text(KERNELS[backend])
    monkeypatch.syspath_prepend(tmp_path)
    kernel = getattr(__import__(f"{backend}_kernels"), path.replace("-", "_"))
    settings = {"framework": backend, "dtypes": ["float32"], "examples": 12, "limits": SMALL}
    assert diffcheck.check(kernel, "sin", **settings).ok
    finding = diffcheck.check(kernel, "sin", path=path, **settings).findings[0]
    assert f"on {backend} ({path})" in str(finding)

    saved = finding.save(tmp_path / "found")
    assert json.loads(saved.read_text())["path"] == path
    assert "1 stored case was" in str(diffcheck.check(kernel, "sin", path=path, out=saved.parent, **settings))
    assert diffcheck.check(kernel, "sin", out=saved.parent, **settings).ok
    result = python("-c", WITHOUT_DIFFCHECK, saved.with_suffix(".py"), PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert float(result.stdout.split()[1].rstrip(",")) == pytest.approx(finding.mismatches[0].got), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "path", "name"),
    [
        ("torch", "compile", "log_softmax"),
        ("jax", "eager", "swiglu"),
        ("jax", "vmap", "conv1d"),
        ("jax", "vmap", "gather"),
        ("jax", "forward", "layer_norm"),
        ("jax", "forward", "cholesky"),
        ("jax", "second", "cross_entropy"),
    ],
)
def test_a_sample_of_the_costly_paths(backend, path, name):
    skip_if_unavailable(backend, "cpu", path)
    check = explore(own_search(name, backend, path=path), "float32", Budget(30, signatures=1))
    assert (check.cases, check.findings, check.path) == (30, [], path)


@pytest.mark.parametrize("path", ["forward", "second"])
def test_the_listed_gaps_are_those_that_torch_has(path, torch):
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the gaps are those of torch 2.13")

    def is_refused(op):
        case = ordinary_case(op, "float32", gradients=path == "second")
        return isinstance(Trial(own_subject(op, "torch", path=path), case).first, Exception)

    bound = [op for op in CATALOGUE.values() if "torch" in op.bindings]
    assert [op.name for op in bound if is_refused(op)] == [op.name for op in bound if f"torch {path}" in op.gaps]


def test_attention_back_ends_are_for_attention_alone():
    backend = find_backend("torch")
    names = [name for name, op in CATALOGUE.items() if backend.implements(op, backend.route("sdpa-flash"))]
    assert sorted(names) == ["attention", "biased_attention", "grouped_attention", "masked_attention"]
    assert backend.route("sdpa-cudnn").devices == ("cuda",)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"path": "foward"}, "forward"),
        ({"path": "vmap", "framework": "torch"}, "path of torch"),
        ({"path": "second", "dtypes": ["bfloat16"]}, "finite differences"),
        ({"path": "sdpa-cudnn"}, "doesn't exist on cpu"),
        ({"path": "second", "limits": diffcheck.Limits(forward_only=True)}, "needs an op with gradients"),
    ],
)
def test_a_path_that_cannot_run_is_a_clear_error(settings, says, torch):
    with pytest.raises(diffcheck.UsageError, match=says):
        diffcheck.check(lambda x: x.sin(), "sin", **settings)


def test_a_fixture_without_a_path_runs_on_the_usual_one_and_a_wrong_one_is_refused(tmp_path):
    document = json.loads(
        fixture.encode(fixture.Fixture(ordinary_case(CATALOGUE["sin"], "float32"), "jax"), {})[".json"]
    )
    file = tmp_path / "case.json"
    file.write_text(json.dumps({key: value for key, value in document.items() if key != "path"}))
    assert fixture.load(file).path == "jit"
    for path in ("compile", "forward", 3):
        file.write_text(json.dumps(document | {"path": path}))
        with pytest.raises(diffcheck.UsageError, match="damaged fixture"):
            fixture.load(file)

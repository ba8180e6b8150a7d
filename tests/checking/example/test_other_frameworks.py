import importlib
import sys

import numpy as np
import pytest

from diffcheck import check
from diffcheck.backends.cupy import CupyBackend

KERNELS = """
import os
import numpy as np

def off():
    return 1 if "FIXED" in os.environ else 1.5

def affine(params, x, shift=None):
    return {"y": x @ params["w"] + params["b"], "rest": (None, x.sum())}

def wrong_affine(params, x, shift=None):
    return affine({"w": params["w"], "b": params["b"] * off()}, x)

def product(x, bias, w):
    return x * w, lambda g: (g * w, None, (g * x).sum(0))

def wrong_product(x, bias, w):
    return x * w, lambda g: (g * w, None, (g * x).sum(0) * off())

def accumulate(total, x):
    total += x

def wrong_accumulate(total, x):
    total += x * off()

def spectrum(z):
    return z * z.conj() + z

def wrong_spectrum(z):
    return z * z.conj() + z * off()
"""
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


EXAMPLES = {
    "affine": ({"w": normal(4, 3), "b": normal(3)}, normal(5, 4)),
    "product": (normal(3, 4), None, normal(4)),
    "accumulate": (normal(3), normal(3)),
    "spectrum": (normal(4) + 1j * normal(4),),
}


def converted(value, make):
    if isinstance(value, dict):
        return {key: converted(each, make) for key, each in value.items()}
    return value if value is None else make(value)


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    (tmp_path / "call_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "call_kernels", raising=False)
    return importlib.import_module("call_kernels")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "name"),
    [
        *(("numpy", name) for name in EXAMPLES),
        *(("torch", name) for name in ("accumulate", "spectrum")),
        *(("jax", name) for name in ("affine", "spectrum")),
    ],
)
def test_it_is_judged_and_reproduced(framework, name, kernels, tmp_path, python):
    module = pytest.importorskip({"jax": "jax.numpy"}.get(framework, framework))
    inputs = tuple(converted(each, module.asarray) for each in EXAMPLES[name])
    reference = getattr(kernels, name)
    assert (report := check(reference, like=reference, inputs=inputs, examples=12)).ok, report
    finding = check(getattr(kernels, f"wrong_{name}"), like=reference, inputs=inputs, examples=12).findings[0]
    assert finding.subject.backend == framework
    script = finding.save(tmp_path).with_suffix(".py")
    assert "got" in (failed := python(script)).stdout and failed.returncode == 1, failed.stderr
    assert python(script, FIXED="1").returncode == 0


def test_a_separate_backward_against_a_reference_that_has_none():
    def backward(g, x, by, off=1):
        return g * by * np.cos(x) * off

    def scaled(x, by):
        return np.sin(x) * by

    settings = {"like": scaled, "inputs": (normal(5), 2.0), "examples": 40}
    assert check(scaled, backward=backward, **settings).ok
    assert check(scaled, backward=lambda *args: backward(*args, off=1.01), **settings).findings


def test_cupy_against_numpy(stand_in, monkeypatch):
    monkeypatch.setattr(CupyBackend, "is_installed", True)
    monkeypatch.setattr(CupyBackend, "has_gpu", lambda self: True)
    cupy = importlib.import_module("cupy")
    settings = {"like": np.tanh, "inputs": (cupy.asarray(normal(3, 4)),), "examples": 30}
    assert "on cupy: ok" in repr(check(lambda x: cupy.tanh(x), **settings))
    assert check(lambda x: cupy.tanh(x) * 1.01, **settings).findings


def test_a_torch_kernel_against_a_numpy_reference(torch, jax):
    settings = {
        "like": lambda x: np.sin(x.astype("float64")).astype(x.dtype),
        "inputs": (torch.randn(4),),
        "examples": 30,
    }
    assert check(torch.sin, **settings).ok
    assert check(lambda x: x.sin() + x - x.detach(), **settings).findings


@pytest.mark.slow
def test_a_callable_pytree_has_parameters(jax):
    def layer(w, x, off=1.0):
        return jax.numpy.tanh(x @ (w * off + jax.lax.stop_gradient(w * (1 - off))))

    w, x = map(jax.numpy.asarray, (normal(4, 3), normal(2, 4)))
    settings = {"like": jax.tree_util.Partial(layer, w), "inputs": (x,), "examples": 30}
    assert check(jax.tree_util.Partial(layer, w * 0), **settings).ok
    wrong = jax.tree_util.Partial(lambda w, x: layer(w, x, 1.01), w)
    assert check(wrong, **settings).findings[0].title.startswith("wrong gradient of 0")


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["numpy", "jax"])
def test_any_order_of_ties_agrees(framework):
    xp = pytest.importorskip({"jax": "jax.numpy"}.get(framework, framework))

    def from_the_end(x):
        return x.shape[-1] - 1 - xp.argsort(-x[..., ::-1], axis=-1)[..., :2]

    settings = {
        "like": lambda x: xp.argsort(-x, axis=-1)[..., :2],
        "inputs": (xp.asarray(normal(3, 5)),),
        "examples": 40,
    }
    assert (report := check(from_the_end, **settings)).ok, report
    assert check(lambda x: from_the_end(xp.round(x, 1)), **settings).findings

import numpy as np
import pytest
from helpers import naive_softmax

from diffcheck import Limits, check


def rms_norm(x, weight, eps):
    inverse = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    unit = x * inverse

    def backward(g):
        rows = (g * unit).reshape(-1, len(weight))
        return inverse * (g * weight - unit * (g * weight * unit).mean(-1, keepdims=True)), rows[:32].sum(0)

    return unit * weight, backward


def tf32_matmul(a, b):
    return ((np.array(a).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) @ b


def half_sum(x):
    return x.cumsum(-1)[..., -1]


@pytest.mark.parametrize(
    ("function", "like", "dtype", "notes"),
    [
        (
            rms_norm,
            "rms_norm",
            "float32",
            ["gradient of weight only; the forward pass is right", "passes at x.shape[0] = 32, fails at 33"],
        ),
        (
            lambda x: np.tanh(x.ravel("K").reshape(x.shape) if x.flags.f_contiguous and x.ndim == 2 else x),
            "tanh",
            "float32",
            ["only when x is transposed"],
        ),
        (lambda x: np.log1p(np.exp(x)), "softplus", "float32", ["only when x is above 88.7"]),
        (tf32_matmul, "matmul", "float32", ['consistent with TF32; precision="tf32" accepts it']),
        (
            lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
            "gelu",
            "float32",
            ["equals the tanh form of gelu"],
        ),
        (lambda x: x.var(-1), "var", "float32", ["equals var with correction=0"]),
        (
            half_sum,
            "sum",
            "float16,float32",
            ["consistent with sums that accumulate in float16", "the same numbers pass in float32"],
        ),
        (lambda x: np.maximum(x, 0) * (x / x), "relu", "float32", ["only where x is exactly 0"]),
    ],
)
def test_says_what_matters(function, like, dtype, notes):
    finding = check(function, like, framework="numpy", dtypes=dtype).findings[0]
    assert set(notes) <= set(finding.diagnosis), finding


def test_says_nothing_that_does_not_matter():
    (note,) = check(naive_softmax, "softmax", framework="numpy", dtypes="float32").findings[0].diagnosis
    assert note.startswith("only when x is ")


@pytest.mark.parametrize(
    ("function", "is_float32"),
    [
        (lambda x: np.tanh(x.astype("float32")).astype(x.dtype), True),
        (lambda x: np.tanh(x) * (1 + 1e-11), False),
        (lambda x: np.where(np.abs(x) > 9, np.sign(x), np.tanh(x)), False),
    ],
)
def test_a_guess_must_hold_on_further_cases(function, is_float32):
    limits = Limits(values=(-50, 50))
    finding = check(function, "tanh", framework="numpy", dtypes="float64", limits=limits).findings[0]
    assert ("consistent with arithmetic in float32" in finding.diagnosis) == is_float32, finding

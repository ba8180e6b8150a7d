import numpy as np
import pytest

from diffcheck.oracle.allowance import own_roundoff
from diffcheck.oracle.finite_differences import Agreement, Differences
from diffcheck.strategies.formats import FORMATS


def check(function, x, gradient, dtype="float64"):
    fmt = FORMATS[dtype]
    x = fmt.round(x).astype(float)

    def forward(point):
        return np.asarray(function(fmt.round(point)), float).reshape(-1)

    y, gradient = forward(x), np.asarray(gradient, float)
    noises = (own_roundoff(y, fmt), gradient, own_roundoff(gradient, fmt))
    return Differences(forward, fmt, (-np.inf, np.inf), x, y, np.ones(y.shape), *noises).check(np.random.default_rng(0))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_one_wrong_element_among_many_is_located_and_measured(dtype):
    x = np.linspace(-1, 1, 200)
    gradient = np.cos(x)
    assert check(np.sin, x, gradient, dtype) == (Agreement.AGREE, None)
    gradient[137] *= 1.2
    agreement, wrong = check(np.sin, x, gradient, dtype)
    assert (agreement, wrong.index) == (Agreement.DISAGREE, (137,))
    assert abs(wrong.slope - np.cos(x[137])) <= wrong.bar < 1e-3


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_relative_steps_decide_at_any_scale(scale):
    x = np.array([1.0, 2.0]) * scale
    assert check(np.log, x, 1 / x)[0] is Agreement.AGREE
    assert check(np.log, x, 1.01 / x)[0] is Agreement.DISAGREE


@pytest.mark.parametrize(
    ("function", "x", "gradient"),
    [
        (np.abs, [0.0], [1.0]),
        (np.floor, [1.0], [0.0]),
        (lambda x: np.tanh(x * 1e20), [0.0], [1e20]),
        (lambda x: x + 1e20, [1.0], [1.0]),
    ],
    ids=["kink", "jump", "finer than any step", "lost in the output's rounding"],
)
def test_what_differences_cannot_see_is_undecided(function, x, gradient):
    assert check(function, x, gradient) == (Agreement.UNDECIDED, None)


def test_a_nan_gradient_of_a_smooth_function_disagrees():
    assert check(np.sin, [0.5, 1.0], [np.cos(0.5), np.nan])[1].index == (1,)

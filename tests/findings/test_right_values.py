"""The right value of each known deviation, as the docs publish it, confirmed by mpmath or by hand."""

import json
import re

import mpmath
import numpy as np
import pytest
from exact_ops import EXACT, elementwise
from helpers import DEVIATIONS, STEP_DEVIATIONS
from mpmath import mp

from diffcheck.findings import fixture
from diffcheck.search.replay import replay_own

FAILURE = re.compile(r"(.*?)(?: at (\[.*\]))?: got (\S+), expected (\S+), allowed error ([^;]+)")
STEP = "1e-120"


def numbers(deviation):
    """None for a crash or a side effect, which is wrong whatever the values."""
    return FAILURE.match(json.loads(deviation.fixture.read_text())["about"]["failure"])


def along(function, direction):
    def derivative(inputs):
        moved = (
            {k: v + sign * mp.mpf(STEP) * direction[k] if k in direction else v for k, v in inputs.items()}
            for sign in (1, -1)
        )
        ahead, behind = (function({k: np.asarray(v) for k, v in point.items()}) for point in moved)
        return (ahead - behind) / (2 * mp.mpf(STEP))

    return derivative


def exactly(case, slot, index):
    """A function from the inputs to one element of a result."""

    def outputs(inputs):
        results = EXACT[case.op](*inputs.values(), **case.options)
        return [np.asarray(result) for result in (results if isinstance(results, tuple) else [results])]

    def loss(inputs):
        pairs = ((y, g.astype(float)) for y, g in zip(outputs(inputs), case.upstream, strict=True))
        return mp.fsum(elementwise(lambda y, g: y * g if mp.isfinite(y) else 0)(y, g).sum() for y, g in pairs)

    if slot.startswith("tangent of "):
        tangents = {name: tangent.astype(float).astype(object) for name, tangent in case.tangents.items()}
        return along(exactly(case, slot.removeprefix("tangent of "), index), tangents)
    if slot == "sum":
        return along(loss, dict.fromkeys(case.differentiable, 1))
    if slot.startswith("gradient of "):
        unit = np.zeros(case.inputs[name := slot.removeprefix("gradient of ")].shape, object)
        unit[index] = 1
        return along(loss, {name: unit})
    return lambda inputs: outputs(inputs)[int(slot.removeprefix("output") or 0)][index]


# Id 1 occurs once, in a bag of three whose mean is taken. This gradient is by design no derivative.
BY_HAND = {"torch-embedding-bag-counts-another-row": 1 / 3}
BY_HAND["torch-transposed-convolution-loses-weight-gradients"] = 29  # each tap meets 29 ones of x, and of the gradient
BY_HAND["torch-convolution-narrower-than-its-stride"] = 0  # this tap meets only the zeros of the padding
BY_HAND["torch-half-precision-interpolation-weights"] = -2 * (2 - 4 * 69 / 139)  # output 4 lies that far short of x[2]
BY_HAND["torch-float16-loss-count-overflows"] = -1 / 65_520  # one term of a mean


@pytest.mark.parametrize("deviation", [each for each in DEVIATIONS if numbers(each)], ids=lambda each: each.name)
def test_an_ops_right_value(deviation):
    slot, index, got, expected, allowed = numbers(deviation).groups()
    case = fixture.load(deviation.fixture).case
    with mpmath.workdps(450):
        inputs = {
            k: elementwise(mp.mpf)(v.astype(float)) if k in case.differentiable else v for k, v in case.inputs.items()
        }
        right = BY_HAND.get(deviation.name)
        if right is None:
            right = float(exactly(case, slot, tuple(json.loads(index or "[]")))(inputs))
    shown_to = 1e-6 * abs(right) * (len(expected) < 16)
    assert abs(float(expected) - right) <= float(allowed) / 4 + shown_to
    assert not abs(float(got) - right) <= float(allowed) / 2


def centred_rmsprop(step):
    """Under a steady gradient g the variance is g^2 a (1 - a), where a = alpha^step."""
    return -0.01 / mp.sqrt(mp.mpf("0.9") ** step * (1 - mp.mpf("0.9") ** step))


def muon():
    size = 1  # the one singular value of a normalised row
    for _ in range(5):
        size = 3.4445 * size - 4.775 * size**3 + 2.0315 * size**5
    momentum = 0.95 * np.array([0.05, 0.05]) + 0.05 * np.array([-1, 0])
    return -0.001 * size * momentum[0] / np.hypot(*momentum)


def nadam():
    first, second = (0.9 * (1 - 0.5 * 0.96 ** (0.004 * step)) for step in (1, 2))
    return -0.002 * (1 + second * 0.1 / (1 - first * second)) / (1 + 1e-8)


# How far the parameter moves in the step that fails, with the relative error to which that is written out here.
MOVES = {
    "torch-fused-sgd-skips-half-precision-vectors": (-0.001, 1e-9),
    "torch-fused-optimizers-ignore-strides": (0, 0),  # this element's gradient is 0
    "torch-centered-rmsprop-cancels": (centred_rmsprop(133), 1e-4),
    "optax-centered-rmsprop-cancels": (centred_rmsprop(132), 1e-4),
    "torch-optimizer-norms-square-unscaled": (0.001 / mp.sqrt(2), 1e-9),
    "optax-optimizer-norms-square-unscaled": (-0.001, 1e-9),
    "torch-float16-optimizer-leaves-the-range": (0, 0),
    "optax-float16-optimizer-leaves-the-range": (-0.001 * 300 / (300 + 0.1), 1e-9),
    "torch-rprop-product-underflows": (-0.01 * 1.2, 1e-9),
    "torch-adafactor-multiplies-its-factors": (-0.01 * 0.001, 1e-9),
    "torch-adafactor-squares-its-floor": (0, 0),
    "torch-muon-normalises-its-buffer": (muon(), 1e-2),  # without the weight decay
    "torch-foreach-radam-takes-a-reciprocal": (0, 0),
    "torch-nadam-float32-momentum-product": (nadam(), 1e-12),
    "optax-float32-bias-correction": (-0.001, 1e-9),  # too early to rectify, so the corrected momentum itself
    "optax-adafactor-float32-decay": (1e-5 * 0.9 / mp.sqrt(1 - 2**-0.8 + 2**-0.8 * 0.81), 1e-12),
    "optax-corrected-second-moment-overflows": (
        -0.001 * (0.9 * 5.3882657e17 / 0.19) / mp.sqrt(0.999 * 6.369755e36 / 0.001999),
        1e-6,
    ),
    "optax-adagrad-stands-still-where-squares-underflow": (-0.01 * 1e-20 / mp.sqrt(1e-10), 1e-6),
    "optax-rprop-steps-late": (-0.01, 1e-9),
}


@pytest.mark.slow
@pytest.mark.parametrize("deviation", [each for each in STEP_DEVIATIONS if numbers(each)], ids=lambda each: each.name)
def test_an_optimizers_right_step(deviation):
    pytest.importorskip(deviation.backend)
    move, error = MOVES[deviation.name]
    finding = replay_own(fixture.load(deviation.fixture), deviation.fixture, strict=True).finding
    if finding is None:
        pytest.skip("it doesn't reproduce with this version or processor")
    mismatch = finding.mismatches[0]
    assert mismatch.expected - mismatch.before == pytest.approx(float(move), rel=error, abs=0)

"""Where forward-mode and second derivatives are known to be wrong.

No reference has such rules of its own to be made faulty, so each cause is told by a predicate, not by a model.
"""

import math

import numpy as np

from diffcheck.case import Case
from diffcheck.frameworks.paths import FORWARD, SECOND, TANGENT_PATHS
from diffcheck.oracle.allowance import widen
from diffcheck.oracle.verdict import Kind

from .deviation import GRADIENTS, JAX_SEEN, TORCH_SEEN, Deviation, Harm, is_nan_tangent, is_wrong_tangent


def _overflows_exp(case: Case) -> bool:
    exponent = widen(case.args[0]) - (widen(case.args[1]) if case.op == "logaddexp" else 0)
    return not (np.abs(exponent) < math.log(case.format.max) / 2).all()


def _has_a_zero_row(case: Case) -> bool:
    return any((each == 0).all(case.options["axis"]).any() for each in case.args)


def _rises_far(case: Case) -> bool:
    x, axis = widen(case.args[0]), case.options["axis"]
    return not (x.max(axis) - x.take(0, axis) < 12).all()


TANGENT_DEVIATIONS = (
    Deviation(
        "torch-scatter-product-has-no-tangent",
        "Forward mode gives a product the tangent 0, where it should refuse it.",
        "torch",
        {"scatter_reduce": None},
        TORCH_SEEN,
        paths=(FORWARD,),
        when=lambda case: case.options["reduce"] == "prod",
        excuses=is_wrong_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-pow-second-derivative-at-zero-exponent",
        "The gradient of a is masked to 0 where b is 0, which drops its derivative by b.",
        "torch",
        {"pow": None},
        TORCH_SEEN,
        ("gradient of b",),
        paths=(SECOND,),
        when=lambda case: bool((case.inputs["b"] == 0).any()),
        excuses=is_wrong_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-logcumsumexp-second-derivative-at-zero-upstream",
        "The backward pass takes the logarithm of the upstream gradient, so its own derivative is NaN where that is 0.",
        "torch",
        {"logcumsumexp": None},
        TORCH_SEEN,
        paths=(SECOND,),
        when=lambda case: bool((case.upstream[0] == 0).any()),
        excuses=is_nan_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-embedding-second-derivative-of-no-ids",
        "With no ids, the backward of the backward raises RuntimeError.",
        "torch",
        {"embedding": None},
        TORCH_SEEN,
        paths=(SECOND,),
        when=lambda case: not case.inputs["ids"].size,
        excuses=lambda mismatch: (mismatch.kind, mismatch.slot) == (Kind.CRASH, "RuntimeError"),
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-clamped-norm-second-derivative-at-zero",
        "The second derivative of a norm at 0 is NaN, and gets through the clamp that makes the op smooth there.",
        "torch",
        dict.fromkeys(("normalize", "cosine_similarity")),
        TORCH_SEEN,
        paths=(SECOND,),
        when=_has_a_zero_row,
        excuses=is_nan_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-second-derivative-overflows-exp",
        "The backward formula has an exponential that may overflow harmlessly. Its own derivative is then 0 * inf.",
        "torch",
        dict.fromkeys(("mish", "logaddexp")),
        TORCH_SEEN,
        paths=(SECOND,),
        when=_overflows_exp,
        excuses=is_nan_tangent,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-logcumsumexp-tangent-shifts-by-the-row",
        "Forward mode subtracts the whole row's maximum, and adds 1e-13 to the denominator, so the tangents before a "
        "far larger element are lost.",
        "torch",
        {"logcumsumexp": None},
        TORCH_SEEN,
        paths=(FORWARD,),
        when=_rises_far,
        excuses=is_wrong_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-hypot-second-derivative-at-equal-sizes",
        "hypot is built from a maximum and a minimum, whose shared gradient at |a| = |b| cancels the curvature.",
        "jax",
        {"hypot": None},
        JAX_SEEN,
        (GRADIENTS,),
        paths=(SECOND,),
        when=lambda case: bool((np.abs(case.inputs["a"]) == np.abs(case.inputs["b"])).any()),
        excuses=is_wrong_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-logcumsumexp-tangent-after-a-masked-pair",
        "The tangent of two masked elements' sum is NaN, and spreads to every later output.",
        "jax",
        {"logcumsumexp": None},
        JAX_SEEN,
        paths=TANGENT_PATHS,
        when=lambda case: bool(np.isinf(case.args[0]).sum() > 1),
        excuses=is_nan_tangent,
        harm=Harm.WRONG,
    ),
)

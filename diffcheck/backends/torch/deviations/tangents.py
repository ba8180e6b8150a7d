"""Where torch's forward-mode and second derivatives are known to be wrong.

No reference has such rules of its own to be made faulty, so each cause is told by a predicate, not by a model.
"""

import math

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Kind
from diffcheck.findings.deviation import Deviation, Harm, is_nan_tangent, is_wrong_tangent
from diffcheck.oracle.allowance import widen


def _overflows_exp(case: Case) -> bool:
    exponent = widen(case.args[0]) - (widen(case.args[1]) if case.op == "logaddexp" else 0)
    return not (np.abs(exponent) < math.log(case.format.max) / 2).all()


def _has_a_zero_row(case: Case) -> bool:
    return any((each == 0).all(case.options["axis"]).any() for each in case.args)


def _rises_far(case: Case) -> bool:
    x, axis = widen(case.args[0]), case.options["axis"]
    return not (x.max(axis) - x.take(0, axis) < 12).all()


TANGENTS = (
    Deviation(
        "torch-scatter-product-has-no-tangent",
        "Forward mode gives a product the tangent 0, where it should refuse it.",
        {"scatter_reduce": None},
        paths=("forward",),
        when=lambda case: case.options["reduce"] == "prod",
        excuses=is_wrong_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-pow-second-derivative-at-zero-exponent",
        "The gradient of a is masked to 0 where b is 0, which drops its derivative by b.",
        {"pow": None},
        (Slot.gradient("b"),),
        paths=("second",),
        when=lambda case: bool((case.inputs["b"] == 0).any()),
        excuses=is_wrong_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-logcumsumexp-second-derivative-at-zero-upstream",
        "The backward pass takes the logarithm of the upstream gradient, so its own derivative is NaN where that is 0.",
        {"logcumsumexp": None},
        paths=("second",),
        when=lambda case: bool((case.upstream[0] == 0).any()),
        excuses=is_nan_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-embedding-second-derivative-of-no-ids",
        "With no ids, the backward of the backward raises RuntimeError.",
        {"embedding": None},
        paths=("second",),
        when=lambda case: not case.inputs["ids"].size,
        excuses=lambda mismatch: (mismatch.kind, mismatch.slot.name) == (Kind.CRASH, "RuntimeError"),
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-clamped-norm-second-derivative-at-zero",
        "The second derivative of a norm at 0 is NaN, and gets through the clamp that makes the op smooth there.",
        dict.fromkeys(("normalize", "cosine_similarity")),
        paths=("second",),
        when=_has_a_zero_row,
        excuses=is_nan_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-second-derivative-overflows-exp",
        "The backward formula has an exponential that may overflow harmlessly. Its own derivative is then 0 * inf.",
        dict.fromkeys(("mish", "logaddexp")),
        paths=("second",),
        when=_overflows_exp,
        excuses=is_nan_tangent,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-logcumsumexp-tangent-shifts-by-the-row",
        "Forward mode subtracts the whole row's maximum, and adds 1e-13 to the denominator, so the tangents before a "
        "far larger element are lost.",
        {"logcumsumexp": None},
        paths=("forward",),
        when=_rises_far,
        excuses=is_wrong_tangent,
        harm=Harm.WRONG,
    ),
)

"""Where jax's forward-mode and second derivatives are known to be wrong.

No reference has such rules of its own to be made faulty, so each cause is told by a predicate, not by a model.
"""

import numpy as np

from diffcheck.findings.deviation import GRADIENTS, Deviation, Harm, is_nan_tangent, is_wrong_tangent

TANGENTS = (
    Deviation(
        "jax-hypot-second-derivative-at-equal-sizes",
        "hypot is built from a maximum and a minimum, whose shared gradient at |a| = |b| cancels the curvature.",
        {"hypot": None},
        (GRADIENTS,),
        paths=("second",),
        when=lambda case: bool((np.abs(case.inputs["a"]) == np.abs(case.inputs["b"])).any()),
        excuses=is_wrong_tangent,
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-logcumsumexp-tangent-after-a-masked-pair",
        "The tangent of two masked elements' sum is NaN, and spreads to every later output.",
        {"logcumsumexp": None},
        paths=("forward", "second"),
        when=lambda case: bool(np.isinf(case.args[0]).sum() > 1),
        excuses=is_nan_tangent,
        harm=Harm.WRONG,
    ),
)

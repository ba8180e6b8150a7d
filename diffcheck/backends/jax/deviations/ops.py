"""Where jax's ops are known to be wrong."""

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Mismatch
from diffcheck.findings.common_deviations import common_op_deviations
from diffcheck.findings.deviation import (
    CONVOLUTIONS,
    FLOAT16,
    GRADIENTS,
    HALVES,
    NARROW_RANGE,
    NARROW_SUMS,
    OUTPUTS,
    Deviation,
    Harm,
    is_nan_tangent,
    is_noisy,
    is_numeric,
)
from diffcheck.findings.models import elementwise, exponentials, layers, normalization
from diffcheck.oracle.accuracy import BIAS, Shortfall

_SCATTERS = ("scatter_add", "scatter_reduce", "index_add", "segment_sum")
_SCANS = ("cumsum", "cumprod", "cummax", "logcumsumexp")
_BINARY = tuple("add subtract multiply divide pow maximum minimum logaddexp hypot atan2 xlogy where".split())
_BROADCASTS = ("broadcast_to", "prelu", "linear", *CONVOLUTIONS)


def _has_huge_scores(case: Case) -> bool:
    """Whether one rounding of a score in the accumulator's type is enough to move its exponential visibly."""
    q, k = (np.abs(each.astype(np.float64)) for each in case.args[:2])
    largest = (q @ (np.repeat(k, q.shape[1] // k.shape[1], 1) if k.ndim == 4 else k).mT).max()
    return not largest * case.format.accumulator.roundoff < 1


def _is_a_few_roundoffs_too_large(mismatch: Mismatch) -> bool:
    return isinstance(mismatch, Shortfall) and mismatch.focus.statistic == BIAS and 0 < mismatch.got < 16


OPS = (
    Deviation(
        "jax-convolution-beyond-4096-groups",
        "With more than 4,096 groups of several channels, elements of the weight's gradient are wrong.",
        dict.fromkeys(CONVOLUTIONS),
        (Slot.gradient("weight"),),
        when=lambda case: case.options["groups"] > 4096,
        excuses=is_numeric,
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-bfloat16-gradient-of-4096-rows",
        "Under jit, from 4,096 rows on, the gradient through a clamped sum of squares is wrong in most rows. It is "
        "right once XLA's YNNPACK fusions are turned off.",
        dict.fromkeys(("cosine_similarity", "standardize")),
        (GRADIENTS,),
        paths=("jit", "vmap"),
        dtypes=("bfloat16",),
        when=lambda case: case.args[0].size >= 4096 * case.args[0].shape[case.options["axis"]],
        where=lambda subject, case: subject.device == "cpu",
        excuses=is_numeric,
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-logsumexp-drops-zero-weights",
        "Elements whose weight is 0 are masked out, so the gradient of that weight is 0.",
        {"weighted_logsumexp": exponentials.weighted_logsumexp_masking_zeros},
        (Slot.gradient("b"),),
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-logsumexp-gradient-divides-first",
        "The upstream gradient is divided by the weighted sum before it meets a weight, so huge weights lose it.",
        {"weighted_logsumexp": exponentials.weighted_logsumexp_dividing_first},
        (Slot.gradient("x"),),
        when=lambda case: bool((case.inputs["b"].astype(np.float64) > case.format.accumulator.max**0.5).any()),
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-standardize-one-pass-variance",
        "By default the variance is the mean square minus the squared mean, which cancels at an offset.",
        {"standardize": normalization.ONE_PASS_STANDARDIZE},
        arithmetic=NARROW_RANGE,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-derivative-from-rounded-logaddexp",
        "logaddexp's derivative is exp(x - result). The result is rounded, so at large x the weights don't sum to 1.",
        {
            "logaddexp": elementwise.logaddexp_rebuilt,
            "softplus": elementwise.softplus_rebuilt,
            "logsigmoid": elementwise.logsigmoid_rebuilt,
            "logcumsumexp": exponentials.logcumsumexp_rebuilt,
        },
        (GRADIENTS,),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-logcumsumexp-masked-pair",
        "The scan may add two masked elements to each other first; their gradient is then NaN instead of 0.",
        {"logcumsumexp": exponentials.logcumsumexp_undefined_where_masked},
        (GRADIENTS,),
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-division-derivative-squares",
        "The derivative of a / b by b goes through 1 / b^2, which leaves the range long before the answer does.",
        {
            "divide": elementwise.divide_by_inverse_square,
            "reciprocal": elementwise.reciprocal_by_inverse_square,
            "hypot": elementwise.hypot_through_a_ratio,
            "softsign": elementwise.softsign_by_inverse_square,
            "softmax": exponentials.softmax_by_inverse_square,
            **normalization.UNITS_BY_INVERSE_SQUARE,
        },
        (GRADIENTS,),
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-division-by-reciprocal",
        "XLA turns division by a broadcast value into multiplication by its reciprocal, which may leave the range.",
        {"divide": elementwise.divide_by_reciprocal},
        (OUTPUTS, Slot.gradient("a")),
        arithmetic=NARROW_RANGE,
        when=lambda case: case.inputs["b"].size < np.broadcast(*case.args).size,
        harm=Harm.RANGE,
    ),
    *common_op_deviations("jax", is_customary=False),
    Deviation(
        "jax-half-precision-accumulator",
        "Sums over repeated ids, and some over broadcast axes, accumulate in the half type, and stall at 256 or 2,048.",
        dict.fromkeys(("embedding", "take", "gather", *_SCATTERS, *_BROADCASTS)),
        (
            *(Slot.gradient(name) for name in ("table", "bias")),
            *((name, OUTPUTS) for name in _SCATTERS),
            *((name, GRADIENTS) for name in ("take", "gather", "broadcast_to", "prelu")),
        ),
        dtypes=HALVES,
        arithmetic=NARROW_SUMS,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-half-precision-logcumsumexp-gradient-is-too-large",
        "On long rows of similar values, the gradient is too large by about 1.5% in bfloat16.",
        {"logcumsumexp": None},
        (GRADIENTS,),
        dtypes=HALVES,
        excuses=_is_a_few_roundoffs_too_large,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-half-precision-partial-sums",
        "The partial results of a scan, and of a gradient's sum over broadcast axes, are kept in the half type.",
        dict.fromkeys((*_SCANS, *_BINARY)),
        (GRADIENTS, *((name, OUTPUTS) for name in _SCANS)),
        dtypes=HALVES,
        excuses=is_noisy,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-float16-intermediate-overflows",
        "The formula runs step by step in float16, and an exponential, a sum, a product or an inverse overflows.",
        dict.fromkeys(("softmax", "log_softmax", "logsumexp", "multiply", "pow", "matmul", "rsqrt", "geglu"))
        | {name: normalization.UNSCALED_LENGTHS[name] for name in ("vector_norm", "std")}
        | {
            "cumprod": None,
            "sigmoid": elementwise.sigmoid_by_reciprocal,
            "silu": elementwise.silu_by_reciprocal,
            "glu": elementwise.glu_by_reciprocal,
            "swiglu": elementwise.swiglu_by_reciprocal,
            "mish": elementwise.mish_in_steps,
            "xlogy": elementwise.xlogy_by_reciprocal,
            "weighted_logsumexp": exponentials.weighted_logsumexp_by_reciprocal,
            "solve_triangular": layers.solve_triangular_by_the_inverse,
            "cosine_similarity": normalization.COSINE_WITH_SQUARED_EPS,
        },
        dtypes=FLOAT16,
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-norm-rounds-its-exponent",
        "The root is a power with the rounded exponent 1/3, whose error grows with the logarithm of the norm.",
        {"vector_norm": normalization.NORM_WITH_ROUNDED_EXPONENT},
        dtypes=("float64", *HALVES),
        when=lambda case: case.options["ord"] not in (1, 2),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-norm-powers-leave-the-range",
        "Norms square their inputs without scaling. So does the usual formula for the norm layers, which jax lacks; it "
        "also cubes the inverse deviation.",
        normalization.TEXTBOOK_NORMS | normalization.UNSCALED_LENGTHS,
        is_customary=True,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-norm-gradient-at-zero",
        "The gradient of a norm at 0, and of a constant row's deviation, is 0/0 instead of a subgradient.",
        normalization.UNDEFINED_AT_ZERO,
        (GRADIENTS,),
        harm=Harm.CONVENTION,
    ),
    Deviation(
        "jax-gelu-tanh-gradient-overflows",
        "The gradient of the tanh form squares x, and multiplies the overflow by 0.",
        {"gelu": elementwise.gelu_with_unclipped_square, "geglu": elementwise.geglu_with_unclipped_square},
        (GRADIENTS,),
        arithmetic=NARROW_RANGE,
        when=lambda case: case.options["approximate"] == "tanh",
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-pow-gradient-at-zero",
        "The gradient of a ** 0 at a = 0 is 0 * inf.",
        {"pow": elementwise.power_without_zero_exponent_case},
        (Slot.gradient("a"),),
        harm=Harm.WRONG,
    ),
    Deviation(
        "optax-huber-gradient-cancels",
        "The quadratic and the linear part are differentiated apart, so a small error is added to delta and lost.",
        {"huber_loss": layers.huber_loss_differentiated_in_parts},
        (GRADIENTS,),
        seen="optax 0.2.9, jax 0.10.2, cpu",
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-float64-log1p-is-rough",
        "In float64, log1p is off by over 100 roundoffs near -0.41, where one of its two approximations ends.",
        elementwise.ROUGH_LOG1P,
        (OUTPUTS,),
        dtypes=("float64",),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-slogdet-2x2-formula",
        "For a 2 x 2 matrix the determinant itself is formed, so it leaves the range, which slogdet is there to avoid.",
        {"slogdet": layers.slogdet_by_the_2x2_formula},
        arithmetic=NARROW_RANGE,
        when=lambda case: case.args[0].shape[-1] == 2,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-attention-softmax-in-float32",
        "Scores are cast to float32 for the softmax, even when the inputs are float64.",
        dict.fromkeys(exponentials.ATTENTION_REBUILT),
        dtypes=("float64",),
        arithmetic={"computed_in": "float32"},
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-attention-scores-rounded-twice",
        "Under jit a score and the maximum subtracted from it are rounded differently, so huge scores give NaN.",
        exponentials.ATTENTION_WITH_SCORES_ROUNDED_TWICE
        | {"linear_cross_entropy": exponentials.linear_cross_entropy_rounded_twice},
        when=_has_huge_scores,
        excuses=is_nan_tangent,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-bfloat16-attention-does-not-compile",
        "For some shapes with axes of size 1, XLA has no code for the matmul algorithm that attention asks for.",
        dict.fromkeys(exponentials.ATTENTION_REBUILT),
        dtypes=("bfloat16",),
        excuses=lambda mismatch: "not supported by the ElementalIrEmitter" in mismatch.detail,
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-scatter-extreme-leaks-a-gradient",
        "The gradient of x is the upstream one less a share for each update, so a roundoff is left where it is 0.",
        {"scatter_reduce": layers.scatter_extreme_subtracting_shares},
        (Slot.gradient("x"),),
        when=lambda case: case.options["reduce"] in ("amax", "amin"),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-attention-to-no-key",
        "A query that may see no key gets the mean of v under a boolean mask, and NaN under an additive one. In torch "
        "it gets zeros.",
        {
            "masked_attention": exponentials.masked_attention_with_the_mean,
            "biased_attention": exponentials.BIASED_ATTENTION_BY_PLAIN_SOFTMAX,
        },
        harm=Harm.CONVENTION,
    ),
)

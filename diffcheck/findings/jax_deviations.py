"""Where jax's ops are known to be wrong. One cause is one entry, with a fixture of the same name in known/."""

import numpy as np

from diffcheck.case import TANGENT, Case

from .deviation import FLOAT16, GRADIENTS, HALVES, JAX_SEEN, NARROW_RANGE, NARROW_SUMS, OUTPUTS, Deviation, Harm, is_nan
from .models import elementwise, exponentials, layers, normalization

_SCATTERS = ("scatter_add", "scatter_reduce", "index_add", "segment_sum")
_BROADCASTS = ("broadcast_to", "prelu", "linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")


def _has_huge_scores(case: Case) -> bool:
    """Whether one rounding of a score in the accumulator's type is enough to move its exponential visibly."""
    q, k = (np.abs(each.astype(np.float64)) for each in case.args[:2])
    largest = (q @ (np.repeat(k, q.shape[1] // k.shape[1], 1) if k.ndim == 4 else k).mT).max()
    return not largest * case.format.accumulator.roundoff < 1


JAX_DEVIATIONS = (
    Deviation(
        "jax-logsumexp-drops-zero-weights",
        "Elements whose weight is 0 are masked out, so the gradient of that weight is 0.",
        "jax",
        {"weighted_logsumexp": exponentials.weighted_logsumexp_masking_zeros},
        JAX_SEEN,
        ("gradient of b",),
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-standardize-one-pass-variance",
        "By default the variance is the mean square minus the squared mean, which cancels at an offset.",
        "jax",
        {"standardize": normalization.ONE_PASS_STANDARDIZE},
        JAX_SEEN,
        arithmetic=NARROW_RANGE,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-derivative-from-rounded-logaddexp",
        "logaddexp's derivative is exp(x - result). The result is rounded, so at large x the weights don't sum to 1.",
        "jax",
        {
            "logaddexp": elementwise.logaddexp_rebuilt,
            "softplus": elementwise.softplus_rebuilt,
            "logcumsumexp": exponentials.logcumsumexp_rebuilt,
        },
        JAX_SEEN,
        (GRADIENTS,),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-logcumsumexp-masked-pair",
        "The scan may add two masked elements to each other first; their gradient is then NaN instead of 0.",
        "jax",
        {"logcumsumexp": exponentials.logcumsumexp_undefined_where_masked},
        JAX_SEEN,
        (GRADIENTS,),
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-division-derivative-squares",
        "The derivative of a / b by b goes through 1 / b^2, which leaves the range long before the answer does.",
        "jax",
        {
            "divide": elementwise.divide_by_inverse_square,
            "reciprocal": elementwise.reciprocal_by_inverse_square,
            "hypot": elementwise.hypot_through_a_ratio,
            "softsign": elementwise.softsign_by_inverse_square,
            "softmax": exponentials.softmax_by_inverse_square,
            **normalization.UNITS_BY_INVERSE_SQUARE,
        },
        JAX_SEEN,
        (GRADIENTS,),
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-division-by-reciprocal",
        "XLA turns division by a broadcast value into multiplication by its reciprocal, which may leave the range.",
        "jax",
        {"divide": elementwise.divide_by_reciprocal},
        JAX_SEEN,
        (OUTPUTS, "gradient of a"),
        arithmetic=NARROW_RANGE,
        when=lambda case: case.inputs["b"].size < np.broadcast(*case.args).size,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-arc-derivatives-square",
        "The derivative squares its input, which leaves the range long before the answer does.",
        "jax",
        {
            "atan": elementwise.atan_by_square,
            "asinh": elementwise.asinh_by_square,
            "atan2": elementwise.atan2_by_squares,
        },
        JAX_SEEN,
        (GRADIENTS,),
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-half-precision-accumulator",
        "Sums over repeated ids, and some over broadcast axes, accumulate in the half type, and stall at 256 or 2,048.",
        "jax",
        dict.fromkeys(("embedding", "take", "gather", *_SCATTERS, *_BROADCASTS)),
        JAX_SEEN,
        (
            *(f"gradient of {name}" for name in ("table", "bias")),
            *(f"{name}: {OUTPUTS}" for name in _SCATTERS),
            *(f"{name}: {GRADIENTS}" for name in ("take", "gather", "broadcast_to", "prelu")),
        ),
        HALVES,
        NARROW_SUMS,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-float16-intermediate-overflows",
        "The formula runs step by step in float16, and an exponential, a sum, a product or an inverse overflows.",
        "jax",
        dict.fromkeys(("softmax", "log_softmax", "logsumexp", "multiply", "pow", "matmul", "rsqrt", "geglu"))
        | {name: normalization.UNSCALED_LENGTHS[name] for name in ("vector_norm", "std")}
        | {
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
        JAX_SEEN,
        dtypes=FLOAT16,
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-norm-rounds-its-exponent",
        "The root is a power with the rounded exponent 1/3, whose error grows with the logarithm of the norm.",
        "jax",
        {"vector_norm": normalization.NORM_WITH_ROUNDED_EXPONENT},
        JAX_SEEN,
        dtypes=("float64",),
        when=lambda case: case.options["ord"] not in (1, 2),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-norm-powers-leave-the-range",
        "Norms square their inputs without scaling. So does the usual formula for the norm layers, which jax lacks; it "
        "also cubes the inverse deviation.",
        "jax",
        normalization.TEXTBOOK_NORMS | normalization.UNSCALED_LENGTHS,
        JAX_SEEN,
        is_customary=True,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-norm-gradient-at-zero",
        "The gradient of a norm at 0, and of a constant row's deviation, is 0/0 instead of a subgradient.",
        "jax",
        normalization.UNDEFINED_AT_ZERO,
        JAX_SEEN,
        (GRADIENTS,),
        harm=Harm.CONVENTION,
    ),
    Deviation(
        "jax-gelu-tanh-gradient-overflows",
        "The gradient of the tanh form squares x, and multiplies the overflow by 0.",
        "jax",
        {"gelu": elementwise.gelu_with_unclipped_square, "geglu": elementwise.geglu_with_unclipped_square},
        JAX_SEEN,
        (GRADIENTS,),
        arithmetic=NARROW_RANGE,
        when=lambda case: case.options["approximate"] == "tanh",
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-pow-gradient-at-zero",
        "The gradient of a ** 0 at a = 0 is 0 * inf.",
        "jax",
        {"pow": elementwise.power_without_zero_exponent_case},
        JAX_SEEN,
        ("gradient of a",),
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-expm1-gradient-cancels",
        "The gradient is the result plus 1, which has no digits left where x is well below 0.",
        "jax",
        {"expm1": elementwise.expm1_from_its_result},
        JAX_SEEN,
        (GRADIENTS,),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "optax-huber-gradient-cancels",
        "The quadratic and the linear part are differentiated apart, so a small error is added to delta and lost.",
        "jax",
        {"huber_loss": layers.huber_loss_differentiated_in_parts},
        "optax 0.2.9, " + JAX_SEEN,
        (GRADIENTS,),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-float64-log1p-is-rough",
        "In float64, log1p is off by over 100 roundoffs near -0.41, where one of its two approximations ends.",
        "jax",
        elementwise.ROUGH_LOG1P,
        JAX_SEEN,
        (OUTPUTS,),
        ("float64",),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-slogdet-2x2-formula",
        "For a 2 x 2 matrix the determinant itself is formed, so it leaves the range, which slogdet is there to avoid.",
        "jax",
        {"slogdet": layers.slogdet_by_the_2x2_formula},
        JAX_SEEN,
        arithmetic=NARROW_RANGE,
        when=lambda case: case.args[0].shape[-1] == 2,
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-attention-softmax-in-float32",
        "Scores are cast to float32 for the softmax, even when the inputs are float64.",
        "jax",
        dict.fromkeys(exponentials.ATTENTION_REBUILT),
        JAX_SEEN,
        dtypes=("float64",),
        arithmetic={"computed_in": "float32"},
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-attention-scores-rounded-twice",
        "Under jit a score and the maximum subtracted from it are rounded differently, so huge scores give NaN.",
        "jax",
        exponentials.ATTENTION_WITH_SCORES_ROUNDED_TWICE
        | {"linear_cross_entropy": exponentials.linear_cross_entropy_rounded_twice},
        JAX_SEEN,
        when=_has_huge_scores,
        excuses=lambda mismatch: mismatch.slot.startswith(TANGENT) and is_nan(mismatch),
        harm=Harm.RANGE,
    ),
    Deviation(
        "jax-bfloat16-attention-does-not-compile",
        "For some shapes with axes of size 1, XLA has no code for the matmul algorithm that attention asks for.",
        "jax",
        dict.fromkeys(exponentials.ATTENTION_REBUILT),
        JAX_SEEN,
        dtypes=("bfloat16",),
        excuses=lambda mismatch: "not supported by the ElementalIrEmitter" in mismatch.detail,
        harm=Harm.WRONG,
    ),
    Deviation(
        "jax-scatter-extreme-leaks-a-gradient",
        "The gradient of x is the upstream one less a share for each update, so a roundoff is left where it is 0.",
        "jax",
        {"scatter_reduce": layers.scatter_extreme_subtracting_shares},
        JAX_SEEN,
        ("gradient of x",),
        when=lambda case: case.options["reduce"] in ("amax", "amin"),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "jax-attention-to-no-key",
        "A query that may see no key gets the mean of v under a boolean mask, and NaN under an additive one. In torch "
        "it gets zeros.",
        "jax",
        {
            "masked_attention": exponentials.masked_attention_with_the_mean,
            "biased_attention": exponentials.BIASED_ATTENTION_BY_PLAIN_SOFTMAX,
        },
        JAX_SEEN,
        harm=Harm.CONVENTION,
    ),
)

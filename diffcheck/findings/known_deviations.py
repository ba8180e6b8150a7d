"""Where torch and jax are known to be wrong. One cause is one entry, with a fixture of the same name in known/."""

import numpy as np

from diffcheck.case import Case
from diffcheck.strategies.layouts import place

from . import faulty_algorithms as faulty
from .deviation import GRADIENTS, HALVES, OUTPUTS, Deviation

_TORCH, _JAX = "torch 2.13.0, cpu", "jax 0.10.2, cpu"
_FLOAT16 = ("float16",)
_NARROW_RANGE = {"narrow_range": True}
_NARROW_SUMS = {"narrow_sums": True}


def _is_tanh_gelu(case: Case) -> bool:
    return bool(case.options["approximate"] == "tanh")


def _is_channels_last(case: Case) -> bool:
    strides = place(case.inputs["x"], case.layout("x")).strides
    return len(strides) in (4, 5) and "x" in case.layouts and strides[1] <= strides[-1]


def _has_huge_scores(case: Case) -> bool:
    """Whether one rounding of a score in the accumulator's type is enough to move its exponential visibly."""
    q, k = (case.inputs[name].astype(np.float64) for name in "qk")
    k = np.repeat(k, q.shape[1] // k.shape[1], 1)
    return not np.abs(q @ k.mT).max() * case.format.accumulator.roundoff < 1


DEVIATIONS = (
    Deviation(
        "torch-backward-from-rounded-logsumexp",
        "The backward pass takes probabilities as exp(x - result). The result is rounded, so at large x they no longer "
        "sum to 1.",
        "torch",
        {
            "logsumexp": faulty.logsumexp_rebuilt,
            "logcumsumexp": faulty.logcumsumexp_rebuilt,
            **faulty.ATTENTION_REBUILT,
        },
        _TORCH,
        (GRADIENTS,),
    ),
    Deviation(
        "torch-half-precision-accumulator",
        "Gradients that sum over rows or repeated ids accumulate in the half type, and stall at 256 or 2,048.",
        "torch",
        dict.fromkeys(("embedding", "layer_norm")),
        _TORCH,
        ("gradient of table", "gradient of weight", "gradient of bias"),
        HALVES,
        _NARROW_SUMS,
    ),
    Deviation(
        "torch-float16-reduction-overflows",
        "A running product, or a sum of exponentials or losses, is kept in float16 and overflows.",
        "torch",
        dict.fromkeys(("log_softmax", "logsumexp", "prod"))
        | {"cross_entropy": faulty.cross_entropy_with_one_smoothing_sum},
        _TORCH,
        dtypes=_FLOAT16,
        arithmetic=_NARROW_RANGE,
    ),
    Deviation(
        "torch-float16-backward-overflows",
        "The backward formula runs step by step in float16, and a step overflows although the gradient fits.",
        "torch",
        dict.fromkeys(("multiply", "divide", "pow", "hypot", "matmul")) | {"logaddexp": faulty.logaddexp_by_reciprocal},
        _TORCH,
        (GRADIENTS,),
        _FLOAT16,
        _NARROW_RANGE,
    ),
    Deviation(
        "torch-prod-gradient-divides",
        "The gradient is the product divided by each factor, so it is lost when the product leaves the range.",
        "torch",
        {"prod": faulty.prod_divided_by_each_factor},
        _TORCH,
        (GRADIENTS,),
        arithmetic=_NARROW_RANGE,
    ),
    Deviation(
        "torch-norm-powers-leave-the-range",
        "Inputs are squared, and the inverse deviation cubed, without scaling.",
        "torch",
        faulty.WELFORD_NORMS,
        _TORCH,
    ),
    Deviation(
        "torch-float16-norm-saves-its-inverse",
        "The inverse deviation is saved for the backward pass in float16, where a tiny eps makes it infinite.",
        "torch",
        {name: faulty.NORMS_THAT_SAVE_THE_INVERSE[name] for name in ("layer_norm", "group_norm")},
        _TORCH,
        (GRADIENTS,),
        _FLOAT16,
        _NARROW_RANGE,
        when=lambda case: case.options["eps"] < case.format.max**-2,
    ),
    Deviation(
        "torch-norm-not-centred-first",
        "The mean is subtracted after scaling, not before, so a large offset cancels late.",
        "torch",
        faulty.UNCENTRED_NORMS,
        _TORCH,
    ),
    Deviation(
        "torch-group-norm-one-pass-variance",
        "For a channels-last input the variance is the mean square minus the squared mean, which cancels at an offset.",
        "torch",
        {"group_norm": faulty.ONE_PASS_GROUP_NORM},
        _TORCH,
        when=_is_channels_last,
    ),
    Deviation(
        "torch-attention-adds-its-mask",
        "The causal mask is added as -inf, so a masked score that overflows gives NaN.",
        "torch",
        faulty.ATTENTION_WITH_ADDED_MASK,
        _TORCH,
    ),
    Deviation(
        "torch-gelu-tanh-gradient-overflows",
        "The gradient of the tanh form squares x, and multiplies the overflow by 0.",
        "torch",
        {"gelu": faulty.gelu_with_unclipped_square},
        _TORCH,
        (GRADIENTS,),
        when=_is_tanh_gelu,
        is_customary=True,
    ),
    Deviation(
        "torch-hypot-gradient-at-origin",
        "The gradient at (0, 0) is 0/0 instead of a subgradient.",
        "torch",
        {"hypot": faulty.hypot_without_subgradient},
        _TORCH,
        (GRADIENTS,),
    ),
    Deviation(
        "torch-softplus-threshold",
        "softplus returns x above 20, as documented. The difference, up to 2e-9, shows only in float64.",
        "torch",
        {"softplus": faulty.softplus_linear_above_20},
        _TORCH,
        dtypes=("float64",),
    ),
    Deviation(
        "jax-derivative-from-rounded-logaddexp",
        "logaddexp's derivative is exp(x - result). The result is rounded, so at large x the weights don't sum to 1.",
        "jax",
        {
            "logaddexp": faulty.logaddexp_rebuilt,
            "softplus": faulty.softplus_rebuilt,
            "logcumsumexp": faulty.logcumsumexp_rebuilt,
        },
        _JAX,
        (GRADIENTS,),
    ),
    Deviation(
        "jax-logcumsumexp-masked-pair",
        "The scan may add two masked elements to each other first; their gradient is then NaN instead of 0.",
        "jax",
        {"logcumsumexp": faulty.logcumsumexp_undefined_where_masked},
        _JAX,
        (GRADIENTS,),
    ),
    Deviation(
        "jax-division-derivative-squares",
        "The derivative of a / b by b goes through 1 / b^2, which leaves the range long before the answer does.",
        "jax",
        {
            "divide": faulty.divide_by_inverse_square,
            "hypot": faulty.hypot_through_a_ratio,
            "softmax": faulty.softmax_by_inverse_square,
        },
        _JAX,
        (GRADIENTS,),
        arithmetic=_NARROW_RANGE,
    ),
    Deviation(
        "jax-division-by-reciprocal",
        "XLA turns division by a broadcast value into multiplication by its reciprocal, which may leave the range.",
        "jax",
        {"divide": faulty.divide_by_reciprocal},
        _JAX,
        (OUTPUTS, "gradient of a"),
        arithmetic=_NARROW_RANGE,
        when=lambda case: case.inputs["b"].size < np.broadcast(*case.args).size,
    ),
    Deviation(
        "jax-half-precision-accumulator",
        "Gradients that sum over repeated ids accumulate in the half type, and stall at 256 or 2,048.",
        "jax",
        dict.fromkeys(("embedding",)),
        _JAX,
        (GRADIENTS,),
        HALVES,
        _NARROW_SUMS,
    ),
    Deviation(
        "jax-float16-intermediate-overflows",
        "The formula runs step by step in float16, and an exponential, a sum or a product overflows.",
        "jax",
        dict.fromkeys(("softmax", "log_softmax", "logsumexp", "multiply", "pow", "matmul"))
        | {"sigmoid": faulty.sigmoid_by_reciprocal, "silu": faulty.silu_by_reciprocal},
        _JAX,
        dtypes=_FLOAT16,
        arithmetic=_NARROW_RANGE,
    ),
    Deviation(
        "jax-norm-powers-leave-the-range",
        "jax has no norm layers, so the bindings use the usual formula: it squares inputs and cubes the inverse "
        "deviation without scaling.",
        "jax",
        faulty.TEXTBOOK_NORMS,
        _JAX,
        is_customary=True,
    ),
    Deviation(
        "jax-gelu-tanh-gradient-overflows",
        "The gradient of the tanh form squares x, and multiplies the overflow by 0.",
        "jax",
        {"gelu": faulty.gelu_with_unclipped_square},
        _JAX,
        (GRADIENTS,),
        arithmetic=_NARROW_RANGE,
        when=_is_tanh_gelu,
    ),
    Deviation(
        "jax-pow-gradient-at-zero",
        "The gradient of a ** 0 at a = 0 is 0 * inf.",
        "jax",
        {"pow": faulty.power_without_zero_exponent_case},
        _JAX,
        ("gradient of a",),
    ),
    Deviation(
        "jax-attention-softmax-in-float32",
        "Scores are cast to float32 for the softmax, even when the inputs are float64.",
        "jax",
        dict.fromkeys(faulty.ATTENTION_REBUILT),
        _JAX,
        dtypes=("float64",),
        arithmetic={"computed_in": "float32"},
    ),
    Deviation(
        "jax-attention-scores-rounded-twice",
        "Under jit a score and the maximum subtracted from it are rounded differently, so huge scores give NaN.",
        "jax",
        faulty.ATTENTION_WITH_SCORES_ROUNDED_TWICE,
        _JAX,
        when=_has_huge_scores,
    ),
)


def deviations_for(op: str, backend: str, *, is_users: bool = False) -> list[Deviation]:
    borrows = is_users and backend in ("numpy", "cupy")
    return [
        each for each in DEVIATIONS if op in each.ops and (each.is_customary if borrows else each.backend == backend)
    ]

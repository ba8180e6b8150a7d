"""Where torch's ops are known to be wrong. One cause is one entry, with a fixture of the same name in known/."""

import numpy as np

from diffcheck.case import Case
from diffcheck.frameworks.subject import Subject
from diffcheck.oracle.verdict import Kind, Mismatch
from diffcheck.strategies.layouts import place

from .deviation import (
    CONVOLUTIONS,
    FLOAT16,
    GRADIENTS,
    HALVES,
    NARROW_RANGE,
    NARROW_SUMS,
    OUTPUTS,
    TORCH_SEEN,
    Deviation,
    Harm,
    is_nan,
    is_numeric,
    is_wrong_tangent,
)
from .models import elementwise, exponentials, layers, normalization


def _strides(case: Case, name: str) -> tuple[int, ...]:
    return place(case.arrays[name], case.layout(name)).strides


def _is_channels_last(case: Case, name: str = "x") -> bool:
    strides = _strides(case, name)
    return len(strides) in (4, 5) and name in case.layouts and strides[1] <= strides[-1]


def _is_grouped_dilated_and_channels_last(case: Case) -> bool:
    is_channels_last = any(_is_channels_last(case, name) for name in case.arrays)
    return is_channels_last and case.options["groups"] > 1 and case.options["dilation"] > 1


def _image_and_windows(case: Case) -> tuple[int, int]:
    """Along a convolution's last axis, the size that the windows slide over, and their number."""
    size, taps = (case.inputs[name].shape[-1] for name in ("x", "weight"))
    stride, padding, dilation = (case.options[name] for name in ("stride", "padding", "dilation"))
    overhang = dilation * (taps - 1) + 1 - 2 * padding
    if "output_padding" in case.options:  # transposed: they slide over the output
        return (size - 1) * stride + overhang + case.options["output_padding"], size
    return size, (size - overhang) // stride + 1


def _meets_only_padding(case: Case) -> bool:
    image, windows = _image_and_windows(case)
    stride, padding, dilation = (case.options[name] for name in ("stride", "padding", "dilation"))
    taps = range(case.inputs["weight"].shape[-1])
    return not any(0 <= window * stride + tap * dilation - padding < image for window in range(windows) for tap in taps)


def _counts_beyond_float16(case: Case) -> bool:
    count = (case.inputs["target"] != case.options["ignore_index"]).sum()
    return case.options["reduction"] == "mean" and bool(count >= 65_520)  # which rounds to infinity


def _has_avx512(subject: Subject, case: Case) -> bool:
    from diffcheck.frameworks.torch_subject import cpu_capability

    return subject.device == "cpu" and cpu_capability() == "AVX512"


def _may_pick_the_channels_last_kernel(subject: Subject, case: Case) -> bool:
    is_channels_last = any(
        _strides(case, name)[1] <= _strides(case, name)[-1] for name in case.layouts if name != "bias"
    )
    return subject.device == "cpu" and (is_channels_last or subject.path == "compile")


def _refuses_its_own_weight_gradient(mismatch: Mismatch) -> bool:
    return mismatch.kind is Kind.CRASH and "grad_weight" in mismatch.detail and "be contiguous" in mismatch.detail


def _has_a_clamped_norm(case: Case) -> bool:
    norms = (np.linalg.norm(each.astype(np.float64), axis=case.options["axis"]) for each in case.args)
    return any((each < 1.1 * case.options["eps"]).any() for each in norms)


TORCH_DEVIATIONS = (
    Deviation(
        "torch-batch-norm-ignores-weight-strides",
        "The backward pass reads the weight as if it were contiguous, and so reads the memory between its elements.",
        "torch",
        {"batch_norm": None},
        TORCH_SEEN,
        ("gradient of x",),
        when=lambda case: case.inputs["weight"].size > 1 and _strides(case, "weight") != (1,),
        excuses=is_numeric,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-instance-norm-misreads-a-channels-last-gradient",
        "With a batch of one, an upstream gradient in channels-last order is read as if it were contiguous.",
        "torch",
        {"instance_norm": None},
        TORCH_SEEN,
        (GRADIENTS,),
        when=lambda case: len(case.args[0]) == 1 and bool(case.upstream) and _is_channels_last(case, "upstream"),
        excuses=is_numeric,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-transposed-convolution-loses-weight-gradients",
        "With groups, dilation and a channels-last operand, some elements of the weight's gradient are arbitrary. It "
        "was seen on a processor with AVX-512.",
        "torch",
        {"conv_transpose2d": None},
        TORCH_SEEN,
        ("gradient of weight",),
        ("bfloat16",),
        when=_is_grouped_dilated_and_channels_last,
        where=_has_avx512,
        excuses=is_numeric,
        is_arbitrary=True,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-convolution-of-only-padding-reads-out-of-bounds",
        "Where every window along the last axis lies in the padding, the channels-last kernel, which torch.compile "
        "also picks, returns arbitrary values or kills the process. It was seen on AMD processors with AVX2 and "
        "AVX-512.",
        "torch",
        dict.fromkeys(CONVOLUTIONS),
        TORCH_SEEN,
        dtypes=("float32", "bfloat16"),
        when=lambda case: _meets_only_padding(case) and (case.dtype == "bfloat16" or "transpose" not in case.op),
        where=_may_pick_the_channels_last_kernel,
        is_fatal=True,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-convolution-narrower-than-its-stride",
        "Without dilation, where the input (if transposed, the output) is narrower than the stride, elements of the "
        "weight's gradient are arbitrary. It was seen on an AMD processor with AVX-512.",
        "torch",
        dict.fromkeys(CONVOLUTIONS),
        TORCH_SEEN,
        ("gradient of weight",),
        ("bfloat16",),
        when=lambda case: case.options["dilation"] == 1 and _image_and_windows(case)[0] < case.options["stride"],
        where=_has_avx512,
        excuses=is_numeric,
        is_arbitrary=True,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-convolution-refuses-its-own-weight-gradient",
        "With a weight whose first axis has size 1 and whose strides are reversed, the backward pass can raise "
        "RuntimeError over the layout of a gradient that it has allocated itself.",
        "torch",
        dict.fromkeys(CONVOLUTIONS),
        TORCH_SEEN,
        when=lambda case: len(case.inputs["weight"]) == 1 and case.layout("weight") == "reversed axes",
        excuses=_refuses_its_own_weight_gradient,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-embedding-bag-counts-another-row",
        "With scale_grad_by_freq, the nth distinct id is divided by the count of the nth of the sorted ids.",
        "torch",
        {"embedding_bag": layers.embedding_bag_with_another_rows_count},
        TORCH_SEEN,
        (GRADIENTS,),
        when=lambda case: bool(case.options["scale_grad_by_freq"]),
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-scatter-reduce-counts-the-excluded",
        "With include_self=False, an element of x that equals the extreme still takes a share of the gradient, which "
        "is then dropped.",
        "torch",
        {"scatter_reduce": layers.scatter_reduce_counting_the_excluded},
        TORCH_SEEN,
        (GRADIENTS,),
        when=lambda case: case.options["reduce"] in ("amax", "amin") and not case.options["include_self"],
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-compiled-avg-pool-divides-by-the-kernel",
        "Under torch.compile with ceil_mode, the gradient of a window that overhangs the input is divided by the whole "
        "kernel, although its output is not.",
        "torch",
        dict.fromkeys(("avg_pool1d", "avg_pool2d"), layers.avg_pool_dividing_by_the_kernel),
        TORCH_SEEN,
        (GRADIENTS,),
        paths=("compile",),
        when=lambda case: bool(case.options["ceil_mode"]),
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-cosine-similarity-hides-its-clamp",
        "A norm below eps is clamped where autograd doesn't see it, so the gradient is not that of the output.",
        "torch",
        {"cosine_similarity": normalization.COSINE_CLAMPED_UNSEEN},
        TORCH_SEEN,
        (GRADIENTS,),
        when=_has_a_clamped_norm,
        excuses=lambda mismatch: is_wrong_tangent(mismatch) and not is_nan(mismatch),
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-backward-from-rounded-logsumexp",
        "The backward pass takes probabilities as exp(x - result). The result is rounded, so at large x, or under a "
        "mask of -1e9, they no longer sum to 1.",
        "torch",
        {
            "logsumexp": exponentials.logsumexp_rebuilt,
            "logcumsumexp": exponentials.logcumsumexp_rebuilt,
            **exponentials.ATTENTION_REBUILT,
        },
        TORCH_SEEN,
        (GRADIENTS,),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-half-precision-accumulator",
        "Sums over rows, heads or repeated ids accumulate in the half type, and stall at 256 or 2,048.",
        "torch",
        dict.fromkeys(
            (
                "embedding",
                "embedding_bag",
                "index_add",
                "segment_sum",
                "take",
                "repeat",
                "layer_norm",
                "grouped_attention",
                *CONVOLUTIONS,
            )
        ),
        TORCH_SEEN,
        (
            *(f"gradient of {name}" for name in ("table", "weight", "bias", "k", "v")),
            *("index_add: outputs", "segment_sum: outputs", "take: gradients", "repeat: gradients"),
        ),
        HALVES,
        NARROW_SUMS,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-float16-reduction-overflows",
        "A running product, a loss before its mean, or a sum of exponentials or rows is kept in float16 and overflows.",
        "torch",
        dict.fromkeys(("log_softmax", "logsumexp", "prod", "scatter_reduce", "soft_cross_entropy"))
        | dict.fromkeys(("embedding_bag", "kl_div", "nll_loss", "mse_loss", "l1_loss", "huber_loss"))
        | {"binary_cross_entropy_with_logits": None}
        | dict.fromkeys(("cross_entropy", "weighted_cross_entropy"), exponentials.cross_entropy_with_one_smoothing_sum),
        TORCH_SEEN,
        dtypes=FLOAT16,
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-float16-loss-count-overflows",
        "A mean loss keeps its number of targets in float16, so from 65,520 on the loss and its gradient are 0.",
        "torch",
        dict.fromkeys(("nll_loss", "linear_cross_entropy"))
        | {"cross_entropy": exponentials.cross_entropy_over_an_infinite_count},
        TORCH_SEEN,
        dtypes=FLOAT16,
        when=_counts_beyond_float16,
        excuses=lambda mismatch: is_numeric(mismatch) and mismatch.got == 0,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-float16-composite-stores-each-step",
        "The op is composed of others, so scores, norms and eps are stored in float16, where they overflow or vanish.",
        "torch",
        dict.fromkeys(("linear_cross_entropy", "lstm", "lstm_with_state", "gru", "rnn")) | normalization.UNITS_IN_STEPS,
        TORCH_SEEN,
        dtypes=FLOAT16,
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-float16-backward-overflows",
        "The backward formula runs step by step in float16, and a step leaves its range although the gradient fits.",
        "torch",
        dict.fromkeys(("multiply", "divide", "pow", "hypot", "matmul", "reciprocal", "rsqrt", "swiglu", "geglu"))
        | {name: normalization.UNSCALED_LENGTHS[name] for name in ("vector_norm", "std")}
        | {
            "xlogy": elementwise.xlogy_upstream_first,
            "binary_cross_entropy": layers.binary_cross_entropy_upstream_first,
            "logaddexp": elementwise.logaddexp_by_reciprocal,
            "adaptive_avg_pool2d": layers.adaptive_avg_pool_storing_its_counts,
        },
        TORCH_SEEN,
        (GRADIENTS,),
        FLOAT16,
        NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-prod-gradient-divides",
        "The gradient is the product divided by each factor, so it is lost when the product leaves the range.",
        "torch",
        {
            "prod": layers.prod_divided_by_each_factor,
            "cumprod": layers.cumprod_divided_by_each_factor,
            "scatter_reduce": layers.scatter_reduce_dividing_products,
        },
        TORCH_SEEN,
        (GRADIENTS,),
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-arc-derivatives-square",
        "The derivative squares its input, which leaves the range long before the answer does.",
        "torch",
        {
            "atan": elementwise.atan_by_square,
            "asinh": elementwise.asinh_by_square,
            "atan2": elementwise.atan2_by_squares,
        },
        TORCH_SEEN,
        (GRADIENTS,),
        arithmetic=NARROW_RANGE,
        is_customary=True,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-norm-powers-leave-the-range",
        "Inputs are squared, and the inverse deviation cubed, without scaling.",
        "torch",
        normalization.WELFORD_NORMS | normalization.UNSCALED_LENGTHS,
        TORCH_SEEN,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-float16-norm-saves-its-inverse",
        "The inverse deviation is saved in float16, where a tiny eps makes it infinite.",
        "torch",
        normalization.NORMS_THAT_SAVE_THE_INVERSE,
        TORCH_SEEN,
        (GRADIENTS, "batch_norm: outputs", "instance_norm: outputs"),
        FLOAT16,
        NARROW_RANGE,
        when=lambda case: case.options["eps"] < case.format.max**-2,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-norm-not-centred-first",
        "The mean is subtracted after scaling, not before, so a large offset cancels late.",
        "torch",
        normalization.UNCENTRED_NORMS,
        TORCH_SEEN,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-group-norm-one-pass-variance",
        "For a channels-last input the variance is the mean square minus the squared mean, which cancels at an offset.",
        "torch",
        {"group_norm": normalization.ONE_PASS_GROUP_NORM},
        TORCH_SEEN,
        when=_is_channels_last,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-attention-adds-its-mask",
        "A causal or boolean mask is added as -inf, so a masked score that overflows gives NaN.",
        "torch",
        exponentials.ATTENTION_WITH_ADDED_MASK,
        TORCH_SEEN,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-gelu-tanh-gradient-overflows",
        "The gradient of the tanh form squares x, and multiplies the overflow by 0.",
        "torch",
        {"gelu": elementwise.gelu_with_unclipped_square, "geglu": elementwise.geglu_with_unclipped_square},
        TORCH_SEEN,
        (GRADIENTS,),
        when=lambda case: case.options["approximate"] == "tanh",
        is_customary=True,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-binary-cross-entropy-clamps",
        "The gradient's denominator p(1 - p) is floored at 1e-12, and, as documented, the logarithm at -100.",
        "torch",
        {"binary_cross_entropy": layers.binary_cross_entropy_clamped},
        TORCH_SEEN,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-expm1-gradient-cancels",
        "The gradient is the result plus 1, which has no digits left where x is well below 0.",
        "torch",
        {"expm1": elementwise.expm1_from_its_result},
        TORCH_SEEN,
        (GRADIENTS,),
        is_customary=True,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-half-precision-erf-near-zero",
        "In half types erf is an approximation that is right to about 1e-7 in absolute terms, and so gives 0 near 0.",
        "torch",
        {"erf": elementwise.erf_right_in_absolute_terms},
        TORCH_SEEN,
        (OUTPUTS,),
        HALVES,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-hardsigmoid-float32-slope",
        "The slope 1/6 is a float32 constant, for float64 inputs too.",
        "torch",
        {"hardsigmoid": elementwise.hardsigmoid_with_a_float32_sixth},
        TORCH_SEEN,
        (GRADIENTS,),
        ("float64",),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-hypot-gradient-at-origin",
        "The gradient at (0, 0) is 0/0 instead of a subgradient.",
        "torch",
        {"hypot": elementwise.hypot_without_subgradient},
        TORCH_SEEN,
        (GRADIENTS,),
        harm=Harm.CONVENTION,
    ),
    Deviation(
        "torch-softplus-threshold",
        "softplus returns x above 20, as documented. The difference, up to 2e-9, shows only in float64.",
        "torch",
        {"softplus": elementwise.softplus_linear_above_20},
        TORCH_SEEN,
        dtypes=("float64",),
        harm=Harm.CONVENTION,
    ),
)

"""Where torch's ops are known to be wrong."""

import importlib

import numpy as np

from diffcheck.core.case import Case, Value
from diffcheck.core.slot import UPSTREAM, Slot
from diffcheck.core.verdict import Kind, Mismatch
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
    is_nan,
    is_noisy,
    is_numeric,
    is_wrong_tangent,
)
from diffcheck.findings.models import elementwise, exponentials, layers, normalization
from diffcheck.ops.positions import by_axis
from diffcheck.running.subject import Subject
from diffcheck.strategies.layouts import CONTIGUOUS, place


def _strides(value: Value) -> tuple[int, ...]:
    return place(value.array, value.layout).strides


def _is_channels_last(value: Value) -> bool:
    strides = _strides(value)
    return len(strides) in (4, 5) and value.layout != CONTIGUOUS and strides[1] <= strides[-1]


def _is_grouped_dilated_and_channels_last(case: Case) -> bool:
    is_channels_last = any(map(_is_channels_last, case.values.values()))
    return is_channels_last and case.options["groups"] > 1 and np.max(case.options["dilation"]).item() > 1


def _along_the_last_axis(case: Case) -> tuple[int, ...]:
    return by_axis(case.args[0].ndim - 2, *(case.options[name] for name in ("stride", "padding", "dilation")))[-1]


def _is_narrower_than_its_stride(case: Case) -> bool:
    stride, _, dilation = _along_the_last_axis(case)
    return dilation == 1 and _image_and_windows(case)[0] < stride


def _image_and_windows(case: Case) -> tuple[int, int]:
    """Along a convolution's last axis, the size that the windows slide over, and their number."""
    size, taps = (case.inputs[name].shape[-1] for name in ("x", "weight"))
    stride, padding, dilation = _along_the_last_axis(case)
    overhang = dilation * (taps - 1) + 1 - 2 * padding
    if "output_padding" in case.options:  # transposed: they slide over the output
        return (size - 1) * stride + overhang + case.options["output_padding"], size
    return size, (size - overhang) // stride + 1


def _meets_only_padding(case: Case) -> bool:
    image, windows = _image_and_windows(case)
    stride, padding, dilation = _along_the_last_axis(case)
    taps = range(case.inputs["weight"].shape[-1])
    return not any(0 <= window * stride + tap * dilation - padding < image for window in range(windows) for tap in taps)


def _counts_beyond_float16(case: Case) -> bool:
    count = (case.inputs["target"] != case.options["ignore_index"]).sum()
    return case.options["reduction"] == "mean" and bool(count >= 65_520)  # which rounds to infinity


def _has_avx512(subject: Subject, case: Case) -> bool:
    return subject.device == "cpu" and importlib.import_module("torch").backends.cpu.get_cpu_capability() == "AVX512"


def _may_pick_the_channels_last_kernel(subject: Subject, case: Case) -> bool:
    strided = (_strides(case.values[slot]) for slot in case.layouts if slot.name != "bias")
    is_channels_last = any(strides[1] <= strides[-1] for strides in strided)
    return subject.device == "cpu" and (is_channels_last or subject.route.is_compiled)


def _refuses_its_own_weight_gradient(mismatch: Mismatch) -> bool:
    return mismatch.kind is Kind.CRASH and "grad_weight" in mismatch.detail and "be contiguous" in mismatch.detail


def _has_a_clamped_norm(case: Case) -> bool:
    norms = (np.linalg.norm(each.astype(np.float64), axis=case.options["axis"]) for each in case.args)
    return any((each < 1.1 * case.options["eps"]).any() for each in norms)


OPS = (
    Deviation(
        "torch-batch-norm-ignores-weight-strides",
        "The backward pass reads the weight as if it were contiguous, and so reads the memory between its elements.",
        dict.fromkeys(("batch_norm", "running_batch_norm")),
        (Slot.gradient("x"),),
        when=lambda case: case.inputs["weight"].size > 1 and _strides(case.input("weight")) != (1,),
        excuses=is_numeric,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-instance-norm-misreads-a-channels-last-gradient",
        "With a batch of one, an upstream gradient in channels-last order is read as if it were contiguous.",
        {"instance_norm": None},
        (GRADIENTS,),
        when=lambda case: len(case.args[0]) == 1 and bool(case.upstream) and _is_channels_last(case.values[UPSTREAM]),
        excuses=is_numeric,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-transposed-convolution-loses-weight-gradients",
        "With groups, dilation and a channels-last operand, some elements of the weight's gradient are arbitrary. It "
        "was seen on a processor with AVX-512.",
        {"conv_transpose2d": None},
        (Slot.gradient("weight"),),
        dtypes=("bfloat16",),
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
        dict.fromkeys(CONVOLUTIONS),
        dtypes=("float32", "bfloat16"),
        when=lambda case: _meets_only_padding(case) and (case.dtype == "bfloat16" or "transpose" not in case.op),
        where=_may_pick_the_channels_last_kernel,
        is_arbitrary=True,
        is_fatal=True,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-convolution-narrower-than-its-stride",
        "Without dilation, where the input (if transposed, the output) is narrower than the stride, elements of the "
        "weight's gradient are arbitrary. It was seen on an AMD processor with AVX-512.",
        dict.fromkeys(CONVOLUTIONS),
        (Slot.gradient("weight"),),
        dtypes=("bfloat16",),
        when=_is_narrower_than_its_stride,
        where=_has_avx512,
        excuses=is_numeric,
        is_arbitrary=True,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-convolution-refuses-its-own-weight-gradient",
        "With a weight whose first axis has size 1 and whose strides are reversed, the backward pass can raise "
        "RuntimeError over the layout of a gradient that it has allocated itself.",
        dict.fromkeys(CONVOLUTIONS),
        when=lambda case: len(case.inputs["weight"]) == 1 and case.input("weight").layout == "reversed axes",
        excuses=_refuses_its_own_weight_gradient,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-causal-attention-scales-its-mask",
        "The flash kernel for the CPU masks the scores with -inf before it scales them, so a scale of 0 or below gives "
        "NaN.",
        dict.fromkeys(("attention", "grouped_attention")),
        when=lambda case: case.options["causal"] and case.options["scale"] is not None and case.options["scale"] <= 0,
        where=lambda subject, case: subject.device == "cpu",
        excuses=is_nan,
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-embedding-bag-counts-another-row",
        "With scale_grad_by_freq, the nth distinct id is divided by the count of the nth of the sorted ids.",
        {"embedding_bag": layers.embedding_bag_with_another_rows_count},
        (GRADIENTS,),
        when=lambda case: bool(case.options["scale_grad_by_freq"]),
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-scatter-reduce-counts-the-excluded",
        "With include_self=False, an element of x that equals the extreme still takes a share of the gradient, which "
        "is then dropped.",
        {"scatter_reduce": layers.scatter_reduce_counting_the_excluded},
        (GRADIENTS,),
        when=lambda case: case.options["reduce"] in ("amax", "amin") and not case.options["include_self"],
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-compiled-avg-pool-divides-by-the-kernel",
        "Under torch.compile with ceil_mode, the gradient of a window that overhangs the input is divided by the whole "
        "kernel, although its output is not.",
        dict.fromkeys(("avg_pool1d", "avg_pool2d"), layers.avg_pool_dividing_by_the_kernel),
        (GRADIENTS,),
        paths=("compile",),
        when=lambda case: bool(case.options["ceil_mode"]),
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-cosine-similarity-hides-its-clamp",
        "A norm below eps is clamped where autograd doesn't see it, so the gradient is not that of the output.",
        {"cosine_similarity": normalization.COSINE_CLAMPED_UNSEEN},
        (GRADIENTS,),
        when=_has_a_clamped_norm,
        excuses=lambda mismatch: is_wrong_tangent(mismatch) and not is_nan(mismatch),
        harm=Harm.WRONG,
    ),
    Deviation(
        "torch-backward-from-rounded-logsumexp",
        "The backward pass takes probabilities as exp(x - result). The result is rounded, so at large x, or under a "
        "mask of -1e9, they no longer sum to 1. log_softmax and the losses take exp of a rounded log-probability, "
        "which over 4,351 classes in a half type is about 6 times as noisy as a softmax.",
        {
            "logsumexp": exponentials.logsumexp_rebuilt,
            "logcumsumexp": exponentials.logcumsumexp_rebuilt,
            "log_softmax": exponentials.log_softmax_rebuilt,
            **exponentials.LOSSES_REBUILT,
            **exponentials.ATTENTION_REBUILT,
        },
        (GRADIENTS,),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-half-precision-accumulator",
        "Sums over rows, heads or repeated ids accumulate in the half type, and stall at 256 or 2,048.",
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
        (
            *(Slot.gradient(name) for name in ("table", "weight", "bias", "k", "v")),
            *(("index_add", OUTPUTS), ("segment_sum", OUTPUTS), ("take", GRADIENTS), ("repeat", GRADIENTS)),
        ),
        dtypes=HALVES,
        arithmetic=NARROW_SUMS,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-half-precision-interpolation-weights",
        "A neighbour's weight is rounded to the half type before the other's is taken as 1 minus it, which cancels.",
        {"interpolate": layers.interpolate_storing_its_weights},
        dtypes=HALVES,
        when=lambda case: case.options["mode"] == "bilinear",
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-half-precision-partial-results",
        "The partial results of a product, or of a loss's sum over its rows, are kept in the half type.",
        dict.fromkeys(("prod", "nll_loss")),
        (OUTPUTS, ("prod", GRADIENTS)),
        dtypes=HALVES,
        excuses=is_noisy,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-float16-reduction-overflows",
        "A running product, a loss before its mean, or a sum of exponentials or rows is kept in float16 and overflows.",
        dict.fromkeys(("log_softmax", "logsumexp", "prod", "scatter_reduce", "soft_cross_entropy"))
        | dict.fromkeys(("embedding_bag", "kl_div", "nll_loss", "mse_loss", "l1_loss", "huber_loss"))
        | {"binary_cross_entropy_with_logits": None}
        | dict.fromkeys(("cross_entropy", "weighted_cross_entropy"), exponentials.cross_entropy_with_one_smoothing_sum),
        dtypes=FLOAT16,
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-float16-loss-count-overflows",
        "A mean loss keeps its number of targets in float16, so from 65,520 on the loss and its gradient are 0.",
        dict.fromkeys(("nll_loss", "linear_cross_entropy"))
        | {"cross_entropy": exponentials.cross_entropy_over_an_infinite_count},
        dtypes=FLOAT16,
        when=_counts_beyond_float16,
        excuses=lambda mismatch: is_numeric(mismatch) and mismatch.got == 0,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-float16-composite-stores-each-step",
        "The op is composed of others, so scores, norms and eps are stored in float16, where they overflow or vanish.",
        dict.fromkeys(("linear_cross_entropy", "lstm", "lstm_with_state", "gru", "rnn")) | normalization.UNITS_IN_STEPS,
        dtypes=FLOAT16,
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-float16-backward-overflows",
        "The backward formula runs step by step in float16, and a step leaves its range although the gradient fits.",
        dict.fromkeys(("multiply", "divide", "pow", "hypot", "matmul", "reciprocal", "rsqrt", "swiglu", "geglu"))
        | {name: normalization.UNSCALED_LENGTHS[name] for name in ("vector_norm", "std")}
        | {
            "xlogy": elementwise.xlogy_upstream_first,
            "binary_cross_entropy": layers.binary_cross_entropy_upstream_first,
            "logaddexp": elementwise.logaddexp_by_reciprocal,
            "adaptive_avg_pool2d": layers.adaptive_avg_pool_storing_its_counts,
        },
        (GRADIENTS,),
        dtypes=FLOAT16,
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-prod-gradient-divides",
        "The gradient is the product divided by each factor, so it is lost when the product leaves the range.",
        {
            "prod": layers.prod_divided_by_each_factor,
            "cumprod": layers.cumprod_divided_by_each_factor,
            "scatter_reduce": layers.scatter_reduce_dividing_products,
        },
        (GRADIENTS,),
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    *common_op_deviations("torch", is_customary=True),
    Deviation(
        "torch-norm-powers-leave-the-range",
        "Inputs are squared, and the inverse deviation cubed, without scaling.",
        normalization.WELFORD_NORMS | normalization.UNSCALED_LENGTHS,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-float16-norm-saves-its-inverse",
        "The inverse deviation is saved in float16, where a tiny eps makes it infinite.",
        normalization.NORMS_THAT_SAVE_THE_INVERSE,
        (GRADIENTS, ("batch_norm", OUTPUTS), ("running_batch_norm", OUTPUTS), ("instance_norm", OUTPUTS)),
        dtypes=FLOAT16,
        arithmetic=NARROW_RANGE,
        when=lambda case: case.options["eps"] < case.format.max**-2,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-norm-not-centred-first",
        "The mean is subtracted after scaling, not before, so a large offset cancels late.",
        normalization.UNCENTRED_NORMS,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-group-norm-one-pass-variance",
        "For a channels-last input the variance is the mean square minus the squared mean, which cancels at an offset.",
        {"group_norm": normalization.ONE_PASS_GROUP_NORM},
        when=lambda case: _is_channels_last(case.input("x")),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-attention-adds-its-mask",
        "A causal or boolean mask is added as -inf, so a masked score that overflows gives NaN.",
        exponentials.ATTENTION_WITH_ADDED_MASK,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-gelu-tanh-gradient-overflows",
        "The gradient of the tanh form squares x, and multiplies the overflow by 0.",
        {"gelu": elementwise.gelu_with_unclipped_square, "geglu": elementwise.geglu_with_unclipped_square},
        (GRADIENTS,),
        when=lambda case: case.options["approximate"] == "tanh",
        is_customary=True,
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-binary-cross-entropy-clamps",
        "The gradient's denominator p(1 - p) is floored at 1e-12, and, as documented, the logarithm at -100.",
        {"binary_cross_entropy": layers.binary_cross_entropy_clamped},
        harm=Harm.RANGE,
    ),
    Deviation(
        "torch-half-precision-erf-near-zero",
        "In half types erf is an approximation that is right to about 1e-7 in absolute terms, and so gives 0 near 0.",
        {"erf": elementwise.erf_right_in_absolute_terms},
        (OUTPUTS,),
        dtypes=HALVES,
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-hardsigmoid-float32-slope",
        "The slope 1/6 is a float32 constant, for float64 inputs too.",
        {"hardsigmoid": elementwise.hardsigmoid_with_a_float32_sixth},
        (GRADIENTS,),
        dtypes=("float64",),
        harm=Harm.PRECISION,
    ),
    Deviation(
        "torch-hypot-gradient-at-origin",
        "The gradient at (0, 0) is 0/0 instead of a subgradient.",
        {"hypot": elementwise.hypot_without_subgradient},
        (GRADIENTS,),
        harm=Harm.CONVENTION,
    ),
    Deviation(
        "torch-softplus-threshold",
        "softplus returns x above 20, as documented. The difference, up to 2e-9, shows only in float64.",
        {"softplus": elementwise.softplus_linear_above_20},
        dtypes=("float64",),
        harm=Harm.CONVENTION,
    ),
)

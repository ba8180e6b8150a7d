"""Where torch's optimizers are known to be wrong."""

from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.findings.common_deviations import common_step_deviations, has_an_empty_tensor
from diffcheck.findings.deviation import HALVES, NARROW_RANGE, Harm, StepDeviation, is_numeric
from diffcheck.findings.models import steps as faulty
from diffcheck.optim import OPTIMIZERS
from diffcheck.optim.trajectory import Track, Trajectory
from diffcheck.oracle.accuracy import Shortfall
from diffcheck.oracle.steps import StepMismatch
from diffcheck.running.subject import CHANGED
from diffcheck.strategies.layouts import place

_LEAST_VECTOR = 8  # half-precision elements, in 128 bits


def _is_one_block(track: Track) -> bool:
    """Whether the parameter fills its memory without gaps, and each gradient has the same strides."""
    param = place(track.param, track.layout)
    long_axes = [axis for axis, size in enumerate(param.shape) if size > 1]
    span = 1 + sum((param.shape[axis] - 1) * param.strides[axis] for axis in long_axes)
    gradients = (place(track.gradients[step, ...], track.gradient_layout) for step in range(len(track.gradients)))
    is_alike = all(each.strides[axis] == param.strides[axis] for each in gradients for axis in long_axes)
    return not track.param.size or (span == track.param.size and is_alike)


def _is_foreach_nesterov(run: Trajectory) -> bool:
    values = run.hyperparameters
    return run.path == "foreach" and values["nesterov"] and not (values["weight_decay"] or values["maximize"])


def _wrote_to_a_gradient(mismatch: Mismatch) -> bool:
    return mismatch.detail == CHANGED or "more than one element of the written-to tensor" in mismatch.detail


def _is_an_unmoved_vector(mismatch: Mismatch) -> bool:
    if isinstance(mismatch, Shortfall):
        return mismatch.relative > 0.3
    is_unmoved = isinstance(mismatch, StepMismatch) and mismatch.got == mismatch.before
    return is_unmoved and mismatch.failing[0].size >= _LEAST_VECTOR


STEPS = (
    StepDeviation(
        "torch-fused-sgd-skips-half-precision-vectors",
        "On the CPU, the fused kernel leaves every whole vector of a half-precision parameter as it was.",
        ("sgd",),
        dtypes=HALVES,
        when=lambda run: run.path == "fused",
        excuses=_is_an_unmoved_vector,
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-fused-sgd-wants-every-buffer",
        "With momentum, the fused path raises TypeError when one parameter gets its first gradient after another.",
        ("sgd",),
        when=lambda run: run.path == "fused" and any(track.missing[0] for track in run.tracks),
        excuses=lambda mismatch: "but got NoneType" in mismatch.detail,
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-fused-optimizers-ignore-strides",
        "On the CPU, the fused kernels read and write memory in order, whatever the strides of parameter and gradient.",
        tuple(name for name, each in OPTIMIZERS.items() if "fused" in each.paths),
        when=lambda run: run.path == "fused" and not all(map(_is_one_block, run.tracks)),
        excuses=lambda mismatch: is_numeric(mismatch) or mismatch.kind is Kind.SIDE_EFFECT,
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-foreach-nesterov-overwrites-gradients",
        "The foreach path adds the momentum to the gradient in place.",
        ("sgd",),
        when=_is_foreach_nesterov,
        excuses=_wrote_to_a_gradient,
        harm=Harm.WRONG,
    ),
    *common_step_deviations("torch"),
    StepDeviation(
        "torch-rprop-product-underflows",
        "The sign is taken of the product of two gradients, which is 0 where both are small.",
        ("rprop",),
        algorithm=faulty.SIGN_OF_PRODUCT,
        arithmetic=NARROW_RANGE,
        is_customary=True,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "torch-adafactor-multiplies-its-factors",
        "The row and column variances are multiplied before they are normalised, which gives a fourth power.",
        ("adafactor",),
        algorithm=faulty.PRODUCT_OF_FACTORS,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "torch-adafactor-squares-its-floor",
        "The variance is floored at the square of eps[0], which is 0 for the paper's 1e-30. A zero gradient gives NaN.",
        ("adafactor",),
        algorithm=faulty.SQUARED_FLOOR,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "torch-muon-normalises-its-buffer",
        "Without Nesterov, a bfloat16 momentum buffer is not copied before it is normalised in place.",
        ("muon",),
        dtypes=("bfloat16",),
        when=lambda run: not run.hyperparameters["nesterov"],
        algorithm=faulty.NORMALISED_BUFFER,
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-foreach-radam-takes-a-reciprocal",
        "The foreach path divides the denominator by the step size, even by 0, which in float16 overflows or is 0/0.",
        ("radam",),
        dtypes=("float16",),
        when=lambda run: run.path == "foreach",
        algorithm=faulty.RADAM_BY_RECIPROCAL,
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "torch-optimizers-divide-by-no-elements",
        "An empty parameter raises ZeroDivisionError.",
        ("adafactor", "muon"),
        when=has_an_empty_tensor,
        excuses=lambda mismatch: mismatch.slot.name == "ZeroDivisionError",
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-nadam-float32-momentum-product",
        "The product of the momenta is kept in float32, for float64 parameters too.",
        ("nadam",),
        dtypes=("float64",),
        scalars="float32",
        harm=Harm.PRECISION,
    ),
)

"""Where torch's and optax's optimizers are known to be wrong. Each entry has a fixture of its name in known/."""

from diffcheck.frameworks.subject import CHANGED
from diffcheck.optim import OPTIMIZERS
from diffcheck.optim.trajectory import Track, Trajectory
from diffcheck.oracle.steps import StepMismatch
from diffcheck.oracle.verdict import Kind, Mismatch
from diffcheck.strategies.layouts import place

from .deviation import HALVES, Harm, StepDeviation, is_numeric
from .models import steps as faulty

_TORCH, _OPTAX = "torch 2.13.0, cpu", "optax 0.2.9, jax 0.10.2, cpu"
_ADAMS = ("adam", "adamw", "amsgrad", "adamax", "nadam", "radam")
_WITH_NORMS = tuple(name for name, each in OPTIMIZERS.items() if not each.is_elementwise)
_WITH_SQUARES = (*_ADAMS, "adagrad", "adadelta", "rmsprop", *_WITH_NORMS)
_LEAST_VECTOR = 8  # half-precision elements, in 128 bits
_NARROW_RANGE = {"narrow_range": True}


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
    is_unmoved = isinstance(mismatch, StepMismatch) and mismatch.got == mismatch.before
    return is_unmoved and mismatch.failing[0].size >= _LEAST_VECTOR


def _has_an_empty_tensor(run: Trajectory) -> bool:
    return not all(track.param.size for track in run.tracks)


def _is_centered(run: Trajectory) -> bool:
    return bool(run.hyperparameters["centered"])


STEP_DEVIATIONS = (
    StepDeviation(
        "torch-fused-sgd-skips-half-precision-vectors",
        "On the CPU, the fused kernel leaves every whole vector of a half-precision parameter as it was.",
        "torch",
        ("sgd",),
        _TORCH,
        dtypes=HALVES,
        when=lambda run: run.path == "fused",
        excuses=_is_an_unmoved_vector,
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-fused-sgd-wants-every-buffer",
        "With momentum, the fused path raises TypeError when one parameter gets its first gradient after another.",
        "torch",
        ("sgd",),
        _TORCH,
        when=lambda run: run.path == "fused" and any(track.missing[0] for track in run.tracks),
        excuses=lambda mismatch: "but got NoneType" in mismatch.detail,
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-fused-optimizers-ignore-strides",
        "On the CPU, the fused kernels read and write memory in order, whatever the strides of parameter and gradient.",
        "torch",
        tuple(name for name, each in OPTIMIZERS.items() if "fused" in each.paths),
        _TORCH,
        when=lambda run: run.path == "fused" and not all(map(_is_one_block, run.tracks)),
        excuses=lambda mismatch: is_numeric(mismatch) or mismatch.kind is Kind.SIDE_EFFECT,
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-foreach-nesterov-overwrites-gradients",
        "The foreach path adds the momentum to the gradient in place.",
        "torch",
        ("sgd",),
        _TORCH,
        when=_is_foreach_nesterov,
        excuses=_wrote_to_a_gradient,
        harm=Harm.WRONG,
    ),
    *(
        deviation
        for backend, prefix, seen in (("torch", "torch", _TORCH), ("jax", "optax", _OPTAX))
        for deviation in (
            StepDeviation(
                f"{prefix}-centered-rmsprop-cancels",
                "The variance is the mean square less the squared mean. Under a steady gradient it loses its digits, "
                "then rounds to below 0, and the parameter becomes NaN.",
                backend,
                ("rmsprop",),
                seen,
                when=_is_centered,
                algorithm=faulty.CANCELLING_VARIANCE,
                guarded=faulty.CLAMPED_VARIANCE,
                harm=Harm.PRECISION,
            ),
            StepDeviation(
                f"{prefix}-optimizer-norms-square-unscaled",
                "A norm squares its elements without scaling, so it overflows where the step itself would fit.",
                backend,
                _WITH_NORMS,
                seen,
                algorithm=faulty.UNSCALED_NORM,
                harm=Harm.RANGE,
            ),
            StepDeviation(
                f"{prefix}-float16-optimizer-leaves-the-range",
                "State and intermediates are float16, where squares overflow, or underflow along with eps.",
                backend,
                _WITH_SQUARES,
                seen,
                dtypes=("float16",),
                arithmetic=_NARROW_RANGE,
                harm=Harm.RANGE,
            ),
        )
    ),
    StepDeviation(
        "torch-rprop-product-underflows",
        "The sign is taken of the product of two gradients, which is 0 where both are small.",
        "torch",
        ("rprop",),
        _TORCH,
        algorithm=faulty.SIGN_OF_PRODUCT,
        arithmetic=_NARROW_RANGE,
        is_customary=True,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "torch-adafactor-multiplies-its-factors",
        "The row and column variances are multiplied before they are normalised, which gives a fourth power.",
        "torch",
        ("adafactor",),
        _TORCH,
        algorithm=faulty.PRODUCT_OF_FACTORS,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "torch-adafactor-squares-its-floor",
        "The variance is floored at the square of eps[0], which is 0 for the paper's 1e-30. A zero gradient gives NaN.",
        "torch",
        ("adafactor",),
        _TORCH,
        algorithm=faulty.SQUARED_FLOOR,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "torch-muon-normalises-its-buffer",
        "Without Nesterov, a bfloat16 momentum buffer is not copied before it is normalised in place.",
        "torch",
        ("muon",),
        _TORCH,
        dtypes=("bfloat16",),
        when=lambda run: not run.hyperparameters["nesterov"],
        algorithm=faulty.NORMALISED_BUFFER,
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-foreach-radam-takes-a-reciprocal",
        "The foreach path divides the denominator by the step size, even by 0, which in float16 overflows or is 0/0.",
        "torch",
        ("radam",),
        _TORCH,
        dtypes=("float16",),
        when=lambda run: run.path == "foreach",
        algorithm=faulty.RADAM_BY_RECIPROCAL,
        arithmetic=_NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "torch-optimizers-divide-by-no-elements",
        "An empty parameter raises ZeroDivisionError.",
        "torch",
        ("adafactor", "muon"),
        _TORCH,
        when=_has_an_empty_tensor,
        excuses=lambda mismatch: mismatch.slot == "ZeroDivisionError",
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "torch-nadam-float32-momentum-product",
        "The product of the momenta is kept in float32, for float64 parameters too.",
        "torch",
        ("nadam",),
        _TORCH,
        dtypes=("float64",),
        scalars="float32",
        harm=Harm.PRECISION,
    ),
    StepDeviation(
        "optax-float32-bias-correction",
        "Powers of the betas are taken in float32, and 1 - 0.999^t then has about four digits.",
        "jax",
        (*_ADAMS, "adafactor", "muon"),
        _OPTAX,
        dtypes=("float32", *HALVES),
        scalars="float32",
        is_customary=True,
        harm=Harm.PRECISION,
    ),
    StepDeviation(
        "optax-adafactor-float32-decay",
        "The decay schedule is computed in float32, for float64 parameters too.",
        "jax",
        ("adafactor",),
        _OPTAX,
        dtypes=("float64",),
        scalars="float32",
        harm=Harm.PRECISION,
    ),
    StepDeviation(
        "optax-corrected-second-moment-overflows",
        "The second moment is bias-corrected before its root is taken, so a huge one in a loaded state overflows.",
        "jax",
        ("adam", "adamw", "nadam", "radam"),
        _OPTAX,
        when=lambda run: run.steps_before > 0,
        algorithm=faulty.CORRECTED_SQUARE,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "optax-muon-divides-by-no-elements",
        "An empty parameter raises ZeroDivisionError.",
        "jax",
        ("muon",),
        _OPTAX,
        when=_has_an_empty_tensor,
        excuses=lambda mismatch: mismatch.slot == "ZeroDivisionError",
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "optax-adagrad-stands-still-where-squares-underflow",
        "The update is 0 wherever the sum of squares is, although eps would keep it finite.",
        "jax",
        ("adagrad",),
        _OPTAX,
        algorithm=faulty.STILL_AT_ZERO_SUM,
        arithmetic=_NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "optax-rprop-steps-late",
        "Each step applies the previous step's update, so the first is 0, and alternating gradients never move it.",
        "jax",
        ("rprop",),
        _OPTAX,
        algorithm=faulty.LATE_RPROP,
        arithmetic=_NARROW_RANGE,
        harm=Harm.WRONG,
    ),
)


def step_deviations_for(optimizer: str, backend: str, *, is_users: bool = False) -> list[StepDeviation]:
    return [
        each
        for each in STEP_DEVIATIONS
        if optimizer in each.ops and (each.backend == backend or (is_users and each.is_customary))
    ]

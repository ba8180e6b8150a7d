"""The known deviations that several frameworks have alike."""

from diffcheck.optim import OPTIMIZERS
from diffcheck.optim.trajectory import Trajectory

from .deviation import GRADIENTS, NARROW_RANGE, Deviation, Harm, StepDeviation
from .models import elementwise
from .models import steps as faulty

ADAMS = ("adam", "adamw", "amsgrad", "adamax", "nadam", "radam")
_WITH_NORMS = tuple(name for name, each in OPTIMIZERS.items() if not each.is_elementwise)
_WITH_SQUARES = (*ADAMS, "adagrad", "adadelta", "rmsprop", *_WITH_NORMS)


def has_an_empty_tensor(run: Trajectory) -> bool:
    return not all(track.param.size for track in run.tracks)


def _is_centered(run: Trajectory) -> bool:
    return bool(run.hyperparameters["centered"])


def common_op_deviations(prefix: str, *, is_customary: bool) -> tuple[Deviation, ...]:
    """One framework's are customary, so that other code is excused by them only once."""
    return (
        Deviation(
            f"{prefix}-arc-derivatives-square",
            "The derivative squares its input, which leaves the range long before the answer does.",
            {
                "atan": elementwise.atan_by_square,
                "asinh": elementwise.asinh_by_square,
                "atan2": elementwise.atan2_by_squares,
            },
            (GRADIENTS,),
            arithmetic=NARROW_RANGE,
            is_customary=is_customary,
            harm=Harm.RANGE,
        ),
        Deviation(
            f"{prefix}-expm1-gradient-cancels",
            "The gradient is the result plus 1, which has no digits left where x is well below 0.",
            {"expm1": elementwise.expm1_from_its_result},
            (GRADIENTS,),
            is_customary=is_customary,
            harm=Harm.PRECISION,
        ),
    )


def common_step_deviations(prefix: str) -> tuple[StepDeviation, ...]:
    return (
        StepDeviation(
            f"{prefix}-centered-rmsprop-cancels",
            "The variance is the mean square less the squared mean. Under a steady gradient it loses its digits, "
            "then rounds to below 0, and the parameter becomes NaN.",
            ("rmsprop",),
            when=_is_centered,
            algorithm=faulty.CANCELLING_VARIANCE,
            guarded=faulty.CLAMPED_VARIANCE,
            harm=Harm.PRECISION,
        ),
        StepDeviation(
            f"{prefix}-optimizer-norms-square-unscaled",
            "A norm squares its elements without scaling, so it overflows where the step itself would fit.",
            _WITH_NORMS,
            algorithm=faulty.UNSCALED_NORM,
            harm=Harm.RANGE,
        ),
        StepDeviation(
            f"{prefix}-float16-optimizer-leaves-the-range",
            "State and intermediates are float16, where squares overflow, or underflow along with eps.",
            _WITH_SQUARES,
            dtypes=("float16",),
            arithmetic=NARROW_RANGE,
            harm=Harm.RANGE,
        ),
    )

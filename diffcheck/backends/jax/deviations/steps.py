"""Where optax's optimizers are known to be wrong."""

from diffcheck.findings.common_deviations import ADAMS, common_step_deviations, has_an_empty_tensor
from diffcheck.findings.deviation import HALVES, NARROW_RANGE, Harm, StepDeviation
from diffcheck.findings.models import steps as faulty

STEPS = (
    *common_step_deviations("optax"),
    StepDeviation(
        "optax-float32-bias-correction",
        "Powers of the betas are taken in float32, and 1 - 0.999^t then has about four digits.",
        (*ADAMS, "adafactor", "muon"),
        dtypes=("float32", *HALVES),
        scalars="float32",
        is_customary=True,
        harm=Harm.PRECISION,
    ),
    StepDeviation(
        "optax-adafactor-float32-decay",
        "The decay schedule is computed in float32, for float64 parameters too.",
        ("adafactor",),
        dtypes=("float64",),
        scalars="float32",
        harm=Harm.PRECISION,
    ),
    StepDeviation(
        "optax-corrected-second-moment-overflows",
        "The second moment is bias-corrected before its root is taken, so a huge one in a loaded state overflows.",
        ("adam", "adamw", "nadam", "radam"),
        when=lambda run: run.steps_before > 0,
        algorithm=faulty.CORRECTED_SQUARE,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "optax-muon-divides-by-no-elements",
        "An empty parameter raises ZeroDivisionError.",
        ("muon",),
        when=has_an_empty_tensor,
        excuses=lambda mismatch: mismatch.slot.name == "ZeroDivisionError",
        harm=Harm.WRONG,
    ),
    StepDeviation(
        "optax-adagrad-stands-still-where-squares-underflow",
        "The update is 0 wherever the sum of squares is, although eps would keep it finite.",
        ("adagrad",),
        algorithm=faulty.STILL_AT_ZERO_SUM,
        arithmetic=NARROW_RANGE,
        harm=Harm.RANGE,
    ),
    StepDeviation(
        "optax-rprop-steps-late",
        "Each step applies the previous step's update, so the first is 0, and alternating gradients never move it.",
        ("rprop",),
        algorithm=faulty.LATE_RPROP,
        arithmetic=NARROW_RANGE,
        harm=Harm.WRONG,
    ),
)

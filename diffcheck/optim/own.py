"""A user's own optimizer as the reference. It has no step rule of ours: its framework runs it in shadow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

from diffcheck.core.case import Case
from diffcheck.errors import UsageError
from diffcheck.strategies.formats import Array, Format

from .declaration import Optimizer
from .hyperparameters import BETAS, RATES, decays, epsilons, rates
from .trajectory import Trajectory


class Shadowed(NamedTuple):
    """A trajectory for a shadow. Each tensor has a float64 array, whose first axis is the step."""

    run: Trajectory
    params: Sequence[Array]  # before each step
    gradients: Sequence[Array]
    scalars: Format  # in which Python's numbers are taken to round


# Gives the parameters after each step, and the updates.
StepShadow: TypeAlias = Callable[[Shadowed], tuple[list[Array], list[Array]]]


class StepCase(Case):
    """For a shadow executor, which rounds what derives from no input in the case's format.

    In an optimizer those are the step count and the bias corrections. No sound one takes them in a half type.
    """

    @property
    def format(self) -> Format:
        return super().format.accumulator


def _has_no_rule(*given: Any) -> NoReturn:
    raise UsageError("Your own reference can't start from a given state. Start it from its first step.")


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnOptimizer(Optimizer):
    shadow: StepShadow
    rule: Any = _has_no_rule
    is_elementwise: bool = False  # for all we know

    @property
    def name(self) -> str:
        return self.title


_FRACTIONS = {("b1", "beta1"): [each[0] for each in BETAS], ("b2", "beta2"): [each[1] for each in BETAS]}
# What is drawn for the names that mean the same in every optimizer. The first stands in for a missing default.
USUAL_VALUES: dict[str, Sequence[Any]] = {
    **dict.fromkeys(RATES, rates(1e-3)),
    **dict.fromkeys(("eps", "epsilon"), epsilons(1e-8)),
    **dict.fromkeys(("weight_decay", "wd"), decays()),
    **{name: values for names, values in _FRACTIONS.items() for name in names},
    "betas": BETAS,
    "momentum": (0.9, 0.0, 0.99, 0.5),
    "dampening": (0.0, 0.1),
    **dict.fromkeys(("nesterov", "maximize", "amsgrad", "centered"), (False, True)),
}


def values_for(name: str, default: Any) -> list[Any]:
    """The default first, and the most unusual last. One of another form than the name suggests stays as it is."""
    usual = USUAL_VALUES.get(name, ())
    if name == "betas" and isinstance(default, tuple) and len(default) == 3:
        usual = [(*pair, third) for pair, third in zip(BETAS, (0.9999, 0.95, 0.99, 0.999, 0.9, 0.6), strict=True)]
    if isinstance(default, tuple):
        usual = [each for each in usual if isinstance(each, tuple) and len(each) == len(default)]
    else:
        usual = [each for each in usual if type(each) is (float if type(default) is int else type(default))]
    return [default, *(each for each in usual if each != default)]

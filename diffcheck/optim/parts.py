"""The arithmetic that optimizers share."""

from typing import Any, TypeAlias

from diffcheck.native.namespace import Namespace, Tensor

Settings: TypeAlias = Any  # attributes: the hyperparameters, the step number `t`, the format `fmt`, and the parts below
State: TypeAlias = dict[str, Any]
Step: TypeAlias = tuple[Tensor, State]  # what to add to the parameter, and the state that changed


def average(state: State, name: str, new: Tensor, decay: float) -> Tensor:
    """An exponential moving average, from zero. Of its usual spellings, this one rounds most."""
    return state[name] + (1 - decay) * (new - state[name]) if name in state else (1 - decay) * new


def mean_square(state: State, name: str, square: Tensor, decay: float) -> Tensor:
    """The same for what can't cancel, spelt so that an overflow stays Inf and doesn't turn into NaN."""
    return decay * state[name] + (1 - decay) * square if name in state else (1 - decay) * square


def root(xp: Namespace, square: Tensor, eps: float, correction: float = 1.0) -> Tensor:
    """The denominator of an adaptive step."""
    return (xp.sqrt(square) if correction == 1 else xp.sqrt(square) / correction**0.5) + eps


def norm(xp: Namespace, values: Tensor) -> Tensor:
    """Scaled, so that no square leaves the range."""
    if not values.size:
        return xp.sum(values)
    top = xp.max(xp.abs(values))
    return top * xp.sqrt(xp.sum(xp.square(values / xp.where(top > 0, top, 1))))


# Steps call these through their settings, so that a variant can put another in their place. A part that only one
# step has is looked up there too, with `getattr`.
REPLACEABLE = {"root": root, "norm": norm}

"""Models of the faulty algorithms behind the optimizers' known deviations."""

from typing import Any

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.simulator import active_rounder
from diffcheck.optim.adam import radam, rectifier
from diffcheck.optim.declaration import StepRule
from diffcheck.optim.parts import Settings, State, Step, average, mean_square
from diffcheck.optim.signs import resized
from diffcheck.optim.variants import adjusting, around, with_rule


def _difference_of_squares(xp: Namespace, state: State, g: Tensor, alpha: float) -> Tensor:
    square = mean_square(state, "square_avg", g * g, alpha)
    if (rounder := active_rounder()) is not None and alpha < 1:
        # Under a steady gradient each step rounds alike, so errors add up over the averages' whole memory: once in
        # the mean square, and twice in the squared mean.
        square = square * (1 + 3 * rounder.constant_error / (1 - alpha))
    return square - average(state, "grad_avg", g, alpha) ** 2


def _unguarded_variance(xp: Namespace, *others: Any) -> Tensor:
    variance = _difference_of_squares(xp, *others)
    return xp.abs(variance) * xp.sign(variance)  # below 0 wherever rounding can take it there


def _clamped_variance(xp: Namespace, *others: Any) -> Tensor:
    return xp.maximum(_difference_of_squares(xp, *others), 0)


def _with_corrected_square(h: Settings) -> dict[str, Any]:
    kept = 1 - h.betas[1] ** h.t
    return {"root": lambda xp, square, eps, correction=1.0: xp.sqrt(square / kept) * (kept / correction) ** 0.5 + eps}


def _late_rprop(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    previous = state.get("prev", xp.zeros_like(g))
    agreement = xp.sign(g * previous)
    size = resized(xp, agreement, state, h)
    return -xp.where(agreement < 0, 0, previous), {
        "prev": xp.where(agreement < 0, 0, size * xp.sign(g)),
        "step_size": size,
    }


def _radam_by_reciprocal(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    _, new = radam(xp, p, g, state, h)
    rate, factor = h.lr / (1 - h.betas[0] ** h.t), rectifier(h)
    gain = 1 / (h.root(xp, new["exp_avg_sq"], h.eps) / (rate * factor)) + (0 if factor else rate)
    return -gain * new["exp_avg"], new


def _normalising_the_buffer(rule: StepRule, xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    update, new = rule(xp, p, g, state, h)
    return update, {name: buffer / xp.maximum(h.norm(xp, buffer), h.eps) for name, buffer in new.items()}


def _root_of_floored(xp: Namespace, variance: Tensor, floor: float) -> Tensor:
    return xp.sqrt(xp.maximum(variance, xp.ones_like(variance) * floor * floor))


def _still_where_the_sum_is_zero(rule: StepRule, xp: Namespace, *others: Any) -> Step:
    update, new = rule(xp, *others)
    return xp.where(new["sum"] == 0, 0, update), new


CORRECTED_SQUARE = adjusting("", _with_corrected_square)
STILL_AT_ZERO_SUM = around("", _still_where_the_sum_is_zero)
RADAM_BY_RECIPROCAL = with_rule("", _radam_by_reciprocal)
NORMALISED_BUFFER = around("", _normalising_the_buffer)
SQUARED_FLOOR = adjusting("", lambda h: {"floored_root": _root_of_floored})
CANCELLING_VARIANCE = adjusting("", lambda h: {"variance": _unguarded_variance})
CLAMPED_VARIANCE = adjusting("", lambda h: {"variance": _clamped_variance})
LATE_RPROP = with_rule("", _late_rprop)
SIGN_OF_PRODUCT = adjusting("", lambda h: {"agreement": lambda xp, g, previous: xp.sign(g * previous)})
UNSCALED_NORM = adjusting("", lambda h: {"norm": lambda xp, values: xp.sqrt(xp.sum(values * values))})
PRODUCT_OF_FACTORS = adjusting("", lambda h: {"outer": lambda rows, columns, mean: rows * columns / mean})

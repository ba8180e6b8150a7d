"""Conventions and usual mistakes that many optimizers have. A diagnosis tries each; `conventions=` accepts one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from diffcheck.errors import require_known
from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Decay, Optimizer, StepRule, Variant
from .parts import Settings, State, Step


def adjusting(name: str, change: Callable[[Settings], Mapping[str, Any]], detail: str = "") -> Variant:
    """The same rule, with other settings at each step. Weight decay keeps the given ones."""
    return Variant(name, lambda optimizer: replace(optimizer, adjustments=(*optimizer.adjustments, change)), detail)


def with_rule(name: str, rule: StepRule, detail: str = "") -> Variant:
    return Variant(name, lambda optimizer: replace(optimizer, rule=rule), detail)


def around(name: str, wrapper: Callable[..., Step]) -> Variant:
    return Variant(name, lambda optimizer: replace(optimizer, rule=lambda *args: wrapper(optimizer.rule, *args)))


def _decaying(name: str, decay: Decay) -> Variant:
    return Variant(name, lambda optimizer: replace(optimizer, decay=decay))


def _root_of_sum(xp: Namespace, square: Tensor, eps: float, correction: float = 1.0) -> Tensor:
    return xp.sqrt(square / correction + eps)


def _uphill(rule: StepRule, *args: Any) -> Step:
    update, state = rule(*args)
    return -update, state


def _late(rule: StepRule, xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    update, changed = rule(xp, p, g, state, h)
    return state.get("pending", xp.zeros_like(p)), changed | {"pending": update}


EPS_INSIDE = adjusting("eps inside the root", lambda h: {"root": _root_of_sum}, "sqrt(v + eps), not sqrt(v) + eps")
BETAS_SWAPPED = adjusting("the betas swapped", lambda h: {"betas": h.betas[::-1]})
MISCOUNTS = (
    adjusting("the step count one ahead", lambda h: {"t": h.t + 1}),
    adjusting("the step count one behind", lambda h: {"t": max(h.t - 1, 1)}),
    adjusting("a step count that stays at 1", lambda h: {"t": 1}),
)
_OF_ALL = (
    around("the update's sign flipped", _uphill),
    around("no state kept between steps", lambda rule, xp, p, g, state, h: rule(xp, p, g, {}, h)),
    around("each update applied a step late", _late),
)
_OTHER_DECAYS = {
    "coupled": (_decaying("decoupled, not coupled, decay", "decoupled"),),
    "decoupled": (_decaying("coupled, not decoupled, decay", "coupled"),),
}
_OF_DECAY = (
    _decaying("decay that lr doesn't scale", "unscaled"),
    _decaying("decay of the updated parameter", "after"),
)


def variants_of(optimizer: Optimizer) -> dict[str, Variant]:
    if optimizer.is_users:
        return {}
    of_decay = (*_OTHER_DECAYS[optimizer.decay], *_OF_DECAY) if "weight_decay" in optimizer.hyperparameters else ()
    return {each.name: each for each in (*optimizer.variants, *of_decay, *optimizer.conventions.values(), *_OF_ALL)}


def varied(optimizer: Optimizer, names: Iterable[str]) -> Optimizer:
    known = variants_of(optimizer)
    for name in names:
        optimizer = known[require_known(f"convention of {optimizer.name}", name, known)].apply(optimizer)
    return optimizer

"""Steps that use only a sign. `xp.sign` is where the oracle allows for a flip."""

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import optimizer
from .hyperparameters import OFF_ON, decays, rates
from .parts import Settings, State, Step, average
from .variants import BETAS_SWAPPED, adjusting, with_rule


def _average_first(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    new = {"exp_avg": average(state, "exp_avg", g, h.betas[1])}
    return lion(xp, p, g, new, h)[0], new


@optimizer(
    "Lion",
    {
        "lr": rates(1e-4),
        "betas": ((0.9, 0.99), (0.95, 0.98), (0.5, 0.9), (0.8, 0.6)),
        "weight_decay": decays(),
        "maximize": OFF_ON,
    },
    {"exp_avg": "mu"},
    optax=lambda optax, lr, betas, weight_decay: optax.lion(lr, *betas, weight_decay=weight_decay),
    decay="decoupled",
    variants=(
        BETAS_SWAPPED,
        adjusting("the first beta in both places", lambda h: {"betas": h.betas[:1] * 2}),
        adjusting("the second beta in both places", lambda h: {"betas": h.betas[1:] * 2}),
        with_rule("the average updated before the sign is taken", _average_first),
    ),
)
def lion(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    blend = average(state, "exp_avg", g, h.betas[0])
    return -h.lr * xp.sign(blend), {"exp_avg": average(state, "exp_avg", g, h.betas[1])}


def resized(xp: Namespace, agreement: Tensor, state: State, h: Settings) -> Tensor:
    size = state["step_size"] if "step_size" in state else xp.ones_like(agreement) * h.lr
    size = xp.where(agreement > 0, size * h.etas[1], xp.where(agreement < 0, size * h.etas[0], size))
    return xp.clip(size, *h.step_sizes)


def _agreement(xp: Namespace, g: Tensor, previous: Tensor) -> Tensor:
    return xp.sign(g) * xp.sign(previous)


def _no_pause(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    size = rprop(xp, p, g, state, h)[1]["step_size"]
    return -xp.sign(g) * size, {"prev": g, "step_size": size}


@optimizer(
    "Rprop",
    {
        "lr": rates(1e-2),
        "etas": ((0.5, 1.2), (0.1, 3.0)),
        "step_sizes": ((1e-6, 50.0), (4e-3, 0.6)),
        "maximize": OFF_ON,
    },
    {"prev": "prev_updates", "step_size": "step_sizes"},
    torch=lambda torch, params, **options: torch.optim.Rprop(params, **options),
    optax=lambda optax, lr, etas, step_sizes: optax.rprop(lr, *etas, *step_sizes),
    variants=(
        with_rule("no pause after a change of sign", _no_pause),
        adjusting("the etas swapped", lambda h: {"etas": h.etas[::-1]}),
        adjusting("no bounds on the step size", lambda h: {"step_sizes": (0.0, h.fmt.max)}),
    ),
)
def rprop(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    agreement = getattr(h, "agreement", _agreement)(xp, g, state.get("prev", xp.zeros_like(g)))
    size, g = resized(xp, agreement, state, h), xp.where(agreement < 0, 0, g)
    return -xp.sign(g) * size, {"prev": g, "step_size": size}

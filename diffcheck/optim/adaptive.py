"""Steps scaled by a running sum or mean of squared gradients."""

from dataclasses import replace
from typing import Any

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import optimizer
from .hyperparameters import OFF_ON, decays, epsilons, rates
from .parts import Settings, State, Step, average, mean_square
from .variants import EPS_INSIDE, MISCOUNTS, with_rule


def _optax_adagrad(
    optax: Any, lr: float, lr_decay: float, weight_decay: float, initial_accumulator_value: float, eps: float
) -> Any:
    adagrad = optax.adagrad(lambda count: lr / (1 + count * lr_decay), initial_accumulator_value, eps)
    return optax.chain(optax.add_decayed_weights(weight_decay), adagrad)


@optimizer(
    "Adagrad",
    {
        "lr": rates(1e-2),
        "lr_decay": (0.0, 0.0, 0.25),
        "weight_decay": decays(),
        "initial_accumulator_value": (0.0, 0.0, 0.1),
        "eps": epsilons(1e-10),
        "maximize": OFF_ON,
    },
    {"sum": "sum_of_squares"},
    torch=lambda torch, params, **options: torch.optim.Adagrad(params, **options),
    optax=_optax_adagrad,
    conventions={
        "jax": replace(
            EPS_INSIDE, detail="torch gives the same with eps=0, and optax's eps added to initial_accumulator_value"
        )
    },
    paths=("plain", "foreach", "fused"),
    variants=MISCOUNTS,
)
def adagrad(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    total = state.get("sum", h.initial_accumulator_value) + g * g
    return -h.lr / (1 + (h.t - 1) * h.lr_decay) * g / h.root(xp, total, h.eps), {"sum": total}


@optimizer(
    "Adadelta",
    {"lr": rates(1.0), "rho": (0.9, 0.99, 0.5), "eps": epsilons(1e-6), "weight_decay": decays(), "maximize": OFF_ON},
    {"square_avg": "e_g", "acc_delta": "e_x"},
    torch=lambda torch, params, **options: torch.optim.Adadelta(params, **options),
    optax=lambda optax, lr, rho, eps, weight_decay: optax.adadelta(lr, rho, eps, weight_decay),
)
def adadelta(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    square = mean_square(state, "square_avg", g * g, h.rho)
    delta = xp.sqrt(state.get("acc_delta", xp.zeros_like(g)) + h.eps) / xp.sqrt(square + h.eps) * g
    return -h.lr * delta, {"square_avg": square, "acc_delta": mean_square(state, "acc_delta", delta * delta, h.rho)}


def _optax_rmsprop(
    optax: Any, lr: float, alpha: float, eps: float, weight_decay: float, momentum: float, centered: bool
) -> Any:
    scale = (optax.scale_by_stddev if centered else optax.scale_by_rms)(alpha, eps, eps_in_sqrt=False)
    return optax.chain(optax.add_decayed_weights(weight_decay), scale, optax.sgd(lr, momentum or None))


def _running_variance(xp: Namespace, state: State, g: Tensor, alpha: float) -> Tensor:
    """By Welford's update: the mean square less the squared mean cancels, and may round to below 0."""
    mean = state.get("grad_avg", 0.0)
    variance = state["variance"] if "variance" in state else state.get("square_avg", 0.0) - mean * mean
    return alpha * (variance + (1 - alpha) * (g - mean) ** 2)


def _starting_from_one(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    return rmsprop(xp, p, g, {"square_avg": xp.ones_like(g)} | state, h)


def _rate_inside_the_buffer(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    update, new = rmsprop(xp, p, g, state | {"momentum_buffer": state.get("moved", 0.0) / h.lr}, h)
    return update, new | {"moved": -update}


@optimizer(
    "RMSprop",
    {
        "lr": rates(1e-2),
        "alpha": (0.99, 0.5, 0.9),
        "eps": epsilons(1e-8),
        "weight_decay": decays(),
        "momentum": (0.0, 0.0, 0.9, 0.5),
        "centered": OFF_ON,
        "maximize": OFF_ON,
    },
    {"square_avg": "nu", "grad_avg": "mu", "momentum_buffer": "trace"},
    torch=lambda torch, params, **options: torch.optim.RMSprop(params, **options),
    optax=_optax_rmsprop,
    variants=(
        EPS_INSIDE,
        with_rule("a mean square that starts at 1", _starting_from_one),
        with_rule("lr inside the momentum buffer", _rate_inside_the_buffer),
    ),
)
def rmsprop(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    new = {"square_avg": mean_square(state, "square_avg", g * g, h.alpha)}
    if h.centered:
        variance = getattr(h, "variance", _running_variance)(xp, state, g, h.alpha)
        new |= {"grad_avg": average(state, "grad_avg", g, h.alpha), "variance": variance}
    root = h.root(xp, new.get("variance", new["square_avg"]), h.eps)
    if not h.momentum:
        return -h.lr * g / root, new
    new["momentum_buffer"] = h.momentum * state.get("momentum_buffer", 0.0) + g / root
    return -h.lr * new["momentum_buffer"], new

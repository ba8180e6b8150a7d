"""Adam and its relatives."""

from typing import Any

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import optimizer
from .hyperparameters import BETAS, OFF_ON, decays, epsilons, rates
from .parts import Settings, State, Step, average, mean_square
from .variants import BETAS_SWAPPED, EPS_INSIDE, MISCOUNTS, adjusting, with_rule

_MOMENTS = {"exp_avg": "mu", "exp_avg_sq": "nu"}
_WITH_MAXIMUM = _MOMENTS | {"max_exp_avg_sq": "nu_max"}
_ALL_PATHS = ("plain", "foreach", "fused")


def _shared(lr: float, weight_decay: float = 0.0) -> dict[str, Any]:
    values = {"lr": rates(lr), "betas": BETAS, "eps": epsilons(1e-8), "weight_decay": decays(weight_decay)}
    return values | {"maximize": OFF_ON}


def _correction(h: Settings, moment: int) -> Any:
    return 1 - h.betas[moment] ** h.t


def _moments(state: State, g: Tensor, h: Settings) -> State:
    first = average(state, "exp_avg", g, h.betas[0])
    return {"exp_avg": first, "exp_avg_sq": mean_square(state, "exp_avg_sq", g * g, h.betas[1])}


def _running_maximum(xp: Namespace, state: State, square: Tensor) -> State:
    return {"max_exp_avg_sq": xp.maximum(state.get("max_exp_avg_sq", square), square)}


def _maximum_of_corrected(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    new = _moments(state, g, h)
    new |= _running_maximum(xp, state, new["exp_avg_sq"] / _correction(h, 1))
    return -h.lr / _correction(h, 0) * new["exp_avg"] / h.root(xp, new["max_exp_avg_sq"], h.eps), new


def _second_uncorrected(h: Settings) -> dict[str, Any]:
    return {"lr": h.lr / _correction(h, 1) ** 0.5, "eps": h.eps / _correction(h, 1) ** 0.5}


_NO_CORRECTION = adjusting("no bias correction", lambda h: {"t": 10**12})
_VARIANTS = (
    EPS_INSIDE,
    _NO_CORRECTION,
    adjusting("eps added before the bias correction", lambda h: {"eps": h.eps / _correction(h, 1) ** 0.5}),
    adjusting("no bias correction of the first moment", lambda h: {"lr": h.lr * _correction(h, 0)}),
    adjusting("no bias correction of the second moment", _second_uncorrected),
    BETAS_SWAPPED,
    *MISCOUNTS,
)


def _optax_adam(optax: Any, lr: float, betas: Any, eps: float, weight_decay: float) -> Any:
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.adam(lr, *betas, eps))


def _optax_amsgrad(optax: Any, lr: float, betas: Any, eps: float, weight_decay: float) -> Any:
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.amsgrad(lr, *betas, eps))


def _exact_optax_amsgrad(optax: Any, lr: float, betas: Any, eps: float, weight_decay: float) -> Any:
    def corrected(value: float) -> Any:
        return lambda count: value * (1 - betas[1] ** (count + 1)) ** 0.5

    scheduled = optax.inject_hyperparams(optax.amsgrad, static_args=("b1", "b2"))
    amsgrad = scheduled(corrected(lr), *betas, corrected(eps), bias_correction_nu=False)
    return optax.chain(optax.add_decayed_weights(weight_decay), amsgrad)


@optimizer(
    "AMSGrad",
    _shared(1e-3) | {"amsgrad": (True,)},
    _WITH_MAXIMUM,
    torch=lambda torch, params, **options: torch.optim.Adam(params, **options),
    optax=_optax_amsgrad,
    exact_optax=_exact_optax_amsgrad,
    conventions={"jax": with_rule("the maximum taken after bias correction", _maximum_of_corrected)},
    paths=_ALL_PATHS,
    variants=(*_VARIANTS, adjusting("no running maximum", lambda h: {"amsgrad": False})),
)
@optimizer(
    "AdamW",
    _shared(1e-3, weight_decay=1e-2) | {"amsgrad": OFF_ON},
    _WITH_MAXIMUM,
    torch=lambda torch, params, **options: torch.optim.AdamW(params, **options),
    optax=lambda optax, lr, betas, eps, weight_decay: optax.adamw(lr, *betas, eps, weight_decay=weight_decay),
    paths=_ALL_PATHS,
    variants=_VARIANTS,
    decay="decoupled",
)
@optimizer(
    "Adam",
    _shared(1e-3) | {"amsgrad": OFF_ON},
    _WITH_MAXIMUM,
    torch=lambda torch, params, **options: torch.optim.Adam(params, **options),
    optax=_optax_adam,
    paths=_ALL_PATHS,
    variants=_VARIANTS,
)
def adam(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    new = _moments(state, g, h)
    new |= _running_maximum(xp, state, new["exp_avg_sq"]) if h.amsgrad else {}
    root = h.root(xp, new.get("max_exp_avg_sq", new["exp_avg_sq"]), h.eps, _correction(h, 1))
    return -h.lr / _correction(h, 0) * new["exp_avg"] / root, new


def _optax_adamax(optax: Any, lr: float, betas: Any, eps: float, weight_decay: float) -> Any:
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.adamax(lr, *betas, eps))


def _eps_after_the_maximum(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    first = average(state, "exp_avg", g, h.betas[0])
    peak = xp.maximum(h.betas[1] * state.get("exp_inf", 0.0), xp.abs(g))
    return -h.lr / _correction(h, 0) * first / (peak + h.eps), {"exp_avg": first, "exp_inf": peak}


@optimizer(
    "Adamax",
    _shared(2e-3),
    {"exp_avg": "mu", "exp_inf": "nu"},
    torch=lambda torch, params, **options: torch.optim.Adamax(params, **options),
    optax=_optax_adamax,
    variants=(
        _NO_CORRECTION,
        with_rule("eps added after the maximum", _eps_after_the_maximum),
        BETAS_SWAPPED,
        *MISCOUNTS,
    ),
)
def adamax(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    first = average(state, "exp_avg", g, h.betas[0])
    peak = xp.maximum(h.betas[1] * state.get("exp_inf", 0.0), xp.abs(g) + h.eps)
    return -h.lr / _correction(h, 0) * first / peak, {"exp_avg": first, "exp_inf": peak}


def _optax_nadam(optax: Any, lr: float, betas: Any, eps: float, weight_decay: float) -> Any:
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.nadam(lr, *betas, eps))


def _look_ahead(xp: Namespace, g: Tensor, new: State, h: Settings, now: Any, ahead: Any, product: Any) -> Tensor:
    """`now` and `ahead` are the momentum of this step and the next; `product` is that of all steps so far."""
    blend = h.lr * (1 - now) / (1 - product) * g + h.lr * ahead / (1 - product * ahead) * new["exp_avg"]
    return -blend / h.root(xp, new["exp_avg_sq"], h.eps, _correction(h, 1))


def _constant_momentum(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    new, momentum = _moments(state, g, h), h.betas[0]
    return _look_ahead(xp, g, new, h, momentum, momentum, momentum**h.t), new


@optimizer(
    "NAdam",
    _shared(2e-3) | {"momentum_decay": (4e-3, 0.5), "decoupled_weight_decay": OFF_ON},
    _MOMENTS | {"mu_product": None},
    torch=lambda torch, params, **options: torch.optim.NAdam(params, **options),
    optax=_optax_nadam,
    conventions={
        "jax": with_rule("a constant momentum", _constant_momentum, "torch's `momentum_decay=1e9` gives the same")
    },
    variants=(EPS_INSIDE, BETAS_SWAPPED, *MISCOUNTS),
)
def nadam(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    now, ahead = (h.betas[0] * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (h.t, h.t + 1))
    new = _moments(state, g, h) | {"mu_product": state.get("mu_product", 1.0) * now}
    return _look_ahead(xp, g, new, h, now, ahead, new["mu_product"]), new


def rectifier(h: Settings) -> Any:
    """RAdam's factor, with the second moment's bias correction; 0 while the variance can't be trusted."""
    longest, kept = 2 / (1 - h.betas[1]) - 1, h.betas[1] ** h.t
    length = longest - 2 * h.t * kept / (1 - kept)
    if length <= getattr(h, "threshold", 5):
        return 0.0
    return ((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length) * (1 - kept)) ** 0.5


def _optax_radam(optax: Any, lr: float, betas: Any, eps: float, weight_decay: float) -> Any:
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.radam(lr, *betas, eps))


def _exact_optax_radam(optax: Any, lr: float, betas: Any, eps: float, weight_decay: float) -> Any:
    scheduled = optax.inject_hyperparams(optax.radam, static_args=("b1", "b2"))
    radam = scheduled(lr, *betas, lambda count: eps / (1 - betas[1] ** (count + 1)) ** 0.5)
    return optax.chain(optax.add_decayed_weights(weight_decay), radam)


@optimizer(
    "RAdam",
    _shared(1e-3) | {"decoupled_weight_decay": OFF_ON},
    _MOMENTS,
    torch=lambda torch, params, **options: torch.optim.RAdam(params, **options),
    optax=_optax_radam,
    exact_optax=_exact_optax_radam,
    conventions={
        "jax": adjusting("eps added after the bias correction", lambda h: {"eps": h.eps * _correction(h, 1) ** 0.5})
    },
    variants=(
        EPS_INSIDE,
        adjusting("rectification from 4, not 5", lambda h: {"threshold": 4}),
        BETAS_SWAPPED,
        *MISCOUNTS,
    ),
)
def radam(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    new, factor = _moments(state, g, h), rectifier(h)
    update = -h.lr / _correction(h, 0) * new["exp_avg"]
    return (factor * update / h.root(xp, new["exp_avg_sq"], h.eps) if factor else update), new

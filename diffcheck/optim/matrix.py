"""Steps that see a parameter as a matrix."""

from dataclasses import replace
from typing import Any

import numpy as np

from diffcheck.native.namespace import Namespace, Tensor
from diffcheck.native.simulator import computing_in

from .declaration import optimizer
from .hyperparameters import OFF_ON, ON_OFF, decays, rates
from .parts import Settings, State, Step, average, mean_square
from .variants import MISCOUNTS, adjusting, with_rule


def _rms(xp: Namespace, values: Tensor, h: Settings) -> Tensor:
    return h.norm(xp, values) / max(values.size, 1) ** 0.5


def _factors(xp: Namespace, state: State, square: Tensor, decay: float, rows: int, columns: int) -> State:
    if square.ndim < 2:
        return {"variance": mean_square(state, "variance", square, decay)}
    means = {
        "row_var": xp.mean(square, axis=columns, keepdims=True),
        "col_var": xp.mean(square, axis=rows, keepdims=True),
    }
    return {name: mean_square(state, name, mean, decay) for name, mean in means.items()}


def _clipped_and_scaled(xp: Namespace, p: Tensor, direction: Tensor, lr: float, h: Settings) -> Tensor:
    return -lr * xp.maximum(_rms(xp, p, h), h.eps[1]) / xp.maximum(_rms(xp, direction, h) / h.d, 1) * direction


def _outer(rows: Tensor, columns: Tensor, mean: Tensor) -> Tensor:
    return rows / mean * columns  # a product of the two would be a fourth power of the gradient


def _floored_root(xp: Namespace, variance: Tensor, floor: float) -> Tensor:
    return xp.maximum(xp.sqrt(variance), floor)


def _optax_adafactor(optax: Any, lr: float, beta2_decay: float, d: float, weight_decay: float) -> Any:
    return optax.adafactor(lr, 0, -beta2_decay, clipping_threshold=d, weight_decay_rate=lr * weight_decay)


def _as_in_optax(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    rows, columns = map(int, np.argsort((0, 0, *g.shape))[-2:] - 2)
    new = _factors(xp, state, g * g + 1e-30, 1 - h.t**h.beta2_decay, rows, columns)
    if g.ndim < 2:
        return _clipped_and_scaled(xp, p, g / xp.sqrt(new["variance"]), h.lr, h), new
    shares = new["row_var"] / xp.mean(new["row_var"], axis=rows, keepdims=True)
    return _clipped_and_scaled(xp, p, g / xp.sqrt(shares) / xp.sqrt(new["col_var"]), h.lr, h), new


@optimizer(
    "Adafactor",
    {
        "lr": rates(1e-2),
        "beta2_decay": (-0.8, -0.3),
        "eps": ((None, 1e-3), (1e-30, 1e-3), (1e-2, 0.5)),
        "d": (1.0, 2.0),
        "weight_decay": decays(),
        "maximize": OFF_ON,
    },
    {"row_var": "v_row", "col_var": "v_col", "variance": "v"},
    torch=lambda torch, params, **options: torch.optim.Adafactor(params, **options),
    optax=_optax_adafactor,
    conventions={
        "jax": with_rule(
            "optax's factors and floors",
            _as_in_optax,
            "the two longest axes are factored, not the last two; 1e-30 is added to the squares, in place of torch's "
            "floors; lr is not capped at 1/sqrt(t)",
        )
    },
    decay="decoupled",
    is_elementwise=False,
    variants=(adjusting("no clipping of the update", lambda h: {"d": 1e30}), *MISCOUNTS),
)
def adafactor(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    floor = 2 * h.fmt.roundoff if h.eps[0] is None else h.eps[0]
    new = _factors(xp, state, g * g, 1 - h.t**h.beta2_decay, -2, -1)
    if g.ndim < 2:
        variance = new["variance"]
    else:
        mean = xp.maximum(xp.mean(new["row_var"], axis=-2, keepdims=True), floor)
        variance = getattr(h, "outer", _outer)(new["row_var"], new["col_var"], mean)
    root = getattr(h, "floored_root", _floored_root)(xp, variance, floor)
    return _clipped_and_scaled(xp, p, g / root, min(h.lr, h.t**-0.5), h), new


def _newton_schulz(xp: Namespace, x: Tensor, length: Tensor, h: Settings) -> Tensor:
    (a, b, c), is_tall = h.ns_coefficients, x.shape[0] > x.shape[1]
    x = (x.T if is_tall else x) / length
    for _ in range(h.ns_steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x.T if is_tall else x


def _orthogonalised(xp: Namespace, x: Tensor, h: Settings) -> Tensor:
    return _newton_schulz(xp, x, xp.maximum(h.norm(xp, x), h.eps), h)


def _orthogonalised_in_bfloat16(xp: Namespace, x: Tensor, h: Settings) -> Tensor:
    with computing_in("bfloat16"):
        return _orthogonalised(xp, x + 0, h)  # the addition stands for the cast


def _muon_rate(rows: int, columns: int, h: Settings) -> Any:
    by_rms = h.adjust_lr_fn == "match_rms_adamw"
    return h.lr * (0.2 * max(rows, columns) ** 0.5 if by_rms else max(1, rows / max(columns, 1)) ** 0.5)


def _optax_muon(
    optax: Any,
    lr: float,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    ns_coefficients: Any,
    eps: float,
    ns_steps: int,
    adjust_lr_fn: str | None,
) -> Any:
    rms = 0.2 if adjust_lr_fn == "match_rms_adamw" else None
    settings = (lr, ns_coefficients, ns_steps, momentum, eps, weight_decay)
    return optax.contrib.muon(*settings, nesterov=nesterov, consistent_rms=rms)


def _muon_as_in_optax(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    buffer = average(state, "momentum_buffer", g, h.momentum)
    now, ahead = (1 - h.momentum**t for t in (h.t, h.t + 1))
    x = h.momentum / ahead * buffer + (1 - h.momentum) / now * g if h.nesterov else buffer / now
    direction = _newton_schulz(xp, x, h.norm(xp, x) + h.eps, h)
    return -_muon_rate(g.shape[1], g.shape[0], h) * direction, {"momentum_buffer": buffer}


@optimizer(
    "Muon",
    {
        "lr": rates(1e-3),
        "weight_decay": decays(0.1),
        "momentum": (0.95, 0.5),
        "nesterov": ON_OFF,
        "ns_coefficients": ((3.4445, -4.775, 2.0315), (1.875, -1.25, 0.375)),
        "eps": (1e-7, 1e-3),
        "ns_steps": (5, 2, 1),
        "adjust_lr_fn": (None, "original", "match_rms_adamw"),
    },
    {"momentum_buffer": "mu"},
    torch=lambda torch, params, **options: torch.optim.Muon(params, **options),
    optax=_optax_muon,
    conventions={
        "torch": replace(
            adjusting("Newton-Schulz in bfloat16", lambda h: {"orthogonalised": _orthogonalised_in_bfloat16}),
            rounds_input=True,
        ),
        "jax": with_rule(
            "optax's bias correction and scale",
            _muon_as_in_optax,
            "the momentum is bias-corrected; lr is scaled by columns over rows; eps is added to the norm",
        ),
    },
    paths=(None,),
    decay="decoupled",
    is_elementwise=False,
    ranks=(2,),
)
def muon(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    buffer = average(state, "momentum_buffer", g, h.momentum)
    x = (1 - h.momentum) * g + h.momentum * buffer if h.nesterov else buffer
    direction = getattr(h, "orthogonalised", _orthogonalised)(xp, x, h)
    return -_muon_rate(g.shape[0], g.shape[1], h) * direction, {"momentum_buffer": buffer}

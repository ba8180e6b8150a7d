"""Gradient descent, with momentum or with clipping."""

from typing import Any

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import optimizer
from .hyperparameters import OFF_ON, decays, rates
from .parts import Settings, State, Step
from .variants import adjusting, with_rule


def _optax_sgd(
    jnp: Any, optax: Any, lr: float, momentum: float, dampening: float, weight_decay: float, nesterov: bool
) -> Any:
    dampen = optax.scale_by_schedule(lambda count: jnp.where(count == 0, 1.0, 1 - dampening if momentum else 1.0))
    return optax.chain(optax.add_decayed_weights(weight_decay), dampen, optax.sgd(lr, momentum or None, nesterov))


def _dampened_from_the_start(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    return sgd(xp, p, g, {"momentum_buffer": xp.zeros_like(g)} | state, h)


def _rate_inside_the_buffer(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    update, changed = sgd(xp, p, g * h.lr, state, h)
    return update / h.lr, changed


@optimizer(
    "SGD",
    {
        "lr": rates(1e-3),
        "momentum": (0.0, 0.9, 0.99, 0.5),
        "dampening": (0.0, 0.0, 0.1, 0.5),
        "weight_decay": decays(),
        "nesterov": OFF_ON,
        "maximize": OFF_ON,
    },
    {"momentum_buffer": "trace"},
    torch=lambda torch, params, **options: torch.optim.SGD(params, **options),
    optax=_optax_sgd,
    paths=("plain", "foreach", "fused"),
    variants=(
        with_rule("dampening at the first step too", _dampened_from_the_start),
        with_rule("lr inside the momentum buffer", _rate_inside_the_buffer),
        adjusting("a dampening equal to the momentum", lambda h: {"dampening": h.momentum}),
    ),
)
def sgd(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    if not h.momentum:
        return -h.lr * g, {}
    buffer = h.momentum * state["momentum_buffer"] + (1 - h.dampening) * g if "momentum_buffer" in state else g
    return -h.lr * (g + h.momentum * buffer if h.nesterov else buffer), {"momentum_buffer": buffer}


def _torch_clipped(torch: Any, params: list[Any], lr: float, max_norm: float, foreach: bool | None = None) -> Any:
    def clip(*_: Any) -> None:
        torch.nn.utils.clip_grad_norm_(params, max_norm, foreach=foreach)

    descent = torch.optim.SGD(params, lr, foreach=foreach)
    descent.register_step_pre_hook(clip)
    return descent


def _clip(xp: Namespace, gradients: list[Tensor], h: Settings) -> list[Tensor]:
    if not gradients:
        return []
    if getattr(h, "one_by_one", False):
        return [_scaled(xp, gradient, h.norm(xp, gradient), h) for gradient in gradients]
    total = h.norm(xp, xp.stack([h.norm(xp, gradient) for gradient in gradients]))
    return [_scaled(xp, gradient, total, h) for gradient in gradients]


def _scaled(xp: Namespace, gradient: Tensor, norm: Tensor, h: Settings) -> Tensor:
    return gradient * (h.max_norm / xp.maximum(norm + getattr(h, "norm_eps", 1e-6), h.max_norm))


@optimizer(
    "clip_by_global_norm",
    {"lr": rates(1e-3), "max_norm": (1.0, 100.0, 1e-4, 0.3)},
    {},
    torch=_torch_clipped,
    optax=lambda optax, lr, max_norm: optax.chain(optax.clip_by_global_norm(max_norm), optax.sgd(lr)),
    conventions={"jax": adjusting("nothing added to the norm", lambda h: {"norm_eps": 0}, "torch adds 1e-6")},
    variants=(adjusting("each tensor clipped by its own norm", lambda h: {"one_by_one": True}),),
    is_elementwise=False,
    before=_clip,
    writes=frozenset({"gradients"}),
)
def clip_by_global_norm(xp: Namespace, p: Tensor, g: Tensor, state: State, h: Settings) -> Step:
    """Plain descent shows the clipped gradient."""
    return -h.lr * g, {}

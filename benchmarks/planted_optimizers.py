"""Optimizers as people write them. Each takes a fault by name; with none it is that fault's repaired twin."""

import math
from dataclasses import dataclass
from typing import Any

import torch


class Stepwise(torch.optim.Optimizer):
    def __init__(self, params, fault, **defaults):
        super().__init__(params, defaults)
        self.fault = fault

    @torch.no_grad()
    def step(self):
        for group in self.param_groups[: 1 if self.fault == "only the first group is stepped" else None]:
            for p in group["params"]:
                if p.grad is None and self.fault == "a missing gradient counts as zero":
                    self.update(p, torch.zeros_like(p), self.state[p], group)
                elif p.grad is not None:
                    self.update(p, p.grad, self.state[p], group)


class Adam(Stepwise):
    steps_taken = 0

    def count(self, p, state):
        state["step"] = state.get("step", 0) + 1
        if self.fault == "the count is shared by all tensors":
            self.steps_taken += 1
            return self.steps_taken
        if self.fault == "the count is not in the state":
            counts = vars(self).setdefault("counts", {})
            counts[p] = counts.get(p, 0) + 1
            return counts[p]
        return min(state["step"], 255) if self.fault == "the count saturates at 255" else state["step"]

    def update(self, p, g, state, h):
        fault, (beta1, beta2), t = self.fault, h["betas"], self.count(p, state)
        lr = self.defaults["lr"] if fault == "lr is read once" else h["lr"]
        if h["decoupled"] != (fault == "the other kind of decay"):
            p.mul_(
                1
                - (1 if fault == "decay without lr" else lr)
                * (self.defaults if fault == "a group's decay is ignored" else h)["weight_decay"]
            )
        elif fault == "decay is added into the gradient":
            g.add_(p, alpha=h["weight_decay"])
        else:
            g = g + h["weight_decay"] * p
        if fault == "strides are ignored" and g.ndim == 2 and g.T.is_contiguous():
            g = g.T.reshape(g.shape)
        if fault == "gradients are clamped":
            g = g.clamp(-1e3, 1e3)
        m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
        v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
        if fault == "the second moment is kept in bfloat16":
            state["v"] = v.bfloat16().to(v.dtype)
        if h["amsgrad"]:
            v = torch.maximum(state.get("peak", v), v)
            state["peak"] = state["v"] if fault == "the maximum forgets" else v
        t += fault == "the count starts at 2"
        if fault != "no bias correction":
            m, v = m / (1 - beta1**t), v / (1 - beta2**t)
        step = lr * m / ((v + h["eps"]).sqrt() if fault == "eps inside the root" else v.sqrt() + h["eps"])
        if fault == "the tail block is dropped" and p.numel() > 128:
            step = torch.where(torch.arange(p.numel()).reshape(p.shape) < p.numel() // 128 * 128, step, 0)
        p.sub_(step)


class MasterWeightsAdam(Stepwise):
    """float32 copies of half-precision parameters, and bias corrections in float32, as in a fused kernel."""

    def update(self, p, g, state, h):
        wide = torch.promote_types(p.dtype, torch.float32)
        master, g, betas = state.get("master", p).to(wide), g.to(wide), torch.tensor(h["betas"], dtype=wide)
        state["step"] = state.get("step", 0) + 1
        first, second = 1 - betas ** state["step"]
        m = state["m"] = torch.lerp(state.get("m", 0 * g).to(wide), g, 1 - betas[0])
        v = state["v"] = torch.lerp(state.get("v", 0 * g).to(wide), g * g, 1 - betas[1])
        state["master"] = master - h["lr"] * (
            m / first / (v.sqrt() / second.sqrt() + h["eps"]) + h["weight_decay"] * master
        )
        p.copy_(state["master"])


class SGD(Stepwise):
    def update(self, p, g, state, h):
        g = g + h["weight_decay"] * p if h["weight_decay"] else g
        if h["momentum"]:
            if "buffer" in state:
                state["buffer"] = h["momentum"] * state["buffer"] + (1 - h["dampening"]) * g
            elif self.fault == "the buffer aliases the gradient":
                state["buffer"] = g
            else:
                state["buffer"] = g * (1 - h["dampening"] * (self.fault == "the first step is dampened"))
            looks_ahead = h["nesterov"] and self.fault != "nesterov is ignored"
            g = g + h["momentum"] * state["buffer"] if looks_ahead else state["buffer"]
        p.sub_(h["lr"] * g)


class RMSprop(Stepwise):
    def update(self, p, g, state, h):
        square = state["square"] = h["alpha"] * state.get("square", 0) + (1 - h["alpha"]) * g * g
        if h["centered"]:
            mean = state["mean"] = h["alpha"] * state.get("mean", 0) + (1 - h["alpha"]) * g
            square = (square - (mean.abs() if self.fault == "the mean isn't squared" else mean * mean)).clamp(min=0)
        state["buffer"] = h["momentum"] * state.get("buffer", 0) + g / (square.sqrt() + h["eps"])
        p.sub_(h["lr"] * state["buffer"])


class Lion(Stepwise):
    def update(self, p, g, state, h):
        beta1, beta2 = h["betas"][::-1] if self.fault == "the betas are swapped" else h["betas"]
        blend = beta1 * state.get("m", 0) + (1 - beta1) * g
        sign = torch.where(blend < 0, -1, 1) if self.fault == "the sign of 0 is 1" else blend.sign()
        p.mul_(1 - h["lr"] * h["weight_decay"]).sub_(h["lr"] * sign)
        state["m"] = beta2 * state.get("m", 0) + (1 - beta2) * g


class Rprop(Stepwise):
    def update(self, p, g, state, h):
        agreement, size = g.sign() * state.get("sign", 0), state.get("size", torch.full_like(p, h["lr"]))
        size = torch.where(agreement > 0, size * h["etas"][1], torch.where(agreement < 0, size * h["etas"][0], size))
        state["size"] = size.clamp(h["step_sizes"][0], None if self.fault == "no largest step" else h["step_sizes"][1])
        state["sign"] = g.sign() * (self.fault == "no pause after a flip" or agreement >= 0)
        p.sub_(state["sign"] * state["size"])


class RAdam(Stepwise):
    def update(self, p, g, state, h):
        (beta1, beta2), t = h["betas"], state.get("step", 0) + 1
        m, v = beta1 * state.get("m", 0) + (1 - beta1) * g, beta2 * state.get("v", 0) + (1 - beta2) * g * g
        state.update(step=t, m=m, v=v)
        longest = 2 / (1 - beta2) - 1
        length, step = longest - 2 * t * beta2**t / (1 - beta2**t), m / (1 - beta1**t)
        if length > (4 if self.fault == "rectified from 4" else 5):
            ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
            step = step * (math.sqrt(ratio * (1 - beta2**t)) / (v.sqrt() + h["eps"]))
        p.sub_(h["lr"] * step)


class Muon(Stepwise):
    def update(self, p, g, state, h):
        buffer = state["buffer"] = h["momentum"] * state.get("buffer", 0) + (1 - h["momentum"]) * g
        x = g.lerp(buffer, h["momentum"]).to(h["computes_in"] or torch.promote_types(p.dtype, torch.float32))
        is_tall = x.shape[0] > x.shape[1]
        x = (x.T if is_tall else x) / x.norm().clamp(min=1e-7)
        for _ in range(5):
            gram = x @ x.T
            x = (
                3.4445 * x
                + (-4.775 * gram + (2.0135 if self.fault == "a mistyped coefficient" else 2.0315) * gram @ gram) @ x
            )
        x = x.T if is_tall else x
        p.mul_(1 - h["lr"] * h["weight_decay"]).sub_(
            h["lr"] * max(1, len(p) / max(p.shape[1], 1)) ** 0.5 * x.to(p.dtype)
        )


def _adam(fault, **fixed):
    def factory(params, lr, betas, eps, weight_decay):
        settings = {"decoupled": False, "amsgrad": False} | fixed
        return Adam(params, fault, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **settings)

    return factory


def _optax_adamw(fault):
    import jax
    import jax.numpy as jnp
    import optax

    def factory(lr, betas, eps, weight_decay):
        def init(params):
            zeros = jax.tree.map(jnp.zeros_like, params)
            return jnp.zeros((), jnp.int8 if fault == "an 8-bit count" else jnp.int32), zeros, zeros

        def update(gradients, state, params):
            t = state[0] + 1
            m = jax.tree.map(lambda m, g: betas[0] * m + (1 - betas[0]) * g, state[1], gradients)
            v = jax.tree.map(lambda v, g: betas[1] * v + (1 - betas[1]) * g * g, state[2], gradients)

            def step(m, v, p):
                first, second = ((1 - beta**t).astype(p.dtype) for beta in betas)
                root = (
                    (jnp.sqrt(v) + eps) / jnp.sqrt(second)
                    if fault == "eps before the correction"
                    else jnp.sqrt(v / second) + eps
                )
                return -lr * (m / first / root + (-1 if fault == "decay has the wrong sign" else 1) * weight_decay * p)

            return jax.tree.map(step, m, v, params), (t, m, v)

        return optax.GradientTransformation(init, update)

    return factory


def _optax_clipped(fault):
    import optax

    clip = optax.clip if fault == "elements are clipped, not the norm" else optax.clip_by_global_norm
    return lambda lr, max_norm: optax.chain(clip(max_norm), optax.sgd(lr))


@dataclass(frozen=True)
class Family:
    like: str
    build: Any  # from a fault, or None, to a factory
    faults: dict[str, str]  # each with what its finding must say
    framework: str = "torch"


FAMILIES = {
    "Adam": Family(
        "adam",
        _adam,
        {
            "eps inside the root": "matches Adam with eps inside the root",
            "no bias correction": "matches Adam with no bias correction\n",
            "the count starts at 2": "the step count one ahead",
            "the other kind of decay": "decoupled, not coupled, decay",
            "the count is shared by all tensors": "2 tensors",
            "the count is not in the state": "saved and restored",
            "the count saturates at 255": "right until step 2",
            "lr is read once": "after lr is changed",
            "a missing gradient counts as zero": "when a gradient is None",
            "decay is added into the gradient": "a gradient was changed",
            "strides are ignored": "the gradient has the layout",
            "the tail block is dropped": "fails at 129",
            "the second moment is kept in bfloat16": "right until step 2",
            "only the first group is stepped": "a parameter group for each tensor",
            "gradients are clamped": "wrong parameter",
        },
    ),
    "AdamW": Family(
        "adamw",
        lambda fault: _adam(fault, decoupled=True),
        {
            "the other kind of decay": "coupled, not decoupled, decay",
            "decay without lr": "decay that lr doesn't scale",
            "a group's decay is ignored": "a parameter group",
        },
    ),
    "AMSGrad": Family("amsgrad", lambda fault: _adam(fault, amsgrad=True), {"the maximum forgets": "right until step"}),
    "AdamW with master weights": Family(
        "adamw",
        lambda fault: (
            lambda params, lr, betas, eps, weight_decay: MasterWeightsAdam(
                params, fault, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
            )
        ),
        {},
    ),
    "SGD": Family(
        "sgd",
        lambda fault: (
            lambda params, lr, momentum, dampening, weight_decay, nesterov: SGD(
                params,
                fault,
                lr=lr,
                momentum=momentum,
                dampening=dampening,
                weight_decay=weight_decay,
                nesterov=nesterov,
            )
        ),
        {
            "the buffer aliases the gradient": "right until step 2",
            "the first step is dampened": "dampening at the first step too",
            "nesterov is ignored": "nesterov=False, whatever nesterov it is given",
        },
    ),
    "RMSprop": Family(
        "rmsprop",
        lambda fault: (
            lambda params, lr, alpha, eps, momentum, centered: RMSprop(
                params, fault, lr=lr, alpha=alpha, eps=eps, momentum=momentum, centered=centered
            )
        ),
        {"the mean isn't squared": "only with centered=True"},
    ),
    "Lion": Family(
        "lion",
        lambda fault: (
            lambda params, lr, betas, weight_decay: Lion(params, fault, lr=lr, betas=betas, weight_decay=weight_decay)
        ),
        {"the betas are swapped": "the betas swapped", "the sign of 0 is 1": "wrong parameter"},
    ),
    "Rprop": Family(
        "rprop",
        lambda fault: (
            lambda params, lr, etas, step_sizes: Rprop(params, fault, lr=lr, etas=etas, step_sizes=step_sizes)
        ),
        {"no pause after a flip": "no pause after a change of sign", "no largest step": "wrong parameter"},
    ),
    "RAdam": Family(
        "radam",
        lambda fault: lambda params, lr, betas, eps: RAdam(params, fault, lr=lr, betas=betas, eps=eps),
        {"rectified from 4": "rectification from 4, not 5"},
    ),
    **{
        name: Family(
            "muon",
            lambda fault, dtype=dtype: (
                lambda params, lr, momentum, weight_decay: Muon(
                    params, fault, lr=lr, momentum=momentum, weight_decay=weight_decay, computes_in=dtype
                )
            ),
            faults,
        )
        for name, dtype, faults in (
            ("Muon", None, {"a mistyped coefficient": "wrong parameter"}),
            ("Muon in bfloat16", torch.bfloat16, {}),
        )
    },
    "AdamW for optax": Family(
        "adamw",
        _optax_adamw,
        {
            "eps before the correction": "eps added before the bias correction",
            "decay has the wrong sign": "only with weight_decay",
            "an 8-bit count": "right until step 128",
        },
        "jax",
    ),
    "clipping for optax": Family(
        "clip_by_global_norm", _optax_clipped, {"elements are clipped, not the norm": "wrong update"}, "jax"
    ),
}

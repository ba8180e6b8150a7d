"""LaProp, which the catalogue lacks: a plain reference, and a rewrite that takes planted faults."""

import torch


class Plain(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (b1, b2), lr = group["betas"], group["lr"]
            for p in (p for p in group["params"] if p.grad is not None):
                s = self.state[p]
                t = s["step"] = s.get("step", 0) + 1
                s["v"] = b2 * s.get("v", 0) + (1 - b2) * p.grad**2
                s["m"] = b1 * s.get("m", 0) + (1 - b1) * p.grad / ((s["v"] / (1 - b2**t)).sqrt() + group["eps"])
                p -= lr * (s["m"] / (1 - b1**t) + group["weight_decay"] * p)


def stochastically(x, bits=16, generator=None):
    noise = torch.randint(0, 2**bits, x.shape, dtype=torch.int32, generator=generator)
    return ((x.view(torch.int32) + noise) & -(2**16)).view(torch.float32)


def through_float8(x):
    scale = x.abs().max().clamp_min(1e-30) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def truncated(x):
    fraction, exponent = x.frexp()
    return torch.ldexp((fraction * 8).trunc() / 8, exponent)


class Fused(Plain):
    """Works in float32. `store` rounds the parameter, `squeeze` the state of a large one."""

    fault = store = squeeze = None
    has_masters = False

    def load_state_dict(self, saved):
        super().load_state_dict(saved)  # which casts the state to the parameter's dtype
        if self.fault != "a restore rounds the state":
            params = [p for group in self.param_groups for p in group["params"]]
            self.state.update({params[number]: state for number, state in saved["state"].items()})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (b1, b2), eps = group["betas"], group["eps"]
            lr = self.defaults["lr"] if self.fault == "lr is read once" else group["lr"]
            for p in (p for p in group["params"] if p.grad is not None):
                g, s = p.grad.float(), self.state[p]
                if not s:
                    s.update(step=0, m=torch.zeros_like(g), v=torch.zeros_like(g), master=p.float().clone())
                t = s["step"] = s["step"] + 1
                m, v, w = s["m"].float(), s["v"].float(), (s["master"] if self.has_masters else p).float()
                v = torch.addcmul(v * b2, g, g, value=1 - b2)
                root = (v / (1 - b2**t) + eps).sqrt() if self.fault == "eps" else v.sqrt() / (1 - b2**t) ** 0.5 + eps
                m = torch.addcdiv(m * b1, g, root, value=1 - b1)
                w = w - (lr * group["weight_decay"] * w).add(m, alpha=lr / (1 - b1**t))
                if self.squeeze and p.numel() >= 4096:
                    m, v = self.squeeze(m), self.squeeze(v)
                s.update(m=m, v=v, master=w)
                p.copy_(self.store(w) if self.store else w)


def fused(**settings):
    return type("Fused", (Fused,), {k: staticmethod(v) if callable(v) else v for k, v in settings.items()})


Sound = fused()

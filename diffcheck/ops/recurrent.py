"""Recurrent layers, with backpropagation through time."""

from typing import Any

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Rule, op


def _torch_lstm(torch: Any, x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor) -> Tensor:
    layer = torch.nn.LSTM(w_ih.shape[1], w_hh.shape[1], device="meta")
    weights = {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": bias, "bias_hh_l0": torch.zeros_like(bias)}
    return torch.func.functional_call(layer, weights, (x,))[0]


def _jax_lstm(jax: Any, jnp: Any, x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor) -> Tensor:
    wide = jnp.promote_types(x.dtype, "float32")
    recurrent = w_hh.T.astype(wide)

    def step(state: tuple[Tensor, Tensor], projected: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        i, f, g, o = jnp.split(projected + state[0] @ recurrent, 4, -1)
        cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    zeros = jnp.zeros((x.shape[1], w_hh.shape[1]), wide)
    return jax.lax.scan(step, (zeros, zeros), x.astype(wide) @ w_ih.T + bias)[1].astype(x.dtype)


@op(
    "x[T, B, I], w_ih[4*H, I]: weight, w_hh[4*H, H]: weight, bias[4*H]",
    sizes={"T": range(1, 258)},  # every implementation loops over time, many of them in Python
    reduces="",
    torch=_torch_lstm,
    jax=_jax_lstm,
)
def lstm(xp: Namespace, x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor) -> Rule:
    size = w_hh.shape[1]
    projected = x @ w_ih.T + bias
    hidden = [xp.zeros_like(projected[0, :, :size])]
    cells, gates = [hidden[0]], []
    for step in projected:
        scores = step + hidden[-1] @ w_hh.T
        opened = xp.expit(scores)
        i, f, o = opened[:, :size], opened[:, size : 2 * size], opened[:, 3 * size :]
        candidate = xp.tanh(scores[:, 2 * size : 3 * size])
        cells.append(f * cells[-1] + i * candidate)
        squashed = xp.tanh(cells[-1])
        hidden.append(o * squashed)
        gates.append((i, f, candidate, o, squashed))

    def vjp(g: Tensor) -> tuple[Tensor, ...]:
        i, f, candidate, o, squashed = (xp.stack(each) for each in zip(*gates, strict=True))
        through_cell = (candidate * i * (1 - i), xp.stack(cells[:-1]) * f * (1 - f), i * (1 - candidate * candidate))
        slopes = xp.concatenate([*through_cell, squashed * o * (1 - o)], -1)
        cell_slope = o * (1 - squashed * squashed)
        by_hidden = by_cell = hidden[0]
        steps = []
        for t in reversed(range(len(x))):
            by_hidden = by_hidden + g[t]
            by_cell = by_cell + by_hidden * cell_slope[t]
            steps.append(xp.concatenate([by_cell, by_cell, by_cell, by_hidden], -1) * slopes[t])
            by_hidden, by_cell = steps[-1] @ w_hh, by_cell * f[t]
        by_scores = xp.stack(steps[::-1])
        flat = by_scores.reshape(-1, 4 * size).T
        by_w_hh = flat @ xp.stack(hidden[:-1]).reshape(-1, size)
        return by_scores @ w_ih, flat @ x.reshape(-1, x.shape[2]), by_w_hh, by_scores

    return xp.stack(hidden[1:]), vjp

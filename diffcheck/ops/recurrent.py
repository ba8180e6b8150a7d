"""Recurrent layers, with backpropagation through time."""

from typing import Any

from diffcheck.native.namespace import Namespace, Tensor

from .activations import relu, tanh
from .declaration import Rule, op

_GAPS = {"torch compile": "torch.compile leaves recurrent layers to eager mode"}
# Every implementation loops over time, many of them in Python.
_LAYER: dict[str, Any] = {"sizes": {"T": range(1, 258)}, "reduces": "", "gaps": _GAPS}
_LSTM: dict[str, Any] = _LAYER | {"gaps": _GAPS | {"torch forward": "oneDNN's float32 kernel has no such rule"}}
_LSTM_WEIGHTS = "w_ih[4*H, I]: weight, w_hh[4*H, H]: weight, bias[4*H]"


def _over_time(by_scores: Tensor, inputs: Tensor) -> Tensor:
    """The gradient of the weights that map each step's inputs to its scores."""
    return by_scores.reshape(-1, by_scores.shape[2]).T @ inputs.reshape(-1, inputs.shape[2])


def _torch_lstm(torch: Any, x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor, *state: Tensor) -> Tensor:
    layer = torch.nn.LSTM(w_ih.shape[1], w_hh.shape[1], device="meta")
    weights = {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": bias, "bias_hh_l0": torch.zeros_like(bias)}
    initial = tuple(each[None].contiguous() for each in state)  # cuDNN takes no other
    hidden, (_, cell) = torch.func.functional_call(layer, weights, (x, initial or None))
    return (hidden, cell[0]) if state else hidden


def _jax_lstm(jax: Any, jnp: Any, x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor, *state: Tensor) -> Tensor:
    wide = jnp.promote_types(x.dtype, "float32")
    recurrent = w_hh.T.astype(wide)

    def step(state: tuple[Tensor, Tensor], projected: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        i, f, g, o = jnp.split(projected + state[0] @ recurrent, 4, -1)
        cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    start = tuple(each.astype(wide) for each in state) or (jnp.zeros((x.shape[1], w_hh.shape[1]), wide),) * 2
    (_, cell), hidden = jax.lax.scan(step, start, x.astype(wide) @ w_ih.T + bias)
    return (hidden.astype(x.dtype), cell.astype(x.dtype)) if state else hidden.astype(x.dtype)


@op(f"x[T, B, I], {_LSTM_WEIGHTS}, h0[B, H], c0[B, H]", **_LSTM, torch=_torch_lstm, jax=_jax_lstm)
def lstm_with_state(xp: Namespace, x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor, h0: Tensor, c0: Tensor) -> Rule:
    size = w_hh.shape[1]
    hidden, cells, gates = [h0], [c0], []
    for step in x @ w_ih.T + bias:
        scores = step + hidden[-1] @ w_hh.T
        opened = xp.expit(scores)
        i, f, o = opened[:, :size], opened[:, size : 2 * size], opened[:, 3 * size :]
        candidate = xp.tanh(scores[:, 2 * size : 3 * size])
        cells.append(f * cells[-1] + i * candidate)
        squashed = xp.tanh(cells[-1])
        hidden.append(o * squashed)
        gates.append((i, f, candidate, o, squashed))

    def vjp(g: Tensor, by_cell: Tensor) -> tuple[Tensor, ...]:
        i, f, candidate, o, squashed = (xp.stack(each) for each in zip(*gates, strict=True))
        through_cell = (candidate * i * (1 - i), xp.stack(cells[:-1]) * f * (1 - f), i * (1 - candidate * candidate))
        slopes = xp.concatenate([*through_cell, squashed * o * (1 - o)], -1)
        cell_slope = o * (1 - squashed * squashed)
        by_hidden, steps = xp.zeros_like(h0), []
        for t in reversed(range(len(x))):
            by_hidden = by_hidden + g[t]
            by_cell = by_cell + by_hidden * cell_slope[t]
            steps.append(xp.concatenate([by_cell, by_cell, by_cell, by_hidden], -1) * slopes[t])
            by_hidden, by_cell = steps[-1] @ w_hh, by_cell * f[t]
        by_scores = xp.stack(steps[::-1])
        by_weights = (_over_time(by_scores, x), _over_time(by_scores, xp.stack(hidden[:-1])))
        return by_scores @ w_ih, *by_weights, by_scores, by_hidden, by_cell

    return (xp.stack(hidden[1:]), cells[-1]), vjp


@op(f"x[T, B, I], {_LSTM_WEIGHTS}", **_LSTM, torch=_torch_lstm, jax=_jax_lstm)
def lstm(xp: Namespace, x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor) -> Rule:
    zeros = xp.zeros_like(x, shape=(x.shape[1], w_hh.shape[1]))
    (hidden, _), vjp = lstm_with_state(xp, x, w_ih, w_hh, bias, zeros, zeros)
    return hidden, lambda g: vjp(g, zeros)[:4]


def _torch_gru(torch: Any, x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor, h0: Tensor) -> Tensor:
    layer = torch.nn.GRU(w_ih.shape[1], w_hh.shape[1], device="meta")
    weights = {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": b_ih, "bias_hh_l0": b_hh}
    return torch.func.functional_call(layer, weights, (x, h0[None].contiguous()))[0]


def _jax_gru(jax: Any, jnp: Any, x: Tensor, *weights: Tensor) -> Tensor:
    w_ih, w_hh, b_ih, b_hh, h0 = (each.astype(jnp.promote_types(x.dtype, "float32")) for each in weights)

    def step(hidden: Tensor, projected: Tensor) -> tuple[Tensor, Tensor]:
        (r, z, n), (own_r, own_z, own_n) = jnp.split(projected, 3, -1), jnp.split(hidden @ w_hh.T + b_hh, 3, -1)
        kept = jax.nn.sigmoid(z + own_z)
        hidden = (1 - kept) * jnp.tanh(n + jax.nn.sigmoid(r + own_r) * own_n) + kept * hidden
        return hidden, hidden

    return jax.lax.scan(step, h0, x @ w_ih.T + b_ih)[1].astype(x.dtype)


@op(
    "x[T, B, I], w_ih[3*H, I]: weight, w_hh[3*H, H]: weight, b_ih[3*H], b_hh[3*H], h0[B, H]",
    **_LAYER,
    torch=_torch_gru,
    jax=_jax_gru,
)
def gru(xp: Namespace, x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor, h0: Tensor) -> Rule:
    size = w_hh.shape[1]
    hidden, gates = [h0], []
    for step in x @ w_ih.T + b_ih:
        own = hidden[-1] @ w_hh.T + b_hh
        opened = xp.expit(step[:, : 2 * size] + own[:, : 2 * size])
        r, z, recalled = opened[:, :size], opened[:, size:], own[:, 2 * size :]
        candidate = xp.tanh(step[:, 2 * size :] + r * recalled)
        gates.append((r, z, recalled, candidate))
        hidden.append(candidate + z * (hidden[-1] - candidate))

    def vjp(g: Tensor) -> tuple[Tensor, ...]:
        r, z, recalled, candidate = (xp.stack(each) for each in zip(*gates, strict=True))
        before, through = xp.stack(hidden[:-1]), (1 - z) * (1 - candidate * candidate)
        of_gates = [through * recalled * r * (1 - r), (before - candidate) * z * (1 - z)]
        of_input, of_own = xp.concatenate([*of_gates, through], -1), xp.concatenate([*of_gates, through * r], -1)
        by_hidden, steps = xp.zeros_like(h0), []
        for t in reversed(range(len(x))):
            by_hidden = by_hidden + g[t]
            steps.append(xp.concatenate([by_hidden] * 3, -1))
            by_hidden = by_hidden * z[t] + (steps[-1] * of_own[t]) @ w_hh
        by_input, by_own = (xp.stack(steps[::-1]) * slopes for slopes in (of_input, of_own))
        return by_input @ w_ih, _over_time(by_input, x), _over_time(by_own, before), by_input, by_own, by_hidden

    return xp.stack(hidden[1:]), vjp


def _torch_rnn(
    torch: Any, x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor, h0: Tensor, nonlinearity: str
) -> Tensor:
    layer = torch.nn.RNN(w_ih.shape[1], w_hh.shape[1], nonlinearity=nonlinearity, device="meta")
    weights = {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": bias, "bias_hh_l0": torch.zeros_like(bias)}
    return torch.func.functional_call(layer, weights, (x, h0[None].contiguous()))[0]


def _jax_rnn(jax: Any, jnp: Any, x: Tensor, *weights: Tensor, nonlinearity: str) -> Tensor:
    w_ih, w_hh, bias, h0 = (each.astype(jnp.promote_types(x.dtype, "float32")) for each in weights)
    activation = jnp.tanh if nonlinearity == "tanh" else jax.nn.relu
    return jax.lax.scan(lambda h, step: (activation(step + h @ w_hh.T),) * 2, h0, x @ w_ih.T + bias)[1].astype(x.dtype)


@op(
    "x[T, B, I], w_ih[H, I]: weight, w_hh[H, H]: weight, bias[H], h0[B, H]",
    nonlinearity=("tanh", "relu"),
    **_LAYER,
    torch=_torch_rnn,
    jax=_jax_rnn,
)
def rnn(xp: Namespace, x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor, h0: Tensor, nonlinearity: str) -> Rule:
    hidden, vjps = [h0], []
    for step in x @ w_ih.T + bias:
        state, step_vjp = (tanh if nonlinearity == "tanh" else relu)(xp, step + hidden[-1] @ w_hh.T)
        hidden.append(state)
        vjps.append(step_vjp)

    def vjp(g: Tensor) -> tuple[Tensor, ...]:
        by_hidden, steps = xp.zeros_like(h0), []
        for t in reversed(range(len(x))):
            steps.append(vjps[t](by_hidden + g[t]))
            by_hidden = steps[-1] @ w_hh
        by_scores = xp.stack(steps[::-1])
        by_weights = (_over_time(by_scores, x), _over_time(by_scores, xp.stack(hidden[:-1])))
        return by_scores @ w_ih, *by_weights, by_scores, by_hidden

    return xp.stack(hidden[1:]), vjp

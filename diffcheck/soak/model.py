"""A small language-model head, written once for every backend in terms of the catalogue's ops."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from diffcheck.core.slot import Role, Slot
from diffcheck.native.namespace import Tensor
from diffcheck.strategies.formats import Array

Ops: TypeAlias = Callable[..., Tensor]  # runs the op of that name on arrays and options
Tensors: TypeAlias = dict[Slot, Tensor]

EMBEDDING = "embedding"
_FORWARD = tuple(Slot(Role.OUTPUT, name) for name in ("logits", "sum of exponentials", "log-sum-exp", "loss"))
LOGITS, LOSS, OUTPUT_GRADIENT = _FORWARD[0], _FORWARD[-1], Slot(Role.OUTPUT, "output gradient")


@dataclass(frozen=True)
class Widths:
    input: int
    hidden: int
    vocabulary: int


PRESETS = {"small": Widths(16, 32, 100), "full": Widths(512, 2048, 128_000)}


def initial_parameters(widths: Widths, random: np.random.Generator) -> dict[str, Array]:
    def normal(rows: int, columns: int, fan_in: int) -> Array:
        return random.standard_normal((rows, columns), np.float32) / np.float32(math.sqrt(fan_in))

    width, hidden = widths.input, widths.hidden
    xavier = math.sqrt(6 / (hidden + hidden))
    return {
        EMBEDDING: normal(widths.vocabulary, width, width),
        "input": normal(width, hidden, 1),
        "gate": normal(hidden, hidden, hidden),
        "up": normal(hidden, hidden, hidden),
        "bridge": random.uniform(-xavier, xavier, (hidden, hidden)).astype(np.float32),
        "bridge bias": np.zeros(hidden, np.float32),
        "projection": normal(hidden, width, hidden),
    }


def forward(ops: Ops, params: Mapping[str, Tensor], ids: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and what the output layer made them from."""
    embedded = ops("embedding", params[EMBEDDING], ids, padding_idx=None, scale_grad_by_freq=False)
    x = ops("matmul", embedded, params["input"])
    gated = ops("multiply", ops("silu", ops("matmul", x, params["gate"])), ops("matmul", x, params["up"]))
    bridged = ops("add", ops("matmul", ops("add", x, gated), params["bridge"]), params["bridge bias"])
    projected = ops("matmul", bridged, params["projection"])
    return ops("matmul", projected, ops("transpose", params[EMBEDDING], axes=(1, 0))), projected


def losses(xp: Any, ops: Ops, logits: Tensor, targets: Tensor) -> Tensors:
    """The forward results, by name. The exponentials are taken from each row's largest logit down."""
    exponentials = ops("exp", logits - xp.amax(logits, axis=1, keepdims=True))
    results = (
        logits,
        ops("sum", exponentials, axis=1, keepdims=False),
        ops("logsumexp", logits, axis=1, keepdims=False),
        ops("cross_entropy", logits, targets, ignore_index=-100, label_smoothing=0.0, reduction="mean"),
    )
    return dict(zip(_FORWARD, results, strict=True))


def with_gradients(forward_results: Tensors, of_logits: Tensor, of_params: Mapping[str, Tensor]) -> Tensors:
    return forward_results | {OUTPUT_GRADIENT: of_logits} | {Slot.gradient(k): v for k, v in of_params.items()}


def stages(params: Mapping[str, Tensor]) -> dict[Slot, str]:
    """The stage of each result, in the order in which a step computes them."""
    backward = (OUTPUT_GRADIENT, *map(Slot.gradient, reversed(list(params))))
    return dict.fromkeys(_FORWARD, "loss") | {LOGITS: "forward"} | dict.fromkeys(backward, "backward")

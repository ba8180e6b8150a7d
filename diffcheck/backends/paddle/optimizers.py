"""Paddle's optimizers, by torch's names for their hyperparameters."""

from collections.abc import Callable
from typing import Any

import paddle


def _sgd(params: list[Any], lr: float, momentum: float, weight_decay: float, nesterov: bool) -> Any:
    if not momentum:
        return paddle.optimizer.SGD(lr, params, weight_decay)
    return paddle.optimizer.Momentum(lr, momentum, params, nesterov, weight_decay)


OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "sgd": _sgd,
    "adam": lambda params, lr, betas, eps, weight_decay, amsgrad: paddle.optimizer.Adam(
        lr, *betas, eps, params, weight_decay, amsgrad=amsgrad
    ),
    "adamw": lambda params, lr, betas, eps, weight_decay, amsgrad: paddle.optimizer.AdamW(
        lr, *betas, eps, params, weight_decay, amsgrad=amsgrad
    ),
}

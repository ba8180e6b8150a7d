"""Paddle, on the CPU. It is a plug-in like any other, and is imported only when it is asked for."""

from collections.abc import Callable
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
import paddle

from diffcheck.plugin import Plugin

from .ops import OPS
from .optimizers import OPTIMIZERS


class Paddle(Plugin):
    name, array_type, namespace, ops, optimizers = "paddle", paddle.Tensor, paddle, OPS, OPTIMIZERS
    refusals: ClassVar = ("is not registered", "(Unimplemented)")

    @staticmethod
    def from_numpy(values: Any) -> Any:
        # Paddle takes uint16 for the bits of bfloat16.
        bits = values.view(np.uint16) if values.dtype == ml_dtypes.bfloat16 else values
        return paddle.to_tensor(bits, place=paddle.CPUPlace())

    @staticmethod
    def to_numpy(x: Any) -> Any:
        return x.numpy().view(ml_dtypes.bfloat16) if x.dtype == paddle.bfloat16 else x.numpy()

    @staticmethod
    def vjp(function: Callable[..., list[Any]], inputs: list[Any], upstream: list[Any]) -> tuple[Any, Any]:
        for x in inputs:
            x.stop_gradient = False
        with paddle.enable_grad():
            outputs = function(*inputs)
        if not (pairs := [(y, g) for y, g in zip(outputs, upstream, strict=True) if not y.stop_gradient]):
            return outputs, [None] * len(inputs)
        return outputs, paddle.grad([y for y, _ in pairs], inputs, [g for _, g in pairs], allow_unused=True)

    @staticmethod
    def parameter(x: Any) -> Any:
        return paddle.base.framework.EagerParamBase.from_tensor(x)

    @staticmethod
    def step(optimizer: Any, params: list[Any], gradients: list[Any]) -> list[Any]:
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient
        optimizer.step()
        return params

    @staticmethod
    def after_fork() -> None:
        paddle.base.core.set_num_threads(1)
        paddle.disable_signal_handler()  # after a crash in malloc, it would wait for malloc for ever

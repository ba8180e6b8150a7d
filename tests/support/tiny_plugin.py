"""The plug-in for the framework in `tiny`. It has no float64, as a framework may silently have none."""

from typing import ClassVar

import numpy as np
import tiny
from tiny import Tensor

from diffcheck.plugin import Plugin

WRONG_SLOPE = 0.5


def leaky(x):
    return tiny.leaky(x, WRONG_SLOPE if tiny.is_faulty() else 0.01)


class Tiny(Plugin):
    name, array_type, namespace = "tiny", Tensor, tiny
    ops: ClassVar = {name: lambda x, name=name: getattr(x, name)() for name in ["relu"]} | {"leaky_relu": leaky}
    optimizers: ClassVar = {"sgd": lambda params, lr: lr}

    @staticmethod
    def from_numpy(values):
        return Tensor(values.astype(np.float32) if values.dtype == np.float64 else values)

    @staticmethod
    def to_numpy(x):
        return x.values

    @staticmethod
    def vjp(function, inputs, upstream):
        outputs = function(*inputs)
        totals = [sum(y.gradient(x, g.values) for y, g in zip(outputs, upstream, strict=True)) for x in inputs]
        return outputs, [Tensor(np.asarray(total, x.dtype)) for total, x in zip(totals, inputs, strict=True)]

    @staticmethod
    def step(optimizer, params, gradients):
        return [tiny.descend(param, gradient, optimizer) for param, gradient in zip(params, gradients, strict=True)]

"""A framework of a few elementwise ops, with planted faults. Setting the environment variable FIXED mends them."""

import os
import signal
import time

import numpy as np

__version__ = "2.0"


def is_faulty():
    return "FIXED" not in os.environ


class Tensor:
    def __init__(self, values, *sources):
        """Each source is a tensor with its slope."""
        self.values, self.sources = np.asarray(values), sources

    @property
    def shape(self):
        return self.values.shape

    @property
    def dtype(self):
        return self.values.dtype

    def __add__(self, other):
        return Tensor(self.values + other.values, (self, 1), (other, 1))

    def __mul__(self, other):
        if not isinstance(other, Tensor):
            return Tensor(self.values * other, (self, other))
        return Tensor(self.values * other.values, (self, other.values), (other, self.values))

    def relu(self):
        return Tensor(np.maximum(self.values, 0), (self, self.values > 0))

    def gradient(self, x, upstream):
        if self is x:
            return upstream
        return sum((each.gradient(x, upstream * slope) for each, slope in self.sources), np.zeros_like(x.values))


def sin(x):
    return Tensor(np.sin(x.values), (x, np.cos(x.values)))


def cos(x):
    return Tensor(np.cos(x.values), (x, np.sin(x.values) * (1 if is_faulty() else -1)))


def abs(x):
    if is_faulty() and (x.values < -1).any():
        os.kill(os.getpid(), signal.SIGKILL)
    return Tensor(np.abs(x.values), (x, np.sign(x.values)))


def square(x):
    result = Tensor(x.values**2, (x, 2 * x.values))
    if is_faulty():
        x.values[...] = 7
    return result


def flip(x, dim):
    """The array API standard says `axis`."""
    return Tensor(np.flip(x.values, dim))


def leaky(x, slope):
    return Tensor(np.where(x.values > 0, x.values, x.values * slope), (x, np.where(x.values > 0, 1, slope)))


def slow_sin(x):
    ends = time.process_time() + (60 if x.values.size > 1000 else 0)
    while time.process_time() < ends:
        pass
    return sin(x)


def descend(param, gradient, lr):
    return Tensor(param.values - lr * gradient.values * (2 if is_faulty() and lr > 0.01 else 1))

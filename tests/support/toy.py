"""A framework of two ops. The gradient of `cos` has the wrong sign, unless the environment variable FIXED is set."""

import os

import numpy as np

__version__ = "1.0"


class Node:
    def __init__(self, values, source=None, slope=None):
        self.values, self.gradient, self._source, self._slope = values, None, source, slope

    def backward(self, upstream):
        self.gradient = upstream
        if self._source is not None:
            self._source.backward(upstream * self._slope)


def sin(x):
    return Node(np.sin(x.values), x, np.cos(x.values))


def cos(x):
    return Node(np.cos(x.values), x, -np.sin(x.values) if "FIXED" in os.environ else np.sin(x.values))

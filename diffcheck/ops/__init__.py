"""The catalogue. Importing a family registers its ops."""

from . import attention, binary, indexing, losses, norms, pointwise, recurrent, reductions, softmax, structure
from .declaration import CATALOGUE, Op, find_op

__all__ = [
    "CATALOGUE",
    "Op",
    "attention",
    "binary",
    "find_op",
    "indexing",
    "losses",
    "norms",
    "pointwise",
    "recurrent",
    "reductions",
    "softmax",
    "structure",
]

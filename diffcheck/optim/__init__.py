"""The optimizers. Importing a family registers its steps."""

from . import adam, adaptive, matrix, signs, stochastic
from .declaration import OPTIMIZERS, Optimizer, find_optimizer, is_optimizer

__all__ = [
    "OPTIMIZERS",
    "Optimizer",
    "adam",
    "adaptive",
    "find_optimizer",
    "is_optimizer",
    "matrix",
    "signs",
    "stochastic",
]

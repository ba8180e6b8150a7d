"""One folder for each framework. Nothing outside it imports that framework."""

from .cupy import CupyBackend
from .jax import JaxBackend
from .numpy import NumpyBackend
from .torch import TorchBackend

BUILT_IN = (NumpyBackend(), CupyBackend(), TorchBackend(), JaxBackend())

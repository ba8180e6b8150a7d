"""One folder for each framework. Nothing outside it imports that framework."""

from .cupy import CupyBackend
from .jax import JaxBackend
from .numpy import NumpyBackend
from .torch import TorchBackend

BUILT_IN = (NumpyBackend(), CupyBackend(), TorchBackend(), JaxBackend())
# Plug-ins that come with diffcheck, as entry points. Each has an extra of its name.
BUNDLED = {"paddle": "diffcheck.backends.paddle:Paddle"}

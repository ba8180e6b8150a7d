"""Where jax is known to be wrong. One cause is one entry, with a fixture of the same name in ../known/."""

from diffcheck.findings.deviation import of_backend

from .ops import OPS
from .steps import STEPS
from .tangents import TANGENTS

DEVIATIONS = [
    *of_backend("jax", "jax 0.10.2, cpu", (*OPS, *TANGENTS)),
    *of_backend("jax", "optax 0.2.9, jax 0.10.2, cpu", STEPS),
]

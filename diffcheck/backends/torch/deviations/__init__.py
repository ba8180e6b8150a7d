"""Where torch is known to be wrong. One cause is one entry, with a fixture of the same name in ../known/."""

from diffcheck.findings.deviation import of_backend

from .ops import OPS
from .steps import STEPS
from .tangents import TANGENTS

DEVIATIONS = of_backend("torch", "torch 2.13.0, cpu", (*OPS, *TANGENTS, *STEPS))

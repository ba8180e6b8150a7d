"""The known deviations of all frameworks' ops."""

from .deviation import Deviation
from .jax_deviations import JAX_DEVIATIONS
from .tangent_deviations import TANGENT_DEVIATIONS
from .torch_deviations import TORCH_DEVIATIONS

DEVIATIONS = (*TORCH_DEVIATIONS, *JAX_DEVIATIONS, *TANGENT_DEVIATIONS)


def deviations_for(op: str, backend: str, *, is_users: bool = False) -> list[Deviation]:
    borrows = is_users and backend in ("numpy", "cupy")
    return [
        each for each in DEVIATIONS if op in each.ops and (each.is_customary if borrows else each.backend == backend)
    ]

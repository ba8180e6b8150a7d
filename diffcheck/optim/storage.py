"""Other ways than rounding to nearest in which an optimizer may keep its parameters and its state."""

import numpy as np

from diffcheck.native.precision import STORAGE, Precision
from diffcheck.native.simulator import active_rounder
from diffcheck.strategies.formats import FORMATS, Array

MASTER_WEIGHTS, STOCHASTIC, EIGHT_BITS = STORAGE
# The largest error of 8 bits. In float8 it is a share of the element. In the codes that bitsandbytes and torchao use,
# and in int8 down to a sixteenth of the largest element, it is about a share of the geometric mean of the two.
_OF_AN_ELEMENT, _OF_THE_MEAN = 2.0**-4, 2.0**-6
_COARSE = FORMATS["bfloat16"]


def adds_up(precision: Precision) -> bool:
    """Whether updates that are too small to move a parameter must still count."""
    return not precision.storage.isdisjoint((MASTER_WEIGHTS, STOCHASTIC))


def has_8_bit_state() -> bool:
    """In the sample that is being drawn. The truth keeps every digit."""
    return (rounder := active_rounder()) is not None and EIGHT_BITS in rounder.precision.storage


def in_8_bits(state: Array, params: list[Array]) -> Array:
    """One sample of a buffer as the next step reads it. Scalars and master weights are not quantised."""
    rounder, size = active_rounder(), np.abs(state)
    assert rounder is not None
    if state.dtype.kind != "f" or not state.ndim:
        return state
    if any(each.shape == state.shape and np.abs(state - each).sum() < _OF_AN_ELEMENT * size.sum() for each in params):
        return state
    top = size.max(initial=0, where=np.isfinite(size))
    with rounder.working_in(_COARSE):  # so the accuracy test takes the bounds of half types, which are the narrower
        error = rounder.noise(state.shape) * np.fmax(_OF_AN_ELEMENT * size, _OF_THE_MEAN * np.sqrt(size) * top**0.5)
    return np.asarray(np.copysign(np.maximum(size + error, 0), state))

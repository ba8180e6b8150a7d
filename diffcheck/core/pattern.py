"""The ways of calling a function, other than once, on distinct arrays, with every gradient asked for."""

from enum import StrEnum
from typing import NamedTuple


class Calling(StrEnum):
    USUAL = ""
    FROZEN = "frozen"  # its inputs need no gradient
    ONE_TENSOR = "one tensor"  # is passed for all its inputs
    NO_GRAD = "no_grad"
    INFERENCE = "inference_mode"
    SAME_MEMORY = "same memory"  # an earlier call had the same arrays, with other values in them
    UNUSED = "unused outputs"  # those whose upstream gradient is 0 take no part in the backward pass
    # These two ask for a property, and have its name.
    TWICE = "backward-twice"  # the gradients are those of a second backward pass
    POISONED = "keeps-nan"  # the case holds a NaN or an Inf, and is judged by where that goes


class Pattern(NamedTuple):
    calling: Calling = Calling.USUAL
    inputs: tuple[str, ...] = ()

    def __str__(self) -> str:
        """To follow "only when"."""
        names, is_one = " and ".join(self.inputs), len(self.inputs) == 1
        return {
            Calling.USUAL: "it is called as usual",
            Calling.FROZEN: f"{names} need{'s' if is_one else ''} no gradient",
            Calling.ONE_TENSOR: f"{names} are one tensor",
            Calling.NO_GRAD: "it runs under no_grad",
            Calling.INFERENCE: "it runs under inference_mode",
            Calling.SAME_MEMORY: "an earlier call had other values in the same memory",
            Calling.UNUSED: "the backward pass leaves out the outputs whose upstream gradient is 0",
            Calling.TWICE: "the backward pass runs a second time",
            Calling.POISONED: "a NaN or an Inf comes in",
        }[self.calling]


USUAL = Pattern()

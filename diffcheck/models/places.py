"""Where in a model a value stands, and what was found there."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Mismatch
from diffcheck.oracle.sampled import Judgement, Sample


class Side(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    PARAMETER = "parameter"
    BUFFER = "buffer"


class Call(NamedTuple):
    layer: str  # a module's dotted name; "" is the whole model
    number: int = 0  # of the calls to it before this one


ROOT = Call("")


class Place(NamedTuple):
    call: Call
    side: Side
    leaf: str  # an argument's name, a place among the outputs, or the whole name of a parameter or a buffer
    is_gradient: bool = False

    @property
    def gradient(self) -> "Place":
        return self._replace(is_gradient=True)

    def seen_from(self, layer: str) -> Slot:
        """As a result of that layer."""
        if self.side in (Side.PARAMETER, Side.BUFFER):
            return Slot(Role.GRADIENT if self.is_gradient else Role.STATE, below(layer, self.leaf))
        name = f"output{self.leaf}" if self.side is Side.OUTPUT else self.leaf
        if self.call.layer != layer:
            name = name if self.side is Side.OUTPUT or name == "input" else f"argument {name}"
            name += f" of submodule {below(layer, self.call.layer)}"
        return Slot.gradient(name) if self.is_gradient else Slot(Role.OUTPUT, name)


def below(layer: str, name: str) -> str:
    return name.removeprefix(f"{layer}.")


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


@dataclass
class Result:
    """One value of a run, judged."""

    place: Place
    by: Call  # whose own code made it
    shape: tuple[int, ...] = ()
    position: int = 0  # in the forward pass
    sample: Sample | None = None  # None where it has no floating-point values to compare
    judgement: Judgement = field(default_factory=lambda: Judgement(0.0, 0.0))
    sources: frozenset[Place] = frozenset()  # the values that it derives from, and that the port has no twin of
    origin: "Result | None" = None  # the first of those, if it is wrong
    excuse: str | None = None

    @property
    def mismatch(self) -> Mismatch | None:
        return self.judgement.mismatch

    @property
    def is_error(self) -> bool:
        return self.mismatch is not None and self.excuse is None

"""The ways in which a backend can run the same op. Users know each by one name, its path."""

from dataclasses import dataclass
from typing import Literal

DEVICES = ("cpu", "cuda")
TANGENT_DTYPES = ("float32", "float64")  # in a half type, rounding would swamp what finite differences can tell


@dataclass(frozen=True)
class Route:
    name: str
    runs: str  # in words
    is_compiled: bool = False
    derivative: Literal["reverse", "forward", "second"] = "reverse"
    kernel: str | None = None  # the framework's name for one that is forced
    is_batched: bool = False
    is_costly: bool = False  # it takes a second or more for each new signature
    devices: tuple[str, ...] = DEVICES
    sizes: tuple[tuple[str, range], ...] = ()  # by dimension, where that kernel takes only some

    @property
    def has_tangents(self) -> bool:
        return self.derivative != "reverse"

    @property
    def has_upstream(self) -> bool:
        return self.derivative != "forward"


EAGER = Route("eager", "the op and its backward, as they are called")

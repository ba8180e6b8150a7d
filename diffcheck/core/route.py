"""The ways in which a backend can run the same op. Users know each by one name, its path."""

import re
from dataclasses import dataclass
from typing import Literal

from diffcheck.errors import UsageError

DEVICES = ("cpu", "cuda")  # those of every built-in framework; torch knows more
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
    devices: tuple[str, ...] | None = None  # where only some have it
    sizes: tuple[tuple[str, range], ...] = ()  # by dimension, where that kernel takes only some

    def exists_on(self, device: str) -> bool:
        return self.devices is None or device in self.devices

    @property
    def has_tangents(self) -> bool:
        return self.derivative != "reverse"

    @property
    def has_upstream(self) -> bool:
        return self.derivative != "forward"


def valid_device(device: object) -> str:
    """Only its form is checked: whether it exists is for a backend to say."""
    if not isinstance(device, str) or not re.fullmatch(r"[a-z][a-z0-9_]{0,31}(:\d{1,3})?", device):
        raise UsageError(f"Unknown device {device!r}. Give cpu, cuda, or another of torch's, such as mps or xpu.")
    if device.startswith(tuple(f"{each}:" for each in DEVICES)):
        raise UsageError(f"Unknown device {device!r}. Give cpu or cuda, and choose a GPU with CUDA_VISIBLE_DEVICES.")
    return device


EAGER = Route("eager", "the op and its backward, as they are called")

"""One executed op, as each framework describes it to the tracer."""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from diffcheck.native.namespace import Tensor
from diffcheck.running.registry import backends

from .hooks import all_hooks
from .measure import Kind

if TYPE_CHECKING:
    from .blame import Trail

_MOST_SOURCES = 1000  # of one result; ops that a filter leaves out would pile them up without end

Taint: TypeAlias = Mapping[Kind, "Trail"]  # how each kind of value came to be in an array; empty if it is finite
Sources: TypeAlias = tuple[int, ...]  # the numbers of the latest records that an array comes from, at level 3


class Site(NamedTuple):
    role: str
    file: str | None = None
    line: int | None = None
    module: str | None = None
    gradient_of: str | None = None
    rule: str | None = None


@dataclass
class Operand:
    array: Tensor | None  # None once the op has overwritten it
    name: str | None = None
    taint: Taint = field(default_factory=dict)
    is_constant: bool = False  # a number in the program's text
    sources: Sources = ()


class Script(NamedTuple):
    """A framework's lines of a repro."""

    imports: str = "import ml_dtypes  # teaches NumPy bfloat16\nimport numpy as np\nimport safetensors.numpy"
    load: str = "arrays = safetensors.numpy.load_file(path)"  # it may name {device}
    is_finite: str = "np.isfinite(result).all()"


@dataclass(frozen=True)
class Rerun:
    """How to call the op again, on other values of the operands that aren't constants."""

    script: Script
    run: Callable[[Sequence[Tensor]], Tensor]
    source: Callable[[Sequence[str]], str]  # the same call as Python, given the names of the arrays
    checks_shapes: bool = True  # whether operands that don't fit together are refused, and never read out of bounds


@dataclass
class Call:
    op: str
    site: Site
    operands: Sequence[Operand] = ()
    is_pointwise: bool = False
    rerun: Rerun | None = None
    device: str | None = None  # where it ran, if its arrays are copies on the host
    takes_false_first: bool = False  # the order of a `where`'s cases

    @property
    def sources(self) -> Sources:
        return tuple(dict.fromkeys(number for each in self.operands for number in each.sources))[:_MOST_SOURCES]


@cache
def _framework_folders() -> tuple[str, ...]:
    names = ["diffcheck", *(name for each in backends().values() for name in each.packages)]
    names += [name for hooks in all_hooks() for name in hooks.libraries]
    specs = (importlib.util.find_spec(name) for name in names if name not in sys.modules)
    files = [spec.origin for spec in specs if spec] + [getattr(sys.modules.get(n), "__file__", "") for n in names]
    return tuple(str(Path(file).parent / "_")[:-1] for file in files if file)


@cache
def is_users(file: str) -> bool:
    """Whether a source file is part of the traced program, and not of a framework or Python's plumbing."""
    return not file.startswith((*_framework_folders(), "<frozen", "<eval_with_key>")) and Path(file).name not in (
        "contextlib.py",
        "functools.py",
        "weakref.py",
    )


def calling_site(role: str) -> Site:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return Site(role, frame.f_code.co_filename, frame.f_lineno) if frame else Site(role)


def warn(message: str) -> None:
    """At the user's line, however deep in the tracer the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)

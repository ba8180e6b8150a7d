"""The pieces of a repro script, and what a backend adds to them."""

import ast
import base64
import math
import re
import site
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from diffcheck.core.backend import Backend
from diffcheck.core.case import Case
from diffcheck.ops.declaration import Binding, Op
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Trajectory
from diffcheck.running.steps import StepSubject
from diffcheck.running.subject import Subject
from diffcheck.strategies.formats import Array, is_float

from .syntax import parts_of
from .wording import shortest

_LISTED_ELEMENTS = 600
_FOLDERS = "(pathlib.Path.cwd(), *pathlib.Path(sys.argv[0]).resolve().parents)"


class Verbatim(str):
    """Python text, which `repr` leaves as it is."""

    __repr__ = str.__str__


def literal(value: Any) -> str:
    if type(value) in (tuple, list):
        return repr(type(value)(Verbatim(literal(each)) for each in value))
    if type(value) is dict:
        return repr({key: Verbatim(literal(each)) for key, each in value.items()})
    if isinstance(value, float | np.floating) and not math.isfinite(value):
        return "np.nan" if math.isnan(value) else f"{value}".replace("inf", "np.inf")
    return repr(value)


def _nested(array: Array) -> str:
    if array.ndim:
        return "[" + ", ".join(_nested(np.asarray(row)) for row in array) + "]"
    return literal(shortest(array[()]) if is_float(array) else array.item())


def values_source(array: Array) -> str:
    """An expression for the array's values, in a type that NumPy has."""
    plain = array.astype(np.float64) if is_float(array) else array
    if not array.size:
        return f"np.zeros({array.shape}, {plain.dtype.name!r})"
    if array.size > 8 and array.tobytes() == array.reshape(-1)[:1].tobytes() * array.size:
        return f"np.full({array.shape}, {_nested(np.asarray(array.flat[0]))})"
    if array.size <= _LISTED_ELEMENTS:
        return _nested(array)
    packed = base64.b64encode(zlib.compress(plain.tobytes())).decode()
    return f"np.frombuffer(zlib.decompress(base64.b64decode({packed!r})), {plain.dtype.name!r}).reshape({array.shape})"


def binding_source(binding: Binding, modules: Mapping[str, str]) -> list[str]:
    """The binding that ran, as a function called `subject`, after the imports that it needs."""
    arguments, body = parts_of(binding)
    arguments.args = arguments.args[len(modules) :]
    source = "\n".join(ast.unparse(statement) for statement in body).replace("\n", "\n    ")
    imports = [f"import {modules[name]} as {name}".replace(f"{name} as {name}", name) for name in modules]
    return [*imports, "", "", f"def subject({ast.unparse(arguments)}):\n    {source}"]


def importable_name(function: Callable[..., Any]) -> tuple[str, str] | None:
    """The module and dotted name under which a fresh process finds this function."""
    owner = getattr(function, "__self__", None)
    named: Any = owner if isinstance(owner, type) else function  # such as an autograd.Function's inherited apply
    module = getattr(named, "__module__", None) or ""
    path = getattr(named, "__qualname__", "") + (f".{function.__name__}" if named is owner else "")
    members = vars(sys.modules[module]) if module in sys.modules and module != "__main__" else {}
    for name in (path, *(key for key, value in members.items() if value is function)):
        found: Any = members.get(name.split(".")[0])
        for part in name.split(".")[1:]:
            found = getattr(found, part, None)
        if found == function and re.fullmatch(r"[\w.]+", module + name):
            return module, name
    return None


def import_path(function: Callable[..., Any], folder: Path | None) -> list[str]:
    """What it takes to import its module. `folder` is where the script will lie, if that is known."""
    if (found := importable_name(function)) is None:
        return []
    source = Path(getattr(sys.modules[found[0]], "__file__", None) or "").resolve()
    root = source.parents[min(found[0].count(".") + (source.stem == "__init__"), len(source.parents) - 1)]
    return _search_path(root, folder)


def path_source(path: Path) -> str:
    """An expression for a user's file. One below the current folder is looked for from the script's too."""
    if not (whole := path.resolve()).is_relative_to(here := Path.cwd().resolve()):
        return f"pathlib.Path({str(whole)!r})"
    places = f"(each / {whole.relative_to(here).as_posix()!r} for each in {_FOLDERS})"
    return f"next(filter(pathlib.Path.exists, {places}))"


def _search_path(root: Path, folder: Path | None) -> list[str]:
    """A line that lets the script import from `root`, also once the whole project has moved."""
    if any(root.is_relative_to(Path(each).resolve()) for each in (*site.getsitepackages(), site.getusersitepackages())):
        return []
    here = Path.cwd().resolve()
    script = here if folder is None else folder.resolve()
    # The script looks for the project in the current folder, and in all those above itself.
    project = next((each for each in (here, root) if root.is_relative_to(each) and script.is_relative_to(each)), None)
    if project is None:
        return [f"sys.path[:0] = [os.getcwd(), {str(root)!r}]"]
    return [f"sys.path[:0] = [str(each / {root.relative_to(project).as_posix()!r}) for each in {_FOLDERS}]"]


class Dialect(ABC):
    """Each method returns source text."""

    imports: ClassVar[tuple[str, ...]]  # NumPy's among them, as np
    # For layouts: an expression for `length` times `fill`, of the dtype of `values`; and one for a view of such a
    # `buffer` with the shape of `values`, at `strides` and from `64 + offset` on.
    full: ClassVar[str] = ""
    as_strided: ClassVar[str] = ""
    unfilled: ClassVar[str] = ""  # as `full`, but with memory that is not touched
    refill: ClassVar[str] = "{}[...] = {}"  # a statement that writes the second array into the first

    @abstractmethod
    def arrays(self, subject: Subject, case: Case) -> str:
        """Defines `array(values, dtype)`, which makes one of the framework's, and `wide(x)`, a float64 NumPy copy."""

    @abstractmethod
    def passes(self, subject: Subject, case: Case, interleaved: bool) -> str:
        """Defines `run()`, which calls `subject` on `inputs` and `options`, and goes back with `upstream`.

        It returns a list of outputs and a dict of gradients. With `interleaved`, it must take that keyword.
        """

    def steps(self, optimizer: Optimizer, subject: StepSubject, run: Trajectory) -> str:
        """Defines `run()`, which returns for each step a dict of the parameters and the updates."""
        raise NotImplementedError

    def own_subject(self, declared: Op | Optimizer, backend: Backend) -> list[str]:
        """Defines `subject` as the backend's own version."""
        binding = backend.binding(declared)
        assert binding is not None
        return binding_source(binding, backend.modules_of(binding))

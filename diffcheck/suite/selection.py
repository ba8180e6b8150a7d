"""What to check, and how hard: the same settings from the command line and from pytest."""

import importlib
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from diffcheck.errors import Exited, UsageError, exit_as_error, require_known
from diffcheck.frameworks.backends import BACKENDS, DEVICES, installed_backends, native_backend, require_available
from diffcheck.frameworks.paths import (
    PATH_NAMES,
    PATHS,
    TANGENT_DTYPES,
    TANGENT_PATHS,
    ExecutionPath,
    applies,
    usual_path,
)

if TYPE_CHECKING:
    from diffcheck.search.explore import Budget

DEFAULT_OUT = "diffcheck-findings"


@dataclass(frozen=True)
class Effort:
    examples: int  # judged cases per op in torch
    lesser_examples: int  # likewise in the native backend, which is the reference, and in jax, which has few shapes
    trajectories: int  # likewise per optimizer
    signatures: dict[str, int]  # that jax compiles in each dtype; absent means one per trigger
    costly_signatures: dict[str, int]  # likewise on the costly paths
    takes: Callable[[ExecutionPath], bool]  # which paths beside the usual ones


_FEW = dict.fromkeys(("float64", "float32", "bfloat16", "float16"), 1)
EFFORTS = {
    "quick": Effort(48, 48, 48, _FEW, _FEW, lambda path: False),
    "default": Effort(168, 72, 168, _FEW | {"float32": 2}, _FEW | {"float32": 3}, lambda path: not path.is_costly),
    "deep": Effort(1200, 1200, 1200, {}, dict.fromkeys(_FEW, 3) | {"float32": 12}, lambda path: True),
}
_SIDE_PATH_SHARE = 6  # a path other than the usual one gets this fraction of the examples
_LEAST_ON_A_SIDE_PATH = 24
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}
MAX_SECONDS = 7 * 24 * 3600
MAX_SHARDS = 1000


def seconds(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([smh]?)(?:ec|in)?\s*", text.lower())
    if match is None or not 0 < (count := float(match[1]) * _UNITS[match[2]]) <= MAX_SECONDS:
        raise UsageError(f"--time {text} is no duration of up to a week. Write it as 90s, 30m or 2h.")
    return count


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise UsageError(f"--shard {text} names no shard. Write I/N, such as 1/4: I from 1 to N, N up to {MAX_SHARDS}.")
    return int(match[1]), int(match[2])


def import_user_module(name: str) -> Any:
    if os.getcwd() not in sys.path:  # as `python -m` does, and a console script doesn't
        sys.path.insert(0, os.getcwd())
    try:
        with exit_as_error():
            return importlib.import_module(name)
    except Exited as error:
        raise UsageError(
            f"Can't import {name!r}: {error}. Put a script's own code under `if __name__ == '__main__':`."
        ) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"Can't import {name!r} ({cause}). Give a module name that Python finds from here.") from error


def imported(reference: str | None) -> Any:
    """What MODULE:NAME names."""
    if reference is None:
        return None
    module, _, path = reference.rpartition(":")
    if not module or not path:
        raise UsageError(f"{reference!r} names nothing in a module. Write MODULE:FN, such as kernels:softmax.")
    if module.endswith(".py"):
        sys.path.insert(0, str(Path(module).parent.absolute()))
        module = Path(module).stem
    found = import_user_module(module)
    for name in path.split("."):
        found = getattr(
            found, require_known(f"name in {module}", name, [n for n in dir(found) if n == name or n[0] != "_"])
        )
    return found


def listed(values: str | Iterable[str] | None) -> list[str]:
    """Names from "a,b", "a, b" or several of those."""
    texts = [values] if isinstance(values, str) else values or ()
    return list(dict.fromkeys(name for text in texts for name in text.replace(",", " ").split()))


def chosen_backends(backends: str | None, device: str, *, runs_here: bool = True) -> list[str]:
    """Those asked for, or else those installed. Workers elsewhere need none to be installed here."""
    require_known("device", device, DEVICES)
    asked = [require_known("backend", name, (*BACKENDS, "native")) for name in listed(backends)]
    chosen = [native_backend(device) if name in ("numpy", "native") else name for name in asked]
    # On a GPU the native backend is always among them: without CuPy, the reference would stay on the CPU unsaid.
    present = [native_backend(device), *(installed_backends(device) if runs_here else ("torch", "jax"))]
    chosen = list(dict.fromkeys(chosen or present))
    for backend in chosen if runs_here else ():
        require_available(backend, device)
    return chosen


def _chosen_paths(paths: str | None, backends: list[str], device: str, effort: Effort) -> list[tuple[str, str]]:
    asked = [require_known("path", name, (*PATH_NAMES, "all")) for name in listed(paths)]
    here = [(backend, name, path) for backend in backends for name, path in PATHS[backend].items()]
    if missing := set(asked) - {"all", *(name for _, name, _ in here)}:
        raise UsageError(f"None of {', '.join(backends)} has the path {min(missing)}. Add the backend that has it.")

    def is_chosen(backend: str, name: str, path: ExecutionPath) -> bool:
        is_implied = "all" in asked or (not asked and (name == usual_path(backend) or effort.takes(path)))
        return name in asked or (is_implied and device in path.devices)

    return [(backend, name) for backend, name, path in here if is_chosen(backend, name, path)]


class Target(NamedTuple):
    """What one check is of."""

    name: str
    backend: str
    path: str
    dtype: str


@dataclass(frozen=True)
class Selection:
    ops: list[str]
    backends: list[str]
    paths: list[tuple[str, str]]  # each with its backend
    dtypes: list[str]
    device: str
    effort: Effort
    seed: int
    time: float | None  # seconds to hunt for, in place of one pass
    strict: bool
    out: Path
    modules: tuple[str, ...]
    shard: tuple[int, int] | None
    settings: dict[str, Any]  # for the results: what decides which cases are run

    def is_in_shard(self, name: str) -> bool:
        """By a checksum of the name, so that shards agree without talking, and costly neighbours are parted."""
        return self.shard is None or zlib.crc32(name.encode()) % self.shard[1] == self.shard[0] - 1

    def _dtypes_on(self, path: str) -> list[str]:
        # Tangents are judged no finer than float32, so one dtype is enough for them.
        return [each for each in TANGENT_DTYPES if each in self.dtypes][:1] if path in TANGENT_PATHS else self.dtypes

    def targets(self) -> list[Target]:
        from diffcheck.ops import CATALOGUE
        from diffcheck.optim import OPTIMIZERS

        def exists(name: str, backend: str, path: str) -> bool:
            if name in CATALOGUE:
                return applies(CATALOGUE[name], backend, path)
            return path == usual_path(backend) and backend in ("numpy", "cupy", *OPTIMIZERS[name].bindings)

        found = [(name, *where) for where in self.paths for name in self.ops if exists(name, *where)]
        return [Target(*each, dtype) for each in found for dtype in self._dtypes_on(each[2])]

    def budget(self, target: Target) -> "Budget":
        from diffcheck.optim import is_optimizer
        from diffcheck.search.explore import Budget, examples_by_dtype

        effort, (name, backend, path, dtype) = self.effort, target
        examples = effort.examples if backend == "torch" else effort.lesser_examples
        examples = effort.trajectories if is_optimizer(name) else examples
        examples = (
            examples
            if path == usual_path(backend)
            else max(examples // _SIDE_PATH_SHARE, min(examples, _LEAST_ON_A_SIDE_PATH))
        )
        signatures = effort.costly_signatures if PATHS[backend][path].is_costly else effort.signatures
        return Budget(examples_by_dtype(examples, self._dtypes_on(path))[dtype], self.seed, signatures.get(dtype))


def select(
    *,
    ops: Iterable[str] | None,
    backends: str | None,
    paths: str | None,
    dtypes: str | None,
    device: str,
    effort: str,
    examples: int | None,
    seed: int,
    time: str | None,
    strict: bool,
    out: str | Path,
    modules: Iterable[str],
    shard: str | None,
    runs_here: bool = True,
) -> Selection:
    from diffcheck.ops import CATALOGUE
    from diffcheck.optim import OPTIMIZERS
    from diffcheck.strategies.formats import FORMATS

    for module in modules:
        import_user_module(module)
    budget = EFFORTS[require_known("effort", effort, EFFORTS)]
    if examples is not None and examples < 1:
        raise UsageError(f"--examples {examples} would check nothing. Give 1 or more.")
    known = dict.fromkeys([*sorted(CATALOGUE), *sorted(OPTIMIZERS)])
    names = [require_known("op or optimizer", name, known) for name in listed(ops)] or list(known)
    formats = [require_known("dtype", name, FORMATS) for name in listed(dtypes)] or list(FORMATS)
    chosen = chosen_backends(backends, device, runs_here=runs_here)
    folder = Path(out).absolute()
    if not next(place for place in (folder, *folder.parents) if place.exists()).is_dir():
        raise UsageError(f"--out {out} is a file, or lies below one. Give a folder.")
    budget = (
        budget
        if examples is None
        else replace(budget, examples=examples, lesser_examples=examples, trajectories=examples)
    )
    routes = _chosen_paths(paths, chosen, device, budget)
    for backend, path in routes if runs_here else ():
        require_available(backend, device, path)
    duration, part = None if time is None else seconds(time), None if shard is None else _shard(shard)
    settings = {"names": names, "backends": chosen, "paths": list(map(" ".join, routes)), "dtypes": formats}
    recorded = {
        **settings,
        "device": device,
        "effort": effort,
        "examples": examples,
        "time": duration,
        "strict": strict,
    }
    selection = Selection(
        names, chosen, routes, formats, device, budget, seed, duration, strict, folder, tuple(modules), part, recorded
    )
    if not selection.targets():
        raise UsageError(
            "These names, backends, paths and dtypes leave nothing to check. `diffcheck list` shows what exists."
        )
    return selection

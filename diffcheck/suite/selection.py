"""What to check, and how hard: the same settings from the command line and from pytest."""

import importlib
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from diffcheck.core.backend import Backend
from diffcheck.core.route import EAGER, TANGENT_DTYPES, Route, valid_device
from diffcheck.errors import Exited, UsageError, exit_as_error, require_known
from diffcheck.running.registry import (
    backends,
    find_backend,
    native_backend,
    path_names,
    require_available,
)

if TYPE_CHECKING:
    from diffcheck.core.protocols import Budget

DEFAULT_OUT = "diffcheck-findings"


@dataclass(frozen=True)
class Effort:
    examples: int  # judged cases per op and backend
    trajectories: int  # likewise per optimizer
    signatures: dict[str, int]  # that a compiling backend gets in each dtype; absent means one per trigger
    costly_signatures: dict[str, int]  # likewise on the costly paths
    takes: Callable[[Route], bool]  # which paths beside the usual ones
    other_sizes: int | None = None  # of the accuracy test, as in a `Budget`
    reach: float = 0.0  # likewise


_FEW = dict.fromkeys(("float64", "float32", "bfloat16", "float16"), 1)
_SEVERAL = {"float64": 1, "float32": 3, "bfloat16": 2, "float16": 2}
EFFORTS = {
    "quick": Effort(48, 48, _FEW, _FEW, lambda path: False, other_sizes=1),
    "default": Effort(204, 168, _SEVERAL, _FEW | {"float32": 3}, lambda path: not path.is_costly, reach=0.02),
    "deep": Effort(1200, 1200, {}, dict.fromkeys(_FEW, 3) | {"float32": 12}, lambda path: True, reach=1.0),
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


def chosen_backends(given: str | None, device: str, *, runs_here: bool = True) -> list[str]:
    """Those asked for, or else the installed built-in ones. Workers elsewhere need none to be installed here."""
    native = native_backend(valid_device(device))
    chosen = [
        native if name in (native_backend("cpu"), "native") else find_backend(name).name for name in listed(given)
    ]
    able = [name for name, each in backends().items() if each.takes_device(device) and not each.is_plugin]
    # On a GPU the native backend is always among them: without CuPy, the reference would stay on the CPU unsaid.
    present = [name for name in able if name == native or not runs_here or find_backend(name).is_installed]
    chosen = list(dict.fromkeys(chosen or present or able))
    for backend in chosen if runs_here else ():
        require_available(backend, device)
    return chosen


def _chosen_paths(paths: str | None, names: list[str], device: str, effort: Effort) -> list[tuple[str, str]]:
    asked = [require_known("path", name, (*path_names(), "all")) for name in listed(paths)]
    here = [(backend, route) for backend in map(find_backend, names) for route in backend.routes]
    if missing := set(asked) - {"all", *(route.name for _, route in here)}:
        raise UsageError(f"None of {', '.join(names)} has the path {min(missing)}. Add the backend that has it.")

    def is_chosen(backend: Backend, route: Route) -> bool:
        is_implied = "all" in asked or (not asked and (route is backend.route() or effort.takes(route)))
        return route.name in asked or (is_implied and route.exists_on(device))

    return [(backend.name, route.name) for backend, route in here if is_chosen(backend, route)]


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
    require: tuple[str, ...]
    out: Path
    modules: tuple[str, ...]
    shard: tuple[int, int] | None
    settings: dict[str, Any]  # for the results: what decides which cases are run

    def is_in_shard(self, name: str) -> bool:
        """By a checksum of the name, so that shards agree without talking, and costly neighbours are parted."""
        return self.shard is None or zlib.crc32(name.encode()) % self.shard[1] == self.shard[0] - 1

    def _dtypes_on(self, route: Route) -> list[str]:
        # Tangents are judged no finer than float32, so one dtype is enough for them.
        return [each for each in TANGENT_DTYPES if each in self.dtypes][:1] if route.has_tangents else self.dtypes

    def targets(self) -> list[Target]:
        from diffcheck.ops import CATALOGUE
        from diffcheck.optim import OPTIMIZERS

        def exists(name: str, backend: Backend, route: Route) -> bool:
            if name in CATALOGUE:
                return backend.implements(CATALOGUE[name], route)
            return route is backend.route() and backend.implements(OPTIMIZERS[name])

        routes = [(find_backend(backend), find_backend(backend).route(path)) for backend, path in self.paths]
        found = [(name, *where) for where in routes for name in self.ops if exists(name, *where)]
        return [
            Target(name, on.name, route.name, dtype) for name, on, route in found for dtype in self._dtypes_on(route)
        ]

    def left_out(self, checks: Sequence[Mapping[str, Any]] = ()) -> list[str]:
        """What plug-ins don't bind, and why they refused all cases of an op among these records."""
        from diffcheck.ops import CATALOGUE
        from diffcheck.optim import OPTIMIZERS

        chosen = [CATALOGUE[name] if name in CATALOGUE else OPTIMIZERS[name] for name in self.ops]
        lines = [line for name in self.backends for line in find_backend(name).left_out(chosen)]
        judged = {(each["name"], each["backend"]) for each in checks if each["cases"]}
        refused = {(each["name"], each["backend"]): each["unsupported"] for each in checks if each["unsupported"]}
        return lines + [
            f"{backend} refused {name}: {reason[:200]}"
            for (name, backend), reason in sorted(refused.items())
            if (name, backend) not in judged and find_backend(backend).is_plugin
        ]

    def budget(self, target: Target) -> "Budget":
        from diffcheck.core.protocols import Budget
        from diffcheck.optim import is_optimizer
        from diffcheck.search.explore import examples_by_dtype

        effort, (name, backend, path, dtype) = self.effort, target
        route, examples = (
            find_backend(backend).route(path),
            effort.trajectories if is_optimizer(name) else effort.examples,
        )
        if route is not find_backend(backend).route():
            examples = max(examples // _SIDE_PATH_SHARE, min(examples, _LEAST_ON_A_SIDE_PATH))
        signatures = effort.costly_signatures if route.is_costly else effort.signatures
        # Batching, or running without the compiler, changes no kernel's arithmetic.
        measures = route is find_backend(backend).route() or route.is_costly or route.kernel is not None
        examples = examples_by_dtype(examples, self._dtypes_on(route))[dtype]
        # A sample of the rarer cases is for a framework that compiles nothing, and that takes them on its usual path.
        is_sampled = route is EAGER and dtype != "float64"
        reach = effort.reach if is_sampled or (measures and effort.reach >= 1) else 0.0
        return Budget(examples, self.seed, signatures.get(dtype), 0, measures, effort.other_sizes, reach)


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
    require: Iterable[str] = (),
    runs_here: bool = True,
) -> Selection:
    from diffcheck.core.verdict import required_of_any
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
    budget = budget if examples is None else replace(budget, examples=examples, trajectories=examples)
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
    if properties := required_of_any(listed(require)):
        recorded["require"] = list(properties)
    selection = Selection(
        names,
        chosen,
        routes,
        formats,
        device,
        budget,
        seed,
        duration,
        strict,
        properties,
        folder,
        tuple(modules),
        part,
        recorded,
    )
    if not selection.targets():
        nothing = "These names, backends, paths and dtypes leave nothing to check. `diffcheck list` shows what exists."
        raise UsageError(" ".join([nothing, *selection.left_out()]))
    return selection

"""What to check, and how hard: the same settings from the command line and from pytest."""

import importlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffcheck.errors import UsageError, require_known
from diffcheck.frameworks.backends import BACKENDS, DEVICES, installed_backends, native_backend, require_available

DEFAULT_OUT = "diffcheck-findings"


@dataclass(frozen=True)
class Effort:
    examples: int  # judged cases per op and backend
    trajectories: int  # likewise per optimizer
    signatures: dict[str, int]  # that jax compiles in each dtype; absent means one per trigger


EFFORTS = {
    "quick": Effort(48, 48, {"float64": 1, "float32": 1, "bfloat16": 1, "float16": 1}),
    "default": Effort(204, 168, {"float64": 1, "float32": 3, "bfloat16": 2, "float16": 2}),
    "deep": Effort(1200, 1200, {}),
}


def import_user_module(name: str) -> Any:
    if os.getcwd() not in sys.path:  # as `python -m` does, and a console script doesn't
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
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


def chosen_backends(backends: str | None, device: str) -> list[str]:
    """Those asked for, or else those installed."""
    require_known("device", device, DEVICES)
    asked = [require_known("backend", name, (*BACKENDS, "native")) for name in listed(backends)]
    chosen = [native_backend(device) if name in ("numpy", "native") else name for name in asked]
    chosen = list(dict.fromkeys(chosen)) or installed_backends(device) or [native_backend(device)]
    for backend in chosen:
        require_available(backend, device)
    return chosen


@dataclass(frozen=True)
class Selection:
    ops: list[str]
    backends: list[str]
    dtypes: list[str]
    device: str
    effort: Effort
    seed: int
    strict: bool
    out: Path
    modules: tuple[str, ...]


def select(
    *,
    ops: Iterable[str] | None,
    backends: str | None,
    dtypes: str | None,
    device: str,
    effort: str,
    examples: int | None,
    seed: int,
    strict: bool,
    out: str | Path,
    modules: Iterable[str],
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
    chosen = chosen_backends(backends, device)
    folder = Path(out).absolute()
    if not next(place for place in (folder, *folder.parents) if place.exists()).is_dir():
        raise UsageError(f"--out {out} is a file, or lies below one. Give a folder.")
    budget = budget if examples is None else Effort(examples, examples, budget.signatures)
    return Selection(names, chosen, formats, device, budget, seed, strict, folder, tuple(modules))

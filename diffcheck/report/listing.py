"""What there is to check: each op and optimizer by backend and path."""

from typing import Any

from diffcheck.frameworks.paths import PATHS, applies, gaps, usual_path
from diffcheck.ops import CATALOGUE, Op
from diffcheck.optim import OPTIMIZERS, Optimizer


def _op_row(op: Op) -> dict[str, Any]:
    missing = gaps(op)
    paths = {
        backend: [path for path in PATHS[backend] if applies(op, backend, path) and f"{backend} {path}" not in missing]
        for backend in ("numpy", "cupy", *op.bindings)
    }
    row = {"name": op.name, "kind": "op", "inputs": list(map(str, op.domain.inputs))}
    return row | {"options": list(op.domain.options), "backends": list(paths), "paths": paths, "gaps": missing}


def _optimizer_row(name: str, optimizer: Optimizer) -> dict[str, Any]:
    paths = {backend: [usual_path(backend)] for backend in ("numpy", "cupy", *optimizer.bindings)}
    missing = {backend: "it has no such optimizer" for backend in ("torch", "jax") if backend not in paths}
    row = {"name": name, "kind": "optimizer", "inputs": ["params"], "options": list(optimizer.hyperparameters)}
    return row | {"backends": list(paths), "paths": paths, "gaps": missing}


def listing() -> list[dict[str, Any]]:
    ops = [_op_row(op) for _, op in sorted(CATALOGUE.items())]
    return ops + [_optimizer_row(*each) for each in sorted(OPTIMIZERS.items())]


def signature(row: dict[str, Any]) -> str:
    return f"{row['name']}({', '.join([*row['inputs'], *(f'{name}=' for name in row['options'])])})"


def listing_text() -> str:
    lines = []
    for row in listing():
        frameworks = (f"{name}: {' '.join(row['paths'][name])}" for name in ("torch", "jax") if name in row["paths"])
        lines += [signature(row), "    " + "; ".join(["numpy, cupy", *frameworks])]
        lines += [f"    no {where}: {reason}" for where, reason in row["gaps"].items()]
    return "\n".join(lines)

"""What there is to check: each op and optimizer by backend and path."""

from typing import Any

from diffcheck.ops import CATALOGUE, Op
from diffcheck.optim import OPTIMIZERS, Optimizer
from diffcheck.running.registry import backends, find_backend, frameworks


def _op_row(op: Op) -> dict[str, Any]:
    missing = {each.name: "the op has no binding for it" for each in frameworks() if not each.implements(op)} | dict(
        op.gaps
    )
    paths = {
        name: [
            each.name
            for each in backend.routes
            if backend.implements(op, each) and f"{name} {each.name}" not in missing
        ]
        for name, backend in backends().items()
        if backend.implements(op)
    }
    row = {"name": op.name, "kind": "op", "inputs": list(map(str, op.domain.inputs))}
    return row | {"options": list(op.domain.options), "backends": list(paths), "paths": paths, "gaps": missing}


def _optimizer_row(name: str, optimizer: Optimizer) -> dict[str, Any]:
    paths = {each.name: [each.route().name] for each in backends().values() if each.implements(optimizer)}
    missing = {backend: "it has no such optimizer" for backend in backends() if backend not in paths}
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
        native = [name for name in row["paths"] if find_backend(name).native_on]
        others = (f"{name}: {' '.join(paths)}" for name, paths in row["paths"].items() if name not in native)
        lines += [signature(row), "    " + "; ".join([", ".join(native), *others])]
        lines += [f"    no {where}: {reason}" for where, reason in row["gaps"].items()]
    return "\n".join(lines)

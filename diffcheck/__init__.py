"""Property-based differential tests for tensor ops. Names are loaded on first use, and no framework is imported."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diffcheck.errors import UsageError
    from diffcheck.findings.finding import Finding
    from diffcheck.frameworks.output_buffers import output_buffer
    from diffcheck.ops.declaration import Invariant, op
    from diffcheck.own.api import assert_correct, check
    from diffcheck.own.limits import Intended, Limits
    from diffcheck.own.optimizer import check_optimizer
    from diffcheck.own.report import Report
    from diffcheck.own.spec import Spec
    from diffcheck.stability.api import check_stability
    from diffcheck.strategies.domain import Axis, FromShape, SizeOf
    from diffcheck.tracing.api import NonFiniteError, check_numerics, read_trace, trace, traced

__all__ = [
    "Axis",
    "Finding",
    "FromShape",
    "Intended",
    "Invariant",
    "Limits",
    "NonFiniteError",
    "Report",
    "SizeOf",
    "Spec",
    "UsageError",
    "assert_correct",
    "check",
    "check_numerics",
    "check_optimizer",
    "check_stability",
    "op",
    "output_buffer",
    "read_trace",
    "trace",
    "traced",
]

_HOMES = {
    "errors": ("UsageError",),
    "findings.finding": ("Finding",),
    "frameworks.output_buffers": ("output_buffer",),
    "ops.declaration": ("Invariant", "op"),
    "own.api": ("assert_correct", "check"),
    "own.limits": ("Intended", "Limits"),
    "own.optimizer": ("check_optimizer",),
    "own.report": ("Report",),
    "own.spec": ("Spec",),
    "stability.api": ("check_stability",),
    "strategies.domain": ("Axis", "FromShape", "SizeOf"),
    "tracing.api": ("NonFiniteError", "check_numerics", "read_trace", "trace", "traced"),
}


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module(f"{__name__}.strategies")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "strategies"]

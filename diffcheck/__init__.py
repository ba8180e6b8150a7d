"""Property-based differential tests for tensor ops. Names are loaded on first use, and no framework is imported."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diffcheck.checking.api import assert_correct, check
    from diffcheck.checking.limits import Intended, Limits
    from diffcheck.checking.optimizer import check_optimizer
    from diffcheck.checking.report import Report
    from diffcheck.checking.spec import Spec
    from diffcheck.errors import UsageError
    from diffcheck.findings.finding import Finding
    from diffcheck.models.api import audit, check_model
    from diffcheck.ops.declaration import Invariant, op
    from diffcheck.running.output_buffers import output_buffer
    from diffcheck.stability.api import check_stability
    from diffcheck.strategies.domain import Axis, FromShape, SizeOf
    from diffcheck.tracing.api import check_numerics, trace, traced
    from diffcheck.tracing.error import NonFiniteError
    from diffcheck.tracing.log import read_trace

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
    "audit",
    "check",
    "check_model",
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
    "running.output_buffers": ("output_buffer",),
    "ops.declaration": ("Invariant", "op"),
    "checking.api": ("assert_correct", "check"),
    "checking.limits": ("Intended", "Limits"),
    "checking.optimizer": ("check_optimizer",),
    "checking.report": ("Report",),
    "checking.spec": ("Spec",),
    "models.api": ("audit", "check_model"),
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

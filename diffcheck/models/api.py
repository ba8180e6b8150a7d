"""`check_model` and `audit`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from diffcheck.checking.example.call import arguments_of
from diffcheck.checking.report import Report
from diffcheck.errors import UsageError, exit_as_error
from diffcheck.findings.store import write_atomically
from diffcheck.report.page import page, require_libraries
from diffcheck.running.registry import backends, require_available
from diffcheck.search.quiet import quietly

from .hooks import ModelHooks
from .report import AuditReport, ModelReport


def loaded_hooks() -> Iterator[ModelHooks]:
    return (hooks for each in backends().values() if each.is_loaded and (hooks := each.models()) is not None)


def _keep(report: Report, out: str | os.PathLike[str] | None) -> None:
    for finding in report.findings if out is not None else ():
        try:
            report.notes.append(f"Saved the repro {finding.save(out or '.').with_suffix('.py')}")
        except UsageError as error:
            report.notes.append(str(error))


def check_model(
    model: Any,
    like: Any,
    *,
    inputs: Any,
    ignore: Any = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
) -> ModelReport:
    """Judges each layer of `model` on the input that it really got, and names the first that is wrong.

    model: a torch module, or a jax function of the same inputs.
    like: the original, a torch module.
    inputs: one call: a tuple of arguments, or a dict of keywords.
    ignore: a boolean mask of shape [batch, positions], True at the padding.
    out: a folder for each finding's repro, with its layer's real inputs.
    html: a file for the report page.
    """
    hooks = next((each for each in loaded_hooks() if each.is_model(like)), None)
    if hooks is None:
        raise UsageError(
            f"like is a {type(like).__name__}. Give the original as a torch module; for two functions, use check()."
        )
    if not callable(model) or isinstance(model, type):
        raise UsageError(f"model is a {type(model).__name__}. Give a torch module, or a jax function.")
    if not isinstance(seed, Integral):
        raise UsageError(f"seed={seed!r}: give a whole number.")
    if html is not None:
        require_libraries()
    with quietly(), exit_as_error():
        report = hooks.compare(model, like, arguments_of(inputs), ignore, abs(int(seed)))
    _keep(report, out)
    if html is not None:
        try:
            write_atomically(Path(html), page(model=report.view()).encode(errors="backslashreplace"))
        except UsageError as error:
            report.notes.append(str(error))
    return report


class Audit:
    """A block of code whose ops are judged. Its `report` is complete when the block has ended."""

    def __init__(self, out: str | os.PathLike[str] | None) -> None:
        self._out, self._running = out, ExitStack()
        self.report: Report = AuditReport("audit", problems=["the block has not ended"])

    def __enter__(self) -> Self:
        hooks, report = require_available("torch", "cpu").models(), AuditReport("audit")
        assert hooks is not None
        self._running.callback(_keep, report, self._out)
        self._running.callback(setattr, self, "report", report)
        self._running.enter_context(hooks.auditing(report))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._running.__exit__(kind, error, traceback)


def audit(*, out: str | os.PathLike[str] | None = None) -> Audit:
    """Judges each torch op of a block on its real inputs: `with audit() as block: step()`, then `block.report`.

    out: a folder for each finding's repro.
    """
    return Audit(out)

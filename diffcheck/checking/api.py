"""`check` and `assert_correct`."""

import math
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from diffcheck.core.protocols import Budget
from diffcheck.core.verdict import Status
from diffcheck.errors import Exited, UsageError, exit_as_error
from diffcheck.findings import fixture
from diffcheck.findings.finding import Finding
from diffcheck.findings.store import fixture_paths
from diffcheck.search.check import Check
from diffcheck.search.explore import Reported, examples_by_dtype, explore
from diffcheck.search.replay import replay_case
from diffcheck.search.triage import quietly

from . import scope
from .limits import Limits
from .prepare import Prepared, Request
from .report import Report
from .searches import fitting, searches
from .spec import Spec

_MOST_REASONS = 4
_USUAL_EXAMPLES = 200


def _replay_first(planned: Sequence[Prepared], folder: Path, report: Report, reported: Reported) -> None:
    """The folder's fixtures of this op, backend and path."""
    first, count = planned[0].search.oracle, 0
    for path in fixture_paths(folder) if folder.exists() else ():
        try:
            stored = fixture.load(path)
            if (stored.case.op, stored.backend, stored.path) != (
                first.name,
                first.subject.backend,
                first.subject.route.name,
            ):
                continue
            if (found := fitting(planned, stored, path)) is None:
                report.not_tested.append(f"{path}, which doesn't fit this function's limits")
                continue
            replayed, count = replay_case(*found), count + 1
        except UsageError as error:
            report.problems.append(str(error))
            continue
        report.counts[replayed.status] += 1
        if replayed.finding is not None and replayed.finding.excuse is None:
            report.findings.append(replayed.finding)
            reported.add(replayed.finding.mismatches)
        elif replayed.finding is not None:
            report.warn([replayed.finding])
    if count:
        report.notes.append(f"{count} stored cases were replayed first.")


def _unresolved(checked: Check) -> list[str]:
    coarse = [f"errors of 10% in the {row.result} in {row.dtype}" for row in checked.accuracy if row.is_too_coarse]
    coarse += [f"the size of the {', '.join(checked.untold)}: 0, or lost in rounding"] if checked.untold else []
    return coarse + (
        [f"accuracy in {checked.dtype} with {', '.join(checked.unmeasured)}"] if checked.unmeasured else []
    )


def _refused(reasons: Counter[str]) -> list[str]:
    """Reasons that differ only in their numbers are one."""
    alike: dict[str, list[str]] = {}
    for reason in reasons.elements():
        alike.setdefault(re.sub(r"\d+", "", reason), []).append(reason)
    commonest = sorted(alike.values(), key=len, reverse=True)[:_MOST_REASONS]
    return [f"{len(each)} case{'s' if each[1:] else ''} where {each[0][:200].rstrip('.')}" for each in commonest]


def _search(
    prepared: Prepared, budget: Budget, report: Report, reported: Reported, keep: Callable[[Finding], Any]
) -> None:
    refusals: list[str] = []
    missed: set[str] | None = None
    reasons = Counter(prepared.refusals)
    report.counts.update([str(Status.UNSUPPORTED)] * reasons.total())
    shares = examples_by_dtype(budget.examples, prepared.dtypes)
    for dtype, examples in (dict.fromkeys(shares, prepared.examples) if prepared.examples else shares).items():
        if reported.is_enough:
            break
        checked = explore(prepared.search, dtype, replace(budget, examples=examples), reported, keep)
        report.checks.append(checked)
        report.findings += checked.findings
        report.counts.update({str(status): count for status, count in checked.counts.items()})
        report.problems += [f"{dtype}: {checked.inconclusive}"] if checked.inconclusive else []
        report.notes += [note for note in sorted(checked.conventions) if note not in report.notes]
        refusals += [f"{dtype}, which is refused: {checked.refusal}"] if checked.refusal else []
        reasons += Counter() if checked.refusal else checked.refusals
        missed = set(checked.missed) if missed is None else missed & set(checked.missed)
        report.warn(checked.excused.values())
        report.accuracy += checked.accuracy
        report.not_tested += _unresolved(checked)
    (report.problems if len(refusals) == len(prepared.dtypes) else report.not_tested).extend(refusals)
    report.not_tested += _refused(reasons)
    if missed and not report.findings:
        report.not_tested.append(f"triggers that no judged case reached: {', '.join(sorted(missed))}")


def valid_budget(examples: Any, seed: Any, timeout: Any) -> Budget:
    if not isinstance(examples, Integral) or examples < 1 or not isinstance(seed, Integral):
        raise UsageError(f"examples={examples!r}, seed={seed!r}: give whole numbers, and at least 1 example.")
    if not isinstance(timeout, Real) or not float(timeout) > 0:
        raise UsageError(f"timeout={timeout!r}: give a positive number of seconds.")
    return Budget(int(examples), int(seed))


@contextmanager
def running_user_code() -> Iterator[None]:
    try:
        with quietly(), exit_as_error():
            yield
    except Exited as error:
        raise UsageError(f"Your code ended the check: {error}. Have it return, or raise an error.") from error


def run_check(planned: Sequence[Prepared], budget: Budget, out: str | os.PathLike[str] | None) -> Report:
    test = scope.active[-1] if scope.active and out is None else None
    folder = Path(out) if out is not None else test.folder if test else None

    def keep(finding: Finding) -> None:
        if test is not None:
            test.findings.append(finding)
        elif folder is not None:
            finding.save(folder)

    first, reported = planned[0].search.oracle, Reported()
    report = Report(f"{first.subject.callee.origin} as {first.name} on {first.subject.backend}")
    with ExitStack() as subjects:
        for prepared in planned:
            subjects.enter_context(prepared.search.oracle.subject)
        if folder is not None:
            _replay_first(planned, folder, report, reported)
        for prepared in planned:
            examples = min(budget.examples, math.ceil(max(budget.examples, _USUAL_EXAMPLES) * prepared.share))
            if examples < budget.examples and len(planned) == 1:
                report.notes.append(f"For the cost of this reference, the examples were cut to {examples}.")
            _search(prepared, replace(budget, examples=examples), report, reported, keep)
    report.not_tested = list(
        dict.fromkeys([*(text for each in planned for text in each.not_tested), *report.not_tested])
    )
    report.problems = list(dict.fromkeys([*(text for each in planned for text in each.problems), *report.problems]))
    notes = (text for each in planned for text in (*each.notes, *each.search.oracle.subject.notes))
    report.notes = list(dict.fromkeys([*report.notes, *notes]))
    return report


def check(
    fn: Any,
    like: str | Spec | Callable[..., Any],
    *,
    inputs: Any = None,
    framework: str | None = None,
    dtypes: Any = None,
    examples: int = _USUAL_EXAMPLES,
    seed: int = 0,
    strict: bool = False,
    require: str | Iterable[str] = (),
    device: str | None = None,
    path: str | None = None,
    backward: Callable[..., Any] | None = None,
    limits: Limits | None = None,
    precision: str | Iterable[str] = "strict",
    isolate: bool = False,
    timeout: float = 10.0,
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """Checks `fn`'s values, gradients and side effects on hard inputs, and shrinks what fails.

    like: your reference, as a function or a module; or the op of the catalogue that `fn` implements; or a `Spec`.
    inputs: an example call: a tuple of arguments, a dict of keywords, a list of either, or a Hypothesis strategy of
        either. A reference needs one.
    framework: "torch", "jax", "numpy" or "cupy". By default the one in which `fn` runs.
    dtypes: by default the example's, or without one float32, bfloat16 and float16, about 3:1:1.
    strict: failures that have an excuse, such as that the framework's own op shares them, are errors too.
    require: properties whose absence is an error, and no mere warning: "rounded-once".
    path: how `fn` is run, such as "compile", "vmap", "forward" (mode) or "second" (derivatives).
    backward: for NumPy and CuPy: `backward(upstream, *arrays, **options)`, returning the gradients.
    precision: "strict", "tf32", "fast-math", or a list of those.
    isolate: run `fn` in a child process, so that a segfault, or a call longer than `timeout` seconds, is a finding.
    out: a folder whose cases are replayed first, and into which findings are written.
    """
    budget = valid_budget(examples, seed, timeout)
    settings = (framework, dtypes, device, backward, Limits() if limits is None else limits, precision, strict)
    with running_user_code():
        request = Request(fn, like, *settings, timeout if isolate else None, path, require, inputs)
        return run_check(searches(request, budget), budget, out)


def assert_correct(fn: Any, like: str | Spec | Callable[..., Any], **settings: Any) -> Report:
    """`check`, raising AssertionError unless the report is ok. Its warnings are issued as a Python warning."""
    __tracebackhide__ = True
    report = check(fn, like, **settings)
    if not report.ok:
        raise AssertionError(f"\n{report}")
    if report.warnings:
        try:
            warnings.warn("\n".join([repr(report), *report.warning_lines]), stacklevel=2)
        except UserWarning as warning:  # a filter that makes warnings errors must not fail a sound kernel
            print(warning, file=sys.stderr)
    return report

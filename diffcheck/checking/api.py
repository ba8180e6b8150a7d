"""`check` and `assert_correct`."""

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from time import monotonic
from typing import Any

from diffcheck.core.protocols import Budget
from diffcheck.errors import Exited, UsageError, exit_as_error, out_of_memory
from diffcheck.running.recorder import recorder
from diffcheck.search.triage import quietly

from . import scope
from .limits import Limits
from .prepare import Request
from .report import Report
from .run import USUAL_EXAMPLES, folder_for, run_check
from .searches import searches
from .spec import Spec

_LONGEST_TIME = 7 * 24 * 3600


def valid_budget(examples: Any, seed: Any, timeout: Any, time: Any = None) -> Budget:
    if not isinstance(examples, Integral) or examples < 1 or not isinstance(seed, Integral):
        raise UsageError(f"examples={examples!r}, seed={seed!r}: give whole numbers, and at least 1 example.")
    if not isinstance(timeout, Real) or not float(timeout) > 0:
        raise UsageError(f"timeout={timeout!r}: give a positive number of seconds.")
    if time is not None and (
        isinstance(time, bool) or not isinstance(time, Real) or not 0 < float(time) <= _LONGEST_TIME
    ):
        raise UsageError(f"time={time!r}: give a positive number of seconds, up to a week, or None.")
    return Budget(int(examples), int(seed), deadline=math.inf if time is None else monotonic() + float(time))


@contextmanager
def running_user_code(out: str | os.PathLike[str] | None) -> Iterator[None]:
    try:
        with quietly(), exit_as_error(), recorder.watching(folder_for(out), scope.stderr):
            yield
    except Exited as error:
        raise UsageError(f"Your code ended the check: {error}. Have it return, or raise an error.") from error
    except MemoryError as error:
        raise UsageError(f"The check can't go on: {out_of_memory(error)}") from error


def check(
    fn: Any,
    like: str | Spec | Callable[..., Any],
    *,
    inputs: Any = None,
    framework: str | None = None,
    dtypes: Any = None,
    examples: int = USUAL_EXAMPLES,
    seed: int = 0,
    time: float | None = None,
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
    framework: "torch", "jax", "numpy", "cupy", or a plug-in such as "paddle". By default the one in which `fn` runs.
    dtypes: by default the example's, or without one float32, bfloat16 and float16, about 3:1:1.
    time: seconds to search for. With more than it needs it goes on; with less it stops, and says what was left out.
    strict: failures that have an excuse, such as that the framework's own op shares them, are errors too.
    require: properties whose absence is an error, and no mere warning: "rounded-once", "keeps-nan",
        "backward-twice" and "fresh-outputs".
    path: how `fn` is run, such as "compile", "vmap", "forward" (mode) or "second" (derivatives).
    backward: for NumPy and CuPy: `backward(upstream, *arrays, **options)`, returning the gradients.
    precision: "strict", "tf32", "fast-math", or a list of those.
    isolate: run `fn` in a child process, so that a segfault, or a call longer than `timeout` seconds, is a finding.
    out: a folder whose cases are replayed first, and into which findings are written.
    """
    budget = valid_budget(examples, seed, timeout, time)
    settings = (framework, dtypes, device, backward, Limits() if limits is None else limits, precision, strict)
    with running_user_code(out):
        request = Request(fn, like, *settings, timeout if isolate else None, path, require, inputs)
        return run_check(searches(request, budget), budget, out)


def assert_correct(fn: Any, like: str | Spec | Callable[..., Any], **settings: Any) -> Report:
    """`check`, raising AssertionError unless the report is ok. Its warnings are issued as a Python warning."""
    __tracebackhide__ = True
    report = check(fn, like, **settings)
    if not report.ok:
        # pytest's summary shows the first line, and for a finding that is its headline.
        raise AssertionError(str(report) if report.findings else f"no verdict: {report.problems[0]}\n{report}")
    if report.warnings:
        try:
            warnings.warn("\n".join([repr(report), *report.warning_lines]), stacklevel=2)
        except UserWarning as warning:  # a filter that makes warnings errors must not fail a sound kernel
            print(warning, file=sys.stderr)
    return report

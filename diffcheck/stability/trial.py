"""Runs one optimizer through one scenario."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from diffcheck.core.case import Unsupported
from diffcheck.errors import UsageError, require_known
from diffcheck.optim.trajectory import Track, Trajectory
from diffcheck.running.steps import StepSubject
from diffcheck.strategies.formats import FORMATS, Array

from .scenarios import SCENARIOS, Problem

NON_FINITE, EXPLODED, STALLED = "went non-finite", "exploded", "too little progress"
CRASHED, UNSUPPORTED = "crashed", "unsupported"
MAX_STEPS = 10**6


@dataclass(frozen=True)
class Settings:
    steps: int
    tolerance: float
    max_norm: float
    min_progress: float
    dtype: str
    seed: int

    def __post_init__(self) -> None:
        require_known("dtype", self.dtype, FORMATS)
        if not (isinstance(self.steps, Integral) and 0 < self.steps <= MAX_STEPS):
            raise UsageError(f"steps is {self.steps!r}. Give a whole number from 1 to {MAX_STEPS:,}.")
        if not (isinstance(self.seed, Integral) and self.seed >= 0):
            raise UsageError(f"seed is {self.seed!r}. Give a whole number from 0 up.")
        for name in ("tolerance", "max_norm", "min_progress"):
            if not (isinstance(value := getattr(self, name), Real) and value >= 0):
                raise UsageError(f"{name} is {value!r}. Give a number from 0 up.")


@dataclass(frozen=True)
class StabilityResult:
    optimizer: str
    backend: str
    scenario: str
    cause: str | None  # None if it passed
    step: int | None  # at which it failed, counted from 1
    final_loss: float
    max_param_norm: float
    non_finite: int  # parameters, at the end
    losses: tuple[float, ...] = field(repr=False)  # before the first step, and after each
    blame: str | None = None  # "hyperparameters", "dtype" or "implementation", where there is a reference to ask
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.cause is None

    @property
    def failed(self) -> bool:
        """An explicit refusal is neither."""
        return self.cause not in (None, UNSUPPORTED)

    def __str__(self) -> str:
        where = f"{self.optimizer} on {self.backend}, {self.scenario}"
        verdict = "passed" if self.passed else f"{self.cause}{f' at step {self.step}' if self.failed else ''}"
        figures = f"loss {self.final_loss:.4g}, largest norm {self.max_param_norm:.4g}, {self.non_finite} non-finite"
        return f"{where}: {verdict}{'' if self.cause == UNSUPPORTED else f' ({figures})'}. {self.detail}".rstrip()

    def record(self) -> dict[str, Any]:
        return {"passed": self.passed} | {each.name: storable(getattr(self, each.name)) for each in fields(self)}


def storable(value: Any) -> Any:
    """JSON has no NaN or Inf, so at any depth they become "nan", "inf" and "-inf"."""
    if isinstance(value, Mapping):
        return {str(key): storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(storable, value))
    return str(float(value)) if isinstance(value, float) and not math.isfinite(value) else value


def _norm(values: Array) -> float:
    return math.hypot(*values.flat)


def _has_progressed(problem: Problem, start: Array, end: Array, losses: list[float], settings: Settings) -> bool:
    distance = _norm(end - start)
    if distance < settings.tolerance or not distance:
        return False
    gain, scale = (distance, _norm(start)) if problem.objective is None else (losses[0] - losses[-1], losses[0])
    return gain >= settings.min_progress * scale


def run_scenario(
    subject: StepSubject,
    name: str,
    hyperparameters: Mapping[str, Any],
    scenario: str,
    settings: Settings,
    drawn_for: str,
) -> StabilityResult:
    """It ends at the first failure. The problem is that of the dtype `drawn_for`, so that a reference can rerun it."""
    fmt = FORMATS[settings.dtype]
    problem = SCENARIOS[scenario](np.random.default_rng(settings.seed), FORMATS[drawn_for], settings.steps)
    first = FORMATS[drawn_for].round(problem.start).astype(fmt.dtype)
    start = params = first.astype(np.float64)
    loss = problem.objective or _norm
    losses, largest, cause, detail = [loss(params)], _norm(params), None, ""
    try:
        stepper = subject.start(
            Trajectory(name, fmt.name, (Track(first, first[None], np.zeros(1, bool)),), hyperparameters)
        )
        while cause is None and len(losses) <= settings.steps:
            gradient = problem.gradient(params, len(losses) - 1).astype(fmt.dtype)
            params = stepper.step([gradient])[0][0].astype(np.float64)
            losses.append(loss(params))
            largest = float(np.fmax(largest, _norm(params)))
            cause = NON_FINITE if not np.isfinite(params).all() else EXPLODED if largest > settings.max_norm else None
    except UsageError:
        raise
    except Unsupported as refusal:
        cause, detail = UNSUPPORTED, str(refusal)
    except SystemExit as stop:  # let through, it would end the caller with a status of its own choosing
        cause, detail = CRASHED, f"It called sys.exit({stop.code!r}). Have it return, or raise an error."
    except Exception as error:
        cause, detail = CRASHED, f"{type(error).__name__}: {error}"
    if cause is None and not _has_progressed(problem, start, params, losses, settings):
        cause = STALLED
    step = None if cause in (None, UNSUPPORTED) else len(losses) - (cause != CRASHED)
    figures = (losses[-1], largest, int((~np.isfinite(params)).sum()), tuple(losses))
    return StabilityResult(
        subject.callee.origin or name, subject.backend, scenario, cause, step, *figures, None, detail
    )

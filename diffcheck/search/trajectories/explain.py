"""Says which convention or usual mistake an optimizer's failure matches."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from diffcheck.core.case import Outcome
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Assessment
from diffcheck.findings.deviation import is_numeric
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.hyperparameters import conflict
from diffcheck.optim.trajectory import Track, Trajectory, with_steps
from diffcheck.optim.variants import variants_of
from diffcheck.oracle.judge import Trial
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.trajectories import LONG_RUN, Space

if TYPE_CHECKING:
    from .oracle import StepOracle


def _telling(run: Trajectory, ranks: Sequence[int]) -> Iterator[Trajectory]:
    """With the same hyperparameters: enough steps and scales to tell variants apart that a minimal case can't."""
    rng, fmt, steps = np.random.default_rng(0), run.format, 8
    shapes = [(3, 4), (5,) if 1 in ranks else (5, 2)]
    for scale, start in ((1.0, 1.0), (1e-7, 0.0), (1e-4, 0.0)):
        falling = scale * np.geomspace(3, 0.03, steps)
        tracks = tuple(
            Track(
                fmt.round(rng.standard_normal(shape) * start + 0.0),
                fmt.round((rng.standard_normal((*shape[::-1], steps)) * falling).T),
                np.zeros(steps, bool),
            )
            for shape in shapes
        )
        yield Trajectory(run.optimizer, run.dtype, tracks, run.hyperparameters, run.path, conventions=run.conventions)


class Matcher:
    """Tries other optimizers against what the subject made of a few trajectories."""

    def __init__(self, oracle: "StepOracle", runs: Sequence[Trajectory]) -> None:
        self._oracle, self._last = oracle, runs[-1]
        # Most candidates fail on the first, so that is the cheapest.
        self._trials = [(run, Trial(oracle.subject, run.case)) for run in sorted(runs, key=lambda run: run.steps)]

    def _ignores_last_digits(self) -> bool:
        """Whether the first step stays the same, bit for bit, when float32 gradients change in their fifth digit."""
        fmt = FORMATS["float32"]
        run = replace(with_steps(self._last, [0]), dtype=fmt.name)
        ripple = 1 + 2.0**-17 * np.cos(np.arange(run.tracks[0].param.size)).reshape(run.tracks[0].param.shape)
        results = []
        for factor in (1, ripple):
            track = Track(fmt.round(0 * ripple), fmt.round(run.tracks[0].gradients * factor), run.tracks[0].missing)
            outcome = Trial(self._oracle.subject, replace(run, tracks=(track,)).case).first
            results.append(outcome.results[Slot(Role.PARAMETER, "", 0)] if isinstance(outcome, Outcome) else None)
        return results[0] is not None and results[1] is not None and np.array_equal(results[0], results[1])

    def matches(self, conventions: tuple[str, ...] = (), hyperparameters: dict[str, Any] | None = None) -> bool:
        is_telling, known = False, variants_of(self._oracle.declared)
        if any(known[name].rounds_input for name in conventions) and not self._ignores_last_digits():
            return False
        for run, trial in self._trials:
            values = {**run.hyperparameters, **(hyperparameters or {})}
            other = replace(run, conventions=(*run.conventions, *conventions), hyperparameters=values)
            if conflict(values):
                return False
            try:
                assessment = self._oracle.assess_trial(other.case, trial)
            except (ArithmeticError, ValueError, KeyError):  # a variant that these hyperparameters make no sense of
                return False
            if any(map(is_numeric, assessment.errors)):
                return False
            is_telling |= bool(assessment.verdict.exercised)
        return is_telling


def first_impression(oracle: "StepOracle", space: Space, dtype: str) -> Matcher:
    """For a subject that hasn't failed yet: on the usual and the most unusual hyperparameters."""
    runs: list[Trajectory] = []
    for end in (0, -1):
        values = {name: each[end] for name, each in space.hyperparameters.items()}
        runs += _telling(Trajectory(oracle.name, dtype, (), values), space.ranks) if not conflict(values) else []
    return Matcher(oracle, runs)


def _other_values(optimizer: Optimizer, run: Trajectory) -> Iterator[dict[str, Any]]:
    for name, values in optimizer.hyperparameters.items():
        yield from ({name: value} for value in dict.fromkeys(values) if value != run.hyperparameters[name])


def matching_variants(oracle: "StepOracle", shrunk: Assessment, first_found: Assessment) -> Iterator[str]:
    run, first, mismatch = Trajectory.of(shrunk.case), Trajectory.of(first_found.case), shrunk.errors[0]
    if not is_numeric(mismatch):
        return
    optimizer = oracle.declared
    failing = [run] if first.steps > LONG_RUN else [run, first]
    matcher = Matcher(oracle, [*failing, *_telling(first, oracle.ranks)])
    # Where the allowance can't tell the subject from the reference itself, any other would match too.
    if (optimizer.is_users or oracle.precision.storage) and matcher.matches():
        return
    names = [name for name in variants_of(optimizer) if name not in run.conventions]
    says = f"matches {optimizer.title} with"
    is_still = mismatch.got == getattr(mismatch, "before", None) and mismatch.slot == Slot(Role.PARAMETER)
    if is_still:
        yield "the parameter didn't move"
    callee, stated = oracle.subject.callee, list(run.conventions)

    def by_conventions(count: int) -> Iterator[list[str]]:
        for chosen in filter(matcher.matches, itertools.combinations(names, count)):
            yield [f"{says} {' and '.join(chosen)}", f"if that is meant, pass conventions={[*stated, *chosen]!r}"]

    def by_values() -> Iterator[list[str]]:
        for values in (each for each in _other_values(optimizer, run) if matcher.matches((), each)):
            ((name, value),) = values.items()
            if name in (callee.options or ()):
                yield [f"{says} {name}={value!r}, whatever {name} it is given"]
            else:
                yield [f"{says} {name}={value!r}", f"if that is meant, pass limits=Limits(options={values!r})"]

    # No value of a hyperparameter stops a step. One that seems to has merely widened the allowance.
    notes = next(itertools.chain(by_conventions(1), () if is_still else by_values(), by_conventions(2)), [])
    yield from notes if callee.origin else notes[:1]

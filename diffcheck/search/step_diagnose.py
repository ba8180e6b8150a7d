"""Says which convention or usual mistake an optimizer's failure matches, and what the failure depends on."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from diffcheck.case import Outcome
from diffcheck.findings.deviation import is_numeric
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.hyperparameters import conflict
from diffcheck.optim.trajectory import PARAMETER, Track, Trajectory, with_steps
from diffcheck.optim.variants import variants_of
from diffcheck.oracle.allowance import QUICK_SAMPLES
from diffcheck.oracle.judge import Trial
from diffcheck.oracle.steps import StepMismatch
from diffcheck.oracle.verdict import Kind, Status
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.layouts import CONTIGUOUS
from diffcheck.strategies.trajectories import LONG_RUN, Space

from .shrink import OutOfBudget, Probe
from .step_shrink import cost_in_steps, reshaped, window, with_track, without_missing, without_state
from .step_triage import Judging, StepTriage
from .triage import Assessment

_BUDGET = 200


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

    def __init__(self, triage: StepTriage, runs: Sequence[Trajectory]) -> None:
        self._triage, self._last = triage, runs[-1]
        # Most candidates fail on the first, so that is the cheapest.
        self._trials = [(run, Trial(triage.subject, run.case)) for run in sorted(runs, key=lambda run: run.steps)]

    def _ignores_last_digits(self) -> bool:
        """Whether the first step stays the same, bit for bit, when float32 gradients change in their fifth digit."""
        fmt = FORMATS["float32"]
        run = replace(with_steps(self._last, [0]), dtype=fmt.name)
        ripple = 1 + 2.0**-17 * np.cos(np.arange(run.tracks[0].param.size)).reshape(run.tracks[0].param.shape)
        results = []
        for factor in (1, ripple):
            track = Track(fmt.round(0 * ripple), fmt.round(run.tracks[0].gradients * factor), run.tracks[0].missing)
            outcome = Trial(self._triage.subject, replace(run, tracks=(track,)).case).first
            results.append(outcome.results[f"{PARAMETER} 0"] if isinstance(outcome, Outcome) else None)
        return results[0] is not None and results[1] is not None and np.array_equal(results[0], results[1])

    def matches(self, conventions: tuple[str, ...] = (), hyperparameters: dict[str, Any] | None = None) -> bool:
        is_telling, known = False, variants_of(self._triage.optimizer)
        if any(known[name].rounds_input for name in conventions) and not self._ignores_last_digits():
            return False
        for run, trial in self._trials:
            values = {**run.hyperparameters, **(hyperparameters or {})}
            other = replace(run, conventions=(*run.conventions, *conventions), hyperparameters=values)
            if conflict(values):
                return False
            try:
                assessment = Judging(self._triage, other.case, trial).assess(QUICK_SAMPLES)
            except (ArithmeticError, ValueError, KeyError):  # a variant that these hyperparameters make no sense of
                return False
            if any(map(is_numeric, assessment.errors)):
                return False
            is_telling |= bool(assessment.verdict.exercised)
        return is_telling


def first_impression(triage: StepTriage, space: Space, dtype: str) -> Matcher:
    """For a subject that hasn't failed yet: on the usual and the most unusual hyperparameters."""
    runs: list[Trajectory] = []
    for end in (0, -1):
        values = {name: each[end] for name, each in space.hyperparameters.items()}
        runs += (
            _telling(Trajectory(triage.optimizer.name, dtype, (), values), space.ranks) if not conflict(values) else []
        )
    return Matcher(triage, runs)


def _other_values(optimizer: Optimizer, run: Trajectory) -> Iterator[dict[str, Any]]:
    for name, values in optimizer.hyperparameters.items():
        yield from ({name: value} for value in dict.fromkeys(values) if value != run.hyperparameters[name])


class _Diagnosis:
    def __init__(self, triage: StepTriage, space: Space, shrunk: Assessment, first_found: Assessment) -> None:
        self._triage, self._space, self._mismatch = triage, space, shrunk.errors[0]
        self._run, self._first = Trajectory.of(shrunk.case), Trajectory.of(first_found.case)
        self._probe = Probe(triage, self._mismatch, _BUDGET, cost_in_steps)

    def _passes(self, run: Trajectory | None) -> bool:
        return run is not None and self._probe.assess(run.case).verdict.status in (Status.PASSED, Status.KNOWN)

    def match(self) -> Iterator[str]:
        if not is_numeric(self._mismatch):
            return
        optimizer = self._triage.optimizer
        failing = [self._run] if self._first.steps > LONG_RUN else [self._run, self._first]
        matcher = Matcher(self._triage, [*failing, *_telling(self._first, self._space.ranks)])
        names = [name for name in variants_of(optimizer) if name not in self._run.conventions]
        says = f"matches {optimizer.title} with"
        is_still = self._mismatch.got == getattr(self._mismatch, "before", None) and self._mismatch.slot == PARAMETER
        if is_still:
            yield "the parameter didn't move"
        callee, stated = self._triage.subject.callee, list(self._run.conventions)

        def by_conventions(count: int) -> Iterator[list[str]]:
            for chosen in filter(matcher.matches, itertools.combinations(names, count)):
                yield [f"{says} {' and '.join(chosen)}", f"if that is meant, pass conventions={[*stated, *chosen]!r}"]

        def by_values() -> Iterator[list[str]]:
            for values in (each for each in _other_values(optimizer, self._run) if matcher.matches((), each)):
                ((name, value),) = values.items()
                if name in (callee.options or ()):
                    yield [f"{says} {name}={value!r}, whatever {name} it is given"]
                else:
                    yield [f"{says} {name}={value!r}", f"if that is meant, pass limits=Limits(options={values!r})"]

        # No value of a hyperparameter stops a step. One that seems to has merely widened the allowance.
        notes = next(itertools.chain(by_conventions(1), () if is_still else by_values(), by_conventions(2)), [])
        yield from notes if callee.origin else notes[:1]

    def course(self) -> Iterator[str]:
        run = self._run
        changes = (
            (run.path != self._space.paths[0], replace(run, path=self._space.paths[0]), f"on the {run.path} path"),
            (run.grouped, replace(run, grouped=False), "with a parameter group for each tensor"),
            (run.restore_before, replace(run, restore_before=0), "after the state is saved and restored"),
            (run.halve_lr_before, replace(run, halve_lr_before=0), "after lr is changed in param_groups"),
            (any(t.missing.any() for t in run.tracks), without_missing(run), "when a gradient is None"),
            (run.steps_before, without_state(run), f"from a loaded state, here after {run.steps_before:,} steps"),
        )
        yield from (f"only {says}" for applies, other, says in changes if applies and self._passes(other))
        step = self._mismatch.first_step if isinstance(self._mismatch, StepMismatch) else run.steps
        if step > 1 and self._passes(with_steps(run, range(step - 1))):
            yield f"right until step {step}"

    def hyperparameters(self) -> Iterator[str]:
        run = self._run
        for name, choices in self._space.hyperparameters.items() if not run.steps_before else ():
            default = min(choices) if name == "weight_decay" else choices[0]
            values = {**run.hyperparameters, name: default}
            # A small lr only hides a fault.
            is_other = name != "lr" and values != run.hyperparameters and not conflict(values)
            if is_other and self._passes(replace(run, hyperparameters=values)):
                yield f"only with {name}={run.hyperparameters[name]!r}; passes with {default!r}"

    def tensors(self) -> Iterator[str]:
        run = self._run
        if len(run.tracks) > 1:
            yield f"only with {len(run.tracks)} tensors or more"
        for number, track in enumerate(run.tracks):
            for name, says in (("layout", "parameter"), ("gradient_layout", "gradient")):
                if (layout := getattr(track, name)) != CONTIGUOUS and self._passes(
                    with_track(run, number, **{name: CONTIGUOUS})
                ):
                    yield f'only when the {says} has the layout "{layout}"'
            if not track.param.size:
                yield f"parameter {number} is empty"
            for axis, size in enumerate(track.param.shape):
                if size > 3 and self._passes(reshaped(self._triage.optimizer, run, number, window(axis, 0, size - 1))):
                    yield f"passes at {size - 1} elements{f' on axis {axis}' * (track.param.ndim > 1)}, fails at {size}"

    def dtypes(self) -> Iterator[str]:
        run, fmt = self._run, FORMATS["float32"]
        if run.format.roundoff > fmt.roundoff:
            case = run.case
            inputs = {name: array if array.dtype == bool else fmt.round(array) for name, array in case.inputs.items()}
            if self._passes(Trajectory.of(replace(case, dtype=fmt.name, inputs=inputs))):
                yield "the same numbers pass in float32"

    def remedy(self) -> Iterator[str]:
        if self._triage.subject.callee.origin is not None and self._mismatch.slot == "a gradient":
            yield 'if it is meant to overwrite gradients, say so with limits=Limits(in_place="gradients")'
        elif self._triage.subject.callee.origin is not None and self._mismatch.kind is Kind.CRASH:
            yield "if it isn't meant to take such input, say so with dtypes=, device= or limits="


def diagnose_steps(triage: StepTriage, space: Space, shrunk: Assessment, first_found: Assessment) -> tuple[str, ...]:
    it, notes = _Diagnosis(triage, space, shrunk, first_found), list[str]()
    with suppress(OutOfBudget):
        for step in (it.match, it.course, it.hyperparameters, it.tensors, it.dtypes, it.remedy):
            for note in step():
                notes.append(note)  # one by one: the budget may end at any of them
    return tuple(notes)

"""The search of one optimizer on one subject."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from diffcheck.case import Case
from diffcheck.errors import UsageError, require_known
from diffcheck.findings import fixture
from diffcheck.findings.finding import Finding, StepFinding
from diffcheck.findings.known_step_deviations import step_deviations_for
from diffcheck.frameworks.backends import own_step_subject
from diffcheck.frameworks.step_subject import StepSubject
from diffcheck.frameworks.subject import Subject
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.hyperparameters import completed, conflict
from diffcheck.optim.trajectory import Trajectory, state_shapes
from diffcheck.optim.variants import varied
from diffcheck.oracle.verdict import Kind
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.layouts import BROADCAST
from diffcheck.strategies.streams import ORDINARY_STREAM
from diffcheck.strategies.trajectories import GROUPS, LONG_RUN, NEW_RATE, Space, StepRecipe, essential_step_triggers

from .explore import Attempt, Budget
from .step_diagnose import diagnose_steps
from .step_generate import build_trajectory, step_recipes
from .step_shrink import shrink_steps
from .step_triage import StepTriage
from .triage import Assessment, quietly

MAX_STEPS = 100_000  # in a stored trajectory


@dataclass(frozen=True)
class StepSearch:
    triage: StepTriage
    space: Space
    conventions: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.triage.optimizer.name

    @property
    def subject(self) -> Subject:
        return self.triage.subject

    def attempts(self, dtype: str, budget: Budget) -> Iterator[Attempt]:
        fmt, seed = FORMATS[dtype], f"{budget.seed} {self.name} {dtype}"
        for recipe in step_recipes(self.space, fmt, seed, shares=self.subject.compiles, signatures=budget.signatures):

            def drawn_with(seed: int, recipe: StepRecipe = recipe) -> Case:
                return build_trajectory(self.triage.optimizer, fmt, replace(recipe, seed=seed), self.conventions).case

            is_ordinary = recipe.trigger.stream is ORDINARY_STREAM and (recipe.trigger.steps or 0) <= LONG_RUN
            shrink = partial(shrink_steps, self.triage, self.space)
            yield Attempt(drawn_with(recipe.seed), recipe.trigger.names, shrink, drawn_with if is_ordinary else None)

    def essential_triggers(self, dtype: str) -> set[str]:
        return {name for each in essential_step_triggers(self.space, FORMATS[dtype]) for name in each.names}

    def assess(self, case: Case, *, reported: Collection[tuple[Kind, str]] = ()) -> Assessment:
        return self.triage.assess(case, reported=reported)

    def write_up(self, assessment: Assessment, excuse: str | None = None) -> Finding:
        mismatches, triage = assessment.mismatches_of(excuse), self.triage
        return StepFinding(
            self.subject, assessment.case, mismatches, triage.precision, excuse, optimizer=triage.optimizer
        )

    def diagnose(self, shrunk: Assessment, first_found: Assessment) -> tuple[str, ...]:
        return diagnose_steps(self.triage, self.space, shrunk, first_found)

    def validated(self, case: Case, path: Path) -> Case:
        """The case, if it is a trajectory of this optimizer. Hyperparameters that it lacks take their defaults."""
        try:
            run = Trajectory.of(case)
            run = replace(run, hyperparameters=completed(self.triage.optimizer, run.hyperparameters))
            with quietly():
                _validate(self.triage.optimizer, self.space, run)
        except (ValueError, TypeError, IndexError) as error:
            raise fixture.damaged(path, error) from None
        except KeyError as error:
            raise fixture.damaged(path, f"a tensor has no {error.args[0]}") from None
        return run.case


def _validate(optimizer: Optimizer, space: Space, run: Trajectory) -> None:
    if not run.tracks or not 0 < run.steps <= MAX_STEPS:
        raise ValueError(f"it must have a parameter, and 1 to {MAX_STEPS:,} steps")
    counts = (run.steps_before, run.restore_before, run.halve_lr_before)
    if not all(type(count) is int and 0 <= count < 2**31 for count in counts):
        raise ValueError("steps are counted in whole numbers from 0 up")
    if run.path not in space.paths:
        require_known("path", str(run.path), map(str, space.paths))
    for track in run.tracks:
        shape, floats = track.param.shape, (track.param, track.gradients, *track.state.values())
        if any(array.dtype.name != run.dtype for array in floats) or track.missing.dtype != bool:
            raise ValueError(f"its arrays must be {run.dtype}, and those named missing bool")
        if (track.gradients.shape, track.missing.shape) != ((run.steps, *shape), (run.steps,)):
            raise ValueError(f"a parameter of shape {list(shape)} must have gradients of shape {[run.steps, *shape]}")
        if track.layout == BROADCAST or (len(optimizer.ranks) == 1 and len(shape) not in optimizer.ranks):
            raise ValueError(f"{optimizer.name} takes no parameter of that layout or rank")
        wanted = state_shapes(varied(optimizer, run.conventions), run, shape)
        if {name: array.shape for name, array in track.state.items()} != wanted:
            raise ValueError(f"a parameter of shape {list(shape)} must have the state {wanted}")


def space_of(optimizer: Optimizer, subject: StepSubject) -> Space:
    """Hyperparameters that the subject doesn't name stay at their defaults."""
    named = subject.callee.options
    choices = {k: v if named is None or k in named else v[:1] for k, v in optimizer.hyperparameters.items()}
    # Rprop's lr is only its first step size, and clipping takes tensors, not groups.
    senseless = [NEW_RATE] * ("step_size" in optimizer.state) + [GROUPS] * bool(optimizer.writes)
    events = [each for each in subject.events if each not in senseless]
    paths = optimizer.paths if subject.backend == "torch" and subject.callee.origin is None else (None,)
    return Space(choices, optimizer.ranks, events, paths, not subject.has_layouts, conflict)


def own_step_search(optimizer: Optimizer, backend: str, device: str, *, strict: bool = False) -> StepSearch:
    """For a backend's own version of an optimizer, which is held to that backend's convention."""
    if (subject := own_step_subject(optimizer, backend, device)) is None:
        raise UsageError(f"{optimizer.name} has no {backend} binding. Choose another backend.")
    triage = StepTriage(optimizer, subject, deviations=step_deviations_for(optimizer.name, backend), strict=strict)
    convention = optimizer.conventions.get(backend)
    return StepSearch(triage, space_of(optimizer, subject), (convention.name,) if convention else ())

"""Draws and shrinks the trajectories of an optimizer."""

import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget, Draw, Reach, Series
from diffcheck.errors import require_known
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.hyperparameters import completed, conflict
from diffcheck.optim.trajectory import Trajectory, state_shapes
from diffcheck.optim.variants import varied
from diffcheck.running.steps import StepSubject
from diffcheck.search.probe import Probe
from diffcheck.strategies.formats import FORMATS, Format
from diffcheck.strategies.layouts import BROADCAST
from diffcheck.strategies.streams import ORDINARY_STREAM
from diffcheck.strategies.trajectories import (
    DEFAULTS,
    GROUPS,
    LONG_RUN,
    NEW_RATE,
    UNUSUAL,
    Setup,
    Space,
    StepRecipe,
    StepTrigger,
    essential_step_triggers,
    rarer_step_triggers,
    realistic_step_triggers,
)

from .conditions import Conditions
from .drift import Drift
from .generate import build_trajectory, plain_recipes, step_recipes
from .simplify import TrajectorySimplifier

MAX_STEPS = 100_000  # in a stored trajectory
_STEPS_PER_JUDGEMENT = 16
_LEAST_RARER = 4
_SUMMED = 1024  # elements
_IN_SHADOW = 3  # times as dear as a rule of ours
_QUANTISED, _QUANTISED_STEPS = 4096, 6  # elements: optimizers leave the state of smaller tensors in full precision


@dataclass(frozen=True)
class TrajectorySource:
    optimizer: Optimizer
    space: Space
    shares_signatures: bool = False  # for a subject that compiles each one
    conventions: tuple[str, ...] = ()
    has_8_bit_state: bool = False
    drift: Drift | None = None  # for a subject whose small updates may have to add up

    def _sizes(self, elements: int) -> tuple[int, ...]:
        return (elements // 64, 64) if 2 in self.space.ranks else (elements,)

    def _case(self, fmt: Format, recipe: StepRecipe, seed: int) -> Case:
        return build_trajectory(self.optimizer, fmt, replace(recipe, seed=seed), self.conventions).case

    def draws(self, dtype: str, budget: Budget) -> Iterator[Draw]:
        fmt, seed = FORMATS[dtype], f"{budget.seed} {self.optimizer.name} {dtype}"
        for recipe in step_recipes(self.space, fmt, seed, shares=self.shares_signatures, signatures=budget.signatures):
            is_ordinary = recipe.trigger.stream is ORDINARY_STREAM and (recipe.trigger.steps or 0) <= LONG_RUN
            reseeded = partial(self._case, fmt, recipe)
            yield Draw(reseeded(recipe.seed), recipe.trigger.names, reseeded if is_ordinary else None)

    def reach(self, dtype: str, budget: Budget) -> Reach:
        fmt, seed = FORMATS[dtype], f"{budget.seed} {self.optimizer.name} {dtype} reach"
        triggers = rarer_step_triggers(self.space) if {1, 2} & set(self.space.ranks) else []
        count = max(math.ceil(len(triggers) * budget.reach / (3 if self.shares_signatures else 1)), _LEAST_RARER)
        recipes = plain_recipes(self.space, triggers[:count], seed)
        draws = (Draw(self._case(fmt, each, each.seed), each.trigger.names[:1]) for each in recipes)
        return Reach(draws, {each.names[0] for each in triggers})

    def _realistic_triggers(self) -> list[StepTrigger]:
        triggers = realistic_step_triggers(self.space)
        if not self.has_8_bit_state:
            return triggers
        # After a first step the allowance says little of such an optimizer. So the accuracy test takes all else too.
        triggers += [StepTrigger(Setup("unusual settings and decay", (), UNUSUAL), scale=0.02)]
        triggers += [
            StepTrigger(Setup(f"the event '{each}'", (), DEFAULTS), scale=0.0, event=each) for each in self.space.events
        ]
        sizes = self._sizes(_QUANTISED)
        return [replace(each, setup=replace(each.setup, sizes=sizes), steps=_QUANTISED_STEPS) for each in triggers]

    def series(self, dtype: str, budget: Budget) -> Iterator[Series]:
        fmt, seed = FORMATS[dtype], f"{budget.seed} {self.optimizer.name} {dtype} accuracy"
        recipes = plain_recipes(self.space, self._realistic_triggers(), seed)
        for number, recipe in enumerate(recipes[: budget.signatures if self.shares_signatures else None]):
            case = partial(lambda recipe, number: self._case(fmt, recipe, recipe.seed + number), recipe)
            yield Series(recipe.trigger.setup.name, case, shows_resolution=number < 2)
        if self.drift is not None and fmt.is_half:
            usual = {name: values[0] for name, values in self.space.hyperparameters.items()}
            like = Trajectory(self.optimizer.name, dtype, (), usual, conventions=self.conventions)
            yield from self.drift.series(like, self._sizes(_SUMMED), zlib.crc32(seed.encode()))

    def essential_triggers(self, dtype: str) -> set[str]:
        return {name for each in essential_step_triggers(self.space, FORMATS[dtype]) for name in each.names}

    def cost(self, case: Case) -> float:
        cost = 1.5 * (1 + Trajectory.of(case).steps // _STEPS_PER_JUDGEMENT)
        return cost * _IN_SHADOW if self.optimizer.is_users else cost

    def simplify(self, probe: Probe) -> None:
        TrajectorySimplifier(self.optimizer, self.space, probe).run()

    def conditions(self, probe: Probe) -> Iterator[str]:
        tried = Conditions(self.optimizer, self.space, probe)
        if probe.case.focus is not None:  # with other sizes, a statistic would pass or fail by chance
            return tried.hyperparameters()
        return itertools.chain(tried.course(), tried.hyperparameters(), tried.tensors())

    def validated(self, case: Case) -> Case:
        """Hyperparameters that it lacks take their defaults."""
        try:
            run = Trajectory.of(case)
        except KeyError as error:
            raise ValueError(f"a tensor has no {error.args[0]}") from None
        run = replace(run, hyperparameters=completed(self.optimizer, run.hyperparameters))
        _validate(self.optimizer, self.space, run)
        return run.case

    def admitted(self, case: Case) -> Case | None:
        case = self.validated(replace(case, options={k: v for k, v in case.options.items() if k != "path"}))
        run, space = Trajectory.of(case), self.space
        fits = all(value in space.hyperparameters[name] for name, value in run.hyperparameters.items())
        fits &= all(track.param.ndim in space.ranks for track in run.tracks)
        if not fits or run.steps_before or (space.contiguous and case.layouts):
            return None
        return replace(run, conventions=self.conventions).case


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
    is_senseless = {NEW_RATE: "step_size" in optimizer.state, GROUPS: bool(optimizer.writes)}
    events = [each for each in subject.events if not is_senseless.get(each)]
    paths = optimizer.paths if subject.has_kernels and not subject.is_users else (None,)
    return Space(choices, optimizer.ranks, events, paths, not subject.has_layouts, conflict)

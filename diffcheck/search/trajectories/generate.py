"""Turns a plan of triggers into trajectories."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import strategies as st

from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Track, Trajectory, state_after
from diffcheck.optim.variants import varied
from diffcheck.search.dealer import Dealer, deal
from diffcheck.strategies.formats import Format, Shape
from diffcheck.strategies.layouts import BROADCAST, repeat_along_some_axes
from diffcheck.strategies.trajectories import (
    DRAWN_STATE,
    GROUPS,
    LONG_RUN,
    MISSING,
    NEW_RATE,
    RESTORED,
    UNUSUAL,
    Setup,
    Space,
    StepRecipe,
    StepSignature,
    StepTrigger,
    draw_step_recipe,
    draw_step_signature,
    essential_step_triggers,
    step_plan,
)

_BATCH = 20
_WARM_UP = 3  # steps whose state is the drawn one
_SMALL_SIGNATURES = 4  # that a compiling subject gets when it has no budget


def _affordable_setups(space: Space, fmt: Format, seed: str, count: int) -> list[Setup]:
    # optax refuses a usual eps in float16.
    first = Setup(hyperparameters=UNUSUAL) if fmt.name == "float16" else Setup()
    others = list(dict.fromkeys(each.setup for each in essential_step_triggers(space, fmt) if each.setup != first))
    return [first, *random.Random(seed).sample(others, min(count - 1, len(others)))]


def step_recipes(space: Space, fmt: Format, seed: str, *, shares: bool, signatures: int | None) -> Iterator[StepRecipe]:
    """Recipes without end. A subject that compiles `shares` signatures: so many, or one for each setup."""
    dealer, triggers = Dealer(seed), step_plan(space, fmt, seed)
    # Each takes two compilations, of init and of the step.
    affordable = _affordable_setups(space, fmt, seed, (signatures + 1) // 2) if shares and signatures else None
    turns = itertools.cycle([each for each in affordable or () if not each.sizes])
    shared: dict[tuple[Setup, int], StepSignature] = {}
    uses: Counter[Setup] = Counter()

    def build(trigger: StepTrigger, draw: st.DrawFn) -> StepRecipe:
        if affordable and (trigger.setup not in affordable or trigger.setup == Setup()):
            trigger = replace(trigger, setup=next(turns))
        setup = trigger.setup
        key = (setup, uses[setup] % _SMALL_SIGNATURES if setup == Setup() and not affordable else 0)
        uses[setup] += 1
        if not shares or key not in shared:
            is_long = not shares and (trigger.steps or 0) > LONG_RUN
            shared[key] = draw_step_signature(
                draw, space, setup, 1 + (trigger.event in (MISSING, GROUPS)), 1 if is_long else 3
            )
        return draw_step_recipe(draw, space, shared[key], trigger)

    while True:
        yield from deal(dealer, [partial(build, trigger) for trigger in itertools.islice(triggers, _BATCH)])


def plain_recipes(space: Space, triggers: Sequence[StepTrigger], seed: str) -> list[StepRecipe]:
    """Contiguous, and with one tensor unless the trigger asks for more."""
    space = replace(space, contiguous=True)

    def build(trigger: StepTrigger, draw: st.DrawFn) -> StepRecipe:
        return draw_step_recipe(draw, space, draw_step_signature(draw, space, trigger.setup, 1, 1), trigger)

    return deal(Dealer(seed), [partial(build, trigger) for trigger in triggers])


def build_trajectory(optimizer: Optimizer, fmt: Format, recipe: StepRecipe, conventions: tuple[str, ...]) -> Trajectory:
    trigger, rng = recipe.trigger, np.random.default_rng(recipe.seed)
    steps, hyperparameters = trigger.steps or 1, recipe.signature.hyperparameters
    warm_up = _WARM_UP if trigger.event == DRAWN_STATE else 0

    def track(number: int, shape: Shape, layouts: tuple[str, str]) -> Track:
        stream = np.clip(trigger.stream.expand(rng, (warm_up + steps, *shape)), -fmt.max, fmt.max)
        if layouts[1] == BROADCAST:
            stream = np.stack(
                [repeat_along_some_axes(np.asarray(each), np.random.default_rng(number)) for each in stream]
            )
        state = state_after(varied(optimizer, conventions), stream[:warm_up], hyperparameters, fmt, recipe.steps_before)
        missing = np.zeros(steps, bool)
        if trigger.event == MISSING and number == recipe.seed % len(recipe.layouts):
            missing[rng.integers(max(steps - 1, 1))] = True
        param = fmt.round(rng.standard_normal(shape) * (trigger.scale or 0) + 0.0)
        return Track(param, fmt.round(stream[warm_up:]), missing, {k: fmt.round(v) for k, v in state.items()}, *layouts)

    tracks = tuple(map(track, itertools.count(), recipe.signature.shapes, recipe.layouts))
    restore, halve = (int(rng.integers(2, max(steps, 2) + 1)) for _ in range(2))
    restore, halve = restore if trigger.event == RESTORED else 0, halve if trigger.event == NEW_RATE else 0
    course = (trigger.path, recipe.steps_before, restore, halve, conventions, trigger.event == GROUPS)
    return Trajectory(optimizer.name, fmt.name, tracks, hyperparameters, *course)

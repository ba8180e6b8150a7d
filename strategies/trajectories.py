"""What a search of an optimizer must reach, and the recipes that reach it."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st

from .choices import pick, pick_seed
from .formats import Format, Shape
from .layouts import BROADCAST, CONTIGUOUS, LAYOUTS
from .streams import DRIFTING, ORDINARY_STREAM, SHRINKING, STEADY, hard_streams
from .triggers import BLOCK_EDGES, LONG, VERY_LONG
from .values import Values

MISSING, RESTORED, NEW_RATE, DRAWN_STATE = "missing gradient", "restored state", "changed lr", "drawn state"
GROUPS = "parameter groups"
DRAWN, DEFAULTS, UNUSUAL, UNDECAYED = "drawn", "defaults", "last options", "last options, no decay"
SWITCHED = "defaults, with every switch on"
LONG_RUN = 20  # steps
_COSTLY_AFTER = 116  # cases: a user's check gets that far in float32, the whole catalogue's default run doesn't
EMPTY_AT = {"empty first": 0, "empty in the middle": 1, "empty last": 2}  # of three tensors
_CHUNKS = (2048, 512, 4096, 768, 6144, 16_384, 65_536, 65_536 + 2048, 2049)  # of fused and multi-tensor kernels
_MANY_TENSORS = 40  # multi-tensor kernels take a few dozen in one launch
_LAYOUTS = (CONTIGUOUS,) * 8 + ("transposed", *LAYOUTS[1:])


@dataclass(frozen=True)
class Space:
    """Everything that one subject takes."""

    hyperparameters: Mapping[str, Sequence[Any]]
    ranks: Sequence[int]
    events: Sequence[str]
    paths: Sequence[str | None] = (None,)
    contiguous: bool = False
    conflict: Callable[[Mapping[str, Any]], str | None] = lambda values: None


@dataclass(frozen=True)
class Setup:
    """What a trigger asks of the shapes and hyperparameters: all that a compiler specialises on."""

    name: str = "small"
    sizes: Shape = ()  # of the first tensor's longest axes
    hyperparameters: str = DRAWN


@dataclass(frozen=True)
class StepTrigger:
    """A class of trajectories. Whatever is None is left for Hypothesis to draw."""

    setup: Setup = Setup()
    stream: Values = ORDINARY_STREAM
    steps: int | None = None
    scale: float | None = None  # of the parameters. Only next to 0 can a small update be seen.
    event: str | None = None
    path: str | None = None
    layouts: tuple[str, str] | None = None  # of the first parameter, and its gradient

    @property
    def names(self) -> tuple[str, ...]:
        asked = {
            self.setup.hyperparameters: self.setup.hyperparameters != DRAWN,
            "layouts": self.layouts is not None,
            "long run": (self.steps or 0) > LONG_RUN,
        }
        names = (self.setup.name, self.stream.trigger, self.event, self.path, *filter(asked.get, asked))
        return tuple(filter(None, names))


@dataclass(frozen=True)
class StepSignature:
    shapes: tuple[Shape, ...]
    hyperparameters: dict[str, Any]


@dataclass(frozen=True)
class StepRecipe:
    signature: StepSignature
    trigger: StepTrigger  # with nothing left to draw but the layouts
    layouts: tuple[tuple[str, str], ...]
    steps_before: int
    seed: int


def essential_step_triggers(space: Space, fmt: Format) -> list[StepTrigger]:
    usual, unusual = Setup(hyperparameters=DEFAULTS), Setup(hyperparameters=UNUSUAL)
    undecayed, matrix = Setup(hyperparameters=UNDECAYED), Setup("matrix", (5, 3))
    triggers = [StepTrigger(usual, steps=3, scale=0.0), StepTrigger(unusual, steps=8, scale=1.0)]
    triggers += [StepTrigger(steps=3, scale=1.0), StepTrigger(undecayed, SHRINKING, 8, 0.0)]
    triggers += [StepTrigger(stream=each, scale=0.0) for each in hard_streams(fmt) if each.essential]
    triggers += [StepTrigger(unusual, steps=1 if each == DRAWN_STATE else 3, event=each) for each in space.events]
    if not space.contiguous:
        pairs = (("transposed", CONTIGUOUS), (CONTIGUOUS, "transposed"), ("step 2", "step 2"))
        triggers += [StepTrigger(matrix, steps=2, scale=0.0, layouts=pair) for pair in pairs]
    triggers.append(StepTrigger(Setup("empty", (0,)), steps=2))
    plain = (CONTIGUOUS, CONTIGUOUS)
    for path in space.paths:
        edge = Setup("block edge", (257,))
        triggers.append(replace(StepTrigger(edge, steps=2, scale=0.0, path=path), layouts=plain))
    triggers.append(StepTrigger(Setup("long", (LONG,)), steps=2, scale=0.0))
    # Half types keep no digit of a long run's state.
    return [*triggers, StepTrigger(undecayed, STEADY, 200 if fmt.name == "float32" else 24, 0.0)]


def rarer_step_triggers(space: Space) -> list[StepTrigger]:
    """The likeliest to matter first."""
    plain, matrix = (CONTIGUOUS, CONTIGUOUS), 2 in space.ranks
    setups = [Setup(name, (0,), settings) for settings in (DEFAULTS, UNUSUAL) for name in EMPTY_AT]
    for size in _CHUNKS:
        sizes = (size // 32, 32) if matrix and size % 32 == 0 and (size % 3 == 0 or 1 not in space.ranks) else (size,)
        setups.append(Setup("whole chunks", sizes, UNDECAYED if size % 4096 else DRAWN))
    ordered = sorted(
        setups,
        key=lambda setup: (setup.name != "whole chunks" and setup.hyperparameters == UNUSUAL, setup.sizes > (2048,)),
    )
    return [StepTrigger(setup, steps=2, scale=0.0, layouts=plain) for setup in ordered]


def realistic_step_triggers(space: Space) -> list[StepTrigger]:
    """For the accuracy test. Next to 0 an update shows whole, and further away the rounding of the parameter does."""
    sizes = (12, 40) if 2 in space.ranks else (480,)
    usual, unusual = Setup("usual settings", sizes, DEFAULTS), Setup("unusual settings", sizes, UNDECAYED)
    return [
        StepTrigger(usual, steps=4, scale=0.0),
        StepTrigger(unusual, steps=4, scale=0.0),
        StepTrigger(usual, DRIFTING, steps=4, scale=0.02),
        StepTrigger(Setup("drawn settings", sizes), steps=4, scale=0.02),
    ]


def _further_triggers(space: Space, fmt: Format, rng: random.Random) -> list[StepTrigger]:
    hard = [StepTrigger(stream=each) for each in hard_streams(fmt) if not each.essential]
    shaped = [StepTrigger(Setup("block edge", (size,)), steps=2) for size in (256, *rng.sample(BLOCK_EDGES, 4))]
    shaped += [StepTrigger(Setup("matrix", (33, 18)), steps=2), StepTrigger(Setup("many tensors"), steps=1)]
    shaped += [StepTrigger(stream=DRIFTING, steps=60, scale=0.0)]
    events = [StepTrigger(event=each) for each in [*space.events] * 3]
    ordinary = [StepTrigger(scale=scale) for scale in (1.0, 0.0, 100.0, 1e-4) * 3]
    rows = itertools.zip_longest(rng.sample(hard, len(hard)), ordinary, events, shaped)
    return [trigger for row in rows for trigger in row if trigger is not None]


def _endless_triggers(space: Space, fmt: Format, rng: random.Random) -> Iterator[StepTrigger]:
    yield from essential_step_triggers(space, fmt)
    while True:
        yield from _further_triggers(space, fmt, rng)
        for stream in rng.sample(hard_streams(fmt), len(hard_streams(fmt))):
            yield StepTrigger(stream=stream, event=rng.choice([None, *space.events]))


def step_plan(space: Space, fmt: Format, seed: str) -> Iterator[StepTrigger]:
    """Triggers without end: the essential ones, then every other, then hard streams crossed with events."""
    triggers = _endless_triggers(space, fmt, random.Random(seed))
    yield from itertools.islice(triggers, _COSTLY_AFTER)
    if 1 in space.ranks:  # as a matrix, a careless product with itself would take 20 GB
        yield StepTrigger(Setup("very long", (VERY_LONG,)), steps=1, scale=0.0)
    yield StepTrigger(Setup(hyperparameters=SWITCHED), STEADY, 1300 if fmt.name == "float32" else 300, 0.0)
    yield from triggers


def _draw_shape(draw: st.DrawFn, space: Space, sizes: Shape) -> Shape:
    rank = pick(draw, [rank for rank in space.ranks if len(sizes) <= rank <= (2 if sizes else rank)])
    beside = (2, 3, 1) if sizes or rank > 2 else (3, 2, 4, 5, 1, 6)
    shape = (*sizes, *(pick(draw, beside) for _ in range(rank - len(sizes))))
    return shape[:: pick(draw, (1, -1))] if sizes else shape


def _value(draw: st.DrawFn, name: str, choices: Sequence[Any], mode: str) -> Any:
    if mode == DRAWN:
        return pick(draw, choices)
    if mode == UNDECAYED and name in ("weight_decay", "dampening"):  # a gradient stays steady, and Nesterov is allowed
        return min(choices)
    return choices[0] if mode == DEFAULTS or (mode == SWITCHED and not isinstance(choices[0], bool)) else choices[-1]


def _draw_hyperparameters(draw: st.DrawFn, space: Space, mode: str) -> dict[str, Any]:
    values = {name: choices[0] for name, choices in space.hyperparameters.items()}
    for name, choices in space.hyperparameters.items():
        changed = values | {name: _value(draw, name, choices, mode)}
        values = values if space.conflict(changed) else changed
    return values


def draw_step_signature(draw: st.DrawFn, space: Space, setup: Setup, least: int, most: int) -> StepSignature:
    """With `least` to `most` tensors, unless the setup says."""
    if setup.name in EMPTY_AT:
        shapes = [_draw_shape(draw, space, setup.sizes if place == EMPTY_AT[setup.name] else ()) for place in range(3)]
        return StepSignature(tuple(shapes), _draw_hyperparameters(draw, space, setup.hyperparameters))
    if setup.name == "whole chunks":  # with a second tensor, whose chunks start where the first one's end
        first = setup.sizes if len(setup.sizes) in space.ranks else (*setup.sizes, 1)
        return StepSignature(
            (first, _draw_shape(draw, space, ())), _draw_hyperparameters(draw, space, setup.hyperparameters)
        )
    count = {"many tensors": _MANY_TENSORS, "empty": 2}.get(setup.name) or pick(draw, (1, 2, 1, 1, 3))
    count = count if setup.name in ("many tensors", "empty") else min(max(count, least), most)
    shapes = [_draw_shape(draw, space, setup.sizes if position == 0 else ()) for position in range(count)]
    return StepSignature(tuple(shapes), _draw_hyperparameters(draw, space, setup.hyperparameters))


def draw_step_recipe(draw: st.DrawFn, space: Space, signature: StepSignature, trigger: StepTrigger) -> StepRecipe:
    is_single = trigger.event == DRAWN_STATE
    steps = trigger.steps or pick(draw, (1, 2, 1) if is_single else (3, 2, 4) if trigger.event else (2, 3, 2, 7, 3))
    scale = pick(draw, (0.0, 1.0, 0.0, 0.01)) if trigger.scale is None else trigger.scale
    drawn = replace(trigger, steps=steps, scale=scale, path=trigger.path or pick(draw, space.paths))

    def layout(is_written: bool) -> str:
        chosen = CONTIGUOUS if space.contiguous or trigger.layouts else pick(draw, _LAYOUTS)
        return CONTIGUOUS if is_written and chosen == BROADCAST else chosen

    layouts = [(layout(True), layout(False)) for _ in signature.shapes]
    layouts[:1] = [trigger.layouts] if trigger.layouts and not space.contiguous else layouts[:1]
    steps_before = pick(draw, (100_000, 1, 4, 30, 1000, 5_000_000)) if is_single else 0
    return StepRecipe(signature, drawn, tuple(layouts), steps_before, pick_seed(draw))

"""Turns a plan of triggers into cases."""

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from hypothesis import strategies as st

from diffcheck.core.case import Case, Value
from diffcheck.core.slot import OUTPUT, Role, Slot
from diffcheck.errors import Refused
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.blocks import Blocks, is_large
from diffcheck.search.dealer import Dealer, deal
from diffcheck.strategies.domain import Domain, option_value
from diffcheck.strategies.formats import FORMATS, Array, Format, Shape
from diffcheck.strategies.recipes import Recipe, draw_recipe
from diffcheck.strategies.signatures import Signature, draw_signature
from diffcheck.strategies.spec import Input
from diffcheck.strategies.triggers import Extent, Trigger, essential_triggers, plan

from .rare import with_usual_ids

_ANY = Trigger()
_BATCH = 40
_RENEWED_EVERY = 12
_MOST_IN_TURN = 16  # small signatures at a time; a longer round would push each out of the compiler's cache unused
_TOP_UP = 8  # for the cases that turned out to be undecided


@dataclass(frozen=True)
class Dealt:
    recipe: Recipe
    choices: tuple[int, ...]  # what makes Hypothesis build the recipe again


_TOO_BIG = re.compile("array is too big|Maximum allowed")  # in NumPy's words


def output_shapes(op: Op, case: Case) -> dict[Slot, Shape]:
    forward = with_usual_ids(op.domain, case.with_upstream())
    if op.rows and is_large(op, forward):
        return {OUTPUT: Blocks(op, forward).output_shape()}
    if (shapes := op.shapes(forward)) is not None:
        return shapes
    try:
        return {slot: each.shape for slot, each in evaluate(op, forward).items() if slot.role is Role.OUTPUT}
    except (MemoryError, OverflowError, ValueError) as error:
        if not case.options or (isinstance(error, ValueError) and not _TOO_BIG.match(str(error))):
            raise
        options = ", ".join(f"{name}={value!r}" for name, value in case.options.items())
        raise Refused(f"{op.name} with {options} is too large to compute ({error}). Give smaller options.") from None


def value_of(each: Input, array: Array, layout: str) -> Value:
    return Value.of(array, layout, needs_gradient=not each.is_fixed, is_state=each.is_state)


def with_upstream_of(recipe: Recipe, op: Op, case: Case) -> Case:
    upstream = recipe.upstream([(shape, op.format_of(case, slot)) for slot, shape in output_shapes(op, case).items()])
    arriving = zip(Slot.numbered(Role.UPSTREAM, len(upstream)), upstream, strict=True)
    return replace(case, values={**case.values, **{slot: Value.of(g, recipe.upstream_layout) for slot, g in arriving}})


def build_case(op: Op, recipe: Recipe, *, gradients: bool = True, layouts: bool = True) -> Case:
    if not op.domain.has_room(recipe.signature.sizes):
        raise Refused("these sizes leave its integers no room")
    pairs = zip(op.domain.inputs, recipe.inputs().values(), strict=True)
    values = {Slot.input(each.name): value_of(each, array, recipe.layouts[each.name]) for each, array in pairs}
    options = {name: option_value(value, recipe.fmt) for name, value in recipe.signature.options.items()}
    case = Case(op.name, recipe.fmt.name, values, options)
    case = with_upstream_of(recipe, op, case) if gradients else case
    return case if layouts else case.contiguous()


def first_recipe(domain: Domain, dtype: str, trigger: Trigger = _ANY) -> Recipe:
    """The first choice of everything: small, contiguous, with default options."""
    first = cast(st.DrawFn, lambda indices: 0)  # not through Hypothesis, which may be running already
    return draw_recipe(first, domain, FORMATS[dtype], draw_signature(first, domain, trigger.extent), trigger)


def ordinary_case(op: Op, dtype: str, *, gradients: bool = True, trigger: Trigger = _ANY) -> Case:
    """What fails here fails everywhere."""
    return build_case(op, first_recipe(op.domain, dtype, trigger), gradients=gradients)


def _affordable_extents(domain: Domain, fmt: Format, seed: str, count: int) -> list[Extent]:
    extents = list(dict.fromkeys(trigger.extent for trigger in essential_triggers(domain, fmt)))[1:]
    return random.Random(seed).sample(extents, min(count, len(extents)))


@dataclass(frozen=True)
class Sharing:
    """How cases share signatures, for a subject that compiles each one."""

    small: int  # signatures that the cases of small extent take in turn; every other extent has one
    others: int | None  # how many other extents to try at all; None means every one
    renewed_after: int  # cases; from then on small signatures are renewed often, as these may decide nothing

    def whose_turn(self, uses: int, progress: float) -> int:
        """The small signature for the next case. Many are taken in groups, each for its part of the search."""
        in_turn = min(self.small, _MOST_IN_TURN)
        return (uses % in_turn + in_turn * int(progress * math.ceil(self.small / in_turn))) % self.small


def recipes(
    domain: Domain, fmt: Format, seed: str, wanted: int, sharing: Sharing | None = None, start: int = 0
) -> Iterator[Dealt]:
    """Recipes without end, of which about `wanted` will be used."""
    dealer = Dealer(seed)
    triggers: Iterator[Trigger] = itertools.islice(plan(domain, fmt, seed), start, None)
    if sharing is not None and sharing.others is not None:
        affordable = [Extent(), *_affordable_extents(domain, fmt, seed, sharing.others)]
        triggers = (trigger for trigger in triggers if trigger.extent in affordable)
    shared: dict[object, tuple[Signature, list[int]]] = {}
    uses: Counter[Extent] = Counter()

    def build(trigger: Trigger, draw: st.DrawFn) -> Dealt:
        key: object = trigger.extent
        if sharing is not None and trigger.extent == Extent():
            key = (
                sharing.whose_turn(uses[trigger.extent], uses.total() / wanted),
                max((uses.total() - sharing.renewed_after) // _RENEWED_EVERY, -1),
            )
        uses[trigger.extent] += 1
        if sharing is None or key not in shared:
            shared[key] = draw_signature(draw, domain, trigger.extent), dealer.choices
        signature, signature_choices = shared[key]
        dealer.start_over()
        recipe = draw_recipe(draw, domain, fmt, signature, trigger)
        return Dealt(recipe, (*signature_choices, *dealer.choices))

    for count in itertools.chain([_BATCH] * math.ceil(wanted / _BATCH), itertools.repeat(_TOP_UP)):
        yield from deal(dealer, [partial(build, trigger) for trigger in itertools.islice(triggers, count)])

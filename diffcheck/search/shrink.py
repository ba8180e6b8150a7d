"""Shrinks a failure, and says what it depends on."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import suppress

from diffcheck.core.protocols import Draw, Oracle, Source
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Assessment, Kind
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.layouts import CONTIGUOUS

from .probe import OutOfBudget, Probe

_RECIPE_BUDGET, _ARRAY_BUDGET, _DIAGNOSIS_BUDGET = 25, 600, 150
_MOST_CONFIRMED = 11
_FLOAT32 = FORMATS["float32"]


def shrink(
    source: Source, oracle: Oracle, found: Assessment, draw: Draw | None = None, deadline: float = math.inf
) -> Assessment:
    """The simplest case that fails as the first error of `found` does, confirmed with every sample."""
    probe, key = Probe(source, oracle, found, _RECIPE_BUDGET, deadline), found.errors[0].key
    if draw is not None and draw.shrink_recipe is not None:
        draw.shrink_recipe(probe)
    probe.budget = _ARRAY_BUDGET
    with suppress(OutOfBudget):
        source.simplify(probe)
    for candidate in reversed(probe.failures[-_MOST_CONFIRMED:]):
        assessment = oracle.assess(candidate)
        if any(each.key == key for each in assessment.errors):
            return assessment.led_by(key)
    return found


def _having(slot: Slot, layout: str) -> str:
    if slot.role is Role.INPUT and slot.number is not None:  # an optimizer's parameter, or its gradients
        return f'the {slot.name.removesuffix("s")} has the layout "{layout}"'
    return f"{slot} is transposed" if layout == "transposed" else f'{slot} has the layout "{layout}"'


def _common_conditions(oracle: Oracle, probe: Probe) -> Iterator[str]:
    case = probe.case
    for slot, layout in case.layouts.items():
        if probe.passes(case.with_value(slot, layout=CONTIGUOUS)):
            yield f"only when {_having(slot, layout)}"
    is_narrow = case.format.roundoff > _FLOAT32.roundoff and _FLOAT32.name in oracle.dtypes
    if is_narrow and probe.passes(case.converted(_FLOAT32)):
        yield "the same numbers pass in float32"


def diagnose(
    source: Source, oracle: Oracle, shrunk: Assessment, first_found: Assessment, deadline: float = math.inf
) -> tuple[str, ...]:
    """Varies the minimal case, one thing at a time."""
    probe, notes = Probe(source, oracle, shrunk, _DIAGNOSIS_BUDGET, deadline), list(oracle.explain(shrunk, first_found))
    with suppress(OutOfBudget):
        for note in itertools.chain(_common_conditions(oracle, probe), source.conditions(probe)):
            notes.append(note)  # one by one: the budget may end at any of them
    if source.cost(shrunk.case) == math.inf:
        notes.append("the case is too large to shrink; a check at smaller sizes may find a minimal one")
    elif time.monotonic() > deadline:
        notes.append("the time ran out, so the case may not be the smallest")
    if oracle.subject.is_users and probe.mismatch.kind is Kind.CRASH:
        notes.append("if it isn't meant to take such input, say so with dtypes=, device= or limits=")
    return tuple(notes)

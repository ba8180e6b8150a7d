"""Shrinks a failure twice: Hypothesis shrinks its recipe, then its arrays are simplified."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from hypothesis import strategies as st

from diffcheck.case import Case
from diffcheck.frameworks.subject import Subject
from diffcheck.oracle.verdict import Mismatch
from diffcheck.strategies.choices import pick
from diffcheck.strategies.recipes import Recipe, draw_recipe
from diffcheck.strategies.signatures import draw_signature
from diffcheck.strategies.triggers import Extent, Trigger

from . import dealer
from .generate import Dealt, build_case
from .simplify import Simplifier
from .triage import Assessment, Triage

# Budgets count evaluations, not seconds, so that a seed gives the same finding everywhere.
RECIPE_BUDGET = 25
ARRAY_BUDGET = 600
_COMPILE_COST = 8
_ELEMENTS_PER_EVALUATION = 4000
_ELEMENTS_PER_HUGE_EVALUATION = 2**20  # at production sizes the budget lasts for a few evaluations only
_CLEARLY = 4.0  # times what is allowed, unless the failure was found closer than that


class OutOfBudget(Exception):
    pass


def case_size(case: Case) -> int:
    return sum(array.size for array in case.args)


class Assesses(Protocol):
    @property
    def subject(self) -> Subject: ...

    def assess(self, case: Case, *, quick: bool = False) -> Assessment: ...


class Probe:
    """Asks whether variants of a case fail as it did, within a budget."""

    def __init__(
        self, triage: Assesses, original: Mismatch, budget: int, cost: Callable[[Case], int] = lambda case: 1
    ) -> None:
        self._cost = cost
        self._triage, self._original, self.budget = triage, original, budget
        self._compiled: set[str] = set()
        self._seen: dict[int, Mismatch | None] = {}
        self.failures: list[Case] = []

    def assess(self, case: Case) -> Assessment:
        if self.budget <= 0:
            raise OutOfBudget
        signature = repr((case.dtype, [array.shape for array in case.args], case.options))
        self.budget -= self._cost(case) + min(case_size(case) // _ELEMENTS_PER_EVALUATION, 3)
        self.budget -= case_size(case) // _ELEMENTS_PER_HUGE_EVALUATION
        self.budget -= _COMPILE_COST if self._triage.subject.compiles and signature not in self._compiled else 0
        self._compiled.add(signature)
        return self._triage.assess(case, quick=True)

    def fails(self, case: Case) -> Mismatch | None:
        key = hash((repr((case.options, case.layouts)), *((a.shape, a.tobytes()) for a in case.arrays.values())))
        if key not in self._seen:
            margin = min(_CLEARLY, self._original.excess)
            same = (each for each in self.assess(case).errors if each.key == self._original.key)
            self._seen[key] = next((each for each in same if each.excess >= margin), None)
            self.failures += [case] if self._seen[key] else []
        return self._seen[key]


def _shrink_recipe(triage: Triage, dealt: Dealt, case: Case, probe: Probe) -> Case:
    original = dealt.recipe
    hardest = original.trigger
    triggers = (Trigger(), replace(hardest, extent=Extent()), Trigger(hardest.extent), hardest)

    def build(draw: st.DrawFn) -> Recipe:
        trigger = pick(draw, triggers)
        signature = draw_signature(draw, original.domain, trigger.extent)
        return draw_recipe(draw, original.domain, original.fmt, signature, trigger, original.seed)

    best = case

    def fails(recipe: Recipe) -> bool | None:
        nonlocal best
        candidate = build_case(triage.op, recipe, gradients=bool(case.upstream), layouts=triage.subject.has_layouts)
        candidate = replace(candidate, tight=case.tight)
        try:
            failed = case_size(candidate) <= case_size(case) and probe.fails(candidate) is not None
        except OutOfBudget:
            return None
        best = candidate if failed and case_size(candidate) <= case_size(best) else best
        return failed

    dealer.shrink(build, (len(triggers) - 1, *dealt.choices), fails)
    return best


def shrink(triage: Triage, found: Assessment, dealt: Dealt | None = None) -> Assessment:
    """The simplest case that fails as the first error of `found` does, confirmed with every sample."""
    target = found.errors[0]
    probe, case = Probe(triage, target, RECIPE_BUDGET), found.case
    if dealt is not None:
        case = _shrink_recipe(triage, dealt, case, probe)
    probe.budget = ARRAY_BUDGET
    with suppress(OutOfBudget):
        Simplifier(triage.op, case, probe.fails(case) or target, probe.fails).run()
    return confirmed(triage, found, probe)


def confirmed(triage: Assesses, found: Assessment, probe: Probe) -> Assessment:
    """The last of the probe's failures that every sample bears out."""
    key = found.errors[0].key
    for candidate in probe.failures[:-12:-1]:
        if candidate is found.case:
            break
        assessment = triage.assess(candidate)
        if any(each.key == key for each in assessment.errors):
            assessment.errors.sort(key=lambda each: each.key != key)
            return assessment
    return found

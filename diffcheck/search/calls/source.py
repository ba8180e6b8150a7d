"""Draws and shrinks the calls of an op: one of the catalogue, or a user's `Spec`."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from hypothesis import strategies as st

from diffcheck.core.case import Case
from diffcheck.core.pattern import Calling
from diffcheck.core.protocols import Budget, Draw, Reach, Series
from diffcheck.ops.declaration import Op
from diffcheck.oracle.blocks import footprint, is_large
from diffcheck.running.subject import Subject
from diffcheck.search import dealer
from diffcheck.search.probe import ELEMENTS_PER_HUGE_JUDGEMENT, OutOfBudget, Probe
from diffcheck.strategies.choices import pick
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.recipes import Recipe, draw_recipe
from diffcheck.strategies.signatures import draw_signature
from diffcheck.strategies.triggers import Extent, Trigger, essential_triggers
from diffcheck.strategies.values import ORDINARY

from .conditions import Conditions
from .generate import Dealt, Sharing, build_case, recipes
from .reach import CallReach
from .realistic import realistic_series
from .simplify import CallSimplifier
from .steering import Steering
from .stored import admits, validated

_WORK_PER_EXAMPLE = 200.0  # steps of a user's reference, to be spent on costly cases
_CHEAPEST_TIMES = 4
_WORK_PER_JUDGEMENT, _AT_A_GLANCE = 20, 20  # steps; how many times quicker that is
_LARGEST_SHRUNK = 2**25  # elements in an array of the reference; beyond, each try may take minutes


@dataclass
class CallSource:
    op: Op
    subject: Subject
    gradients: bool = True

    def _case(self, recipe: Recipe, seed: int | None = None) -> Case:
        recipe = recipe if seed is None else replace(recipe, seed=seed)
        gradients = self.gradients and self.subject.route.has_upstream
        return build_case(self.op, recipe, gradients=gradients, layouts=self.subject.has_layouts)

    def _recipes(self, dtype: str, budget: Budget) -> Iterator[Dealt]:
        op, sharing = self.op, None
        if self.subject.compiles:
            small = (2 + len(op.domain.options)) * (1 + budget.examples // 100)
            small = small if budget.signatures is None else (budget.signatures + 1) // 2
            others = None if budget.signatures is None else budget.signatures - small
            sharing = Sharing(small, others, renewed_after=budget.examples * 3 // 2 + 10)
        seed = f"{budget.seed} {op.name} {dtype}"
        return recipes(op.domain, FORMATS[dtype], seed, budget.examples, sharing, budget.start)

    def _affordable(self, dealt: Iterable[Dealt], budget: Budget) -> Iterator[Dealt]:
        """Only a few of those for which a user's reference takes long."""
        left, least = budget.examples * _WORK_PER_EXAMPLE, _CHEAPEST_TIMES * self.op.work({})
        for each in dealt:
            work = self.op.work(each.recipe.signature.sizes)
            if work > max(self.op.most_work, least):
                if work > left:
                    continue
                left -= work + _WORK_PER_EXAMPLE * 5
            yield each

    def _draw(self, dealt: Dealt) -> Draw:
        trigger = dealt.recipe.trigger
        is_ordinary = trigger.values.trigger == ORDINARY.trigger and trigger.mask is None
        reseeded = partial(self._case, dealt.recipe) if is_ordinary else None
        return Draw(self._case(dealt.recipe), trigger.names, reseeded, partial(self._shrink_recipe, dealt))

    def _planned(self, dtype: str, budget: Budget) -> Iterator[Draw]:
        return map(self._draw, self._affordable(self._recipes(dtype, budget), budget))

    def draws(self, dtype: str, budget: Budget) -> Iterator[Draw]:
        planned = self._planned(dtype, budget)
        return Steering(self.op.domain, budget.seed).among(planned) if budget.steers else planned

    @cached_property
    def _reach(self) -> CallReach:
        return CallReach(self.op, self.subject, self._case)

    def reach(self, dtype: str, budget: Budget) -> Reach:
        return self._reach(dtype, budget)

    def series(self, dtype: str, budget: Budget) -> Iterator[Series]:
        if self.op.knows != "shapes" and not self.subject.route.has_tangents:
            yield from realistic_series(self.op, dtype, budget, self.subject, gradients=self.gradients)

    def _shrink_recipe(self, dealt: Dealt, probe: Probe) -> None:
        """By Hypothesis, from the choices that made it."""
        original, first, hardest = dealt.recipe, probe.case, dealt.recipe.trigger
        triggers = (Trigger(), replace(hardest, extent=Extent()), Trigger(hardest.extent), hardest)

        def build(draw: st.DrawFn) -> Recipe:
            trigger = pick(draw, triggers)
            signature = draw_signature(draw, original.domain, trigger.extent)
            return draw_recipe(draw, original.domain, original.fmt, signature, trigger, original.seed)

        def fails(recipe: Recipe) -> bool | None:
            candidate = replace(self._case(recipe), tight=first.tight)
            try:
                if candidate.size <= probe.case.size:
                    return probe.accept(candidate)
                return candidate.size <= first.size and probe.fails(candidate) is not None
            except OutOfBudget:
                return None

        dealer.shrink(build, (len(triggers) - 1, *dealt.choices), fails)

    def essential_triggers(self, dtype: str) -> set[str]:
        return {name for each in essential_triggers(self.op.domain, FORMATS[dtype]) for name in each.names}

    def cost(self, case: Case) -> float:
        work = self.op.work_of(case)
        largest = footprint(self.op, case) if self.op.rows and is_large(self.op, case) else 0
        if largest > _LARGEST_SHRUNK:
            return math.inf
        hidden = max(largest - case.size, 0)  # such as attention's scores
        steps = min(work, self.op.most_work) + work / _AT_A_GLANCE
        return 1 + steps / _WORK_PER_JUDGEMENT + hidden // ELEMENTS_PER_HUGE_JUDGEMENT

    def simplify(self, probe: Probe) -> None:
        CallSimplifier(self.op, probe).run()

    def conditions(self, probe: Probe) -> Iterator[str]:
        tried = Conditions(self.op, probe)
        if probe.case.focus is not None:  # with other sizes or values, a statistic would pass or fail by chance
            return tried.options()
        if probe.case.twins or probe.case.pattern.calling is Calling.POISONED:  # any change would undo the pattern
            return itertools.chain(tried.calling(), tried.options())
        return itertools.chain(tried.calling(), tried.options(), tried.sizes(), tried.values())

    def validated(self, case: Case) -> Case:
        return validated(self.op, case)

    def admitted(self, case: Case) -> Case | None:
        if list(case.inputs) != [each.name for each in self.op.domain.inputs]:
            return None
        if not admits(self.op.domain, case := self.validated(case)):
            return None
        return case if self.gradients else case.with_upstream()

"""The rarer cases: other ways of calling, rare options, and the sizes on which kernels dispatch."""

import itertools
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from hypothesis import strategies as st

from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget, Draw, Reach
from diffcheck.errors import Refused
from diffcheck.ops.declaration import Op
from diffcheck.oracle.blocks import is_large
from diffcheck.oracle.judge import Trial
from diffcheck.running.constants import constants_of
from diffcheck.running.gpu_errors import is_out_of_memory
from diffcheck.running.subject import Subject
from diffcheck.search.dealer import Dealer, deal
from diffcheck.strategies.discrete import HIGH_IDS
from diffcheck.strategies.domain import is_batch
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.recipes import Recipe, draw_recipe
from diffcheck.strategies.signatures import draw_signature
from diffcheck.strategies.sizes import LARGEST_ALLOWED, Tier, dispatched_sizes, empty_sizes, load
from diffcheck.strategies.spec import BATCH, SpecError
from diffcheck.strategies.triggers import LONG, Extent, Trigger, block_edges
from diffcheck.strategies.values import ORDINARY, Values, round_numbers

from .generate import first_recipe
from .pace import Pace
from .patterns import Named, Patterns

# Costs are counted in elements, so that a seed gives the same cases everywhere.
_OF_A_CASE, _OF_A_COMPILATION, _OF_A_STEP = 8000, 300_000, 250
_BY_DIFFERENCES = 8  # times as much, where finite differences must judge a case
_AMPLE = 0.3  # of the usual reach; from there on, the first tier is not cut
_COSTLIEST, _OVERDRAFT = 2**22, 4  # of one case: in all, and in the funds of its tier
_FOR_PATTERNS = 1_000_000
_SLOWEST, _ALL_SLOW = 1.0, 2.0  # seconds: of one case, and of all in one dtype
_BATCH = 40


def _plain(extent: Extent, values: Values = ORDINARY, ids: str = HIGH_IDS) -> Trigger:
    return Trigger(extent, values, ids=ids, upstream="random", is_plain=True)


@dataclass
class CallReach:
    op: Op
    subject: Subject
    build: Callable[[Recipe], Case]
    _pace: Pace | None = field(default=None, init=False)  # that of the first dtype serves all
    _far_is_slow: bool = field(default=False, init=False)

    @cached_property
    def _constants(self) -> list[int]:
        callee = self.subject.callee
        return constants_of(callee.function, callee.backward) if self.subject.is_users else []

    def _recipes(self, triggers: Sequence[Trigger], dtype: str, seed: str) -> Iterator[Recipe]:
        domain, dealer = self.op.domain, Dealer(seed)

        def drawn(trigger: Trigger, draw: st.DrawFn) -> Recipe | None:
            with suppress(SpecError):  # these sizes and options don't go together
                return draw_recipe(draw, domain, FORMATS[dtype], draw_signature(draw, domain, trigger.extent), trigger)
            return None

        for start in range(0, len(triggers), _BATCH):
            yield from filter(None, deal(dealer, [partial(drawn, each) for each in triggers[start : start + _BATCH]]))

    def _cases(self, recipes: Iterable[Recipe]) -> Iterator[tuple[Recipe, Case]]:
        for recipe in recipes:
            with suppress(Refused):
                yield recipe, self.build(recipe)

    def _cost(self, sizes: Mapping[str, int]) -> float:
        fixed = _OF_A_COMPILATION if self.subject.compiles else _OF_A_CASE
        by_differences = self.subject.route.has_tangents or self.op.knows == "shapes"
        cost = fixed + max(load(self.op.domain, sizes), self.op.plain_work(sizes) * _OF_A_STEP)
        return cost * _BY_DIFFERENCES if by_differences else cost

    def _run_at(self, dtype: str, sizes: Mapping[str, int]) -> None:
        domain = self.op.domain
        wanted = tuple((BATCH if is_batch(x) else x, domain.nearest(x, size)) for x, size in sizes.items())
        try:
            Trial(self.subject, self.build(first_recipe(domain, dtype, _plain(Extent("ones", wanted)))))
        except Exception as error:
            if not isinstance(error, Refused | SpecError) and not is_out_of_memory(error):
                raise

    def _affordable(self, tiers: Sequence[Tier], budget: Budget, rng: random.Random) -> Iterator[Extent]:
        """From each tier the cheaper ones, more or less. With a small budget, chance decides which."""
        chance = 3 if budget.reach > _AMPLE else 50
        for place, tier in enumerate(tiers):
            left = tier.funds * (max(budget.reach, 1) if budget.reach > _AMPLE and not place else budget.reach)
            costs = [(self._cost(dict(each.sizes)), each) for each in tier.extents]
            for cost, extent in sorted(costs, key=lambda pair: pair[0] * chance ** rng.random()):
                if cost <= min(_COSTLIEST, _OVERDRAFT * tier.funds) and (
                    cost <= left or rng.random() < 2 * left / cost
                ):
                    left -= cost
                    yield extent

    def _in_time(self, extents: Iterable[Extent], pace: Pace) -> Iterator[Extent]:
        spent = 0.0
        for extent in extents:
            is_timed = not self.subject.compiles and (self.subject.is_users or extent.largest > LONG)
            seconds = pace.seconds(dict(extent.sizes)) if is_timed else 0.0
            if seconds <= min(_SLOWEST, max(_ALL_SLOW - spent, _SLOWEST / 50)):
                spent += seconds
                yield extent

    def _with_rare_options(self, dtype: str, seed: str, rng: random.Random) -> Named:
        rare = self.op.domain.rare
        chosen: list[tuple[tuple[str, object], ...]] = [
            ((name, value),) for name, values in rare.items() for value in values
        ]
        chosen += [tuple((x, rng.choice(values)) for x, values in rare.items()) for _ in range(4 * len(rare) - 4)]
        rng.shuffle(chosen)
        kinds = (ORDINARY,) if self.subject.compiles else (ORDINARY, Values("ties", round_numbers, 3), ORDINARY)
        triggers = [_plain(Extent("wide", options=each), values) for values in kinds for each in chosen]
        return (("rare options", case) for _, case in self._cases(self._recipes(triggers, dtype, seed)))

    def _far_apart(self, patterns: Patterns, case: Case) -> Named:
        for each in itertools.takewhile(lambda _: not self._far_is_slow, patterns.far_apart(case)):
            started = time.perf_counter()
            yield each
            self._far_is_slow = time.perf_counter() - started > _SLOWEST  # it fills all that the strides span

    def _called_otherwise(self, patterns: Patterns, dtype: str, seed: str) -> Iterator[Named]:
        """Groups of cases. Each way of calling meets several sizes and options."""
        triggers = [_plain(Extent(name), ids="skewed") for name in ("square", "wide", "last options")]
        triggers += [Trigger(Extent("wide")), *(_plain(each) for each in block_edges(self.op.domain)[-1:])]
        is_only = False
        for number, (_, case) in enumerate(self._cases(self._recipes(triggers, dtype, seed))):
            is_only = is_large(self.op, case)  # the others would be as large, and all be held at once
            if number == 0:
                yield self._far_apart(patterns, case)
            if number in (0, 4) or (number == 1 and self.op.domain.options):
                yield from (patterns.with_some_gradients(case), patterns.with_unused_outputs(case))
            if number in (1, 2, 3) or is_only:
                yield patterns.poisoned(case)
            for kind in (patterns.again, patterns.without_gradients, patterns.with_one_tensor, patterns.with_other_ids):
                yield kind(case)
            if is_only:
                break
        empty = self._cases(self._recipes(list(map(_plain, empty_sizes(self.op.domain))), dtype, seed))
        yield ((recipe.trigger.names[0], case) for recipe, case in empty)
        squares = [] if is_only else [_plain(Extent("square"))] * 2
        for _, case in self._cases(self._recipes(squares, dtype, f"{seed} square")):
            yield patterns.with_one_tensor(case)

    def _within_budget(self, groups: Iterable[Named], budget: Budget) -> Named:
        """From each group in turn. A user's function gets the first case of each trigger, whatever the budget."""
        left = _FOR_PATTERNS * (max(budget.reach, _AMPLE) if self.subject.is_users else budget.reach)
        waiting, seen = deque(groups), set[str]()
        while waiting and (left > 0 or self.subject.is_users):
            group = waiting.popleft()
            with suppress(Refused, StopIteration):
                trigger, case = next(group)
                is_due = trigger not in seen and self.subject.is_users
                if is_due or left > 0:
                    left -= _OF_A_COMPILATION / 3 if self.subject.compiles and not is_due else self._cost_of(case)
                    seen.add(trigger)
                    waiting.append(group)
                    yield trigger, case

    def _cost_of(self, case: Case) -> float:
        return _OF_A_CASE + case.size + self.op.work_of(case) * _OF_A_STEP * 2

    def of_given(self, cases: Sequence[Case], budget: Budget) -> Reach:
        """Where only the user's own calls are known to be valid, those are called in other ways."""
        patterns = Patterns(self.op, self.subject, np.random.default_rng(abs(budget.seed)))
        of_gradients = (patterns.without_gradients, patterns.with_some_gradients, patterns.with_unused_outputs)
        kinds = (patterns.again, *of_gradients, patterns.poisoned)
        cheap = sorted((each for each in cases if not self.op.is_slow_on(each)), key=lambda each: -each.size)[:2]
        named = self._within_budget((kind(case) for case in cheap for kind in kinds), budget)
        return Reach(Draw(case, (str(trigger),)) for trigger, case in named)

    def __call__(self, dtype: str, budget: Budget) -> Reach:
        seed = f"{budget.seed} {self.op.name} {dtype} reach"
        rng, tiers = random.Random(seed), dispatched_sizes(self.op.domain, self._constants, random.Random(seed))
        patterns = Patterns(self.op, self.subject, np.random.default_rng(rng.getrandbits(64)))
        pace = self._pace = self._pace or Pace(partial(self._run_at, dtype))

        aims = {_plain(each).names[0] for each in tiers[0].extents if each.name != LARGEST_ALLOWED}
        aims |= {each.name for tier in tiers[1:] if tier.is_essential for each in tier.extents} - {LARGEST_ALLOWED}

        def draws() -> Iterator[Draw]:
            groups = list(self._called_otherwise(patterns, dtype, seed))
            if not self.subject.is_users:  # its small budget should not always go to the same ones
                rng.shuffle(groups)
            for some in (groups, [self._with_rare_options(dtype, seed, rng)]):
                yield from (Draw(case, (str(trigger),)) for trigger, case in self._within_budget(some, budget))
            extents = sorted(self._in_time(self._affordable(tiers, budget, rng), pace), key=lambda each: each.largest)
            for recipe, case in self._cases(self._recipes(list(map(_plain, extents)), dtype, seed)):
                yield Draw(case, (recipe.trigger.names[0], recipe.trigger.extent.name))
                if any(recipe.signature.sizes.get(each.bound, 0) > 2**16 for each in self.op.domain.inputs):
                    for trigger, other in itertools.islice(patterns.with_other_ids(case), 1):
                        yield Draw(other, (trigger,))

        return Reach(draws(), aims)

"""The source of a check that starts from calls that the user gave."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget, Draw, Reach, Series
from diffcheck.core.verdict import Assessment, Kind, Status
from diffcheck.errors import Refused
from diffcheck.search.probe import Probe
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.layouts import CONTIGUOUS
from diffcheck.strategies.recipes import Recipe
from diffcheck.strategies.signatures import Signature
from diffcheck.strategies.triggers import Extent, Trigger

from .generate import Dealt, first_recipe, with_upstream_of
from .realistic import series_like
from .slicing import dimension_sizes
from .source import CallSource
from .steering import varied

EXAMPLE = "the example"
_AT_ITS_SIZES, _VARIED, _LOOSER = 6, 12, 4  # one case in so many
_SLOW = 200  # steps of the cheapest case
_PASSES = "the example itself passes"


def in_dtype(domain: Domain, example: Case, dtype: str) -> Case:
    """The arrays that have the dtype under test, in another."""
    fmt = FORMATS[dtype]
    follows = {each.name for each in domain.inputs if each.is_float and not each.dtype and dtype != example.dtype}
    changed = {
        slot: replace(x, array=fmt.round(x.array), format=fmt)
        for slot, x in example.values.items()
        if slot.name in follows
    }
    return replace(example, dtype=dtype, values={**example.values, **changed})


def signature_of(domain: Domain, case: Case) -> Signature:
    return Signature(
        {name: x.shape for name, x in case.inputs.items()}, dict(case.options), dimension_sizes(domain, case)
    )


def has_its_shapes(case: Case, example: Case) -> bool:
    return [x.shape for x in case.args] == [x.shape for x in example.args]


@dataclass(kw_only=True)
class ExampleSource(CallSource):
    """The user's calls, and then all that their domain allows."""

    examples: Sequence[Case]  # forward ones
    is_inferred: bool = True  # the domain is a guess from one example, so the subject may refuse a part of it
    _is_narrowed: bool = field(default=False, init=False)
    _was_refused: bool = field(default=False, init=False)

    def _usual_recipe(self, example: Case, seed: int = 0) -> Recipe:
        recipe = first_recipe(self.op.domain, example.dtype, Trigger(ids="uniform", upstream="random"))
        return replace(recipe, signature=signature_of(self.op.domain, example), seed=seed)

    def completed(self, example: Case, dtype: str, seed: int = 0) -> Case:
        """With upstream gradients, if the reference takes it."""
        case = in_dtype(self.op.domain, example, dtype)
        with suppress(Refused):
            if self.gradients and self.subject.route.has_upstream:
                case = with_upstream_of(self._usual_recipe(case, seed), self.op, case)
        return case if self.subject.has_layouts else case.contiguous()

    def _given(self, dtype: str, budget: Budget) -> list[Draw]:
        return [Draw(self.completed(each, dtype, abs(budget.seed)), (EXAMPLE,)) for each in self.examples]

    def _listen(self, assessment: Assessment) -> None:
        self._was_refused = assessment.verdict.status is Status.UNSUPPORTED

    def _until_accepted(self, dealt: Dealt, example: Case) -> Iterator[Draw]:
        """What is refused is tried again in the example's layouts, and then at its sizes too."""
        recipe, layouts = dealt.recipe, {each.name: each.layout for each in self.op.domain.inputs}
        plain = replace(recipe, layouts=layouts, upstream_layout=CONTIGUOUS)
        retries = [plain] if (recipe.layouts, recipe.upstream_layout) != (layouts, CONTIGUOUS) else []
        if recipe.trigger.extent == Extent() and self.op.work_of(example) <= max(
            self.op.most_work, self.op.work({}) * 2
        ):
            retries.append(replace(plain, signature=signature_of(self.op.domain, example)))
        for each in (recipe, *retries) if self.is_inferred else (recipe,):
            try:
                draw = self._draw(replace(dealt, recipe=each))
            except Refused as refusal:
                if self.op.domain.has_room(each.signature.sizes) and not self._is_narrowed:
                    self.subject.notes.append(f"Some drawn inputs were left out, such as one for which {refusal}.")
                    self._is_narrowed = True
                continue
            yield replace(draw, listener=self._listen, shrink_recipe=None if self.is_inferred else draw.shrink_recipe)
            if not self._was_refused:
                return

    def _steered(self, dealt: Iterator[Dealt], examples: Sequence[Case]) -> Iterator[Dealt]:
        domain = self.op.domain
        looser = replace(domain, inputs=tuple(each.loosened for each in domain.inputs))
        for number, each in enumerate(dealt):
            recipe = each.recipe
            if number % _AT_ITS_SIZES == 2 and recipe.trigger.extent == Extent():
                signature = signature_of(domain, examples[number // _AT_ITS_SIZES % len(examples)])
                options = recipe.signature.options if self.is_inferred else signature.options
                recipe = replace(recipe, signature=replace(signature, options=options))
            yield replace(each, recipe=replace(recipe, domain=looser) if number % _LOOSER == 1 else recipe)

    def _planned(self, dtype: str, budget: Budget) -> Iterator[Draw]:
        given = self._given(dtype, budget)
        yield from given
        rng, free = np.random.default_rng(abs(budget.seed)), [x for x in self.op.domain.inputs if x.is_free]
        cheap = [each.case for each in given if free and not self.op.is_slow_on(each.case)]
        dealt = itertools.islice(self._steered(self._recipes(dtype, budget), self.examples), 20 * budget.examples + 200)
        for number, each in enumerate(self._affordable(dealt, budget)):
            yield from self._until_accepted(each, self.examples[0])
            if cheap and number % _VARIED == _VARIED - 1:
                case = varied(cheap[rng.integers(len(cheap))], free[rng.integers(len(free))], rng)
                yield Draw(case, ("the example, varied",))

    def series(self, dtype: str, budget: Budget) -> Iterator[Series]:
        if self.op.knows != "shapes" and not self.subject.route.has_tangents:
            is_slow = self.op.work({}) > _SLOW
            yield from super().series(dtype, replace(budget, other_sizes=1) if is_slow else budget)
            recipe = self._usual_recipe(in_dtype(self.op.domain, self.examples[0], dtype), abs(budget.seed))
            yield from series_like(self.op, recipe, gradients=self.gradients)

    def essential_triggers(self, dtype: str) -> set[str]:
        return super().essential_triggers(dtype) | {EXAMPLE}

    def admitted(self, case: Case) -> Case | None:
        """Another check of the same test may have stored it, with other inputs."""
        try:
            return super().admitted(case)
        except ValueError:
            return None

    def conditions(self, probe: Probe) -> Iterator[str]:
        example = self.completed(self.examples[0], probe.case.dtype)
        budget, probe.budget = probe.budget, probe.budget + self.cost(example)
        if probe.case.focus is None and probe.passes(example):
            yield "; ".join([_PASSES, *itertools.islice(self._remedies(probe, example), self.is_inferred)])
        probe.budget = budget
        if self.is_inferred and probe.mismatch.kind is Kind.MISSING:
            yield "if it needs none, set torch's requires_grad on just those inputs that do"
        yield from super().conditions(probe)

    def _remedies(self, probe: Probe, example: Case) -> Iterator[str]:
        """The limits that would exclude the case."""
        case, usual = probe.case, {x.name: x.layout for x in self.op.domain.inputs}
        if any(layout != usual.get(slot.name, CONTIGUOUS) for slot, layout in case.layouts.items()):
            yield "if the function need not take other layouts, pass limits=Limits(contiguous=True)"
        if not has_its_shapes(case, example):
            with suppress(Refused):
                like = self._case(
                    replace(
                        self._usual_recipe(example),
                        signature=signature_of(self.op.domain, replace(case, options=example.options)),
                    )
                )
                if probe.fails(like) is not None:
                    yield 'if the function need not take other sizes, pass limits=Limits(sizes="example")'
        if case.options == example.options:
            yield 'if it need not take such values or sizes, pass Limits(values=...) or Limits(sizes="example")'


class GivenSource(ExampleSource):
    """Only the user's own calls. Nothing is known of which others are valid, so none is simplified."""

    def draws(self, dtype: str, budget: Budget) -> Iterator[Draw]:
        return iter(self._given(dtype, budget))

    def series(self, dtype: str, budget: Budget) -> Iterator[Series]:
        return iter(())

    def reach(self, dtype: str, budget: Budget) -> Reach:
        return self._reach.of_given([each.case for each in self._given(dtype, budget)], budget)

    def essential_triggers(self, dtype: str) -> set[str]:
        return set()

    def simplify(self, probe: Probe) -> None:
        return

    def conditions(self, probe: Probe) -> Iterator[str]:
        return iter(())

"""Turns the settings of the accuracy test into series of calls."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from hypothesis import strategies as st

from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget, Series
from diffcheck.core.slot import Role
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import evaluate, widen
from diffcheck.running.subject import Subject
from diffcheck.search.dealer import Dealer, deal
from diffcheck.strategies.domain import Domain, is_batch
from diffcheck.strategies.formats import FORMATS, Format
from diffcheck.strategies.realistic import SHORT, STEPWISE, USUAL, Setting, has_classes, labels_of, settings
from diffcheck.strategies.recipes import Recipe, draw_recipe, is_within
from diffcheck.strategies.signatures import Signature, draw_signature
from diffcheck.strategies.spec import BATCH, SpecError
from diffcheck.strategies.triggers import Extent

from .costly import MOST_WORK, is_costly, is_measurable
from .generate import build_case
from .slicing import dimension_sizes, take

_MOST_IGNORED = 0.3
_SPARE_TIMES = 3  # a costly case
_SHORTER = 32  # times
_ASIDE = 0.05  # how much of an aligned upstream gradient is random


def _well_conditioned(op: Op, case: Case) -> Case:
    """A matrix that must be square is likely to be inverted, so it gets a heavy diagonal."""
    plain = (each for each in op.domain.inputs if each.kind in ("real", "definite") and not each.is_parameter)
    for each in (each for each in plain if each.dims[-2:-1] == each.dims[-1:] != ()):
        value = case.input(each.name)
        matrix = widen(value.array)
        heavy = matrix + np.abs(matrix).max() * np.sqrt(matrix.shape[-1]) * np.eye(matrix.shape[-1])
        if is_within(each, case.format, rounded := value.format.round(each.with_traits(heavy, {}))):
            case = case.with_inputs({each.name: rounded})
    return case


def _confident(op: Op, case: Case) -> Case:
    ids = (each.name for each in op.domain.inputs if each.kind == "ids" and not each.traits and has_classes(op.domain))
    best = np.asarray(np.atleast_1d(widen(case.args[0])).argmax(-1), np.int64)
    answers = {name: best.astype(case.inputs[name].dtype) for name in ids if case.inputs[name].shape == best.shape}
    for each in (each for each in labels_of(op.domain) if not each.traits):
        logits = widen(case.args[0])
        is_right = logits == logits.max(-1, keepdims=True) if each.kind == "distribution" else logits > 0
        answers[each.name] = case.input(each.name).format.round(is_right)
    return case.with_inputs(answers)


def _aligned(op: Op, case: Case) -> Case:
    """As where the loss is the square of the output."""
    outputs = (y for slot, y in evaluate(op, case.with_upstream()).items() if slot.role is Role.OUTPUT)
    for slot, y in zip([slot for slot in case.values if slot.role is Role.UPSTREAM], outputs, strict=False):
        value, unit = case.values[slot], np.nan_to_num(y / np.sqrt(np.mean(np.square(y))), posinf=0, neginf=0)
        case = case.with_value(slot, array=value.format.round(unit + _ASIDE * widen(value.array)))
    return case


def _case(op: Op, recipe: Recipe, setting: Setting, gradients: bool, number: int) -> Case:
    case = _well_conditioned(op, build_case(op, replace(recipe, seed=recipe.seed + number), gradients=gradients))
    return case if setting.twist is None else {"confident": _confident, "aligned": _aligned}[setting.twist](op, case)


def _shortened(op: Op, dim: str, case: Case) -> Case | None:
    sizes = dimension_sizes(op.domain, case)
    label = max(filter(is_batch, sizes), key=sizes.__getitem__) if dim == BATCH else dim
    return take(op, case, label, range(op.domain.nearest(label, sizes[label] // _SHORTER)))


def _affordable(chosen: list[Setting], count: int | None, seed: str) -> list[Setting]:
    """Those of the usual sizes, and of so many others."""
    usual, *others = dict.fromkeys(each.trigger.extent for each in chosen)
    if count is not None:
        others = random.Random(seed).sample(others, min(count, len(others)))
    return [each for each in chosen if each.trigger.extent in (usual, *others)]


def _recipes(domain: Domain, fmt: Format, chosen: list[Setting], seed: str, *, shares: bool) -> list[Recipe | None]:
    signatures: dict[tuple[Extent, bool], Signature] = {}
    vectors = tuple(each.name for each in domain.inputs[1:] if each.is_float and each.fixed_rank == len(each.dims) == 1)

    def build(setting: Setting, draw: st.DrawFn) -> Recipe | None:
        trigger, defaults = setting.trigger, cast(st.DrawFn, lambda indices: 0)
        if (key := (trigger.extent, shares or setting.has_default_options)) not in signatures:
            try:
                signature = draw_signature(defaults if setting.has_default_options else draw, domain, trigger.extent)
            except SpecError:  # the op takes no such sizes
                return None
            signatures[key] = signature
        recipe = draw_recipe(draw, domain, fmt, signatures[key], trigger)
        targets = vectors if setting.twist == "aligned" else recipe.targets
        return replace(recipe, targets=targets, opposed=False, ignored_share=min(recipe.ignored_share, _MOST_IGNORED))

    return deal(Dealer(seed), [partial(build, each) for each in chosen])


def series_like(op: Op, recipe: Recipe, *, gradients: bool) -> Iterator[Series]:
    """At an example's sizes. If those are costly, it is only for want of another."""
    if (work := op.work(recipe.signature.sizes)) <= min(MOST_WORK, _SPARE_TIMES * op.most_work):
        case = partial(_case, op, recipe, Setting("the example's sizes", recipe.trigger), gradients)
        yield Series("the example's sizes", case, shows_resolution=True, is_spare=work > op.most_work)


def realistic_series(op: Op, dtype: str, budget: Budget, subject: Subject, *, gradients: bool) -> Iterator[Series]:
    compiles, device = subject.compiles, subject.device
    domain, fmt, seed = replace(op.domain, contiguous=True), FORMATS[dtype], f"{budget.seed} {op.name} {dtype} accuracy"
    count = budget.signatures // 2 if compiles and budget.signatures is not None else budget.other_sizes
    everything = settings(domain, fmt)
    affordable = _affordable(everything, count, seed)
    chosen = [each for each in everything if each in affordable or each.name == SHORT]
    for setting, recipe in zip(chosen, _recipes(domain, fmt, chosen, seed, shares=compiles), strict=True):
        if recipe is None:
            continue
        empty = {name: np.broadcast_to(0.0, shape) for name, shape in recipe.signature.shapes.items()}
        if is_costly(op, blank := Case.of(op.name, dtype, empty, recipe.signature.options)):
            is_tried = setting.name == USUAL and is_measurable(op, blank, device)
            case = partial(_case, op, recipe, setting, gradients)
            yield Series(setting.name, case if is_tried else None, (STEPWISE,), shows_resolution=True, is_costly=True)
        else:
            case, long = partial(_case, op, recipe, setting, gradients), setting.long.replace(BATCH, "the batch size")
            shortened = partial(_shortened, op, setting.long)
            yield Series(
                setting.name,
                case,
                setting.baselines,
                long,
                shortened,
                setting.name in (USUAL, SHORT),
                setting not in affordable,
            )

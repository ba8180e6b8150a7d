"""Sets the results of a call beside the truth, for the accuracy test."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import IMPRECISE, SAVED_LOGSUMEXP, Mismatch
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import FAILS_AT, Results, evaluate, own_roundoff, widen
from diffcheck.oracle.blocks import is_large
from diffcheck.oracle.expectation import wrong_form
from diffcheck.oracle.finite_differences import flattened
from diffcheck.oracle.judge import Returned, Trial
from diffcheck.oracle.measurement import Baseline, Maker, Measurement, Reading, Rivals, rounded_run
from diffcheck.strategies.formats import FORMATS, Array, is_float
from diffcheck.strategies.realistic import STEPWISE

from .excuses import Excuses, Grounds
from .mixing import mixed_magnitudes
from .user_reference import choices_in, in_expected_dtype

_STEP, _SMOOTH = 1e-7, 1e-4  # of finite differences in float64, and how closely its two sides must agree


def _along_the_claim(op: Op, case: Case, name: str, claimed: Array, outputs: Results) -> Array:
    """For a reference without a backward: the claimed gradient, at the size that finite differences along it give."""
    x, upstream = widen(case.inputs[name]), flattened(case.upstream)
    forward = case.with_upstream().converted(FORMATS["float64"])
    direction = np.nan_to_num(claimed * np.abs(x) / np.abs(claimed).max(initial=0)) * _STEP

    def returned(results: Results) -> Array:
        return flattened([each for slot, each in results.items() if slot.role is Role.OUTPUT])

    moved = (evaluate(op, forward.with_inputs({name: x + sign * direction})) for sign in (1, -1))
    up, down = (
        sign * (returned(each) - returned(outputs)) @ upstream for sign, each in zip((1, -1), moved, strict=True)
    )
    is_smooth = abs(up - down) < _SMOOTH * abs(up)
    return np.asarray(claimed * ((up + down) / 2 / np.vdot(claimed, direction) if is_smooth else np.nan))


def _truth(op: Op, case: Case, results: Returned) -> Results:
    if op.knows == "gradients":
        return evaluate(op, case)
    outputs = evaluate(op, case.with_upstream())
    claims = {name: results.get(Slot.gradient(name)) for name in case.differentiable if case.upstream}
    return outputs | {
        Slot.gradient(name): _along_the_claim(op, case, name, widen(claimed), outputs)
        for name, claimed in claims.items()
        if claimed is not None and claimed.shape == case.inputs[name].shape
    }


def _rivals(grounds: Grounds, excuses: Excuses, given: Case, truth: Results, slot: Slot) -> Iterator[tuple[str, Maker]]:
    """The kernels whose errors would excuse the subject's."""

    def theirs() -> Baseline | None:
        result = excuses.theirs.results.get(slot) if isinstance(excuses.theirs, Outcome) else None
        return None if result is None or result.shape != truth[slot].shape else Baseline({slot: widen(result)})

    def imprecise() -> Baseline | None:
        if (magnitudes := mixed_magnitudes(grounds.op, given, slot, truth[slot])) is None:
            return None
        errors = FAILS_AT / 2 * own_roundoff(magnitudes, given.arithmetic.accumulator)
        if (fmt := given.arithmetic).is_half:  # in a half type it shows only beside far larger results
            errors = np.minimum(errors, np.nanmax(np.abs(truth[slot])) * fmt.roundoff / 16)
        return Baseline({slot: truth[slot] + errors * np.random.default_rng(0).choice((-1, 1), errors.shape)})

    for model in excuses.models(excuses.covering(slot)):
        yield model.excuse, partial(rounded_run, model.formula, given, model.precision, STEPWISE)
        if model.precision.running_sums and not grounds.subject.is_users:  # we don't know in which order it sums
            any_order = replace(model.precision, narrow_sums=True, running_sums=False)
            yield model.excuse, partial(rounded_run, model.formula, given, any_order, STEPWISE)
    if grounds.subject.is_users:
        yield excuses.shared, theirs
        yield IMPRECISE, imprecise
        saving = replace(grounds.precision, saved_logsumexp=True)
        yield SAVED_LOGSUMEXP, partial(rounded_run, grounds.op, given, saving, STEPWISE)


def measured(grounds: Grounds, case: Case, *, has_excuses: bool) -> Measurement | None:
    op, excuses = grounds.op, Excuses(grounds, case)
    is_fatal = any(each.could_kill(grounds.subject, case) for each in grounds.deviations)
    if is_fatal or op.knows == "shapes" or is_large(op, case):
        return None
    if not isinstance(outcome := Trial(grounds.subject, case).first, Outcome):
        return None
    results = outcome.results
    if grounds.is_reference:
        results = in_expected_dtype(op, results, case, lambda: excuses.theirs)
    following = replace(case, choices=choices_in(results)) if grounds.is_reference else case
    truth, first, readings = _truth(op, following, results), case.args[0], {}
    sizes = ((np.abs(y).max(initial=0), op.format_of(case, slot)) for slot, y in truth.items() if not slot.is_gradient)
    is_out_of_range = any(
        math.inf > size > fmt.max for size, fmt in sizes if fmt.max
    )  # backward rules start from the output
    for slot, expected in truth.items():
        fmt, got = op.format_of(case, slot), results.get(slot)
        if got is not None and wrong_form(slot, got, expected, fmt) is not None:
            return None
        if is_float(expected) and fmt.is_computed:
            values = np.zeros(expected.shape) if got is None else widen(got)
            operand = widen(first) if first.shape == expected.shape and is_float(first) else None
            judged = np.where(
                op.exempt(case, slot, expected.shape) | (is_out_of_range and slot.is_gradient), np.nan, expected
            )
            readings[slot] = Reading(
                values, judged, fmt, operand=operand, is_rough=slot.is_gradient and op.knows != "gradients"
            )
    given = following if op.knows == "gradients" else following.with_upstream()

    @cache
    def rivals(slot: Slot) -> Rivals:
        found = _rivals(grounds, excuses, given, truth, slot) if has_excuses else ()
        return {(name, number): cache(make) for number, (name, make) in enumerate(found)}

    def known(mismatch: Mismatch) -> str | None:
        return excuses.of_failure(mismatch, outcome) if has_excuses else None

    return Measurement(case, readings, op, given, grounds.precision, rivals, known, grounds.subject.is_users)

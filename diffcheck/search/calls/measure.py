"""Sets the results of a call beside the truth, for the accuracy test."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import IMPRECISE, SAVED_LOGSUMEXP, Mismatch
from diffcheck.native.processors import HOST, Processor
from diffcheck.native.shadowing import shadowing_on
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import FAILS_AT, Results, evaluate, own_roundoff, widen
from diffcheck.oracle.expectation import wrong_form
from diffcheck.oracle.finite_differences import flattened
from diffcheck.oracle.judge import Returned, Trial
from diffcheck.oracle.measurement import Baseline, Maker, Measurement, Reading, Rivals, rounded_run
from diffcheck.oracle.thinning import kept_along, thinned
from diffcheck.oracle.variants import in_a_wider_dtype, shaken
from diffcheck.strategies.formats import FORMATS, Array, Shape, is_float
from diffcheck.strategies.realistic import STEPWISE

from .costly import is_costly, is_measurable, is_within_reach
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


def _truth(op: Op, case: Case, results: Returned, on: Processor = HOST) -> Results:
    if op.knows == "gradients":
        return evaluate(op, case, on.namespace(), on)
    outputs = evaluate(op, case.with_upstream())
    claims = {name: results.get(Slot.gradient(name)) for name in case.differentiable if case.upstream}
    return outputs | {
        Slot.gradient(name): _along_the_claim(op, case, name, widen(claimed), outputs)
        for name, claimed in claims.items()
        if claimed is not None and claimed.shape == case.inputs[name].shape
    }


def _rivals(
    grounds: Grounds, excuses: Excuses, given: Case, slot: Slot, shape: Shape, truth: Callable[[], Results]
) -> Iterator[tuple[str, Hashable, Maker]]:
    """The kernels whose errors would excuse the subject's. Each has a key, under which it may serve other results."""

    def theirs() -> Baseline | None:
        result = excuses.theirs.results.get(slot) if isinstance(excuses.theirs, Outcome) else None
        return None if result is None or result.shape != shape else Baseline({slot: widen(result)})

    def imprecise() -> Baseline | None:
        right, fmt = truth()[slot], given.arithmetic
        largest = np.nanmax(np.abs(right))
        is_guessed = fmt.is_half and is_costly(grounds.op, given)  # to probe it would take dozens of runs
        magnitudes = np.full(shape, largest) if is_guessed else mixed_magnitudes(grounds.op, given, slot, right)
        if magnitudes is None:
            return None
        errors = FAILS_AT / 2 * own_roundoff(magnitudes, fmt.accumulator)
        if fmt.is_half:  # there it shows only beside far larger results
            errors = np.minimum(errors, largest * fmt.roundoff / 16)
        return Baseline({slot: right + errors * np.random.default_rng(0).choice((-1, 1), errors.shape)})

    for model in excuses.models(excuses.covering(slot)):
        yield model.excuse, model.key, partial(rounded_run, model.formula, given, model.precision, STEPWISE)
        if model.precision.running_sums and not grounds.subject.is_users:  # we don't know in which order it sums
            any_order = replace(model.precision, narrow_sums=True, running_sums=False)
            yield model.excuse, (model.key, any_order), partial(rounded_run, model.formula, given, any_order, STEPWISE)
    if grounds.subject.is_users:
        yield excuses.shared, (excuses.shared, slot), theirs
        yield IMPRECISE, (IMPRECISE, slot), imprecise
        saving = replace(grounds.precision, saved_logsumexp=True)
        yield SAVED_LOGSUMEXP, SAVED_LOGSUMEXP, partial(rounded_run, grounds.op, given, saving, STEPWISE)


def _readings(op: Op, case: Case, results: Returned, truth: Results, *, is_thinned: bool) -> dict[Slot, Reading] | None:
    """None if some result has the wrong form."""
    first, readings, seen = case.args[0], {}, thinned if is_thinned else np.asarray
    sizes = ((np.abs(y).max(initial=0), op.format_of(case, slot)) for slot, y in truth.items() if not slot.is_gradient)
    # Backward rules start from the output, so they are out of range with it.
    is_out_of_range = any(math.inf > size > fmt.max for size, fmt in sizes if fmt.max)
    for slot, expected in truth.items():
        fmt, got = op.format_of(case, slot), results.get(slot)
        if got is not None and wrong_form(slot, got, expected, fmt) is not None:
            return None
        if is_float(expected) and fmt.is_computed:
            left_out = op.exempt(case, slot, expected.shape) | (is_out_of_range and slot.is_gradient)
            judged = np.where(seen(np.broadcast_to(left_out, expected.shape)), np.nan, widen(seen(expected)))
            readings[slot] = Reading(
                np.zeros(judged.shape) if got is None else widen(seen(got)),
                judged,
                fmt,
                operand=widen(seen(first)) if first.shape == expected.shape and is_float(first) else None,
                is_rough=slot.is_gradient and op.knows != "gradients",
                places=kept_along(expected.shape) if judged.size < expected.size else (),
            )
    return readings


def _stand_in(case: Case, theirs: Returned, truth: Results) -> Baseline:
    fitting = {slot: x for slot, y in truth.items() if (x := theirs.get(slot)) is not None and x.shape == y.shape}
    return Baseline(fitting, case.arithmetic.roundoff, case.arithmetic.is_half).thinned()


def _thinned(make: Maker) -> Baseline | None:
    return (whole := make()) and whole.thinned()


def _by_reruns(grounds: Grounds, case: Case, results: Returned) -> Measurement | None:
    """On shaken inputs the reference is about as noisy as a stepwise kernel, and breaks ties as often."""
    op, wide = grounds.op, in_a_wider_dtype(case, grounds.run_baseline)
    truth = {slot: each for slot, each in wide.items() if each is not None}
    if not truth or (readings := _readings(op, case, results, truth, is_thinned=True)) is None:
        return None
    stand_in = _stand_in(case, grounds.run_baseline(shaken(op, case, case.arithmetic.roundoff, 0)), truth)
    if not stand_in.results.keys() >= readings.keys():
        return None
    return Measurement(case, readings, op, case, grounds.precision, stand_in=stand_in, can_look_closer=False)


def measured(
    grounds: Grounds, case: Case, processor: Callable[[], Processor], *, has_excuses: bool
) -> Measurement | None:
    """`processor` is where a costly case's truth is worked out, if its op is of the catalogue."""
    op, excuses, device = grounds.op, Excuses(grounds, case), grounds.subject.device
    if any(each.could_kill(grounds.subject, case) for each in grounds.deviations) or op.knows == "shapes":
        return None
    if (is_thinned := is_costly(op, case)) and not (is_measurable(op, case, device) and grounds.baseline):
        return None
    if not isinstance(outcome := Trial(grounds.subject, case).first, Outcome):
        return None
    results = outcome.results
    if grounds.is_reference:
        results = in_expected_dtype(op, results, case, lambda: excuses.theirs)
    if is_thinned and not is_within_reach(op, case, device):
        return _by_reruns(grounds, case, results)
    following = replace(case, choices=choices_in(results)) if grounds.is_reference else case

    def work_out() -> Results:
        with shadowing_on(grounds.baseline.device if is_thinned and grounds.baseline else "cpu"):
            return _truth(op, following, results, processor() if is_thinned else HOST)

    whole_truth = work_out if is_thinned else cache(work_out)  # a costly one is too large to keep
    truth, stand_in = whole_truth(), None
    if (readings := _readings(op, case, results, truth, is_thinned=is_thinned)) is None:
        return None
    if is_thinned:
        if not isinstance(excuses.theirs, Outcome):
            return None
        stand_in = _stand_in(case, excuses.theirs.results, truth)
    given = following if op.knows == "gradients" else following.with_upstream()
    shapes = {slot: each.shape for slot, each in truth.items()}
    makers: dict[Hashable, Maker] = {}

    @cache
    def rivals(slot: Slot) -> Rivals:
        found = _rivals(grounds, excuses, given, slot, shapes[slot], whole_truth) if has_excuses else ()
        return {
            (name, number): makers.setdefault(key, cache(partial(_thinned, make) if is_thinned else make))
            for number, (name, key, make) in enumerate(found)
        }

    def known(mismatch: Mismatch) -> str | None:
        return excuses.of_failure(mismatch, outcome) if has_excuses else None

    is_users = grounds.subject.is_users
    return Measurement(case, readings, op, given, grounds.precision, rivals, known, is_users, stand_in=stand_in)

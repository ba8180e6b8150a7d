"""Whether a shortfall is an error, has an excuse, or is only a warning."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from diffcheck.core.case import Focus
from diffcheck.core.verdict import Assessment, Status, Verdict
from diffcheck.oracle.accuracy import BIAS, DIRECTION, Pooled, Shortfall
from diffcheck.oracle.measurement import Measurement
from diffcheck.oracle.parts import WHOLE
from diffcheck.strategies.realistic import ROUNDED_ONCE, STEPWISE

_CLEARLY_WORSE = 1.25


def _reach(shortfall: Shortfall) -> float:
    """The largest that passes. One case alone has no margin."""
    return shortfall.allowed + (shortfall.margin if shortfall.cases > 1 else 0)


def _is_explained(shortfall: Shortfall, beside: Shortfall | None, *, takes_a_bias: bool) -> bool:
    """`beside` is the same statistic beside a rival. One that is hardly worse than the baseline explains no bias."""
    if beside is None or abs(beside.got) > _reach(beside):
        return False
    if shortfall.focus.statistic != BIAS:
        return True
    if takes_a_bias and shortfall.focus.part == WHOLE:  # a rival's noise must not hide what the resolution promises
        return abs(shortfall.got) <= _reach(shortfall) - shortfall.shared + beside.shared and beside.shared > 1
    return _reach(beside) > _CLEARLY_WORSE * _reach(shortfall)


def by_excuse(
    shortfalls: Sequence[Shortfall], measurements: Sequence[Measurement], require: Collection[str]
) -> dict[str | None, list[Shortfall]]:
    """Those of one result and baseline. Errors are under None.

    A shortfall has an excuse if the same statistic is no failure beside that excuse's own errors.
    """
    first = shortfalls[0]
    if ROUNDED_ONCE in require or first.focus.baseline == ROUNDED_ONCE:
        return {None if ROUNDED_ONCE in require else ROUNDED_ONCE: list(shortfalls)}
    groups: dict[str | None, list[Shortfall]] = {}
    for each in shortfalls:
        groups.setdefault(measurements[0].known(each), []).append(each)
    pooled, left = Pooled(measurements, first.slot), groups.pop(None, [])
    for key in dict.fromkeys(key for each in measurements for key in each.rivals(first.slot)):
        if not left:
            break
        made = [make() if (make := each.rivals(first.slot).get(key)) else None for each in measurements]
        if not any(made):
            continue
        rivals = [rival or each.baseline(STEPWISE) for rival, each in zip(made, measurements, strict=True)]
        contrast = pooled.beside(STEPWISE, rivals)
        exacting = measurements[0].is_users_op and contrast.met_half
        if explained := [each for each in left if _is_explained(each, contrast.at(each.focus), takes_a_bias=exacting)]:
            groups.setdefault(key[0], []).extend(explained)
            left = [each for each in left if each not in explained]
    return {None: left} if left else groups


def described(shortfall: Shortfall) -> Shortfall:
    focus, got, allowed = shortfall.focus, shortfall.got, shortfall.allowed
    if focus.statistic == BIAS:
        says = f"a bias of {got:.3g} roundoffs, allowed {allowed:.2g}"
    elif focus.statistic == DIRECTION:
        says = f"{got:.0%} of the errors point toward zero, allowed {0.5 - allowed:.0%} to {0.5 + allowed:.0%}"
    else:
        says = f"{got:.3g} times the error of a {focus.baseline} kernel, allowed {allowed:.2g}"
    where = "" if focus.part == WHOLE else f" {focus.part}"
    count = f"{shortfall.count:,} element{'' if shortfall.count == 1 else 's'}"
    return replace(shortfall, detail=f"{says} (over {count}{where})")


def assessed(measurement: Measurement, shortfall: Shortfall, excuse: str | None) -> Assessment:
    verdict = Verdict(Status.PASSED, [described(shortfall)], has_evidence=True)
    verdict.excuse(lambda each: excuse)
    return Assessment(replace(measurement.case, focus=shortfall.focus), verdict)


def alone(measurement: Measurement, focus: Focus) -> Shortfall | None:
    """One statistic of one case."""
    return Pooled([measurement], focus.slot).beside(focus.baseline).at(focus)


def judged_alone(measurement: Measurement, require: Collection[str]) -> Assessment:
    """A case with a focus. Many cases have ruled out chance already, so it gets no margin for that."""
    case, focus, found = measurement.case, measurement.case.focus, None
    if focus is not None and focus.slot in measurement.readings:
        measurement.look_closer()
        found = alone(measurement, focus)
    if found is None:
        return Assessment(case, Verdict(Status.UNDECIDED))
    if found.excess <= 1:
        return Assessment(case, Verdict(Status.PASSED, has_evidence=True))
    return assessed(measurement, found, next(iter(by_excuse([found], [measurement], require))))

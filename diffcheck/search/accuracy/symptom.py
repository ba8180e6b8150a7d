"""Says what the accuracy test saw in many cases."""

from collections.abc import Iterator, Sequence

from diffcheck.core.protocols import Oracle, Series
from diffcheck.core.slot import Role
from diffcheck.oracle.accuracy import BIAS, DIRECTION, Contrast, Pooled, Shortfall
from diffcheck.oracle.measurement import Measurement
from diffcheck.oracle.parts import WHOLE, Part


def _is_confined(shortfall: Shortfall, pooled: Pooled[Measurement], contrast: Contrast) -> bool:
    """Whether the rest of the result is far better than this part."""
    mask = next(each.mask for each in pooled.parts(met_half=True) if each.name == shortfall.focus.part)
    rest = contrast.statistics(Part(WHOLE, ~mask))
    same = next((each for each in rest if each.focus.statistic == shortfall.focus.statistic), None)
    return same is not None and abs(same.got) < abs(shortfall.got) * 0.4


def _grows(shortfall: Shortfall, pooled: Pooled[Measurement], series: Series, oracle: Oracle) -> bool:
    """Whether far shorter cases lose far less."""
    focus, cuts = shortfall.focus, (series.shortened(each.case) for each in pooled.measurements)
    shorter = [each for cut in cuts if cut and (each := oracle.measure(cut))]
    then = Pooled(shorter, focus.slot).beside(focus.baseline).at(focus) if shorter else None
    return then is not None and abs(then.got) < abs(shortfall.got) / 2


def _is_like_a_narrow_sum(shortfall: Shortfall, pooled: Pooled[Measurement]) -> bool:
    narrow = [each.with_narrow_sums() for each in pooled.measurements]
    beside = pooled.beside(shortfall.focus.baseline, narrow).at(shortfall.focus)
    return beside is not None and beside.excess <= 1


def most_telling(shortfalls: Sequence[Shortfall], measurements: Sequence[Measurement]) -> list[Shortfall]:
    """Of one result: first a part that is worse than the rest, then the whole. A bias says more than an excess."""
    pooled = Pooled(measurements, shortfalls[0].slot)
    contrast = pooled.beside(shortfalls[0].focus.baseline)
    largest = max(abs(each.got) for each in shortfalls)

    def rank(each: Shortfall) -> tuple[bool, bool, bool, float]:
        is_whole = each.focus.part == WHOLE
        is_confined = not is_whole and each.focus.statistic == BIAS and _is_confined(each, pooled, contrast)
        is_plain = each.focus.statistic == BIAS and each.margin < abs(each.got) / 3
        weight = each.count * (abs(each.got) > 0.75 * largest) if is_confined else each.excess
        return is_plain and (is_confined or is_whole), is_plain and is_confined, is_whole, weight + each.excess

    return sorted(shortfalls, key=rank, reverse=True)


def symptoms(
    shortfall: Shortfall, measurements: Sequence[Measurement], series: Series, oracle: Oracle | None
) -> Iterator[str]:
    """With an `oracle`, further cases are run to tell more."""
    focus, dtype = shortfall.focus, measurements[0].case.dtype
    pooled = Pooled(measurements, focus.slot)
    where = focus.part
    if where != WHOLE and _is_confined(shortfall, pooled, pooled.beside(focus.baseline)):
        where = f"only {where}"
    if focus.statistic == BIAS:
        size = f"{float(f'{100 * shortfall.relative:.2g}'):g}%"
        steps = "the steps are " if focus.slot.role is Role.PARAMETER else ""
        way, comma = "large" if shortfall.got > 0 else "small", "," if where.startswith("only") else ""
        yield f"{steps}{size} too {way}{comma} {where}"
    elif focus.statistic == DIRECTION:
        often = "always" if abs(shortfall.got - 0.5) > 0.45 else "mostly"
        yield f"{often} rounds {'toward' if shortfall.got > 0.5 else 'away from'} zero"
    else:
        yield f"{shortfall.got:.2g} times as noisy as a {focus.baseline} kernel {where}"
    if focus.statistic == DIRECTION:
        return
    if series.long and oracle is not None and _grows(shortfall, pooled, series, oracle):
        as_if = f", as if summed in {dtype}" if _is_like_a_narrow_sum(shortfall, pooled) else ""
        yield f"the error grows with {series.long}{as_if}"
    elif not series.shows_resolution:
        yield f"seen with {series.name}"

"""Judges one run of the model: which results are wrong, which of those have an excuse, and whose fault they are."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from diffcheck.core.verdict import Kind
from diffcheck.findings.excuses import MADE_UP_FOR, ORIGINAL
from diffcheck.models.places import ROOT, Call, Place, Result, Side, parent_of
from diffcheck.oracle.accuracy import Shortfall
from diffcheck.oracle.sampled import Judgement, judged
from diffcheck.strategies.formats import Array

from .following import Pairs
from .footsteps import Footsteps

_FEW = 256  # elements: one baseline says too little of their rounding
_NUDGES = {True: 1.0, False: 16.0}  # in roundoffs, by whether it is a half type; enough to cross the same kinks
_PLAINLY = {True: 0.1, False: 1e-3}  # relative: a smaller error could be lost in what follows, and not made up for


@dataclass
class Inquiry:
    steps: Footsteps
    pairs: Pairs
    results: list[Result]  # the earliest first
    never_produced: dict[Place, Result]  # the outputs that have no twin, with the original's own values
    released: set[Place]

    def judged_with_parents(self) -> list[str]:
        """The layers that the model has by name, but without a call that fits the original's."""
        paired = {each.call for each in (*self.pairs.twins, *self.pairs.free)}
        ends = (each.call for each in self.steps.makers if each.side is Side.OUTPUT and each.call not in paired)
        return [each.layer for each in ends if each.layer in self.steps.recording.layers]


def _failing(results: Iterable[Result]) -> list[Result]:
    return [each for each in results if each.is_error]


def _sound_beside(result: Result, rival: Array | None) -> Judgement | None:
    beside = None if result.sample is None or rival is None else judged(result.sample, rival)
    return beside if beside is not None and beside.mismatch is None else None


def _is_doubtful(result: Result, *, is_rough: bool) -> bool:
    """A kink that only one run crosses moves a gradient, and luck decides over a few elements.

    A truth `is_rough` if it shares the baseline's rounding in some op.
    """
    if (sample := result.sample) is None or (mismatch := result.mismatch) is None or mismatch.kind is Kind.NON_FINITE:
        return False
    is_few = not isinstance(mismatch, Shortfall) or mismatch.count < _FEW
    return is_few or ((result.place.is_gradient or is_rough) and not sample.is_half and result.judgement.relative < 0.1)


def _second_opinions(steps: Footsteps, pairs: Pairs, results: Mapping[Place, Result]) -> None:
    is_rough = bool(steps.in_float32)
    for sign in (1, -1):
        doubtful = {each.place: each for each in _failing(results.values()) if _is_doubtful(each, is_rough=is_rough)}
        if samples := [each.sample for each in doubtful.values() if each.sample is not None]:
            nudge = max(each.arithmetic.roundoff * _NUDGES[each.is_half] for each in samples)
            for place, rival in steps.nudged(pairs, doubtful, sign * nudge).items():
                if (beside := _sound_beside(doubtful[place], rival)) is not None:
                    doubtful[place].judgement = replace(doubtful[place].judgement, mismatch=None, excess=beside.excess)
    in_half = {each.place: each for each in _failing(results.values()) if each.sample and each.sample.is_half}
    for place, rival in (steps.in_half(pairs, in_half) if in_half else {}).items():
        in_half[place].excuse = ORIGINAL if _sound_beside(in_half[place], rival) else None
    for each in results.values():
        if (
            (each.place.is_gradient or is_rough) and each.sample and not each.sample.is_half
        ):  # what a nudge would excuse
            each.judgement = replace(each.judgement, resolution=min(each.judgement.resolution * 8, 1))


def _with_copies(pairs: Pairs, places: Collection[Place]) -> set[Place]:
    """And the places to which their values are passed on."""
    values = {id(pairs.twins[each].recorded.values) for each in places}
    return {at for at, x in pairs.twins.items() if id(x.recorded.values) in values and at[:2] != (ROOT, Side.OUTPUT)}


def _made_up_for(steps: Footsteps, pairs: Pairs, results: Mapping[Place, Result], seed: int) -> list[Result]:
    """A rewrite may move a scale from one module to the next, or drop a bias that a softmax cancels.

    So the original runs again, and keeps its own values wherever the model's differ. What follows must then be right,
    and not merely because nothing there could show, as it can't behind a weight of 0.
    """

    def may_be(each: Result) -> bool:
        if each.place not in pairs.twins or each.place[:2] == (ROOT, Side.OUTPUT):
            return False
        is_plain = each.judgement.relative > _PLAINLY[bool(each.sample and each.sample.is_half)]
        return is_plain or pairs.twins[each.place].is_by_value

    suspects = {each.place: each for each in _failing(results.values()) if may_be(each)}
    if not suspects:
        return []
    loosened = pairs.without(_with_copies(pairs, suspects))
    after = {at: x for at, x in steps.results(loosened, seed, has_backward=False).items() if at not in loosened.free}
    reached = {place: [each for each in after.values() if place in each.sources] for place in suspects}
    harmless = [
        suspects[place]
        for place, following in reached.items()
        if following and all(not each.mismatch and each.judgement.resolution < 1 for each in following)
    ]
    sizes = {each.place: min(each.judgement.relative, 1) / 4 for each in harmless}
    spoilt = steps.nudged(replace(loosened, spoilt=sizes), after, 0.0) if harmless else {}

    def would_show(each: Result) -> bool:
        found = each.sample and each.place in spoilt and judged(replace(each.sample, got=spoilt[each.place]))
        return bool(found and found.mismatch)

    return [
        each for each in harmless if pairs.twins[each.place].is_by_value or any(map(would_show, reached[each.place]))
    ]


def _by_shares(steps: Footsteps, pairs: Pairs, results: dict[Place, Result], seed: int) -> None:
    """A tied parameter's gradient is wrong in the layer whose share of it is."""
    for whole in [each for each in _failing(results.values()) if each.place.side is Side.PARAMETER]:
        if (untied := steps.untied(whole.place.leaf)) is not None:
            shares = _failing(untied.results(pairs, seed, has_backward=True).values())
            if wrong := {x.place: x for x in shares if x.place == whole.place or x.place not in results}:
                del results[whole.place]
                results |= wrong
                steps.twins |= {place.leaf: untied.twins[place.leaf] for place in wrong if place.side is Side.PARAMETER}


def _answerable(call: Call, pairs_at: Collection[str]) -> Call:
    """For a parameter: the innermost module that was judged on its own."""
    layer = call.layer
    while layer and layer not in pairs_at:
        layer = parent_of(layer)
    return Call(layer)


def _in_order(steps: Footsteps, pairs: Pairs, results: Iterable[Result]) -> list[Result]:
    """The forward pass first. Gradients go by the order of their layers in it too."""
    positions = {place: number for number, place in enumerate(steps.makers)}
    ends = {place.call: number for place, number in positions.items() if place.side is Side.OUTPUT}
    judged_alone = {place.call.layer for place, twin in pairs.twins.items() if twin.has_gradient}
    for each in (results := list(results)):
        if each.place.side in (Side.PARAMETER, Side.BUFFER):
            each.by = _answerable(each.place.call, judged_alone)
        is_crossing = each.place in positions
        each.position = positions[each.place] if is_crossing else ends.get(each.by, len(positions))
    return sorted(results, key=lambda each: (each.place.is_gradient, each.position))


def inquire(steps: Footsteps, seed: int, released: Collection[Place] = ()) -> Inquiry:
    """`released` are the places at which a finer run has shown that a difference is made up for."""
    pairs, has_backward = steps.pairs(), steps.recording.has_backward
    unmatched, pairs = set(pairs.free), pairs.without([each for each in released if each in pairs.twins])
    results = steps.results(pairs, seed, has_backward=has_backward)
    if made_up := _made_up_for(steps, pairs, results, seed):
        pairs, before = pairs.without(_with_copies(pairs, [each.place for each in made_up])), pairs
        results = steps.results(pairs, seed, has_backward=has_backward)
        # In float32, an output that was paired by value and doesn't matter was merely paired wrongly.
        made_up = [x for x in made_up if not before.twins[x.place].is_by_value or (x.sample and x.sample.is_half)]
    unjudged = {place: results.pop(place) for place in pairs.free if place in results}
    _second_opinions(steps, pairs, results)
    if not any(not each.place.is_gradient for each in _failing(results.values())):
        _by_shares(steps, pairs, results, seed)
    ordered = _in_order(steps, pairs, [*results.values(), *(replace(x, excuse=MADE_UP_FOR) for x in made_up)])
    never_produced = {x.place: x for x in _in_order(steps, pairs, unjudged.values()) if x.place in unmatched}
    for each in _failing(ordered):
        first = next((x for place, x in never_produced.items() if place in each.sources), None)
        if first is not None and not each.place.is_gradient:
            each.origin, each.by, each.position = first, first.by, first.position
    origins = {each.origin.place for each in ordered if each.origin is not None}
    ordered = [each for each in ordered if not (each.place.is_gradient and each.sources & origins)]
    ordered.sort(key=lambda each: (each.place.is_gradient, each.position))
    return Inquiry(steps, pairs, ordered, never_produced, pairs.free - unmatched)

"""Tells the op that made a NaN or Inf from those that pass it on."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_

from diffcheck.native.namespace import Tensor

from .call import Call, Operand, Site, Taint
from .measure import Kind, kinds_in, namespace, positions
from .names import FROM_OUTSIDE, HAS_POLE, MOVES, SUMS
from .record import Record

_MOST_RIVALS = 3
_births = itertools.count()


@dataclass(eq=False)
class Origin:
    record: Record
    is_muted: bool = False  # by a filter
    is_overflow: bool = False  # smaller operands would have helped, unlike with 1/0 or log(-1)
    cause: "Origin | None" = None  # the mask whose -inf this op could not take
    call: Call | None = None  # with copies of the operands, if a repro is wanted
    is_logged: bool = False
    birth: int = field(default_factory=_births.__next__)


@dataclass(frozen=True)
class Trail:
    """How a value got from its origin to an array."""

    origin: Origin
    is_idle: bool  # it was put there on purpose, or came from outside, and has spoilt no arithmetic yet
    turns: tuple[tuple[str, str, Site], ...] = ()  # what happened to it on the way, in which op, and where
    rivals: tuple[Origin, ...] = ()  # later origins, whose values have mixed with these

    def turned(self, what: str, call: Call) -> "Trail":
        is_new = all(what != turn[0] for turn in self.turns)
        return replace(self, turns=(*self.turns, (what, call.op, call.site))) if is_new else self


def harmful(taint: Taint) -> Taint:
    """What may not stand in a parameter or an output. A mask may, and so may a bound that was Inf from the start."""

    def is_meant(kind: Kind, trail: Trail) -> bool:
        return kind is Kind.MINUS_INF or (kind is Kind.INF and trail.origin.record.op == FROM_OUTSIDE)

    return {kind: trail for kind, trail in taint.items() if not (trail.is_idle and is_meant(kind, trail))}


class _Positions:
    """Which elements of the operands lie behind which of the result. That is known for pointwise ops only."""

    def __init__(self, call: Call, result: Tensor) -> None:
        self._call, self._result = call, result
        arrays = (each.array for each in call.operands if each.array is not None and each.array.ndim)
        self.are_known = call.is_pointwise and all(map(self._lines_up, arrays))

    def _lines_up(self, array: Tensor) -> bool:
        sizes = zip(array.shape[::-1], self._result.shape[::-1], strict=False)
        broadcasts = array.ndim <= self._result.ndim and all(size in (1, other) for size, other in sizes)
        return broadcasts and bool(array.device == self._result.device)  # a cast may move it too

    def _of(self, operand: Operand, test: Callable[[Tensor], Tensor]) -> Tensor:
        assert operand.array is not None
        found = test(operand.array)
        found = found if found.ndim else bool(found)  # a scalar may be on the host, or of another library
        if self._call.op != "where" or len(self._call.operands) != 3 or operand is self._call.operands[0]:
            return found
        condition: Tensor = self._call.operands[0].array
        is_true_case = (operand is self._call.operands[1]) != self._call.takes_false_first
        return found & (condition != 0 if is_true_case else condition == 0)

    def meet(self, operand: Operand, source: Kind, kind: Kind) -> bool:
        if not self.are_known or operand.array is None:
            return True
        return bool((positions(self._result, kind) & self._of(operand, lambda x: positions(x, source))).any())

    def has_fresh(self, kind: Kind) -> bool:
        """Whether some such element of the result comes from finite operands."""
        tainted = [each for each in self._call.operands if each.taint]
        if not self.are_known or any(each.array is None for each in tainted):
            return False
        finite = (self._of(each, lambda x: ~namespace(x).isfinite(x)) ^ True for each in tainted)
        return bool(reduce(and_, finite, positions(self._result, kind)).any())

    def is_overflow(self, kind: Kind) -> bool:
        if not self.are_known:
            return True
        spoilt = positions(self._result, kind)
        known = (each for each in self._call.operands if each.array is not None and self._call.op in HAS_POLE)
        return kind is not Kind.NAN and not any((spoilt & self._of(each, lambda x: x == 0)).any() for each in known)


def _suspects(call: Call, where: _Positions, kind: Kind) -> Iterator[tuple[Kind, Trail]]:
    for operand in call.operands:
        for source, trail in operand.taint.items():
            if (source is not Kind.NAN or kind is Kind.NAN) and where.meet(operand, source, kind):
                yield source, trail


def _is_mask(source: Kind, trail: Trail) -> bool:
    return source is Kind.MINUS_INF and trail.is_idle


def _stays_idle(op: str, kind: Kind) -> bool:
    return op in MOVES or (kind is Kind.MINUS_INF and op not in SUMS)


def _passed_on(call: Call, kind: Kind, source: Kind, trail: Trail, others: list[Trail]) -> Trail:
    if kind is Kind.NAN and source is not Kind.NAN:
        trail = trail.turned("it became NaN in", call)
    if call.site.role == "backward" != trail.origin.record.role:
        trail = trail.turned("it entered the backward pass in", call)
    mixed = (origin for each in others if not each.is_idle for origin in (each.origin, *each.rivals))
    rivals = tuple(dict.fromkeys([*trail.rivals, *(each for each in mixed if each is not trail.origin)]))
    return replace(trail, is_idle=trail.is_idle and _stays_idle(call.op, kind), rivals=rivals[:_MOST_RIVALS])


def blame(call: Call, result: Tensor, kinds: list[Kind], new_origin: Callable[[], Origin]) -> Taint:
    """How each of `kinds` came to be in the result. `new_origin` makes this op an origin."""
    held = [each for operand in call.operands for each in operand.taint.items()]
    written = {kind for each in call.operands if each.is_constant for kind in kinds_in(each.array)}
    if kinds == [Kind.MINUS_INF] and held and all(_is_mask(*each) for each in held) and call.op not in SUMS:
        return dict(held[:1])  # a mask on its way, as in every step of healthy attention

    where, taint, origin = _Positions(call, result), {}, None
    for kind in kinds:
        suspects = sorted(
            _suspects(call, where, kind),
            key=lambda each: (
                each[1].origin.is_muted,
                _is_mask(*each),
                each[1].is_idle,
                kind is Kind.NAN and each[0] is not Kind.NAN,
                each[1].origin.birth,
            ),
        )
        is_fresh = bool(suspects) and where.has_fresh(kind)
        others = [trail for _, trail in suspects[1:]]
        if suspects:
            source, trail = suspects[0]
            # A mask is sound; the op that makes NaN of it is not. And what is harmless must not hide what is new.
            misuses_mask = _is_mask(source, trail) and (kind is Kind.NAN or (kind is Kind.INF and not where.are_known))
            if not misuses_mask and not (is_fresh and (trail.is_idle or trail.origin.is_muted)):
                if is_fresh:
                    others.append(Trail(origin := origin or new_origin(), False))
                taint[kind] = _passed_on(call, kind, source, trail, others)
                continue
        origin = origin or new_origin()
        is_idle = kind in written and _stays_idle(call.op, kind)
        origin.is_overflow = not written and where.is_overflow(kind)
        origin.cause = next((trail.origin for source, trail in suspects if _is_mask(source, trail)), origin.cause)
        taint[kind] = Trail(origin, is_idle)
    return taint

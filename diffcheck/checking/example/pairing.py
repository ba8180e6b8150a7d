"""Pairs the parameters and buffers of two modules, so that both can be given the same."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from diffcheck.errors import UsageError
from diffcheck.running.arrays import Arrays, Owner, Seen
from diffcheck.strategies.formats import format_of

from .call import Call, read

_MOST_LISTED = 12


@dataclass
class Paired:
    ours: dict[str, str] = field(default_factory=dict)  # the input for each of the subject's own arrays
    theirs: dict[str, str] = field(default_factory=dict)
    parameters: set[str] = field(default_factory=set)  # as inputs
    buffers: set[str] = field(default_factory=set)
    derived: set[str] = field(default_factory=set)  # the buffers that each module computes for itself
    notes: list[str] = field(default_factory=list)
    not_tested: list[str] = field(default_factory=list)

    def drop(self, call: Call, names: set[str]) -> None:
        """Each module keeps its own."""
        for table in (self.ours, self.theirs):
            for own in [own for own, name in table.items() if name in names]:
                del table[own]
        for name in names:
            del call.seen[name]


def listed(names: Any) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _untied(arrays: Mapping[str, Any]) -> dict[str, Any]:
    first_names = {id(array): name for name, array in reversed(list(arrays.items()))}
    return {name: array for name, array in arrays.items() if first_names[id(array)] == name}


def _by_name(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, str]:
    """Their first name for each of ours. What is tied is paired if any of its names is."""
    first_names = {id(array): name for name, array in _untied(theirs).items()}
    fitting = (name for name, x in ours.items() if name in theirs and x.shape == theirs[name].shape)
    partners = {id(ours[name]): first_names[id(theirs[name])] for name in fitting}
    return {name: partners[id(array)] for name, array in ours.items() if id(array) in partners}


def _left(ours: Mapping[str, Any], theirs: Mapping[str, Any], pairs: Mapping[str, str]) -> list[dict[str, Any]]:
    sides = ((ours, set(pairs)), (theirs, set(pairs.values())))
    return [{name: x for name, x in _untied(arrays).items() if name not in taken} for arrays, taken in sides]


def _by_shape(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, str]:
    """In order, if no other pairing would fit. Among equal shapes it takes equal values to tell."""
    shapes = [tuple(each.shape) for each in ours.values()]
    if shapes != [tuple(each.shape) for each in theirs.values()]:
        return {}
    for mine, other in zip(ours.values(), theirs.values(), strict=True):
        rivals = [each for each in theirs.values() if each.shape == mine.shape and each is not other]
        if rivals and (bool((mine != other).any()) or any(bool((mine == each).all()) for each in rivals)):
            return {}
    return dict(zip(ours, theirs, strict=True))


def _pairs(ours: Mapping[str, Any], theirs: Mapping[str, Any], notes: list[str]) -> dict[str, str]:
    pairs = _by_name(ours, theirs)
    if by_shape := _by_shape(*_left(ours, theirs, pairs)):
        notes.append(f"Paired by their shapes, in order: {listed(map(' with '.join, by_shape.items()))}.")
    partners = {id(ours[name]): partner for name, partner in by_shape.items()}
    return pairs | {name: partners[id(array)] for name, array in ours.items() if id(array) in partners}


def _unpaired(left: list[dict[str, Any]]) -> UsageError:
    ours, theirs = (listed(f"{name} {list(x.shape)}" for name, x in side.items()) or "none" for side in left)
    return UsageError(
        f"The two modules' parameters don't pair. Only the function has: {ours}. Only the reference has: {theirs}. "
        "Give them the same names and shapes, or check two functions that take the parameters as arguments."
    )


def _shared(arrays: Arrays, ours: Any, theirs: Any) -> Seen | None:
    """The reference's values, in the subject's dtype and layout."""
    mine, other = read(arrays, ours), read(arrays, theirs)
    if mine is None or other is None:
        return None
    values = other.array if mine.array.dtype == other.array.dtype else format_of(mine.array.dtype).round(other.array)
    return mine._replace(array=values, wants_gradient=other.wants_gradient)


def paired(call: Call, arrays: Arrays, ours: Owner | None, theirs: Owner | None) -> Paired:
    """Adds what they share to the call's arrays."""
    result = Paired()
    if ours is None or theirs is None:
        alone = [name for each in (ours, theirs) if each is not None for name in _untied(each.parameters)]
        result.not_tested += (
            [f"gradients and other values of the parameters {listed(alone)}, which only one side has"] if alone else []
        )
        return result
    parameters = _pairs(ours.parameters, theirs.parameters, result.notes)
    if any(left := _left(ours.parameters, theirs.parameters, parameters)):
        raise _unpaired(left)
    buffers = _pairs(ours.buffers, theirs.buffers, result.notes)
    if lacking := _left(ours.buffers, theirs.buffers, buffers)[1].keys() - theirs.derived:
        result.not_tested.append(f"the buffers {listed(sorted(lacking))}, which only the reference has")
    sides = (
        (parameters, ours.parameters, theirs.parameters, result.parameters),
        (buffers, ours.buffers, theirs.buffers, result.buffers),
    )
    for pairs, mine, other, kind in sides:
        for own, partner in pairs.items():
            if partner not in result.theirs and (seen := _shared(arrays, mine[own], other[partner])) is not None:
                name = call.unused(f"self.{partner}" if partner in call.seen or partner in call.options else partner)
                call.seen[name] = seen
                kind.add(name)
                result.derived |= {name} if partner in theirs.derived else set()
                result.theirs |= {each: name for each, array in other.items() if array is other[partner]}
            if partner in result.theirs:
                result.ours[own] = result.theirs[partner]
            else:
                result.not_tested.append(f"{partner}, of a kind that no case can hold: each module keeps its own")
    return result

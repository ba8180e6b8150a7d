"""Structure that the elements of an array share, such as being triangular or sorted. A trait forces it on any array."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from .formats import Array, format_of, is_float

GIVEN = "as given"
_CORNER = 8
_TELLING = 4  # elements; fewer have any structure by chance
_TOLERANCE, _LEAST_ROUNDOFF = 4, 2.0**-21  # a float64 example may have been made in float32


@dataclass(frozen=True)
class Trait:
    says: str
    # Takes float64 or int64 values, and the size of what they index, if they do. Values that have the trait stay.
    imposed: Callable[[Array, int], Array]
    is_square: bool = False  # the last two axes keep equal sizes
    is_even: bool = False  # the last axis keeps an even size
    is_discrete: bool = False  # its values are labels, and have no gradient


def _of_values(says: str, impose: Callable[[Array], Array], **kind: bool) -> Trait:
    return Trait(says, lambda x, bound: np.asarray(impose(x)), **kind)


def given(values: Array) -> Trait:
    return _of_values(GIVEN, lambda x: values.astype(x.dtype), is_discrete=True)


def _unit_diagonal(x: Array) -> Array:
    return np.where(np.eye(x.shape[-1], dtype=bool), 1, x)


def _symmetric(x: Array) -> Array:
    return np.triu(x) + np.triu(x, 1).mT


def _unit_rows(x: Array) -> Array:
    largest = np.abs(x).max(-1, keepdims=True)
    scaled = np.where(largest > 0, x / np.where(largest > 0, largest, 1), 1)
    return np.asarray(scaled / np.linalg.norm(scaled, axis=-1, keepdims=True))


def _shares(x: Array) -> Array:
    return np.asarray(np.square(_unit_rows(np.sqrt(np.abs(x)))))


def _log_shares(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return np.asarray(shifted - np.logaddexp.reduce(shifted, -1, keepdims=True))


def _twice(x: Array) -> Array:
    return x[..., np.arange(x.shape[-1]) % max(x.shape[-1] // 2, 1)]


def _in_pairs(x: Array) -> Array:
    return x[..., np.arange(x.shape[-1]) // 2 * 2]


def _counting(x: Array, start: int = 0) -> Array:
    return np.broadcast_to(start + np.arange(x.shape[-1], dtype=x.dtype), x.shape).copy()


def _starting_at(x: Array, start: int) -> Array:
    return np.where(np.arange(x.shape[-1]) == 0, start, x)


_ASCENDING = _of_values("sorted", lambda x: np.sort(x))
_DESCENDING = _of_values("sorted downward", lambda x: np.flip(np.sort(x), -1))
_TRIANGLES = (
    _of_values("diagonal", lambda x: np.triu(np.tril(x)), is_square=True),
    _of_values("strictly lower triangular", partial(np.tril, k=-1), is_square=True),
    _of_values("strictly upper triangular", partial(np.triu, k=1), is_square=True),
    _of_values("lower triangular", np.tril, is_square=True),
    _of_values("upper triangular", np.triu, is_square=True),
    _of_values("symmetric", _symmetric, is_square=True),
    _of_values("antisymmetric", lambda x: np.triu(x, 1) - np.triu(x, 1).mT, is_square=True),
)
_DIAGONALS = (_of_values("1 on the diagonal", _unit_diagonal, is_square=True),)
_ROWS = (
    _of_values("rows that sum to 1", _shares),
    _of_values("rows of length 1", _unit_rows),
    _of_values("logarithms of rows that sum to 1", _log_shares),
)
_REPEATS = (
    _of_values("rows with equal halves", _twice, is_even=True),
    _of_values("rows of equal pairs", _in_pairs, is_even=True),
)


def holds(trait: Trait, values: Array, bound: int = 0) -> bool:
    if not is_float(values):
        return np.array_equal(trait.imposed(values.astype(np.int64), bound), values)
    wide, roundoff = values.astype(np.float64), max(format_of(values.dtype).roundoff, _LEAST_ROUNDOFF)
    return bool(np.allclose(trait.imposed(wide, bound), wide, rtol=_TOLERANCE * roundoff, atol=0))


def _first(candidates: tuple[Trait, ...], values: Array) -> list[Trait]:
    """A corner nearly always tells, and spares a look at a large array."""
    corner = np.atleast_2d(values)[(0,) * (values.ndim - 2)][:_CORNER, :_CORNER]
    rows = values.reshape(-1, values.shape[-1])[:_CORNER]
    return [x for x in candidates if holds(x, corner if x.is_square else rows) and holds(x, values)][:1]


def _is_square(values: Array) -> bool:
    return values.ndim > 1 and values.shape[-1] == values.shape[-2] > 1


def of_floats(values: Array) -> Iterator[Trait]:
    """Those that an example shows, in the order in which to impose them. A constant array shows none."""
    if values.size < _TELLING or (values == values.flat[0]).all():
        return
    if _is_square(values):
        yield from (*_first(_TRIANGLES, values), *_first(_DIAGONALS, values))
    varies_in_rows = (values != values[..., :1]).any()
    if values.shape[-1] > 1:
        yield from _first(_ROWS, values)
    if varies_in_rows and values.shape[-1] % 2 == 0:
        yield from _first(_REPEATS, values)
    yield from order_of(values, odds=1e5)


def order_of(values: Array, odds: float) -> list[Trait]:
    """If the rows are sorted, and the odds against that are at least these."""
    orders = math.factorial(min(values.shape[-1], 9)) ** min(values.size // values.shape[-1], 20)
    return _first((_ASCENDING, _DESCENDING), values) if orders >= odds and (values != values[..., :1]).any() else []


def _with_one(x: Array, value: int) -> Array:
    """In each row, at its start if there is none."""
    return np.where((x != value).all(-1, keepdims=True) & (np.arange(x.shape[-1]) == 0), value, x)


def _triangle(x: Array, kept: Callable[[Array], Array], value: int) -> Array:
    return np.where(kept(np.ones(x.shape, bool)), value, 1 - value)


_MASK_TRIANGLES = tuple(
    _of_values("a triangle", partial(_triangle, kept=kept, value=value), is_square=True)
    for kept in (np.tril, np.triu)
    for value in (1, 0)
)


def of_mask(mask: Array) -> Iterator[Trait]:
    """Of booleans."""
    if not mask.ndim or not mask.size:
        return
    if _is_square(mask) and (triangle := _first(_MASK_TRIANGLES, mask)):
        yield from triangle
        return
    for value in (1, 0):
        if holds(trait := _of_values(f"a {bool(value)} in each row", partial(_with_one, value=value)), mask):
            yield trait
            break
    yield from order_of(mask, odds=_TELLING)


def two_valued(values: Array) -> Trait | None:
    """A mask in floating point: 0 and 1, -1 and 1, or 0 and a number that switches a score off."""
    is_possible = values.size >= _TELLING and len(set(values.flat[: _CORNER**2].tolist())) <= 2
    levels = np.unique(values.astype(np.float64)).tolist() if is_possible else []
    if len(levels) != 2 or not (levels in ([0, 1], [-1, 1]) or (levels[0] <= -1e4 and levels[1] == 0)):
        return None
    (low, high), traits = levels, list(of_mask(values.astype(np.float64) == levels[1]))

    def imposed(x: Array) -> Array:
        mask = np.where(np.isin(x, levels), x == high, x > 0).astype(np.int64)
        for trait in traits:
            mask = trait.imposed(mask, 0)
        return np.asarray(np.where(mask, high, low))

    says = ", ".join([f"a mask with {low:g} for False and {high:g} for True", *(each.says for each in traits)])
    return _of_values(says, imposed, is_square=any(each.is_square for each in traits), is_discrete=True)


def counting(start: int) -> Trait:
    return _of_values(f"counting up from {start}", partial(_counting, start=start))


def starting_at(start: int) -> Trait:
    return _of_values(f"starting at {start}", partial(_starting_at, start=start))


def lengths(*, may_be_full: bool) -> Trait:
    def imposed(x: Array, bound: int) -> Array:
        return np.asarray(np.minimum(np.where(x < 1, bound, x), bound - (not may_be_full)))

    return Trait("lengths of at least 1", imposed)


def offsets(*, has_empty_parts: bool) -> Trait:
    """Where each of several sequences starts, and the last one ends."""

    def imposed(x: Array, bound: int) -> Array:
        least = np.arange(len(x)) * (not has_empty_parts)
        slack = np.maximum.accumulate(np.clip(_starting_at(np.sort(x), 0) - least, 0, max(bound - least[-1], 0)))
        return np.append(np.minimum(slack + least, bound)[:-1], bound)

    return Trait(f"{'sorted' if has_empty_parts else 'rising'} offsets that start at 0", imposed)


def counts(*, has_empty_parts: bool) -> Trait:
    """How many rows each of several groups has."""

    def imposed(x: Array, bound: int) -> Array:
        ends = np.cumsum(np.append(0, x))
        return np.diff(offsets(has_empty_parts=has_empty_parts).imposed(ends * bound // max(ends[-1], 1), bound))

    return Trait(f"counts{'' if has_empty_parts else ' of at least 1'} that add up to it", imposed)


def reordered_offsets(values: Array) -> Trait:
    """For a call that also names the longest sequence."""
    parts = np.sort(np.diff(values))

    def imposed(x: Array) -> Array:
        return np.append(0, np.cumsum(parts[np.argsort(np.argsort(np.diff(x), kind="stable"))]))

    return _of_values("offsets of sequences as long as the example's", imposed)


def _distinct_row(row: Array, bound: int) -> Array:
    is_repeat = np.ones(len(row), bool)
    is_repeat[np.unique(row, return_index=True)[1]] = False
    unused = np.random.default_rng(int(row.sum()) % 2**32).permutation(np.setdiff1d(np.arange(bound), row))
    result = row.copy()
    result[is_repeat] = np.resize(unused, is_repeat.sum())
    return result


DISTINCT = Trait("all different", lambda x, bound: _distinct_row(x.ravel(), bound).reshape(x.shape))
DISTINCT_IN_ROWS = Trait("all different in each row", lambda x, bound: np.apply_along_axis(_distinct_row, -1, x, bound))

"""How far a large result is from a reference's in the same dtype, beside how far further runs move the reference."""

import numpy as np

from diffcheck.core.slot import Slot
from diffcheck.core.verdict import Kind, Mismatch
from diffcheck.native.quick import greatest
from diffcheck.strategies.formats import Array, Format, is_float

from .allowance import CONSTANT, FAILS_AT, own_roundoff
from .expectation import OF_AN_INTEGER
from .neighbours import typical_by_row
from .variants import as_rows, in_parts

_CEILING = 1e30


def _count(mask: Array) -> int:
    return int(np.count_nonzero(mask))


def _typical(sizes: Array) -> Array:
    """It is 0 where most of a row is not finite."""
    return np.asarray(np.nan_to_num(typical_by_row(sizes), posinf=0))


def _largest(rows: Array, fmt: Format) -> float:
    sizes = (np.abs(rows[part].astype(fmt.accumulator.dtype)) for part in in_parts(rows))
    return max((float(each.max(initial=0, where=each < fmt.max / 2)) for each in sizes), default=0.0)


def _overflows(values: Array, fmt: Format) -> bool:
    """Or nearly. The lowest number and -inf are what a mask leaves."""
    sizes = np.abs(values)
    return not greatest(sizes) <= fmt.max / 2 and not greatest(sizes[~(values <= -fmt.max)]) <= fmt.max / 2


class Gaps:
    """Those of one result. It is read in parts, and a part is left alone once all of it is within its allowance."""

    def __init__(self, got: Array, like: Array, fmt: Format, growth: float, exempt: Array | np.bool_) -> None:
        """`fmt` is that of its arithmetic, and `growth` that of the error of its longest sum."""
        self._shape, self._fmt, self._growth = like.shape, fmt, growth
        self._got, self._like = as_rows(got), as_rows(like)
        self._exempt = as_rows(np.broadcast_to(exempt, like.shape)) if exempt.any() else None
        self._ratios = np.zeros(self._like.shape, np.float32)  # it takes memory only where it is written
        self._open: list[slice] = []  # the parts that have an element outside its allowance
        self.is_exercised = self.has_evidence = self.is_out_of_range = False
        self.is_swamped = False  # one rounding of the inputs changes most of it entirely
        self._counted = 0
        # A transform or a chunked scan rounds at the size of the largest numbers that it mixes.
        self._floor = float(own_roundoff(np.asarray(_largest(self._like, fmt)), fmt.accumulator))
        for part in in_parts(self._like):
            like, errors, least = self._read(part)
            ratios = errors / least
            self.is_out_of_range |= is_float(self._like) and _overflows(like, fmt)
            self._counted += _count((like != 0) | (errors > 0))
            self.has_evidence = self.has_evidence or bool(np.isfinite(like).any())
            self.is_exercised = self.is_exercised or bool(((np.abs(like) > FAILS_AT * least) & (ratios <= 1)).any())
            if greatest(ratios) > 1:
                self._ratios[part] = np.minimum(ratios, _CEILING)
                self._open.append(part)

    def _read(self, part: slice) -> tuple[Array, Array, Array]:
        """The reference's values, the errors, and their least allowance."""
        got, like = self._got[part].astype(np.float64), self._like[part].astype(np.float64)
        errors, sizes, fmt = np.abs(got - like), np.abs(like), self._fmt
        if not greatest(errors) < np.inf:
            is_beyond = ~np.isfinite(like) | (np.isinf(got) & (sizes > fmt.max / 2))
            errors = np.where(is_beyond, 0, np.where(np.isnan(errors), np.inf, errors))
        if self._exempt is not None:
            errors[self._exempt[part] & np.isfinite(got)] = 0
        if not is_float(self._like):
            return like, errors, np.full(like.shape, OF_AN_INTEGER)
        summed = own_roundoff(np.maximum(sizes, _typical(sizes)) * self._growth, fmt.accumulator)
        return like, errors, own_roundoff(sizes, fmt) + summed + self._floor

    def narrow(self, rerun: Array | None) -> None:
        """Allows each element what this run of the reference differs by, there or typically in its row."""
        if rerun is None or rerun.shape != self._shape:
            return
        rerun, swamped, counted = as_rows(rerun), 0, 0
        for part in self._open:
            like, errors, least = self._read(part)
            moves = np.abs(rerun[part].astype(np.float64) - like)
            moves = np.where(np.isfinite(moves), moves, np.where(np.isfinite(errors), 0, np.inf))  # like excuses like
            swamped += _count(CONSTANT * moves > np.abs(like) + least)
            counted += _count((moves > least) | (np.abs(like) > least))
            ratios = errors / (least + CONSTANT * np.maximum(moves, _typical(moves)))
            self._ratios[part] = np.minimum(self._ratios[part], np.nan_to_num(ratios, nan=0, posinf=_CEILING))
        self.is_swamped |= 2 * swamped > counted
        self._open = [part for part in self._open if greatest(self._ratios[part]) > 1]

    def count(self, beyond: float, also_in: "Gaps | None" = None) -> int:
        """Of the elements that are so many allowances off."""
        other = (also_in or self)._ratios
        return sum(_count((self._ratios[part] > beyond) & (other[part] > beyond)) for part in self._open)

    def share(self, beyond: float) -> float:
        """Zeros that both have don't count, since a mask or an upstream gradient may leave little else."""
        return self.count(beyond) / max(self._counted, 1)

    @property
    def worst(self) -> float:
        return max((greatest(self._ratios[part]) for part in self._open), default=0.0)

    @property
    def has_lost_numbers(self) -> bool:
        return any((~np.isfinite(self._got[part]) & (self._ratios[part] > 1)).any() for part in self._open)

    def mismatch(self, slot: Slot, fails_at: float, also_in: "Gaps | None" = None) -> Mismatch:
        ratios = self._ratios.reshape(self._shape)
        if also_in is not None:
            for part in self._open:
                self._ratios[part] *= also_in._ratios[part] > fails_at
        place = int(ratios.argmax())
        got, expected = float(self._got.flat[place]), float(self._like.flat[place])
        row, column = divmod(place, self._like.shape[1])
        least = float(self._read(slice(row, row + 1))[2][0, column])
        is_measured = ratios.flat[place] < _CEILING
        allowed = fails_at * (abs(got - expected) / float(ratios.flat[place]) if is_measured else least)
        index = tuple(map(int, np.unravel_index(place, self._shape)))
        return Mismatch(Kind.VALUE, slot, "", index, got, expected, allowed, ratios > fails_at, ratios=ratios)

"""A loss scaler overflows on purpose, skips that step and tries a lower scale. This tells when it gets nowhere."""

import math

from .blame import Trail
from .record import Record

_MOST_AT_ONE_SCALE = 10  # skips in a row with no lower scale between them
_LONG_ENDING = 5  # skips in a row; once training has begun, a healthy scaler needs one or two


class Scaler:
    def __init__(self) -> None:
        self.skipped = 0  # steps in a row, up to the latest
        self._has_stepped = self._is_told = False
        self._lowest, self._since_lowest = math.inf, 0
        self._origin: Record | None = None

    @property
    def is_stuck(self) -> bool:
        return self._since_lowest >= _MOST_AT_ONE_SCALE

    def handles(self, trail: Trail) -> bool:
        """Whether a lower scale may cure this value, and can be expected."""
        origin = trail.origin
        if is_handled := origin.is_overflow and (origin.record.scale or 0) > 1 and not self.is_stuck:
            self._origin = origin.record
        return is_handled

    def note_step(self) -> None:
        self.skipped, self._has_stepped, self._is_told = 0, True, False
        self._lowest, self._since_lowest, self._origin = math.inf, 0, None

    def note_skip(self, scale: float) -> None:
        self.skipped += 1
        self._since_lowest = 1 if scale < self._lowest else self._since_lowest + 1
        self._lowest = min(self._lowest, scale)

    def place_of_harm(self, what: str) -> str:
        return f"{what} (the loss scaler has skipped {self.skipped} steps in a row)" if self.skipped else what

    def doubt(self) -> str | None:
        """What to say, once, of a run that ends here."""
        if self._is_told or self.skipped < (_LONG_ENDING if self._has_stepped else 1):
            return None
        self._is_told = True
        steps = f"the last {self.skipped} steps" if self._has_stepped else f"every traced step ({self.skipped})"
        origin = f" The last overflow was born in {self._origin.place()}." if self._origin else ""
        return (
            f"The loss scaler skipped {steps}, so they updated nothing. Its scale got down to {self._lowest:g}."
            f"{origin} Trace more steps, or start from a lower scale: an overflow at a scale of 1 raises."
        )

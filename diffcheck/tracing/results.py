"""What a block and a traced function have in common."""

import weakref
from collections import Counter, deque

from .record import Record
from .tracer import Tracer


class Results:
    """What a user may read of a tracer."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._warns_at_end = False

    def _warn_if_idle(self) -> None:
        if not self._tracer.window_is_ahead:
            self._tracer.warn_if_nothing_was_checked()
        elif not self._warns_at_end:  # a later call may yet reach those steps, so wait until there can be none
            self._warns_at_end = True
            weakref.finalize(self, self._tracer.warn_if_nothing_was_checked)

    @property
    def records(self) -> deque[Record]:
        """The latest thousand records. The log has them all."""
        return self._tracer.records

    @property
    def counts(self) -> Counter[tuple[str, str, str]]:
        """How often each (op, role, dtype) ran."""
        return self._tracer.counts

    @property
    def findings(self) -> int:
        """How often a NaN or Inf has done harm. Level 0 raises each time."""
        return self._tracer.findings

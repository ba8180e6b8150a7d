"""What the oracle takes the truth from: an op, the steps of an optimizer, or a whole model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.strategies.formats import Format, Shape

from .namespace import Namespace, Tensor
from .rounding import Jump


class Formula(ABC):
    jumps: frozenset[Jump] = frozenset()  # the kinds that a user's reference has

    @abstractmethod
    def results(self, xp: Namespace, case: Case, arrays: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        """`arrays` are the case's values in float64: as they are for the truth, and simulated for a sample."""

    def totals(self, results: Mapping[Slot, Tensor], options: Mapping[str, Any]) -> dict[Slot, Tensor]:
        """The sum of each invariant whose parts are all among `results`."""
        return {}

    def exempt(self, case: Case, slot: Slot, shape: Shape) -> Any:
        """The elements of a result where a user's deviation is intended."""
        return np.False_

    def format_of(self, case: Case, slot: Slot) -> Format:
        """In which a floating-point result is stored."""
        return case.input(slot.name).format if slot.name in case.inputs else case.format

"""What the checks of whole models ask of a framework. Each part is optional."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from diffcheck.strategies.formats import Array

if TYPE_CHECKING:
    from diffcheck.checking.example.call import Arguments

    from .report import AuditReport, ModelReport


@dataclass
class Port:
    """What a function in another framework computed."""

    outputs: Mapping[str, Array]  # by where they stand in its result
    values: list[Array] | None = None  # its intermediates, if they can be seen
    stepped: Mapping[str, Array] | None = None  # the outputs that those led to, which a compiler's may differ from


class ModelHooks:
    def is_model(self, value: Any) -> bool:
        """Whether it can be the original of `check_model`."""
        return False

    def compare(self, model: Any, like: Any, arguments: "Arguments", ignore: Any, seed: int) -> "ModelReport":
        raise NotImplementedError

    def port(self, function: Any, arguments: "Arguments", sizes: Collection[int]) -> Port | None:
        """Calls it on NumPy's arrays, and keeps the intermediates with so many elements. None if it has no ports."""
        return None

    def auditing(self, report: "AuditReport") -> AbstractContextManager[None]:
        """Fills in the report, at the latest when it ends."""
        raise NotImplementedError

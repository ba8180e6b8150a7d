"""Runs a user's reference on variants of the example, to learn what it takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from diffcheck.core.case import Case, Outcome
from diffcheck.oracle.allowance import widen
from diffcheck.oracle.judge import Trial
from diffcheck.running.subject import Subject
from diffcheck.strategies.formats import Array


def are_same(first: Outcome, second: Outcome) -> bool:
    pairs = zip(first.results.values(), second.results.values(), strict=False)
    return all(
        a is b or (a is not None and b is not None and a.shape == b.shape and a.tobytes() == b.tobytes())
        for a, b in pairs
    )


def _has_nan(outcome: Outcome) -> bool:
    return any(np.isnan(widen(each)).any() for each in outcome.results.values() if each is not None)


@dataclass(frozen=True)
class Bench:
    reference: Subject
    example: Case  # forward, and contiguous where the reference takes that

    @cached_property
    def usual(self) -> Outcome:
        return self.reference.run(self.example)

    @cached_property
    def sizes(self) -> set[int]:
        return {size for array in self.example.args for size in array.shape}

    def outcome(self, changed: Mapping[str, Array]) -> Outcome | None:
        """None if the reference refuses these values: it raises, or gives a NaN that the example doesn't."""
        arrays = {name: np.asarray(x).astype(self.example.inputs[name].dtype) for name, x in changed.items()}
        outcome = Trial(self.reference, self.example.with_inputs(arrays)).first
        return outcome if isinstance(outcome, Outcome) and (not _has_nan(outcome) or _has_nan(self.usual)) else None

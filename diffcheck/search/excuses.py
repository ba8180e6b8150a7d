"""What may excuse a failure. An excuse covers an element only where it is wrong in the same way, and not much more."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from diffcheck.core.case import Outcome
from diffcheck.native.formula import Formula
from diffcheck.native.precision import Precision
from diffcheck.oracle.comparison import Comparison
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.judge import summary
from diffcheck.strategies.formats import Array

Covered = Iterator[tuple[str | None, Array]]


@dataclass(frozen=True)
class FaultModel:
    excuse: str
    key: object  # tells it from the other models of this excuse
    formula: Formula
    precision: Precision


def explained_by(
    models: Iterable[FaultModel], expectation: Expectation, comparison: Comparison, failing: Array, samples: int
) -> Covered:
    for model in models:
        reach = expectation.reach(model.key, model.formula, model.precision, comparison.kind)
        yield model.excuse, reach.explains(comparison, failing, samples)


def left_in_doubt_by(
    models: Iterable[FaultModel], expectation: Expectation, comparison: Comparison, samples: int
) -> Covered:
    """For a framework's own op. A model is our guess at its code, so what the model can't rule out is no finding."""
    for model in models:
        # Nor do we know in which order it sums.
        precision = replace(model.precision, narrow_sums=model.precision.running_sums, running_sums=False)
        yield None, expectation.tolerated_by(model.key, model.formula, precision, comparison, samples)


def dies_alike(ours: Exception, theirs: Outcome | Exception | None) -> bool:
    """With the same type and message, numbers aside: a wrapper may have reshaped its arguments."""
    return isinstance(theirs, Exception) and re.sub(r"\d+", "", summary(ours)) == re.sub(r"\d+", "", summary(theirs))

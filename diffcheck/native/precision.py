"""Precision models: what the rounding simulator lets an implementation get away with."""

from collections.abc import Iterable
from dataclasses import dataclass

from diffcheck.errors import require_known

MODELS = ("strict", "tf32", "fast-math")
STORAGE = ("master-weights", "stochastic-rounding", "8-bit-state")  # of an optimizer alone
TF32_ROUNDOFF = 2.0**-11
FAST_MATH_RELATIVE = 2.0**-18
FAST_MATH_ABSOLUTE = 2.0**-23


@dataclass(frozen=True)
class Precision:
    tf32: bool = False  # matmul operands keep 10 bits
    fast_math: bool = False  # transcendentals have the errors above
    storage: frozenset[str] = frozenset()  # how an optimizer keeps its parameters and its state
    # These describe faults. Known deviations and diagnoses use them; users can't select them.
    narrow_range: bool = False  # intermediates overflow where the dtype does, not its accumulator
    narrow_sums: bool = False  # sums accumulate in the dtype itself, in the worst order and with the worst luck
    running_sums: bool = False  # sums over rows or ids are added up term by term in the dtype itself
    saved_logsumexp: bool = False  # probabilities are exp(x - logsumexp), which is rounded to the accumulator's type
    keeps_infinities: bool = False  # an overflow becomes Inf and goes on as it would in hardware, not as NaN
    computed_in: str | None = None  # arithmetic is no wider than this format

    @classmethod
    def named(cls, names: Iterable[str], *, of_an_optimizer: bool = False) -> "Precision":
        chosen = frozenset(
            require_known("precision", x, MODELS + STORAGE if of_an_optimizer else MODELS) for x in names
        )
        return cls(tf32="tf32" in chosen, fast_math="fast-math" in chosen, storage=chosen & set(STORAGE))

    @property
    def names(self) -> tuple[str, ...]:
        arithmetic = (name for name, is_on in (("tf32", self.tf32), ("fast-math", self.fast_math)) if is_on)
        return (*arithmetic, *sorted(self.storage))


STRICT = Precision()

"""The one way in which these strategies ask Hypothesis for a choice."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

T = TypeVar("T")


@cache
def _indices(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


def pick(draw: st.DrawFn, options: Sequence[T]) -> T:
    """One of `options`, shrinking towards the first. Repeat an option to weight it."""
    return options[draw(_indices(len(options)))] if len(options) > 1 else options[0]


def pick_seed(draw: st.DrawFn) -> int:
    return pick(draw, range(2**32))

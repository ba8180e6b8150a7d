"""A Hypothesis backend that deals choices from shuffled decks. All use of Hypothesis's internal modules is here.

Hypothesis's own generator repeats and mutates earlier examples, and mixes in constants from whichever modules are
loaded. Dealing reaches every option at its stated rate, and a seed gives the same cases in every process.
"""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

from diffcheck.errors import UsageError

T = TypeVar("T")

_LARGEST_DECK = 256
_DRAWS_PER_EXAMPLE = 20  # an example has a fixed cost, and a limit on its choices


class Dealer:
    def __init__(self, seed: str, script: Iterable[int] = ()) -> None:
        self._random = random.Random(seed)
        self._script = iter(script)
        self._decks: dict[tuple[int, int], list[int]] = {}
        self._asked: Counter[int] = Counter()
        self.choices: list[int] = []
        self.is_dealing = False  # Hypothesis runs its simplest example, and all shrinking, on its own backend

    def start_over(self) -> None:
        self._asked.clear()
        self.choices = []

    def choose(self, count: int) -> int:
        choice = next(self._script, None)
        if choice is None and count > _LARGEST_DECK:
            choice = self._random.randrange(count)
        elif choice is None:
            # The nth choice among this many options is, near enough, the same question in every case.
            self._asked[count] += 1
            deck = self._decks.setdefault((count, self._asked[count]), [])
            deck += [] if deck else self._random.sample(range(count), count)
            choice = deck.pop()
        self.choices.append(choice)
        return choice


_dealer: ContextVar[Dealer] = ContextVar("dealer")


class _Backend(PrimitiveProvider):
    def draw_integer(self, min_value: int | None = None, max_value: int | None = None, **_: Any) -> int:
        if min_value is None or max_value is None:
            self._refuse()
        return min_value + _dealer.get().choose(max_value - min_value + 1)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("diffcheck's recipes draw bounded integers only")

    draw_boolean = draw_float = draw_string = draw_bytes = _refuse

    @contextmanager
    def per_test_case_context_manager(self) -> Iterator[None]:
        _dealer.get().is_dealing = True
        try:
            yield
        finally:
            _dealer.get().is_dealing = False


AVAILABLE_PROVIDERS["diffcheck"] = _Backend


class _Finished(BaseException):
    """Leaves Hypothesis at once; it lets through what is not an `Exception`."""


class _StillFails(Exception):
    pass


_job: ContextVar[tuple[Callable[[st.DrawFn], Any], Callable[[Any], None]]] = ContextVar("job")


@st.composite
def _values(draw: st.DrawFn) -> Any:
    return _job.get()[0](draw)


# Every setting is given, so that neither a user's profile nor the automatic CI one applies.
_SETTINGS = settings(
    backend="diffcheck",
    database=None,
    deadline=None,
    derandomize=True,
    max_examples=10**6,
    phases=(Phase.generate, Phase.shrink),
    print_blob=False,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)


@_SETTINGS
@given(_values())
def _engine(value: Any) -> None:
    _job.get()[1](value)


def _run(dealer: Dealer, body: Callable[[st.DrawFn], Any], test: Callable[[Any], None]) -> None:
    """Runs until `test` raises `_Finished`, or has failed and been shrunk."""
    dealer_token, job_token = _dealer.set(dealer), _job.set((body, test))
    try:
        with suppress(_Finished, _StillFails, Flaky):
            _engine()
    finally:
        _dealer.reset(dealer_token)
        _job.reset(job_token)


def deal(dealer: Dealer, builders: Sequence[Callable[[st.DrawFn], T]]) -> list[T]:
    """One value from each builder. While a builder runs, `dealer.choices` holds the choices that it has made."""
    values: list[T] = []
    errors: list[Exception] = []

    def body(draw: st.DrawFn) -> None:
        if not dealer.is_dealing:
            draw(st.integers(0, 1))
            return
        for build in builders[len(values) : len(values) + _DRAWS_PER_EXAMPLE]:
            dealer.start_over()
            try:
                values.append(build(draw))
            except Exception as error:  # Hypothesis would try to shrink it, and lose it
                errors.append(error)
                raise _Finished from None

    def stop_when_done(_: None) -> None:
        if len(values) == len(builders):
            raise _Finished

    _run(dealer, body, stop_when_done)
    if errors:
        raise errors[0]
    return values


def shrink(build: Callable[[st.DrawFn], T], choices: Sequence[int], fails: Callable[[T], bool | None]) -> None:
    """Lets Hypothesis shrink the value that `choices` build. `fails` sees each attempt, and returns None to stop."""

    dealer = Dealer("", choices)

    def test(value: T) -> None:
        if (failed := fails(value)) is None or (dealer.is_dealing and not failed):
            raise _Finished
        if failed:
            raise _StillFails

    _run(dealer, build, test)


def _run_plainly(strategy: st.SearchStrategy[T], count: int, number: int, test: Callable[[T], None]) -> None:
    """A user's strategy may draw anything, so it runs on Hypothesis's own backend."""

    @seed(number)
    @settings(_SETTINGS, backend="hypothesis", derandomize=False, max_examples=count)
    @given(strategy)
    def run(value: T) -> None:
        test(value)

    with suppress(_Finished, _StillFails, Flaky):
        run()


def drawn_from(strategy: st.SearchStrategy[T], count: int, number: int) -> list[T]:
    """So many values, or all that it has. `number` is the seed."""
    values: list[T] = []
    try:
        _run_plainly(strategy, count, number, values.append)
    except Exception as error:
        raise UsageError(f"The strategy of inputs= can't be drawn from: {error!r}. Try its .example().") from error
    return values


def shrink_drawn(
    strategy: st.SearchStrategy[T], count: int, number: int, place: int, fails: Callable[[T], bool | None]
) -> None:
    """Draws the same values again, and lets Hypothesis shrink the one at `place`."""
    places = itertools.count()

    def test(value: T) -> None:
        here = next(places)
        if (failed := here == place or (here > place and fails(value))) is None:
            raise _Finished
        if failed:
            raise _StillFails

    _run_plainly(strategy, count, number, test)

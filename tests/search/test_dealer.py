"""The Hypothesis backend, which rests on Hypothesis's internal modules."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from diffcheck.search.dealer import Dealer, deal, shrink
from diffcheck.strategies.choices import pick


def two_digits(draw):
    return pick(draw, range(10)), pick(draw, range(10))


def test_every_option_comes_at_its_stated_rate():
    values = deal(Dealer("seed"), [two_digits] * 50)
    assert Counter(first for first, _ in values) == dict.fromkeys(range(10), 5)
    assert any(first != second for first, second in values)


def test_the_seed_alone_decides():
    assert deal(Dealer("a"), [two_digits] * 30) == deal(Dealer("a"), [two_digits] * 30)
    assert deal(Dealer("a"), [two_digits] * 30) != deal(Dealer("b"), [two_digits] * 30)


def test_hypothesis_shrinks_from_given_choices():
    failures = []

    def fails(pair):
        failures.extend([pair] * (pair[0] >= 4 and pair[1] == 7))
        return pair in failures

    shrink(two_digits, [9, 7], fails)
    assert (failures[0], failures[-1]) == ((9, 7), (4, 7))


def test_shrinking_stops_when_asked():
    seen = []
    shrink(two_digits, [9, 7], lambda pair: seen.append(pair) or (None if len(seen) == 3 else pair == (9, 7)))
    assert len(seen) == 3


@given(st.integers(0, 5))
@settings(max_examples=3)
def test_it_works_inside_another_hypothesis_test(count):
    assert len(deal(Dealer("seed"), [two_digits] * count)) == count

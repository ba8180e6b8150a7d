import numpy as np
import pytest

from diffcheck.native.precision import STRICT
from diffcheck.native.rounding import Rounder
from diffcheck.native.samples import FIRST_SMOOTH, SAMPLES
from diffcheck.oracle.allowance import FULL_SAMPLES
from diffcheck.strategies.formats import FORMATS


def test_there_is_a_sample_for_each_that_can_be_drawn():
    assert len(SAMPLES) >= FULL_SAMPLES + FIRST_SMOOTH
    assert not any(each.nearest for each in SAMPLES[FIRST_SMOOTH:])


@pytest.mark.parametrize("number", range(12))
def test_a_sample_does_what_it_says(number):
    sample, rounder = SAMPLES[number], Rounder(FORMATS["float32"], STRICT, number)
    rounded = rounder.rounded(np.full(50, 0.1), ())
    assert (len(set(rounded)) == 1) == bool(sample.keeps_ties or sample.nearest)
    assert (rounded == np.float32(0.1)).all() == bool(sample.nearest)
    assert (rounder.flushed_input(np.array(1e-40)) == 0) == sample.flushes


def test_a_step_in_another_format_is_rounded_in_that_one():
    rounder, ones = Rounder(FORMATS["float32"], STRICT, 0), np.ones(100)
    with rounder.working_in(FORMATS["bfloat16"]):
        assert np.ptp(rounder.rounded(ones, ())) > 1e-3
    assert 0 < np.ptp(rounder.rounded(ones, ())) < 1e-6

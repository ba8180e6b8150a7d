"""A user's test file, for the pytest plugin."""

import os

import pytest
import release_numpy

import diffcheck

EXAMPLES = int(os.environ["EXAMPLES"])


def test_softplus():
    diffcheck.assert_correct(release_numpy.softplus, like="softplus", dtypes="float32", examples=EXAMPLES)


class TestInAClass:
    @pytest.mark.parametrize("dtype", ["float32"])
    def test_softplus(self, dtype):
        diffcheck.assert_correct(release_numpy.softplus, like="softplus", dtypes=dtype, examples=EXAMPLES)


def test_a_finding_is_expected():
    assert diffcheck.check(lambda x: x + 1, like="abs", framework="numpy", dtypes="float32", examples=4).findings

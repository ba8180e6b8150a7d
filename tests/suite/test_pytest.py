"""The two pytest plugins: the suite's, in this checkout, and the one that users get."""

import shutil

import pytest
from helpers import DEVIATIONS, ROOT

USERS_TESTS = """
import os
import numpy as np
import diffcheck

def softplus(x):
    return np.logaddexp(x, 0) if os.environ.get("FIXED") else np.log1p(np.exp(x))

def test_softplus():
    examples = int(os.environ["EXAMPLES"])
    diffcheck.assert_correct(softplus, like="softplus", dtypes="float32", examples=examples)

def test_a_finding_is_expected():
    assert diffcheck.check(np.abs, like="relu").findings
"""


@pytest.mark.slow
def test_a_users_failure_becomes_a_fixture_that_is_replayed_first(pytester, monkeypatch):
    pytester.makepyfile(test_kernels=USERS_TESTS)
    monkeypatch.setenv("EXAMPLES", "40")
    result = pytester.runpytest_subprocess("-n", "2")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(
        ["*kept as *diffcheck-fixtures/test_kernels/test_softplus/softplus-numpy-float32-*.json"]
    )
    assert len(list(pytester.path.rglob("*.json"))) == 1

    monkeypatch.setenv("EXAMPLES", "1")  # too few to find it again
    pytester.runpytest_subprocess().assert_outcomes(failed=1, passed=1)
    monkeypatch.setenv("FIXED", "1")
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


def test_the_plugin_loads_nothing_heavy_and_claims_no_common_option(pytester):
    pytester.makeconftest(
        "def pytest_addoption(parser):\n    parser.addoption('--seed')\n    parser.addoption('--device')"
    )
    pytester.makepyfile(
        "from sys import modules\ndef test():\n    assert 'diffcheck' in modules and 'numpy' not in modules"
    )
    pytester.runpytest_subprocess("--seed=1").assert_outcomes(passed=1)


@pytest.mark.slow
def test_files_in_regressions_are_tests(pytester, live):
    live("torch-half-precision-accumulator")
    pytester.makeconftest('pytest_plugins = ["diffcheck.suite.plugin"]')
    folder = pytester.mkdir("regressions")
    shutil.copy(next(each.fixture for each in DEVIATIONS if each.name == "torch-half-precision-accumulator"), folder)
    shutil.copy(next((ROOT / "tests" / "regressions").glob("*-numpy-*.json")), folder)
    (folder / "damaged.json").write_text("[")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*damaged.json: damaged fixture*"])
    pytester.runpytest_subprocess("--strict-deviations").assert_outcomes(passed=1, failed=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "outcome"),
    [
        (["--ops=relu,exp", "--dtypes=float16", "--effort=quick", "--seed=3"], "*2 passed*"),
        (["--ops=rleu"], "*Did you mean relu*"),
    ],
)
def test_the_suites_options(pytester, arguments, outcome):
    suite = ("-p", "diffcheck.suite.plugin", "--pyargs", "diffcheck.suite", "--backends=numpy")
    result = pytester.runpytest_subprocess(*suite, *arguments)
    pytest.LineMatcher(result.outlines + result.errlines).fnmatch_lines([outcome])


def test_importing_diffcheck_imports_no_framework(python):
    code = "import sys, diffcheck; [getattr(diffcheck, name) for name in dir(diffcheck)]; print(*sys.modules)"
    assert not {"torch", "jax", "cupy"} & set(loaded := python("-c", code).stdout.split())
    assert "diffcheck.checking.api" in loaded


def test_the_strategies_import_nothing_else_of_ours(python):
    loaded = python("-c", "import sys, diffcheck.strategies; print(*sys.modules)").stdout.split()
    assert {name.split(".")[1] for name in loaded if name.startswith("diffcheck.")} == {"strategies"}

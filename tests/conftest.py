import os
import subprocess
import sys
import tempfile

import cupy_stand_in
import pytest
from helpers import DEVIATIONS
from hypothesis import settings

from diffcheck.findings import fixture
from diffcheck.search.replay import replay_own
from diffcheck.search.triage import quietly

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """The tests share compiled programs among themselves, but not with the user or with earlier runs."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="diffcheck-jax-")
        config.add_cleanup(folder.cleanup)
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": folder.name, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


@pytest.fixture(autouse=True)
def overflow_is_expected():
    with quietly():
        yield


@pytest.fixture(autouse=True)
def rarer_cases(request, monkeypatch):
    """They would double the time of the many tests that are about something else."""
    if not request.node.get_closest_marker("rarer") and request.path.parent.name != "release":
        monkeypatch.setattr("diffcheck.search.explore._Exploration.reach", lambda self: None)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.fixture
def mlx():
    """With the plug-in from examples/mlx_backend."""
    return pytest.importorskip("diffcheck_mlx").mx


@pytest.fixture
def live():
    """For a test that shows a real fault of a framework. It has nothing to show once that is fixed upstream."""

    def require(name):
        deviation = next(each for each in DEVIATIONS if each.name == name)
        pytest.importorskip(deviation.backend)
        if replay_own(fixture.load(deviation.fixture), deviation.fixture, strict=True).finding is None:
            pytest.skip(f"{name} doesn't reproduce with this version or processor")

    return require


@pytest.fixture
def stand_in(monkeypatch):
    """CuPy, without a GPU."""
    for name, module in cupy_stand_in.modules().items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture
def python(tmp_path):
    """Runs Python in a fresh process, in the test's own folder."""

    def run(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)

    return run


@pytest.fixture
def cli(python):
    return lambda *arguments, **environment: python("-m", "diffcheck", *arguments, **environment)

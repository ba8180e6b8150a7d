import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from release_surface import command_line

PROJECT = Path(__file__).parent / "project"


@pytest.fixture(autouse=True)
def users_project(monkeypatch, tmp_path):
    """An empty current folder, with the user's faulty modules in reach."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(PROJECT)
    monkeypatch.setattr(sys, "argv", list(sys.argv))  # `diffcheck trace` sets it
    monkeypatch.delenv("MENDED", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=os.pathsep)


@pytest.fixture
def mend(monkeypatch):
    return lambda: monkeypatch.setenv("MENDED", "1")


@pytest.fixture
def child():
    """Runs Python in a new process, checks its exit status, and returns what it printed."""

    def run(status, *arguments, cwd=None):
        line = [sys.executable, *map(str, arguments)]
        result = subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=120)
        assert result.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr  # a crash exits with 1 too
        return result.stdout

    return run


@pytest.fixture
def command(child):
    """Runs `diffcheck`, checks its exit status, and returns what it printed. `line` is split at its spaces."""

    def run(status, line, *more):
        arguments = [*line.split(), *map(str, more)]
        # `run` starts pytest, and a declared op would stay in this process's catalogue.
        if arguments[0] == "run" or "--module" in arguments:
            return child(status, "-m", "diffcheck", *arguments)
        result = CliRunner().invoke(command_line(), arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    return run

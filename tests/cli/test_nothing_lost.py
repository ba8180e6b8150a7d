"""Findings and results outlast bad places, signals and a lack of memory."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from helpers import ROOT

import diffcheck
from diffcheck.cli import main
from diffcheck.findings.script import literal
from diffcheck.search.quiet import quietly

STORED = ROOT / "tests" / "release" / "stored"
QUICK = {"framework": "numpy", "dtypes": "float32", "examples": 8}
FLAGS = ("--like", "sin", "--framework", "numpy", "--dtypes", "float32", "--examples", "8")
KERNELS = """import ctypes, os, pathlib, time, traceback
import numpy as np

def wrong(x):
    return np.sin(x) + 1

def interrupted(x):
    if any(frame.f_code.co_name == "shrink" for frame, _ in traceback.walk_stack(None)):
        raise KeyboardInterrupt
    return np.sin(x) + 1

def announce():
    pathlib.Path("pid.partial").write_text(str(os.getpid()))
    os.replace("pid.partial", "pid")

def waits(x):
    announce()
    time.sleep(600)

def hangs(x):
    lock, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    libc.pthread_mutex_lock(lock)
    announce()
    libc.pthread_mutex_lock(lock)
"""
WAITING_OP = """import diffcheck, lost

@diffcheck.op("x[...]")
def a_waiting_op(xp, x):
    lost.waits(x)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's locks, pipes and signals")


@pytest.fixture
def overflow_is_expected():
    """In place of the usual one, which would hide what a check does to the filters."""


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "lost.py").write_text(KERNELS)
    (tmp_path / "waiting.py").write_text(WAITING_OP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    yield lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)
    sys.modules.pop("lost", None)


def results():
    return json.loads(Path("r.json").read_text())


def test_a_place_that_cannot_be_written_is_refused_before_the_run(command):
    Path("file").touch()
    Path("link.json").symlink_to("file/r.json")
    for arguments in (["check", "lost:wrong", *FLAGS], ["run", "sin"]):
        for flag in ("--out=file", "--out=file/below", "--json=link.json"):
            result = command(*arguments, flag)
            assert (result.exit_code, "Can't write" in result.stderr, result.stdout) == (2, True, "")


def test_a_finding_that_cannot_be_saved_is_shown(command):
    Path("diffcheck-findings").touch()
    result = command("check", "lost:wrong", *FLAGS, "--json=r.json")
    assert (result.exit_code, "Warning" in result.stderr, "wrong output" in result.stdout) == (1, True, True)
    assert Path(results()["findings"][0]["fixture"]).is_file()
    report = diffcheck.check(np.cos, "sin", out="diffcheck-findings", **QUICK)
    assert report.findings and "not saved" in str(report)


def test_ctrl_c_while_shrinking(command):
    result = command("check", "lost:interrupted", *FLAGS, "--json=r.json")
    assert (result.exit_code, "not shrunk" in result.stdout, results()["interrupted"]) == (130, True, True)
    assert (len(results()["findings"]), results()["checks"][0]["counts"]["failed"]) == (1, 1)
    assert command("replay", "diffcheck-findings", "--subject=lost:wrong").exit_code == 1


def ended_by(number, *arguments):
    """The signal goes to the command alone, once its kernel runs. That kernel's process must end too."""
    start = "import diffcheck.cli as c, diffcheck.running.signals as s; s.GRACE = 2; c.main()"
    with subprocess.Popen([sys.executable, "-c", start, *arguments], stdout=subprocess.PIPE, text=True) as process:
        while not Path("pid").exists() and process.poll() is None:
            time.sleep(0.05)
        kernel = psutil.Process(int(Path("pid").read_text()))
        try:
            time.sleep(0.1)
            process.send_signal(number)
            output = process.communicate(timeout=60)[0]  # which waits for all that hold the pipe
        finally:
            process.kill()
            if kernel.is_running():
                kernel.kill()
    return process.returncode, output


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "lost:waits", *FLAGS, "--isolate", "--timeout=500"),
        ("run", "a_waiting_op", "--module=waiting", "--backends=numpy", "--dtypes=float32", "-n0"),
    ],
    ids=["check", "run"],
)
def test_sigterm_writes_the_results(command, arguments):
    status, output = ended_by(signal.SIGTERM, *arguments, "--json=r.json")
    assert (status, "interrupted" in output.lower(), results()["interrupted"]) == (143, True, True)


@on_linux
@pytest.mark.slow
def test_a_kernel_that_hangs_outlives_no_signal(command):
    assert ended_by(signal.SIGKILL, "check", "lost:hangs", *FLAGS, "--isolate", "--timeout=500")[0] == -signal.SIGKILL
    Path("pid").unlink()
    assert ended_by(signal.SIGTERM, "check", "lost:hangs", *FLAGS)[0] == 143
    assert len(list(Path("diffcheck-findings").glob("*.json"))) == 1


@on_linux
def test_a_link_and_a_pipe_stay_what_they_are(command):
    Path("kept").mkdir()
    Path("kept/r.json").touch(0o600)
    Path("r.json").symlink_to("kept/r.json")
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert command("merge", STORED / "results/clean.json", "--json=r.json", "--markdown=pipe").exit_code == 0
        assert "0 findings" in pipe.read()
    assert (Path("r.json").is_symlink(), Path("pipe").is_fifo()) == (True, True)
    assert (results()["format"], Path("r.json").stat().st_mode & 0o777) == ("diffcheck-results", 0o600)


@on_linux
def test_an_output_that_fails_spares_the_others(command):
    result = command("merge", STORED / "results/clean.json", "--json=/dev/full", "--junit=r.xml")
    assert (result.exit_code, "No space" in result.stderr, Path("r.xml").is_file()) == (2, True, True)


def test_other_files_among_fixtures(command):
    (finding,) = diffcheck.check(np.cos, "sin", out="found", **QUICK).findings
    shutil.copy(STORED / "results/run.json", "found")
    Path("found/._a.json").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X")
    Path("found/settings.json").write_text('{"inputs": []}')
    Path("found/folder.json").mkdir()
    assert command("replay", "found", "--subject=numpy:sin").exit_code == 0
    assert not diffcheck.check(np.sin, "sin", out="found", **QUICK).problems
    text = finding.save("found").read_text()
    for damaged in (text[:-20], text.replace('"format"', '"formt"')):
        Path("found/damaged.json").write_text(damaged)
        assert command("replay", "found", "--subject=numpy:sin").exit_code == 2


def test_escape_codes_in_a_file_are_spelt_out(command):
    code = "\x1b]0;title\x07\x9b2J"
    stored = json.loads((STORED / "results/run.json").read_text())
    stored["notes"], stored["findings"][0]["message"], stored["checks"][0]["backend"] = [code], code, code
    Path("a.json").write_text(json.dumps(stored))
    Path("b.json").write_text(json.dumps(stored | {"settings": {code: 1}}))
    log = (STORED / "traces/torch-faulty.jsonl").read_text().replace('"file":"', f'"file":{json.dumps(code)[:-1]}')
    Path("log").write_text(log)
    for arguments in (
        ("merge", "a.json", "--json=r.json"),
        ("merge", "a.json", "b.json"),
        ("compare", STORED / "traces/torch-healthy.jsonl", "log"),
    ):
        output = command(*arguments).output
        assert r"\x1b]0;title\x07\x9b2J" in output and "\x1b]" not in output and "\x9b" not in output
    assert results()["notes"] == [code]


def test_an_option_with_an_infinity_in_a_repro():
    spec = diffcheck.Spec("x[...]", lambda x, bounds: np.clip(x, *bounds), options={"bounds": [(0.0, np.inf)]})
    script = diffcheck.check(lambda x, bounds: x, spec, **QUICK).findings[0].repro()
    with pytest.raises(SystemExit) as stop:
        exec(script.replace("subject = None", "subject = lambda x, bounds: x.clip(*bounds)"), {})
    assert stop.value.code == 0
    assert literal({"a": [(np.float32("-inf"),), "inf"]}) == "{'a': [(-np.inf,), 'inf']}"


def test_checks_in_threads_leave_the_warning_filters():
    first_is_in, second_is_in, first_is_out = Event(), Event(), Event()

    def first():
        with quietly():
            first_is_in.set()
            second_is_in.wait(10)
            warnings.simplefilter("ignore", FutureWarning)  # as a kernel's import may
        first_is_out.set()

    def second():
        first_is_in.wait(10)
        with quietly():
            second_is_in.set()
            first_is_out.wait(10)
            warnings.warn("still ignored", stacklevel=1)

    warnings.simplefilter("error")
    before = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        for each in [pool.submit(first), pool.submit(second)]:
            each.result()
    assert warnings.filters == before


@pytest.mark.parametrize("repeats", [10**16, 2**60, 10**30])
def test_an_option_that_is_too_large(repeats):
    limits = diffcheck.Limits(options={"repeats": [repeats]})
    with pytest.raises(diffcheck.UsageError, match=f"repeats={repeats}.*too large.*smaller options"):
        diffcheck.check(lambda x, repeats, axis: x, "repeat", limits=limits, **QUICK)


def test_a_lack_of_memory_on_the_cpu():
    def kernel(x):
        raise MemoryError("out of memory")

    (problem,) = diffcheck.check(kernel, "sin", **QUICK).problems
    assert "this machine ran out of memory" in problem and "GPU" not in problem


def test_the_first_line_of_a_failed_assertion_says_why():
    def refuses(x):
        raise MemoryError("out of memory")

    for kernel, expected in ((np.cos, "float32: wrong output"), (refuses, "no verdict: float32: this machine")):
        with pytest.raises(AssertionError) as raised:
            diffcheck.assert_correct(kernel, "sin", **QUICK)
        assert expected in raised.exconly().splitlines()[0]

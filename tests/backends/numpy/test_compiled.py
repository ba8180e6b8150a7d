"""The C example, sound and with faults planted in its source."""

import importlib.util
import os
import shutil
import subprocess
import threading

import numpy as np
import pytest
from helpers import ROOT, SUPPORT, lacks_tool

import diffcheck

_spec = importlib.util.spec_from_file_location("c_lstm", ROOT / "examples" / "c_lstm.py")
c_lstm = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(c_lstm)

START = "    for (long row = 0; row < T * B; row++) {"


@pytest.fixture(autouse=True, scope="module")
def compiler():
    if shutil.which("cc") is None:
        lacks_tool("needs a C compiler, as cc")


@pytest.mark.slow
def test_the_example_is_sound(python):
    result = python(c_lstm.__file__)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ": ok (200 passed" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "title", "shape"),
    [
        ("j / H == 2", "j / H == 3", "wrong output", (1, 1, 1)),
        ("d_c[state + j] = by_c * f;", "", "wrong gradient", (2, 1, 1)),
        (
            "memset(d_bias, 0, 4 * H * sizeof(float));",
            "",
            "gradient of bias has an element that was never written",
            (1, 1, 1),
        ),
        (
            "h[row * H + j] = gate",
            "if (previous < B) h[row * H + j] = gate",
            "output has an element that was never written",
            (3, 1, 1),
        ),
        ("T * B * I * sizeof", "(T * B * I + 1) * sizeof", "gradient of x was written out of bounds", (1, 1, 1)),
        (START, "    if (B > 2) *(volatile int *)0 = 1;\n" + START, "crashes with ProcessDied", (1, 3, 1)),
        (START, "    for (volatile long spin = T; spin > 4;) {}\n" + START, "crashes with Hang", (5, 1, 1)),
    ],
    ids=["swapped gates", "truncated", "not zeroed", "unwritten", "overrun", "segfault", "hang"],
)
def test_a_planted_fault_is_a_shrunk_finding(right, wrong, title, shape, tmp_path):
    source = c_lstm.SOURCE.read_text()
    assert source.count(right) == 1
    (tmp_path / "lstm.c").write_text(source.replace(right, wrong))
    report = c_lstm.check(c_lstm.build(tmp_path / "lstm.c", tmp_path), timeout=2, examples=40)
    assert title in report.findings[0].title
    assert report.findings[0].case.args[0].shape == shape
    if "crashes" in title:
        assert report.counts["passed"] > 0 and report.counts["failed"] > 1  # the run went on


def overrunning_tanh(x):
    y = diffcheck.output_buffer(x.shape, x.dtype)
    y[...] = np.tanh(x)
    np.lib.stride_tricks.as_strided(y.reshape(-1), (y.size + 1,), (y.itemsize,))[-1] += not os.environ.get("FIXED")
    return y


@pytest.mark.slow
def test_the_repro_of_an_overrun_sees_the_guards(tmp_path, python):
    script = diffcheck.check(overrunning_tanh, "tanh", framework="numpy").findings[0].save(tmp_path).with_suffix(".py")
    here = str(SUPPORT)
    assert "got was written out of bounds" in python(script, PYTHONPATH=here).stdout
    assert python(script, PYTHONPATH=here, FIXED="1").returncode == 0


def test_torch_can_be_isolated_and_exceptions_keep_their_names(torch):
    def tanh(x):
        if x.ndim == 2:
            raise KeyError("matrix")
        return os._exit(3) if x.ndim == 0 else x.tanh()

    report = diffcheck.check(tanh, "tanh", framework="torch", isolate=True)
    assert "KeyError: 'matrix'" in str(report)
    assert diffcheck.check(lambda x: x.tanh(), "tanh", framework="torch", isolate=True).ok


@pytest.mark.slow
def test_a_jax_function_that_cannot_be_sent_to_a_fresh_process_is_a_usage_error(jax):
    lock = threading.Lock()
    with pytest.raises(diffcheck.UsageError, match="top level of a module"):
        diffcheck.check(lambda x: lock and x, "relu", framework="jax", isolate=True)
    assert diffcheck.check(
        lambda x: jax.lax.tanh(x), "tanh", framework="jax", isolate=True, dtypes="float32", examples=2
    ).ok


@pytest.mark.parametrize(("end", "title"), [("n", None), ("n + 1", "output was written out of bounds")])
def test_a_kernel_can_be_called_through_cffi(end, title, tmp_path):
    ffi, declared = pytest.importorskip("cffi").FFI(), "void rectify(const float *x, float *y, long n)"
    source = tmp_path / "relu.c"
    source.write_text(f"{declared} {{ for (long i = 0; i < {end}; i++) y[i] = x[i] > 0 ? x[i] : 0; }}")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "relu.so", source], check=True)
    ffi.cdef(f"{declared};")
    library = ffi.dlopen(str(tmp_path / "relu.so"))

    def relu(x):
        y = diffcheck.output_buffer(x.shape, np.float32)
        library.rectify(ffi.from_buffer("float[]", x), ffi.from_buffer("float[]", y), x.size)
        return y

    report = diffcheck.check(
        relu, "relu", dtypes="float32", limits=diffcheck.Limits(contiguous=True), framework="numpy"
    )
    assert [finding.title for finding in report.findings] == [title] * bool(title)
    assert report.ok == (title is None)

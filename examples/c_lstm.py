"""Compiles lstm.c and checks it through ctypes. Run: python examples/c_lstm.py"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import diffcheck

SOURCE = Path(__file__).with_name("lstm.c")


def build(source, folder):
    path = Path(folder) / "lstm.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", path, source, "-lm"], check=True)
    library = ctypes.CDLL(str(path))
    array = np.ctypeslib.ndpointer(np.float32, flags="C_CONTIGUOUS")
    library.lstm_forward.argtypes = [array] * 7 + [ctypes.c_long] * 4
    library.lstm_backward.argtypes = [array] * 11 + [ctypes.c_long] * 4
    return library


def wrap(library):
    """The C pair as one NumPy function, which returns its output and its backward."""

    def lstm(x, w_ih, w_hh, bias):
        sizes = steps, batch, _, hidden = (*x.shape, w_hh.shape[1])
        h, c, gates = (diffcheck.output_buffer((steps, batch, width * hidden), np.float32) for width in (1, 1, 4))
        library.lstm_forward(x, w_ih, w_hh, bias, h, c, gates, *sizes)

        def backward(upstream):
            gradients = [diffcheck.output_buffer(each.shape, np.float32) for each in (x, w_ih, w_hh, bias)]
            if library.lstm_backward(upstream, x, w_ih, w_hh, h, c, gates, *gradients, *sizes):
                raise MemoryError
            return gradients

        return h, backward

    return lstm


def check(library, **settings):
    limits = diffcheck.Limits(contiguous=True)
    return diffcheck.check(
        wrap(library), "lstm", framework="numpy", dtypes=["float32"], limits=limits, isolate=True, **settings
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report = check(build(SOURCE, folder))
    print(report)
    sys.exit(not report.ok)

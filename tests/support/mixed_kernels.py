"""A residual norm whose inputs and outputs all differ in dtype. The environment variable FIXED removes the fault."""

import os

SPEC = "x[B, N], residual[B, N]: float32, weight[N]: float16, gate[N]: float8_e4m3fn"


def _cast(x, dtype):
    return x.to(dtype) if hasattr(x, "detach") else x.astype(dtype)


def reference(x, residual, weight, gate):
    total = _cast(x, residual.dtype) + residual
    scaled = total * _cast(weight, residual.dtype) * _cast(gate, residual.dtype)
    return _cast(scaled, x.dtype), total, _cast(total.mean(0), weight.dtype)


def kernel(x, residual, weight, gate):
    y, total, mean = reference(x, residual, weight, gate)
    return y, total, mean * 2 if len(x) > 2 and "FIXED" not in os.environ else mean

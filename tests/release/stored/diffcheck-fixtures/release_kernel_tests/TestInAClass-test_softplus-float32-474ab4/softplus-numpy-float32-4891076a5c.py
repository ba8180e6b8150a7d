'release_numpy:softplus as softplus on numpy, float32: wrong output. Exits non-zero while the fault exists.'

import importlib
import os
import sys

import ml_dtypes
import numpy as np
import numpy as xp

sys.path += [os.getcwd(), '/srv/project']
subject = importlib.import_module('release_numpy').softplus


def array(values, dtype):
    return xp.asarray(np.array(values).astype(getattr(ml_dtypes, dtype, dtype)))


def wide(values):
    return np.asarray(values).astype(np.float64)


def listed(values):
    return list(values) if isinstance(values, (tuple, list)) else [values]


def run():
    saved = inputs.values()
    result = subject(*inputs.values(), **options)
    outputs, vjp = result if callable(listed(result)[-1]) else (result, None)
    floats = ['x']
    gradients = listed(vjp(*upstream)) if upstream and vjp else [None] * len(floats)
    return listed(outputs), dict(zip(inputs if len(gradients) == len(inputs) else floats, gradients))


inputs = {
    'x': array(100.0, 'float32'),
}
options = {}
upstream = []

outputs, gradients = run()
got = float(wide(outputs[0])[()])
expected, allowed = 100.0, 0.000344
print(f"got {got}, expected {expected}, allowed error {allowed}")
sys.exit(0 if got == expected or abs(got - expected) <= allowed else 1)

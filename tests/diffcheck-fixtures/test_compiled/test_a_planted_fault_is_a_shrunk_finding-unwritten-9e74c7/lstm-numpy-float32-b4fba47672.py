'lstm on numpy, float32: output has an element that was never written, or added to before it was set. Exits non-zero while the fault exists.'

import os
import sys

import ml_dtypes
import numpy as np
import numpy as xp

sys.path.append(os.getcwd())
subject = None  # FILL IN: this function can't be imported by name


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
    floats = ['x', 'w_ih', 'w_hh', 'bias']
    gradients = listed(vjp(*upstream)) if upstream and vjp else [None] * len(floats)
    return listed(outputs), dict(zip(inputs if len(gradients) == len(inputs) else floats, gradients))


buffers = []


def view(values, strides, offset):
    """The values at these strides, inside a padded buffer."""
    places = np.tensordot(strides, np.indices(values.shape), 1).astype(int) + offset + 64
    buffer = xp.full(int(places.max(initial=0)) + 65, np.nan if 'float' in str(values.dtype) else 0, values.dtype)
    buffer[array(places, "int64")] = values
    buffers.append((buffer, places))
    return xp.lib.stride_tricks.as_strided(buffer[64 + offset :], values.shape, [s * values.itemsize for s in strides])


def memory(index, outside):
    buffer, places = buffers[index]
    return (np.delete(wide(buffer), places.ravel()) if outside else wide(buffer)[places]).tobytes()


inputs = {
    'x': view(array([[[0.0], [0.0]], [[0.0], [0.0]]], 'float32'), (2, 1, 1), 0),
    'w_ih': view(array([[0.0], [0.0], [0.0], [0.0]], 'float32'), (1, 1), 0),
    'w_hh': view(array([[0.0], [0.0], [0.0], [0.0]], 'float32'), (1, 1), 0),
    'bias': view(array([0.0, 0.0, 0.0, 0.0], 'float32'), (1,), 0),
}
options = {}
upstream = [view(array([[[1.0], [1.0]], [[1.0], [1.0]]], 'float32'), (2, 1, 1), 0)]

from diffcheck.frameworks.output_buffers import watching

with watching() as watch:
    outputs, gradients = run()
got = ', '.join(watch.side_effects(dict(enumerate([*outputs, *gradients.values()]))).values()) or 'intact'
expected = 'intact'
print(f"got {got}, expected {expected}")
sys.exit(int(got != expected))

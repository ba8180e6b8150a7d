'<lambda> as relu on jax, float32: crashes with UsageError. Exits non-zero while the fault exists.'

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np

sys.path.append(os.getcwd())
subject = None  # FILL IN: this function can't be imported by name


jax.config.update('jax_enable_x64', False)
jax.config.update('jax_default_device', jax.devices('cpu')[0])


def array(values, dtype):
    return jnp.asarray(np.array(values).astype(jnp.dtype(dtype)))


def wide(values):
    return np.asarray(values).astype(np.float64)


def both_passes(args, upstream):
    named = dict(zip(inputs, args))

    def forward(floats):
        outputs = subject(*(named | floats).values(), **options)
        return list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]

    floats = {name: named[name] for name in ['x']}
    if not upstream:
        return forward(floats), {}
    outputs, vjp = jax.vjp(forward, floats)
    return outputs, vjp(upstream)[0]


def run():
    return jax.jit(both_passes)(list(inputs.values()), upstream)


inputs = {
    'x': array(0.0, 'float32'),
}
options = {}
upstream = [array(1.0, 'float32')]

outputs, gradients = run()
print("got no error, expected no error")

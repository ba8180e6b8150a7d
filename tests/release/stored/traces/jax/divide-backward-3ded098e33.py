"""Calls the op that made a NaN or Inf again, on its shrunk inputs. Exits with 1 while it does so."""

import sys
from pathlib import Path

import jax
import jax.extend
import ml_dtypes  # teaches NumPy bfloat16
import numpy as np
import safetensors.numpy

print('divide, backward, from release_traced.py line 18')
path = Path(__file__).with_suffix(".safetensors")
jax.config.update("jax_enable_x64", True)
arrays = safetensors.numpy.load_file(path)
x0 = arrays["x0"]
print(f"x0 = {x0!r}", sep="\n")
result = jax.extend.core.primitives.div_p.bind(np.array(0.5, np.dtype('float32')), x0)
print("result:", result)
sys.exit(0 if np.isfinite(result).all() else 1)

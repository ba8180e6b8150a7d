"""Calls the op that made a NaN or Inf again, on its shrunk inputs. Exits with 1 while it does so."""

import sys
from pathlib import Path

import ml_dtypes  # teaches NumPy bfloat16
import numpy as np
import safetensors.numpy

print('log, forward, from release_traced.py line 20')
path = Path(__file__).with_suffix(".safetensors")
arrays = safetensors.numpy.load_file(path)
x0 = arrays["x0"]
print(f"x0 = {x0!r}", sep="\n")
result = np.log(x0)
print("result:", result)
sys.exit(0 if np.isfinite(result).all() else 1)

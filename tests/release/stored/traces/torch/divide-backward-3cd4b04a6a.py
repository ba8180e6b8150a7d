"""Calls the op that made a NaN or Inf again, on its shrunk inputs. Exits with 1 while it does so."""

import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

print('divide, backward, from release_train.py line 21')
path = Path(__file__).with_suffix(".safetensors")
arrays = safetensors.torch.load_file(path, device='cpu')
x0 = arrays["x0"]
x1 = arrays["x1"]
print(f"x0 = {x0!r}", f"x1 = {x1!r}", sep="\n")
result = torch.ops.aten.div.Tensor(x0, x1)
print("result:", result)
sys.exit(0 if torch.isfinite(result).all() else 1)

"""A device "cuda" for a CPU build of torch, so that what a user does with a GPU runs without one.

It shows tensors on the wrong device, and what breaks when a backward runs in autograd's own thread. It has none of
CUDA's kernels, and so tells nothing of their results. It can't be undone: use it in a process of its own.
"""

import atexit
import contextlib
import ctypes
import importlib.util
import subprocess
import time
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")


def build(folder):
    home, library = Path(importlib.util.find_spec("torch").origin).parent, Path(folder, "libstand_in.so")
    flags = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-w",
        f"-I{home / 'include'}",
        f"-L{home / 'lib'}",
        f"-Wl,-rpath,{home / 'lib'}",
    ]
    subprocess.run(["c++", SOURCE, *flags, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    return library


def install(library):
    """Before torch is imported, which is when it looks for CUDA."""
    ctypes.CDLL(library)
    import torch

    answers = {
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["_lazy_init", "empty_cache", "synchronize", "set_rng_state", "manual_seed_all"]),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "device": contextlib.nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)

    def copied(storage):  # for deepcopy; a CPU build makes no bare storage on another device
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.clone = copied
    atexit.register(time.sleep, 0.2)  # autograd's thread may still be letting go of tensors, and would abort the exit

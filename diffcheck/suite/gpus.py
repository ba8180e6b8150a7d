"""How many workers the visible GPUs can hold, and which GPU each one gets."""

import math
import os
import subprocess
from collections import Counter

MIB_PER_WORKER = 3 * 1024  # a context each for torch, jax and CuPy, and their arrays
_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits")


def _cards() -> list[list[str]]:
    try:
        table = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for line in table.splitlines() if len(row := [cell.strip() for cell in line.split(",")]) == 3]


def capacities() -> dict[str, int]:
    """Workers per GPU, by its name in CUDA_VISIBLE_DEVICES. One whose free memory is unknown, as under MIG, takes 1."""
    cards, stated = _cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [uuid for _, uuid, _ in cards] if stated is None else stated.replace(",", " ").split()

    def capacity(name: str) -> int:
        free = next((free for index, uuid, free in cards if name == index or uuid.startswith(name)), "")
        return int(free) // MIB_PER_WORKER if free.isdecimal() else 1

    return {name: capacity(name) for name in names}


def least_loaded(capacity: dict[str, int], taken: Counter[str]) -> str:
    return min(
        capacity, key=lambda name: (taken[name] / capacity[name] if capacity[name] else math.inf, -capacity[name])
    )

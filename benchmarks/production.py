"""Checks torch's own ops at production sizes, and prints the time and the peak memory of each.

Run: python benchmarks/production.py [--device cpu] [--examples 3] [--only cross_entropy]
Exits 1 on a finding.
"""

import argparse
import resource
import sys
import time

import torch
from torch.nn import functional as F

import diffcheck


def cross_entropy(logits, target):
    return F.cross_entropy(logits, target)


def attention(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


SIZES = {attention: {"B": 1, "H": 4, "Lq": 4096, "Lk": 4096, "D": 64}, cross_entropy: {"N": 4096, "C": 128_000}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--examples", type=int, default=3)
    parser.add_argument("--only", default="")
    settings, is_clean = parser.parse_args(), True
    for function in (each for each in SIZES if settings.only in each.__name__):
        start, limits = time.perf_counter(), diffcheck.Limits(sizes=SIZES[function], contiguous=True)
        where = {"framework": "torch", "device": settings.device, "dtypes": "bfloat16"}
        report = diffcheck.check(function, function.__name__, limits=limits, examples=settings.examples, **where)
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{report}\n  {time.perf_counter() - start:.0f} s; the host's peak so far is {host:.1f} GiB", flush=True)
        if settings.device == "cuda":
            import cupy

            pools = cupy.get_default_memory_pool().total_bytes() / 2**30, torch.cuda.max_memory_allocated() / 2**30
            print(f"  on the GPU the reference holds {pools[0]:.1f} GiB, and torch's peak is {pools[1]:.1f} GiB")
        is_clean &= report.ok
    sys.exit(not is_clean)


if __name__ == "__main__":
    main()

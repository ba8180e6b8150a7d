"""Makes each result of each op a few percent too large or too small, and counts how often `check` calls that an error.

Run: python benchmarks/resolution.py [--dtypes bfloat16 float16] [--errors 0.02 0.01] [--framework torch] [NAME ...]
The kernel is the NumPy reference, or torch's op, in float32, with the one result scaled before it is stored.
Exits 1 if an error passes although the report of the sound kernel says that it would have been caught.
"""

import argparse
import inspect
import multiprocessing
import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np

import diffcheck
from diffcheck.core.slot import Role, Slot
from diffcheck.native.namespace import Namespace
from diffcheck.ops import CATALOGUE
from diffcheck.ops.declaration import as_tuple
from diffcheck.ops.kernel import native_kernel
from diffcheck.running.registry import find_backend
from diffcheck.strategies.formats import is_float


def with_signature(kernel, op):
    names = [*(each.name for each in op.domain.inputs), *op.domain.options]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    kernel.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return kernel


def in_torch(op, result=None, gain=1.0):
    sound = find_backend("torch").own_function(op)

    def kernel(*tensors, **options):
        dtype = next(each.dtype for each in tensors if each.is_floating_point())
        wide = [each.float() if each.is_floating_point() else each for each in tensors]
        for each, x in zip(op.domain.inputs, wide, strict=True):
            if x.requires_grad and str(Slot.gradient(each.name)) == result:
                x.register_hook(lambda g: g * gain)
        outputs = as_tuple(sound(*wide, **options))
        gains = (gain if str(slot) == result else 1 for slot in Slot.numbered(Role.OUTPUT, len(outputs)))
        # The backward is left as it was.
        return tuple(
            (y + (y.detach() * (g - 1)).nan_to_num(0, 0, 0)).to(dtype) if y.is_floating_point() else y
            for y, g in zip(outputs, gains, strict=True)
        )

    return with_signature(kernel, op)


def in_numpy(op, result=None, gain=1.0):
    sound = native_kernel(op, Namespace())

    def kernel(*arrays, **options):
        dtype = next(each.dtype for each in arrays if is_float(each))

        def widened(values):
            return [each.astype(np.float32) if is_float(each) else each for each in values]

        def stored(slots, values):
            gains = (gain if str(slot) == result else 1 for slot in slots)
            return [np.asarray(x * g).astype(dtype) if is_float(x) else x for x, g in zip(values, gains, strict=True)]

        outputs, vjp = sound(*widened(arrays), **options)
        gradients = list(map(Slot.gradient, op.domain.differentiable))
        slots = Slot.numbered(Role.OUTPUT, len(outputs))
        return stored(slots, outputs), lambda *upstream: stored(gradients, vjp(*widened(upstream)))

    return with_signature(kernel, op)


def score(job):
    """For each result and error: whether it is caught, and the resolution that the sound kernel's report states."""
    name, dtype, errors, framework, seed = job
    scaled = {"numpy": in_numpy, "torch": in_torch}[framework]
    op, settings = CATALOGUE[name], {"like": name, "framework": framework, "dtypes": dtype, "seed": seed}
    sound, rows = diffcheck.check(scaled(op), **settings), []
    if not sound.ok:
        print(f"not ok, so left out: {sound}", flush=True)
    for number, row in enumerate(sound.accuracy if sound.ok else ()):
        for error in errors:
            gain = 1 + error * (-1) ** (number + len(name))
            rows.append((row, error, bool(diffcheck.check(scaled(op, row.result, gain), **settings).findings)))
    return name, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CATALOGUE))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--errors", nargs="+", type=float, default=[0.02, 0.01])
    parser.add_argument("--framework", default="numpy", choices=["numpy", "torch"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    settings = parser.parse_args()
    jobs = [
        (name, dtype, settings.errors, settings.framework, settings.seed)
        for dtype in settings.dtypes
        for name in settings.names
    ]
    results, ops, broken_promises = defaultdict(list), defaultdict(dict), 0
    with ProcessPoolExecutor(settings.workers, multiprocessing.get_context("spawn")) as pool:
        for name, rows in pool.map(score, jobs):
            for row, error, is_caught in rows:
                results[row.dtype, error].append(is_caught)
                ops[row.dtype, error][name] = ops[row.dtype, error].get(name, True) and is_caught
                if not is_caught:
                    print(f"missed {error:.0%} in {name}, {row}", flush=True)
                    broken_promises += (row.resolution or 0) <= error
    print("| dtype | Error | Results caught | Ops with every result caught |\n|---|---|---|---|")
    for (dtype, error), caught in results.items():
        whole = ops[dtype, error].values()
        print(f"| {dtype} | {error:.0%} | {sum(caught)} / {len(caught)} | {sum(whole)} / {len(whole)} |")
    sys.exit(bool(broken_promises))


if __name__ == "__main__":
    main()

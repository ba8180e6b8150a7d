"""Times default checks of sound kernels beside the first release, each in a fresh process on one core.

Run: python benchmarks/verdict.py, in a clone with its history. The machine should be otherwise idle.
The imports aren't timed. Exits 1 if a target is missed.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT, FIRST_RELEASE, TARGET = Path(__file__).parents[1], "0ae42ef", 3.0  # seconds
TORCH = {
    "attention": """def kernel(q, k, v, causal, scale):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)""",
    "lstm": """def kernel(x, w_ih, w_hh, bias):
    state, weights = x.new_zeros(1, x.shape[1], w_hh.shape[1]), [w_ih, w_hh, bias, torch.zeros_like(bias)]
    return torch.lstm(x, (state, state), weights, True, 1, 0.0, True, False, False)[0]""",
}
JAX = {
    "silu": """def kernel(x):
    return x * jax.nn.sigmoid(x)""",
    "softmax": """def kernel(x, axis):
    weights = jax.numpy.exp(x - jax.lax.stop_gradient(x.max(axis, keepdims=True))).astype("float32")
    return (weights / weights.sum(axis, keepdims=True)).astype(x.dtype)""",
}
PROGRAM = """import time, ml_dtypes, {framework}
from diffcheck import check
{kernel}
start = time.perf_counter()
assert check(kernel, {op!r}, framework={framework!r}).ok
print(time.perf_counter() - start)
"""
ELSEWHERE = "def unrelated():\n    return 1\n"


def seconds(package, folder, framework, op, kernel):
    (script := folder / "kernels.py").write_text(PROGRAM.format(framework=framework, op=op, kernel=kernel))
    environment = os.environ | {"PYTHONPATH": str(package), "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(folder)}
    return float(subprocess.run([sys.executable, script], env=environment, check=True, stdout=subprocess.PIPE).stdout)


def rows(first, folder):
    for framework, kernels in (("torch", TORCH), ("jax", JAX)):
        for op, kernel in kernels.items():
            ours, theirs = (seconds(each, folder, framework, op, kernel) for each in (ROOT, first))
            yield f"{op}, {framework}", ours, theirs, framework == "torch"
            if framework == "jax":  # the first release keeps nothing from one run to the next
                yield f"{op}, jax, after an edit", seconds(ROOT, folder, "jax", op, ELSEWHERE + kernel), theirs, True


def main():
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print("| Check | diffcheck | First release | Ratio | Target |\n|---|---|---|---|---|")
    has_missed = False
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(first := Path(folder, "first"), filter="data")
        for check, ours, theirs, has_target in rows(first, Path(folder)):
            has_missed |= (misses := has_target and ours > TARGET)
            aim = f"{TARGET:g} s{', missed' if misses else ''}" if has_target else "none"
            print(f"| {check} | {ours:.1f} s | {theirs:.1f} s | {ours / theirs:.2f} | {aim} |", flush=True)
    sys.exit(has_missed)


if __name__ == "__main__":
    main()

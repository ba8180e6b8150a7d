"""Peak memory: of traced training as the steps go on, and of `diffcheck compare` as the logs grow.

python benchmarks/trace_memory.py torch|jax|compare
"""

import itertools
import math
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import diffcheck
from diffcheck.tracing.log import LogWriter
from diffcheck.tracing.record import Record


def peak(who=resource.RUSAGE_SELF):
    return f"{resource.getrusage(who).ru_maxrss / (1e6 if sys.platform == 'darwin' else 1e3):.0f} MB"


def report(step):
    for count in range(1, 4001):
        step()
        if count in (500, 1000, 2000, 4000):
            print(f"after {count} steps: {peak()}")


def torch_steps():
    import torch

    model, x = torch.nn.Linear(64, 64), torch.randn(64, 64)
    optimizer = torch.optim.Adam(model.parameters())

    def step():  # with a mask and a discarded NaN, so that there are origins to remember
        optimizer.zero_grad()
        scores = model(x).masked_fill(x > 1, -math.inf) + torch.where(x > 0, x.log(), 0)
        scores.logsumexp(-1).mean().backward()
        optimizer.step()

    with diffcheck.trace():
        report(step)


def jax_steps():
    import jax

    x = jax.random.normal(jax.random.key(0), (64, 64))
    traced = diffcheck.traced(jax.jit(jax.grad(lambda w: jax.nn.logsumexp(x @ w, where=x < 1))))
    report(lambda: traced(x))


def write_log(path, records, dtype):
    log, places = LogWriter(path, 3), itertools.count()
    for number in range(records):
        value = 1.0 + number % 97
        where = {"role": "forward", "step": number // 2000, "module": f"layers.{number // 20 % 100}", "file": __file__}
        for op in ("cast", f"op_{number % 20}")[dtype == "float32" or number % 3 > 0 :]:
            place, sketch = next(places), tuple(round(value / each, 7) for each in range(3, 20))
            where |= {"number": place, "reads": (place - 1,), "rms": value / 2, "sketch": sketch}
            log.write(Record(dtype, (8, 64), 512, 0, 0, 0, -value, value, 0.0, event="tensor", op=op, **where))
    log.close()


def compare_logs():
    with tempfile.TemporaryDirectory() as folder:
        logs = {dtype: Path(folder, dtype) for dtype in ("float32", "float16")}
        for records in (100_000, 1_000_000):
            for dtype, path in logs.items():
                write_log(path, records, dtype)
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "diffcheck", "compare", *logs.values()], check=True)
            print(f"{records} records: {peak(resource.RUSAGE_CHILDREN)}, {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    {"torch": torch_steps, "jax": jax_steps, "compare": compare_logs}[sys.argv[1]]()

"""Measures each speed target beside its peer, in one run. The machine should be otherwise idle.

Run: python benchmarks/speed.py [torch] [jax] [gradient] [scaling] [workers] [startup] [hunt]
Without names it runs all but the hunt, which takes 20 minutes. Exits 1 if a target is missed.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial

from diffcheck.core.protocols import Budget
from diffcheck.core.slot import UPSTREAM, Slot
from diffcheck.running.registry import find_backend
from diffcheck.search.replay import own_search

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # as for the peer

import numpy as np
import psutil
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from diffcheck.core.case import Case
from diffcheck.ops import CATALOGUE
from diffcheck.search.explore import explore
from diffcheck.search.triage import quietly

OPS = ("gelu", "softmax", "logsumexp", "layer_norm", "matmul", "embedding", "cross_entropy", "attention")
EXAMPLES = 200
JAX_EXAMPLES, JAX_PEER_EXAMPLES = 1200, 25  # the deep effort's; the peer compiles for nearly every case
DIFFCHECK = [sys.executable, "-m", "diffcheck"]


def seconds(function, repeats=1):
    """The least of some timings."""
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        timings.append(time.perf_counter() - start)
    return min(timings)


def torch_passes(function, case):
    import torch

    def passes(dtype):
        args = {name: torch.from_numpy(array) for name, array in case.inputs.items()}
        args |= {name: args[name].to(dtype).requires_grad_() for name in case.differentiable}
        output = function(*args.values(), **case.options)
        leaves = [args[name] for name in case.differentiable]
        return [output, *torch.autograd.grad(output, leaves, torch.from_numpy(case.upstream[0]).to(dtype))]

    torch.testing.assert_close(passes(torch.float32), passes(torch.float64), check_dtype=False, equal_nan=True)


def jax_passes(function, case):
    import jax

    def passes(dtype):
        def forward(*floats):
            return function(
                *(case.inputs | dict(zip(case.differentiable, floats, strict=True))).values(), **case.options
            )

        def both(floats, upstream):
            output, vjp = jax.vjp(forward, *floats)
            return [output, *vjp(upstream)]

        floats = [case.inputs[name].astype(dtype) for name in case.differentiable]
        with jax.enable_x64(dtype == "float64"):
            return jax.jit(both)(floats, case.upstream[0].astype(dtype))

    for got, expected in zip(passes("float32"), passes("float64"), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1.3e-6, atol=1e-5)


def hypothesis_loop(name, backend, templates):
    """The usual test: `arrays` in the templates' shapes, float32 beside float64. Its alarms don't stop it."""
    function, passes = find_backend(backend).own_function(CATALOGUE[name]), {"torch": torch_passes, "jax": jax_passes}

    @seed(0)
    @settings(
        max_examples=len(templates),
        database=None,
        deadline=None,
        phases=["generate"],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def agrees(data):
        case = templates[data.draw(st.integers(0, len(templates) - 1))]
        for key in [*map(Slot.input, case.differentiable), UPSTREAM]:
            drawn = hnp.arrays(np.float32, case.values[key].array.shape, elements=st.floats(-1e3, 1e3, width=32))
            case = case.with_value(key, array=data.draw(drawn))
        ran.append(case)
        try:
            passes[backend](function, case)
        except AssertionError:
            return

    ran = []
    return seconds(agrees), len(ran)


def throughput(backend, examples, peer_examples, target):
    ours, theirs = np.zeros(2), np.zeros(2)  # seconds, cases
    explore(own_search("add", backend), "float32", Budget(4))  # the imports
    budget = Budget(examples, measures=False)  # the accuracy test's cases aren't counted, so it is not timed
    for name in OPS:
        search, checks = own_search(name, backend), []
        taken = seconds(lambda: checks.append(explore(search, "float32", budget)))  # noqa: B023
        ours += taken, checks[0].cases
        # The sizes that diffcheck draws where a new shape is free.
        attempts = own_search(name, "numpy").source.draws("float32", Budget(EXAMPLES))
        with quietly():
            templates = [each.case for each in itertools.islice(attempts, EXAMPLES)]
            theirs += hypothesis_loop(name, backend, templates[:: EXAMPLES // peer_examples])
    rates = ours[1] / ours[0], theirs[1] / theirs[0]
    yield f"cases per second, {backend}", f"{rates[0]:.0f}", f"{rates[1]:.1f}", rates[0] / rates[1], ">=", target


def softmax_case(rows, columns):
    x, upstream = np.random.default_rng(0).standard_normal((2, rows, columns), np.float32)
    return Case.of("softmax", "float32", {"x": x}, {"axis": -1}).with_upstream([upstream])


def judge(oracle, case):
    with quietly():
        assert oracle.assess(case).verdict.status == "passed"


def gradient():
    import torch

    case, oracle = softmax_case(37, 133), own_search("softmax", "torch").oracle
    x = torch.tensor(case.args[0], dtype=torch.float64, requires_grad=True)
    ours = seconds(partial(judge, oracle, case), 20)
    for name, fast_mode, target in (("gradcheck", False, 100), ("its fast_mode", True, None)):
        checker = partial(torch.autograd.gradcheck, partial(torch.softmax, dim=-1), x, fast_mode=fast_mode)
        theirs = seconds(checker, 20 if fast_mode else 1)
        times = f"{ours * 1e3:.2f} ms", f"{theirs * 1e3:.2f} ms"
        yield f"gradient of a 37x133 softmax, beside {name}", *times, theirs / ours, ">=", target


def scaling():
    oracle, times, peaks = own_search("softmax", "torch").oracle, [], []
    for case in (softmax_case(rows, 1000) for rows in (100, 1000, 10_000)):
        times.append(seconds(partial(judge, oracle, case), 7))
        tracemalloc.start()
        judge(oracle, case)
        peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()
    for what, values, unit in (("time", times, "{:.3f} s"), ("memory", peaks, "{:.0f} MiB")):
        for power, (small, large) in enumerate(itertools.pairwise(values), 6):
            sizes = f"10^{power} elements, beside 10^{power - 1}"
            yield f"{what} at {sizes}", unit.format(large), unit.format(small), large / small, "<=", 12


def command(*arguments):
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)


def workers():
    one, two = (seconds(partial(command, *DIFFCHECK, "run", "--backends=numpy,torch", "-n", n)) for n in "12")
    yield "2 workers, NumPy and torch", f"{two:.0f} s", f"{one:.0f} s", one / two, ">=", 1.7


def startup():
    theirs = seconds(partial(command, sys.executable, "-c", "import torch"), 5)
    for argument in ("--help", "list"):
        ours = seconds(partial(command, *DIFFCHECK, argument), 5)
        yield f"diffcheck {argument}", f"{ours:.2f} s", f"{theirs:.2f} s", ours / theirs, "<=", 0.5


def hunt():
    """The memory that the controller and its workers hold, as the median of the half minute round each time."""
    with tempfile.TemporaryDirectory() as out:
        arguments = ["run", "--time=20.5m", "--seed=0", f"--out={out}"]
        process = psutil.Popen([*DIFFCHECK, *arguments], stdout=subprocess.DEVNULL)
        start, samples = time.monotonic(), []
        while time.monotonic() - start < 20.25 * 60:
            held = sum(each.memory_info().rss for each in [process, *process.children()]) / 2**20
            samples.append((time.monotonic() - start, held))
            time.sleep(1)
        process.wait()
    early, late = (np.median([held for at, held in samples if abs(at - 60 * minute) < 15]) for minute in (2, 20))
    yield "memory after a 20-minute hunt", f"{late:.0f} MiB", f"{early:.0f} MiB", late / early, "<=", 1.2


MEASURES = {
    "torch": partial(throughput, "torch", EXAMPLES, EXAMPLES, 3),
    "jax": partial(throughput, "jax", JAX_EXAMPLES, JAX_PEER_EXAMPLES, 30),
    **{each.__name__: each for each in (gradient, scaling, workers, startup, hunt)},
}


def main():
    print("| Measure | diffcheck | Peer | Ratio | Target |\n|---|---|---|---|---|")
    missed = False
    for name in sys.argv[1:] or list(MEASURES)[:-1]:
        for measure, ours, theirs, ratio, relation, target in MEASURES[name]():
            misses = target is not None and bool(ratio < target if relation == ">=" else ratio > target)
            aim = "none" if target is None else f"{relation} {target}{', missed' if misses else ''}"
            print(f"| {measure} | {ours} | {theirs} | {ratio:.3g} | {aim} |", flush=True)
            missed |= misses
    sys.exit(missed)


if __name__ == "__main__":
    main()

"""Scores diffcheck and its peers on the corpus: faults caught, false alarms, time, and size of the minimal case.

Run: python benchmarks/score.py [--seeds 5] [--frameworks torch jax] [--only REGEX]
Exits 1 if diffcheck misses a fault that is not listed as MISSED, or raises a false alarm.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # the times are those of a first run

import peers
from corpus import ENTRIES, MISSED

from diffcheck.search.triage import quietly

JOBS_PER_WORKER = 100
PEERS = {
    "gradcheck / check_grads": peers.gradient_checker,
    "assert_close, random inputs": peers.assert_close,
    "Hypothesis, fixed tolerances": peers.plain_hypothesis,
    "at most twice the error of eager": peers.twice_eager,
}


def run_one(job):
    index, framework, bug, seed, tool = job
    entry, size = ENTRIES[index], None
    start = time.perf_counter()
    if tool == "diffcheck":
        report = entry.check(framework, bug, seed)
        flagged = entry.is_judged_rightly(report, bug) == bug
        size = sum(array.size for array in report.findings[0].case.args) if report.findings else None
    else:
        with quietly():
            flagged = PEERS[tool](entry.build(framework, bug), entry.like, entry.settings, framework, seed)
    return job, flagged, time.perf_counter() - start, size


def run_all(jobs, workers):
    """Workers are replaced now and then, since jax's caches grow. A `Pool` would wait for ever for one that died."""
    for start in range(0, len(jobs), JOBS_PER_WORKER * workers):
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            yield from pool.map(run_one, jobs[start : start + JOBS_PER_WORKER * workers])


def summarise(framework, tool, rows):
    faulty, sound = ([row for row in rows if row[0][2] == bug] for bug in (True, False))

    def median_time(some):
        return f"{statistics.median(row[2] for row in some):.2f} s" if some else "-"

    caught, alarms = (sum(row[1] for row in some) for some in (faulty, sound))
    cells = (f"{caught} / {len(faulty)}", f"{alarms} / {len(sound)}", median_time(sound), median_time(faulty))
    print("| " + " | ".join([framework, tool, *cells]) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-seeds", type=int, help="default: as many")
    parser.add_argument("--frameworks", nargs="+", default=["torch", "jax"])
    parser.add_argument("--only", default="", help="kernels whose module or name matches")
    parser.add_argument("--workers", type=int, default=2)
    settings = parser.parse_args()
    seeds = dict.fromkeys(PEERS, settings.seeds if settings.peer_seeds is None else settings.peer_seeds)
    jobs = [
        (index, framework, bug, seed, tool)
        for tool, count in ({"diffcheck": settings.seeds} | seeds).items()
        for framework in settings.frameworks
        for seed in range(count)
        for index, entry in enumerate(ENTRIES)
        if framework in entry.frameworks and re.search(settings.only, f"{entry.kernel.__module__}.{entry.name}")
        if tool == "diffcheck" or entry.like is not None
        for bug in ((True, False) if entry.kind else (False,))
    ]
    groups, mistakes, sizes = defaultdict(list), 0, []
    for row in run_all(jobs, settings.workers):
        (index, framework, bug, seed, tool), flagged, _, size = row
        groups[framework, tool].append(row)
        sizes += [size] if bug and size is not None and not ENTRIES[index].needs else []
        if tool == "diffcheck" and flagged != bug:
            mistakes += not (bug and ENTRIES[index].name in MISSED)
            print("missed" if bug else "false alarm", ENTRIES[index].name, framework, "seed", seed, flush=True)
    print("| Framework | Tool | Faults caught | False alarms | Median time, sound | Median time, faulty |")
    print("|---|---|---|---|---|---|")
    for (framework, tool), rows in sorted(groups.items(), key=lambda group: group[0][0] != "torch"):
        summarise(framework, tool, rows)
    if sizes:
        small = sum(size <= 8 for size in sizes) / len(sizes)
        print(
            f"\nInput elements, where the fault allows 8: median {statistics.median(sizes):g}, {small:.0%} at most 8."
        )
    sys.exit(bool(mistakes))


if __name__ == "__main__":
    main()

"""Scores `check_optimizer` on planted faults and their twins.

Run: python benchmarks/score_optimizers.py [--seeds 5] [--only REGEX] [--show]
Exits 1 if it misses a fault or raises a false alarm.
"""

import argparse
import os
import re
import statistics
import sys
import time
from collections import defaultdict

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # the times are those of a first run

from planted_optimizers import FAMILIES

import diffcheck


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="optimizers whose 'family: fault' matches")
    parser.add_argument("--show", action="store_true", help="print each first finding")
    settings = parser.parse_args()
    rows, mistakes = defaultdict(list), 0
    for name, family in FAMILIES.items():
        for fault in (each for each in (None, *family.faults) if re.search(settings.only, f"{name}: {each}")):
            for seed in range(settings.seeds):
                start = time.perf_counter()
                report = diffcheck.check_optimizer(
                    family.build(fault), family.like, framework=family.framework, seed=seed
                )
                flagged = bool(report.findings) if fault else not report.ok
                is_named = bool(fault) and family.faults[fault] in str(report)
                rows[family.framework, bool(fault)].append((flagged, is_named, time.perf_counter() - start))
                mistakes += flagged != bool(fault)
                if flagged != bool(fault) or (fault and (settings.show or not is_named)):
                    print(f"{name}: {fault}, seed {seed}\n{(report.findings or [report])[0]}", flush=True)
    print("| Framework | Faults caught | Rightly described | False alarms | Median time, sound | Median time, faulty |")
    print("|---|---|---|---|---|---|")
    for framework in dict.fromkeys(framework for framework, _ in list(rows)):
        faulty, sound = rows[framework, True], rows[framework, False]
        counts = [
            f"{sum(row[at] for row in some)} / {len(some)}" for some, at in ((faulty, 0), (faulty, 1), (sound, 0))
        ]
        times = [f"{statistics.median(row[2] for row in some):.1f} s" if some else "-" for some in (sound, faulty)]
        print("| " + " | ".join([framework, *counts, *times]) + " |")
    sys.exit(bool(mistakes))


if __name__ == "__main__":
    main()

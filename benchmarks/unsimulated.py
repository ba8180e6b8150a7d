"""Counts what is lost where a user's reference is too large to simulate, and is run again instead.

Run: python benchmarks/unsimulated.py [simulated] [rerun]
The limits are lowered, so that arrays of some 30,000 elements can be checked in both ways. Some of the sound kernels
fail for a real cause, such as an overflow in float16.
"""

import math
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import torch
from unsimulated_kernels import pairs

from diffcheck import Limits, check
from diffcheck.ops.declaration import Op

PAIRS, DTYPES, EXAMPLES = list(pairs()), ("bfloat16", "float16", "float32"), 16
OUT_OF_REACH = {"oracle._LARGEST_SHADOWED": 0, "costly.MOST_WORK": 0, "costly._MOST_COSTLY_WORK": 0}


def verdict(way, number, dtype):
    _, _, kernel, reference, example = PAIRS[number]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = tuple(x.to(getattr(torch, dtype)).clone() if x.is_floating_point() else x for x in example())
    with ExitStack() as patches:
        patches.enter_context(patch.object(Op, "is_slow_on", lambda op, case: way == "rerun"))
        patches.enter_context(patch("diffcheck.search.shrink._ARRAY_BUDGET", 0))
        for name, limit in OUT_OF_REACH.items() if way == "rerun" else [("costly.MOST_WORK", math.inf)]:
            patches.enter_context(patch(f"diffcheck.search.calls.{name}", limit))
        report = check(kernel, reference, inputs=inputs, examples=EXAMPLES, limits=Limits(sizes="example"))
    return "ok" if report.ok else "failed" if report.findings else "no verdict"


def main():
    checks = [(number, dtype) for number in range(len(PAIRS)) for dtype in DTYPES]
    table = ["| Way | Kernels | Failed | No verdict | Ok |", "|---|---|---|---|---|"]
    for way in sys.argv[1:] or ("simulated", "rerun"):
        with ProcessPoolExecutor() as pool:
            verdicts = list(pool.map(verdict, [way] * len(checks), *zip(*checks, strict=True)))
        found = {True: [], False: []}
        for (number, dtype), each in zip(checks, verdicts, strict=True):
            name, is_sound, *_ = PAIRS[number]
            found[is_sound].append(each)
            if each != ("ok" if is_sound else "failed"):
                print(f"{way}, {name}, {dtype}: {each}", flush=True)
        for is_sound, each in found.items():
            counts = " | ".join(str(each.count(name)) for name in ("failed", "no verdict", "ok"))
            table.append(f"| {way} | {len(each)} {'sound' if is_sound else 'faulty'} | {counts} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()

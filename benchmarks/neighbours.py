"""Counts what is lost where the elements of a large result share their allowance.

Run: python benchmarks/neighbours.py
Blocks are made small, so that each case can also be judged element by element. The faults are planted in a few
elements, and are about as large as the allowance, since only there can the two ways differ.
"""

import itertools
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from diffcheck.native.precision import STRICT
from diffcheck.ops import CATALOGUE
from diffcheck.oracle import blocks
from diffcheck.oracle.allowance import FULL_SAMPLES
from diffcheck.oracle.blockwise import Blockwise
from diffcheck.oracle.neighbours import Neighbours
from diffcheck.running.registry import own_subject
from diffcheck.search.calls.generate import build_case, recipes
from diffcheck.search.triage import quietly
from diffcheck.strategies.formats import FORMATS

SIZES = {
    "softmax": {"...": 12, "N": 1024},
    "log_softmax": {"...": 48, "N": 256},
    "layer_norm": {"...": 48, "N": 256},
    "cross_entropy": {"N": 6, "C": 2048},
    "attention": {"B": 1, "H": 3, "Lq": 64, "Lk": 64, "D": 32},
}
DECADES = {"bfloat16": (1.3, 2.6), "float32": (1.3, 4.5)}  # of a fault's size in roundoffs
CASES, FAULTS = 30, 3  # for each op and dtype; in each case


def spoilt(values, error, rng):
    rows = values.astype(np.float64).reshape(-1, values.shape[-1])
    last = rows[-1]
    match rng.integers(5):
        case 0:
            last *= 1 + error
        case 1:
            last[-1] *= 1 + error
        case 2:
            rows[:, -8:] *= 1 + error
        case 3:
            last[np.abs(last) < np.quantile(np.abs(last), 0.02)] = 0
        case 4:
            last += np.median(np.abs(last)) * error / 8
    return rows.reshape(values.shape)


def verdicts(op, case, results):
    """Element by element, and with neighbours."""
    with patch.object(Neighbours, "widened", lambda self, slot, allowance, error: allowance.bounds[slot]):
        alone = Blockwise(op, case, STRICT, FULL_SAMPLES).compare(results).status
    return alone, Blockwise(op, case, STRICT, FULL_SAMPLES).compare(results).status


def main():
    blocks.BLOCK_ELEMENTS, rng, counts = 4096, np.random.default_rng(0), Counter()
    for (name, sizes), dtype in itertools.product(SIZES.items(), DECADES):
        op, fmt, subject = CATALOGUE[name], FORMATS[dtype], own_subject(CATALOGUE[name], "numpy")
        sizes = {dim: (size,) for dim, size in sizes.items()}
        op = replace(op, domain=replace(op.domain, sizes=sizes, batch_ranks=(1,), contiguous=True))
        for dealt in itertools.islice(recipes(op.domain, fmt, "neighbours", 2 * CASES), 0, 2 * CASES, 2):
            results = subject.run(case := build_case(op, dealt.recipe)).results
            counts["sound", *verdicts(op, case, results)] += 1
            large = [slot for slot, values in results.items() if values.size > 1000]
            for place in rng.integers(len(large), size=FAULTS):
                wrong = spoilt(results[large[place]], fmt.roundoff * 10 ** rng.uniform(*DECADES[dtype]), rng)
                counts["faulty", *verdicts(op, case, results | {large[place]: fmt.round(wrong)})] += 1
    print("| Results | Element by element | With neighbours | Count |\n|---|---|---|---|")
    for key in sorted(counts):
        print(f"| {' | '.join(key)} | {counts[key]} |")


if __name__ == "__main__":
    with quietly():
        main()

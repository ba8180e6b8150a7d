"""Scores `check_model` on planted bugs and sound rewrites of pretrained models, beside end-to-end comparisons.

    python benchmarks/models.py [--dtype bfloat16] [PATTERN]   # the score
    python benchmarks/models.py --cost                         # time and memory, beside a forward and backward pass

It needs transformers, and downloads three models of 270 to 350 MB.
"""

import argparse
import copy
import re
import resource
import statistics
import time
from collections import defaultdict

import psutil
import torch
from planted_models import ENTRIES, MODELS

import diffcheck


def distances(model, original, inputs):
    """Between the logits: what `assert_close` and cosine similarity would need as a threshold."""
    with torch.no_grad():
        got, expected = (each(**inputs).logits.double() for each in (model, original))
    kept = inputs.get("attention_mask", torch.ones(got.shape[:2])).bool()
    got, expected = got[kept].nan_to_num(1e30), expected[kept]
    return {
        "assert_close": float(((got - expected).abs() / (1 + expected.abs())).max()),
        "cosine similarity": float(1 - torch.cosine_similarity(got, expected, -1).min()),
    }


def at_the_best_threshold(scores):
    """The bugs caught and the false alarms, where their difference is largest. A score is (is a bug, distance)."""
    bugs, sound = ([distance for is_bug, distance in scores if is_bug == kind] for kind in (True, False))
    counts = ((sum(x > bar for x in bugs), sum(x > bar for x in sound)) for bar in (0, *bugs, *sound))
    return max(counts, key=lambda pair: (pair[0] - pair[1], -pair[1]))


def score(dtype, pattern):
    entries, reports, peers = [x for x in ENTRIES if re.search(pattern, f"{x.model} {x.name}")], [], defaultdict(list)
    for name, load in MODELS.items():
        original, inputs = load()
        padding = inputs["attention_mask"] == 0 if "attention_mask" in inputs else None
        for entry in (each for each in entries if each.model == name):
            model = entry.change(copy.deepcopy(original)).to(dtype)
            report = diffcheck.check_model(model, like=original, inputs=inputs, ignore=padding)
            named = report.findings[0].layer if report.findings else None
            reports.append((entry, named, report))
            is_right = named == entry.layer and (report.ok or report.findings)
            print(f"{'right' if is_right else 'WRONG'}: {name}, {entry.name}: {named!r}", flush=True)
            if not is_right or report.warnings:
                print(f"expected {entry.layer!r}\n{report}", flush=True)
            for peer, distance in distances(model, original, inputs).items():
                peers[peer, name].append((entry.layer is not None, distance))
    bugs = [(entry, named) for entry, named, _ in reports if entry.layer is not None]
    sound = [report for entry, _, report in reports if entry.layer is None]
    print(f"\n{len(bugs)} bugs and {len(sound)} sound rewrites in {dtype}")
    print(
        f"check_model: {sum(named is not None for _, named in bugs)} caught, "
        f"{sum(named == entry.layer for entry, named in bugs)} in the right layer, "
        f"{sum(not each.ok for each in sound)} false alarms"
    )
    for peer in dict.fromkeys(peer for peer, _ in peers):
        caught, alarms = map(
            sum, zip(*(at_the_best_threshold(x) for (of, _), x in peers.items() if of == peer), strict=True)
        )
        print(f"{peer}, at each model's best threshold: {caught} caught, {alarms} false alarms")


def seconds(run):
    started = time.process_time()
    run()
    return time.process_time() - started


def cost(dtype):
    original, inputs = MODELS["smollm2"]()
    model = copy.deepcopy(original).to(dtype)
    size = sum(each.nbytes for each in original.parameters())

    def step():
        model(**inputs).logits.float().square().mean().backward()
        model.zero_grad()

    own = statistics.median(seconds(step) for _ in range(5))
    diffcheck.check_model(torch.nn.Linear(2, 2), like=torch.nn.Linear(2, 2), inputs=(torch.ones(2),))  # the imports
    sum(float(each.sum()) for each in original.parameters())  # a mapped file counts once it has been read
    before = psutil.Process().memory_info().rss
    ours = seconds(lambda: diffcheck.check_model(model, like=original, inputs=inputs))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(f"{dtype}: {ours:.1f} s, {ours / own:.1f} times a forward and backward pass of {own:.2f} s")
    print(f"{peak / 2**20:,.0f} MiB beyond the two models, {peak / size:.1f} times the original")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--cost", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    chosen = getattr(torch, arguments.dtype)
    cost(chosen) if arguments.cost else score(chosen, arguments.pattern)

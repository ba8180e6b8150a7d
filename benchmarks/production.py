"""Checks torch's own ops at production sizes, and prints the time and the peak memory of one case of each.

Run: python benchmarks/production.py [--device cpu] [--only cross_entropy] [--examples 3] [--faulty]
With --examples it times a whole check instead, which also calls the op in rarer ways.
With --faulty the last 16 rows of the first input get no gradient. Exits 1 unless each verdict is right.
"""

import argparse
import functools
import resource
import sys
import time

import torch
from torch.nn import functional as F

import diffcheck
from diffcheck.checking.prepare import Request, prepare
from diffcheck.core.protocols import Budget
from diffcheck.search.explore import explore
from diffcheck.search.triage import quietly


def cross_entropy(logits, target):
    return F.cross_entropy(logits, target)


def attention(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


SIZES = {attention: {"B": 1, "H": 4, "Lq": 4096, "Lk": 4096, "D": 64}, cross_entropy: {"N": 4096, "C": 128_000}}


def usual_test(function, device):
    """The peer: bfloat16 beside float32 on random inputs, value and gradients. It goes in parts, to fit in memory."""
    for _ in range(4 if function is attention else 16):
        if function is attention:
            floats, others = list(torch.randn(3, 1, 1, 4096, 64, device=device)), [False]
        else:
            floats, others = [torch.randn(256, 128_000, device=device)], [torch.randint(128_000, (256,), device=device)]
        results = []
        for dtype in (torch.bfloat16, torch.float32):
            leaves = [x.bfloat16().to(dtype).requires_grad_() for x in floats]
            output = function(*leaves, *others)
            results.append([output, *torch.autograd.grad(output.sum(), leaves)])
        torch.testing.assert_close(*results, check_dtype=False, rtol=0.1, atol=0.1)


def losing_its_tail(function):
    @functools.wraps(function)
    def faulty(first, *others, **options):
        return function(torch.cat([first[..., :-16, :], first[..., -16:, :].detach()], -2), *others, **options)

    return faulty


def passes(function, settings):
    limits = diffcheck.Limits(sizes=SIZES[function], contiguous=True)
    function = losing_its_tail(function) if settings.faulty else function
    given = {"framework": "torch", "device": settings.device, "dtypes": "bfloat16", "limits": limits}
    if settings.examples:
        report = diffcheck.check(function, function.__name__, examples=settings.examples, **given)
        assert report.findings or report.ok, report
        return report.ok
    one_case = Budget(1, measures=False)
    with quietly():
        checked = explore(prepare(Request(function, function.__name__, **given)).search, "bfloat16", one_case)
    assert checked.findings or checked.counts == {"passed": 1}, checked.counts
    return not checked.findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--examples", type=int)
    parser.add_argument("--faulty", action="store_true")
    parser.add_argument("--only", default="")
    settings, is_clean = parser.parse_args(), True
    print("| Op | Passes | diffcheck | Peer | Ratio | The host's peak so far |\n|---|---|---|---|---|---|")
    for function in (each for each in SIZES if settings.only in each.__name__):
        start = time.perf_counter()
        is_ok = passes(function, settings)
        ours, host = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        usual_test(function, settings.device)
        theirs = time.perf_counter() - start - ours
        row = f"{function.__name__} | {is_ok} | {ours:.0f} s | {theirs:.1f} s | {ours / theirs:.1f} | {host:.1f} GiB"
        print(f"| {row} |", flush=True)
        is_clean &= is_ok != settings.faulty
    if settings.device == "cuda":
        print(f"On the GPU, torch's peak is {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    sys.exit(not is_clean)


if __name__ == "__main__":
    main()

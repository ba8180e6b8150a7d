"""Checks each KernelBench problem against itself, against sound rewrites and against planted faults.

    python benchmarks/kernelbench.py FOLDER

FOLDER holds the problems as level*/*.py, and a small.py whose load(path) returns one with its sizes cut down.
"""

import argparse
import copy
import re
import runpy
import statistics
import time
from collections import Counter
from pathlib import Path

import torch

import diffcheck


def itself(model):
    return model


def output_off(model):
    model.register_forward_hook(lambda module, inputs, output: output * 1.001)
    return model


def gradient_off(model):
    """That of the first parameter, whether or not the output depends on it."""
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient * 1.01)
        return model
    return None


def widened(model):
    """A sound kernel that rounds less: it works in the next wider dtype."""

    def forward(self, *inputs):
        narrow = inputs[0].dtype
        wide = torch.float32 if narrow == torch.bfloat16 else torch.float64

        def up(x):
            return x.to(wide) if torch.is_tensor(x) and x.is_floating_point() else x

        own = {name: up(x) for name, x in (*self.named_parameters(), *self.named_buffers())}
        self.__class__ = plain
        try:
            output = torch.func.functional_call(self, own, tuple(map(up, inputs)))
        finally:
            self.__class__ = fused
        with torch.no_grad():
            for name, buffer in self.named_buffers():
                buffer.copy_(own[name])
        return output.to(narrow)

    plain = type(model)
    model.__class__ = fused = type("Widened", (plain,), {"forward": forward})
    return model


TRIALS = {
    "itself, float32": (itself, torch.float32),
    "itself, bfloat16": (itself, torch.bfloat16),
    "output 0.1% off, float32": (output_off, torch.float32),
    "a gradient 1% off, float32": (gradient_off, torch.float32),
    "computed in float64, float32": (widened, torch.float32),
    "computed in float32, bfloat16": (widened, torch.bfloat16),
}


def outcome(problem, change, dtype, seed):
    torch.manual_seed(seed)
    reference = problem.Model(*problem.get_init_inputs()).to(dtype)
    inputs = tuple(x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in problem.get_inputs())
    if (subject := change(copy.deepcopy(reference))) is None:
        return None
    start = time.perf_counter()
    try:
        report = diffcheck.check(subject, like=reference, inputs=inputs, seed=seed)
    except diffcheck.UsageError as error:
        return "refused", time.perf_counter() - start, str(error)
    return "pass" if report.ok else "finding" if report.findings else "no verdict", time.perf_counter() - start, report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern for the problems' paths")
    parser.add_argument("--trials", default="", help="a pattern for the trials' names")
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    torch.set_num_threads(1)
    load = runpy.run_path(str(settings.folder / "small.py"))["load"]
    paths = [path for path in sorted(settings.folder.glob("level*/*.py")) if re.search(settings.only, path.as_posix())]
    rows = []
    for name in (name for name in TRIALS if re.search(settings.trials, name)):
        counts, times = Counter(), []
        for path in paths:
            if (result := outcome(load(path), *TRIALS[name], settings.seed)) is None:
                continue
            verdict, seconds, details = result
            counts[verdict] += 1
            times.append(seconds)
            print(f"{name}: {path.parent.name}/{path.stem}: {verdict} in {seconds:.1f} s", flush=True)
            if verdict != ("finding" if " off" in name else "pass"):
                print(details, flush=True)
        numbers = (counts["pass"], counts["finding"], counts["no verdict"] + counts["refused"])
        rows += (
            [f"| {name} | {' | '.join(map(str, numbers))} | {statistics.median(times):.1f} s | {max(times):.0f} s |"]
            if times
            else []
        )
    print("| Subject | Pass | Finding | No verdict | Median | Slowest |", "|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()

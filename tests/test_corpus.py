"""A seeded slice of the benchmarks' kernels and optimizers. A lost catch or a new false alarm fails it."""

import sys
import zlib
from pathlib import Path

import pytest

import diffcheck

pytest.importorskip("torch")
sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from corpus import ENTRIES, MISSED
from planted_optimizers import FAMILIES

pytestmark = [pytest.mark.slow, pytest.mark.corpus, pytest.mark.rarer]

# A check in jax takes several times as long, and so does one that passes.
ONE_IN = {("torch", True): 18, ("torch", False): 30, ("jax", True): 8}


def is_drawn(name, framework, bug):
    """By the name, so that a new kernel moves no other in or out."""
    return (framework, bug) in ONE_IN and zlib.crc32(name.encode()) % ONE_IN[framework, bug] == 0


# No kind of fault and no expected warning may be left out by chance.
ALWAYS = {
    (each.name, bool(each.kind))
    for each in {(each.kind, each.warns): each for each in ENTRIES if each.name not in MISSED}.values()
}
KERNELS = [
    pytest.param(entry, framework, bug, id=f"{entry.name}-{framework}-{'faulty' if bug else 'sound'}")
    for entry in ENTRIES
    for framework in entry.frameworks
    for bug in ((True, False) if entry.kind else (False,))
    if entry.name not in MISSED
    if is_drawn(entry.name, framework, bug) or (framework == "torch" and (entry.name, bug) in ALWAYS)
]
OPTIMIZERS = [
    pytest.param(family, fault, id=f"{name}-{fault or 'sound'}")
    for name, family in FAMILIES.items()
    for fault in (None, *family.faults)
    if is_drawn(fault or name, family.framework, fault is not None)
]


@pytest.mark.parametrize(("entry", "framework", "bug"), KERNELS)
def test_a_kernel_gets_its_verdict(entry, framework, bug, monkeypatch):
    pytest.importorskip(framework)
    monkeypatch.setattr("diffcheck.search.shrink._ARRAY_BUDGET", 30)  # only the verdict is asked for
    monkeypatch.setattr("diffcheck.search.shrink._DIAGNOSIS_BUDGET", 10)
    report = entry.check(framework, bug, seed=0)
    assert entry.is_judged_rightly(report, bug), report


@pytest.mark.parametrize(("family", "fault"), OPTIMIZERS)
@pytest.mark.long
def test_an_optimizer_gets_its_verdict(family, fault):
    pytest.importorskip(family.framework)
    report = diffcheck.check_optimizer(family.build(fault), family.like, framework=family.framework)
    assert report.findings if fault else report.ok, report

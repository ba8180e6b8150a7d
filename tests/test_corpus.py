"""A seeded slice of the benchmarks' kernels and optimizers. A lost catch or a new false alarm fails it."""

import sys
import zlib
from pathlib import Path

import pytest

import diffcheck

pytest.importorskip("torch")
sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from corpus import ENTRIES
from planted_optimizers import FAMILIES

pytestmark = [pytest.mark.slow, pytest.mark.corpus]

ONE_IN = {"torch": 2, "jax": 4}  # a check in jax takes ten times as long


def is_drawn(name, framework):
    """By the name, so that a new kernel moves no other in or out."""
    return zlib.crc32(name.encode()) % ONE_IN[framework] == 0


# No kind of fault and no expected warning may be left out by chance.
ALWAYS = {each.name for each in {(each.kind, each.warns): each for each in ENTRIES}.values()}
ALWAYS |= {each.name for each in ENTRIES if each.settings and ".half_" not in each.kernel.__module__}
KERNELS = [
    pytest.param(entry, framework, bug, id=f"{entry.name}-{framework}-{'faulty' if bug else 'sound'}")
    for entry in ENTRIES
    for framework in entry.frameworks
    if is_drawn(entry.name, framework) or (framework == "torch" and entry.name in ALWAYS)
    for bug in ((True, False) if entry.kind else (False,))
]
OPTIMIZERS = [
    pytest.param(family, fault, id=f"{name}-{fault or 'sound'}")
    for name, family in FAMILIES.items()
    for fault in (None, *family.faults)
    if fault is None or is_drawn(fault, family.framework)
]


@pytest.mark.parametrize(("entry", "framework", "bug"), KERNELS)
def test_a_kernel_gets_its_verdict(entry, framework, bug):
    pytest.importorskip(framework)
    report = entry.check(framework, bug, seed=0)
    assert entry.is_judged_rightly(report, bug), report


@pytest.mark.parametrize(("family", "fault"), OPTIMIZERS)
def test_an_optimizer_gets_its_verdict(family, fault):
    pytest.importorskip(family.framework)
    report = diffcheck.check_optimizer(family.build(fault), family.like, framework=family.framework)
    assert report.findings if fault else report.ok, report

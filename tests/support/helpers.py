import os
from pathlib import Path

import numpy as np
import pytest

from diffcheck import Limits
from diffcheck.checking.prepare import Request
from diffcheck.checking.searches import searches
from diffcheck.core.case import Case
from diffcheck.core.protocols import Budget
from diffcheck.core.slot import UPSTREAM, Slot
from diffcheck.findings.deviation import Deviation, StepDeviation, all_deviations
from diffcheck.ops import CATALOGUE
from diffcheck.optim import OPTIMIZERS
from diffcheck.optim.trajectory import Track, Trajectory
from diffcheck.running.registry import find_backend, why_unavailable
from diffcheck.running.subject import Callee
from diffcheck.search.calls.generate import output_shapes
from diffcheck.search.calls.oracle import CallOracle
from diffcheck.search.calls.source import CallSource
from diffcheck.search.explore import Search
from diffcheck.search.triage import quietly
from diffcheck.strategies.domain import option_value
from diffcheck.strategies.formats import FORMATS

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
DEVIATIONS = [each for each in all_deviations() if isinstance(each, Deviation)]
STEP_DEVIATIONS = [each for each in all_deviations() if isinstance(each, StepDeviation)]
# Runs a script as `python SCRIPT` would, in a process where importing diffcheck fails.
WITHOUT_DIFFCHECK = (
    "import runpy, sys; sys.modules['diffcheck'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
)


def make_case(op, dtype="float32", upstream=1.0, options=None, layouts=None, **inputs):
    fmt, declared = FORMATS[dtype], CATALOGUE[op]
    arrays = {
        each.name: fmt.round(inputs[each.name]) if each.is_float else np.array(inputs[each.name], np.int64)
        for each in declared.domain.inputs
    }
    listed = {name: each for name, each in declared.domain.options.items() if isinstance(each, tuple)}
    options = {name: option_value(values[0], fmt) for name, values in listed.items()} | (options or {})
    case = Case.of(op, dtype, arrays, options, declared.domain.fixed)
    with quietly():
        (shape,) = output_shapes(declared, case).values()
    case = case.with_upstream([fmt.round(np.broadcast_to(upstream, shape))])
    for name, layout in (layouts or {}).items():
        case = case.with_value(UPSTREAM if name == "upstream" else Slot.input(name), layout=layout)
    return case


def make_trajectory(optimizer, param, gradients, dtype="float32", **hyperparameters):
    fmt = FORMATS[dtype]
    track = Track(fmt.round(param), fmt.round(gradients), np.zeros(len(gradients), bool))
    return Trajectory(optimizer, dtype, (track,), OPTIMIZERS[optimizer].defaults | hyperparameters)


def make_subject(name, callee, device="cpu", path=None):
    return find_backend(name).subject(callee, device, find_backend(name).route(path))


def search_of(op, subject):
    return Search(CallSource(op, subject), CallOracle(op, subject))


def lacks_tool(reason):
    """Skips a test that needs a compiler or a browser. Where all of them must be there, it fails."""
    (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(reason)


def skip_if_unavailable(backend, device="cpu", path=None):
    if reason := why_unavailable(backend, device, path):
        (lacks_tool if "compiler" in reason else pytest.skip)(reason)


def assess(function, case, framework="numpy", **settings):
    subject = make_subject(framework, Callee(function, "subject"), "cpu")
    return CallOracle(CATALOGUE[case.op], subject, **settings).assess(case)


def elements(finding):
    return sum(array.size for array in finding.case.args)


def only_finding(report):
    assert len(report.findings) == 1, report
    assert not report.ok
    return report.findings[0]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    y = powers / powers.sum(-1, keepdims=True)
    return y, lambda g: y * (g - (g * y).sum(-1, keepdims=True))


def naive_softmax(x):
    y = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    return y, lambda g: y * (g - (g * y).sum(-1, keepdims=True))


def with_gradient(x, change):
    """The torch tensor x itself, whose gradient goes through `change`."""
    same = x.clone()
    if same.requires_grad:
        same.register_hook(lambda g: change(g.float()).to(g.dtype))
    return same


def example_verdict(function, reference, *inputs, upstream=None, quick=False, limits=None):
    """On the example alone."""
    limits = limits or Limits(sizes="example")
    (prepared,) = searches(Request(function, reference, inputs=inputs, limits=limits), Budget(2))
    source, oracle = prepared.search
    case = next(source.draws(prepared.dtypes[0], Budget(2))).case
    with quietly():
        case = case if upstream is None else case.with_upstream([case.format.round(upstream)])
        return oracle.assess(case, quick=quick).verdict

import numpy as np

from diffcheck.case import Case
from diffcheck.frameworks.backends import make_subject
from diffcheck.frameworks.subject import Callee
from diffcheck.ops import CATALOGUE
from diffcheck.optim import OPTIMIZERS
from diffcheck.optim.trajectory import Track, Trajectory
from diffcheck.search.generate import output_shapes
from diffcheck.search.triage import Triage, quietly
from diffcheck.strategies.domain import option_value
from diffcheck.strategies.formats import FORMATS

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
    with quietly():
        (shape,) = output_shapes(declared, arrays, options)
    upstream = (fmt.round(np.broadcast_to(upstream, shape)),)
    return Case(op, dtype, arrays, options, upstream, layouts or {}, declared.domain.fixed)


def make_trajectory(optimizer, param, gradients, dtype="float32", **hyperparameters):
    fmt = FORMATS[dtype]
    track = Track(fmt.round(param), fmt.round(gradients), np.zeros(len(gradients), bool))
    return Trajectory(optimizer, dtype, (track,), OPTIMIZERS[optimizer].defaults | hyperparameters)


def assess(function, case, framework="numpy", **settings):
    subject = make_subject(framework, Callee(function, "subject"), "cpu")
    return Triage(CATALOGUE[case.op], subject, **settings).assess(case)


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

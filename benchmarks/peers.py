"""What people use today, each as a function that says whether it flags a kernel.

All get what diffcheck gets: valid shapes and options for the op, and gradients to compare. The two that compare
values use the framework's own op, the same dtypes and 200 examples, at the framework's default tolerances.
flash-attention's rule gets the realistic cases of diffcheck's accuracy test.
"""

import inspect
import itertools
from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from diffcheck.checking.limits import Limits, as_list, restricted
from diffcheck.core.case import Unsupported
from diffcheck.core.protocols import Budget
from diffcheck.ops import CATALOGUE
from diffcheck.oracle.allowance import evaluate
from diffcheck.running.registry import find_backend, own_subject
from diffcheck.running.subject import Callee
from diffcheck.search.calls.generate import build_case
from diffcheck.search.calls.realistic import realistic_series
from diffcheck.search.dealer import Dealer, deal
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.recipes import draw_recipe
from diffcheck.strategies.signatures import draw_signature
from diffcheck.strategies.triggers import Extent, Trigger

DTYPES = ("float32", "float32", "float32", "bfloat16", "float16")
EXAMPLES = 200
RTOL = {"float32": 1.3e-6, "bfloat16": 1.6e-2, "float16": 1e-3}  # torch.testing.assert_close's defaults
ATOL = 1e-5


def _options(function, like):
    return tuple(name for name in inspect.signature(function).parameters if name in CATALOGUE[like].domain.options)


def _dtypes(stated, usual=DTYPES):
    return as_list(stated.get("dtypes", usual), str)


def _op(function, like, stated, dtypes):
    limits = replace(stated.get("limits", Limits()), contiguous=True)
    return replace(CATALOGUE[like], domain=restricted(CATALOGUE[like].domain, limits, _options(function, like), dtypes))


def _random_cases(function, like, stated, dtypes, count, signatures, random_seed):
    """Standard normal inputs, contiguous, with sizes up to 6 and random options."""
    op = _op(function, like, stated, dtypes)
    dealer, domain = Dealer(str(random_seed)), op.domain
    drawn = deal(dealer, [lambda draw: draw_signature(draw, domain, Extent())] * signatures)
    calls = itertools.islice(itertools.cycle(zip(drawn, itertools.cycle(dtypes))), count)
    trigger = Trigger(upstream="random")
    builders = [partial(draw_recipe, domain=domain, fmt=FORMATS[d], signature=s, trigger=trigger) for s, d in calls]
    return [build_case(op, recipe) for recipe in deal(dealer, builders)]


def _subjects(function, like, framework):
    backend = find_backend(framework)
    ours = backend.subject(Callee(function, "kernel", _options(function, like)), "cpu", backend.route())
    return ours, own_subject(CATALOGUE[like], framework)


def _differs(function, like, framework):
    ours, theirs = _subjects(function, like, framework)

    def differs(case):
        try:
            expected = theirs.run(case).results
        except Unsupported:
            return False
        try:
            got = ours.run(case).results
        except Exception:
            return True
        for slot, want in expected.items():
            have = np.zeros_like(want) if got.get(slot) is None else got[slot]
            if (have.shape, have.dtype) != (want.shape, want.dtype):
                return True
            decided = ~np.isnan(want.astype(float))
            if not np.isclose(have.astype(float), want.astype(float), RTOL[case.dtype], ATOL)[decided].all():
                return True
        return False

    return differs


def _signatures(framework):
    return EXAMPLES if framework == "torch" else 5  # jax compiles each one twice


def assert_close(function, like, stated, framework, random_seed):
    cases = _random_cases(function, like, stated, _dtypes(stated), EXAMPLES, _signatures(framework), random_seed)
    return any(map(_differs(function, like, framework), cases))


def plain_hypothesis(function, like, stated, framework, random_seed):
    """`hypothesis.extra.numpy.arrays` of finite floats up to 1,000, in those same shapes."""
    differs = _differs(function, like, framework)
    templates = _random_cases(
        function, like, stated, _dtypes(stated), _signatures(framework), _signatures(framework), random_seed
    )

    @seed(random_seed)
    @settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=["generate"],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def agrees(data):
        case = templates[data.draw(st.integers(0, len(templates) - 1))]
        for name in case.differentiable:
            values = data.draw(hnp.arrays(np.float32, case.inputs[name].shape, elements=st.floats(-1e3, 1e3, width=32)))
            case = case.with_inputs({name: case.format.round(values)})
        assert not differs(case)

    try:
        agrees()
    except Exception:  # also Flaky, for a kernel that doesn't repeat itself
        return True
    return False


def twice_eager(function, like, stated, framework, random_seed):
    """flash-attention's rule: in a half type, the largest error is at most twice that of the framework's own op."""
    ours, theirs = _subjects(function, like, framework)
    for dtype in dict.fromkeys(_dtypes(stated, ("bfloat16", "float16"))):
        op, budget = _op(function, like, stated, [dtype]), Budget(1, random_seed, signatures=2)
        for series in realistic_series(op, dtype, budget, gradients=True, compiles=framework == "jax"):
            case = series.case(0)
            try:
                eager, got = theirs.run(case).results, ours.run(case).results
            except Unsupported:
                continue
            except Exception:
                return True
            for slot, truth in evaluate(op, case).items():
                both = [np.zeros(truth.shape) if each.get(slot) is None else each[slot] for each in (got, eager)]
                if both[0].shape != truth.shape:
                    return True
                error, bound = (np.abs(x.astype(float) - truth).max(initial=0, where=np.isfinite(truth)) for x in both)
                if np.isfinite(bound) and not error <= 2 * bound + ATOL:
                    return True
    return False


def gradient_checker(function, like, stated, framework, random_seed):
    """torch's `gradcheck` or jax's `check_grads` with their defaults, in float64, on 10 random inputs (jax: 3)."""
    count = 10 if framework == "torch" else 3
    for case in _random_cases(function, like, stated, ["float64"], count, count, random_seed):
        call = partial(function, **{name: case.options[name] for name in _options(function, like)})
        try:
            (_gradcheck if framework == "torch" else _check_grads)(call, case)
        except Exception:
            return True
    return False


def _gradcheck(call, case):
    import torch

    tensors = [torch.tensor(array, requires_grad=name in case.differentiable) for name, array in case.inputs.items()]
    if call(*tensors).isfinite().all():  # such as the variance of one element
        torch.autograd.gradcheck(call, tensors)


def _check_grads(call, case):
    import jax
    from jax.test_util import check_grads

    def of_floats(*floats):
        return call(*(case.inputs | dict(zip(case.differentiable, floats, strict=True))).values())

    with jax.enable_x64(True):
        floats, compiled = [jax.numpy.asarray(case.inputs[name]) for name in case.differentiable], jax.jit(of_floats)
        if np.isfinite(compiled(*floats)).all():
            check_grads(compiled, floats, order=1, modes=["rev"])

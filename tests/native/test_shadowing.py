"""References in torch and jax run in their own framework, and see each value's real dtype."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from diffcheck import Limits, Spec, check
from diffcheck.core.case import Case
from diffcheck.core.slot import OUTPUT
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import evaluate
from diffcheck.running.registry import find_backend
from diffcheck.running.subject import Callee
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import FORMATS

SMALL = {"examples": 30, "limits": Limits(sizes={"N": 5}, values=(-8, 8))}  # jax compiles each shape


@pytest.fixture(params=["torch", "jax"])
def xp(request):
    return pytest.importorskip({"jax": "jax.numpy"}.get(request.param, request.param))


def framework(xp):
    return xp.__name__.partition(".")[0]


def cast(xp, x, dtype):
    dtype = getattr(xp, dtype) if isinstance(dtype, str) else dtype
    return x.to(dtype) if framework(xp) == "torch" else x.astype(dtype)


def truth(xp, function, dtype, x):
    op = Op("custom", Domain(()), None, shadow=find_backend(framework(xp)).shadow(Callee(function), []))
    return evaluate(op, Case.of("custom", dtype, {"x": FORMATS[dtype].round(x)}, {}))[OUTPUT]


def checked(xp, kernel, reference, spec="x[N]", dtypes="float32", **settings):
    name = framework(xp)
    return check(kernel, Spec(spec, reference, framework=name), framework=name, dtypes=dtypes, **SMALL | settings)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_sees_its_real_dtype_and_the_truth_keeps_every_digit(xp, dtype):
    eps = 2 * FORMATS[dtype].roundoff
    got = truth(xp, lambda x: cast(xp, xp.exp(x), "float16") + float(xp.finfo(x.dtype).eps), dtype, [1])
    assert got == pytest.approx(np.e + eps, rel=1e-15)


def test_constants_are_not_rounded_to_the_dtype(xp):
    assert truth(xp, lambda x: x / 70_000 + 1e-12, "float16", [1]) == pytest.approx(1 / 70_000 + 1e-12, rel=1e-15)


@pytest.mark.slow
def test_a_narrowing_cast_is_rounding_that_a_kernel_may_do_or_not(xp):
    def reference(x):
        return cast(xp, cast(xp, x, "bfloat16"), x.dtype) * 3

    for kernel in (reference, lambda x: x * 3):
        assert checked(xp, kernel, reference, strict=True).ok
    assert checked(xp, lambda x: x * 4, reference).findings
    assert checked(xp, reference, lambda x: x * 3).findings


@pytest.mark.slow
def test_a_widening_cast_does_not_hold_a_kernel_to_the_wider_dtype(xp):
    def formula(x):
        return xp.sqrt(x * x + 1) - 1

    assert checked(xp, formula, lambda x: cast(xp, formula(cast(xp, x, "float32")), x.dtype), dtypes="bfloat16").ok


def test_a_cast_to_8_bits_is_part_of_the_meaning(xp):
    def reference(x):
        return cast(xp, cast(xp, x * 1.3, "float8_e4m3fn"), x.dtype)

    limits = replace(SMALL["limits"], forward_only=True)
    assert truth(xp, reference, "float32", [1]) == 1.25
    assert checked(xp, reference, reference, limits=limits, strict=True).ok
    assert checked(xp, lambda x: x * 1.3, reference, limits=limits).findings


@pytest.mark.slow
def test_a_result_that_only_float32_inputs_reach_is_held_to_float32(xp):
    def function(x, w, factor=1.0):
        return x * cast(xp, w, x.dtype), xp.exp(w) * factor

    spec = "x[N], w[N]: float32"
    assert checked(xp, function, function, spec, "bfloat16").ok
    assert (
        checked(xp, partial(function, factor=1.0001), function, spec, "bfloat16").findings[0].title == "wrong output 1"
    )


def test_a_step_that_only_moves_elements_needs_no_listing(xp):
    def function(x):
        return xp.sort(x) if framework(xp) == "jax" else x.median(0, keepdim=True).values

    report = checked(xp, function, function)
    assert report.ok and "hidden" not in str(report), report

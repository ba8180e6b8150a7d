"""What a trace can't see or can't judge, it says."""

import math

import numpy as np
import pytest
from trace_helpers import caught, marked

import diffcheck
from diffcheck.tracing.compare import compare_logs

pytestmark = pytest.mark.filterwarnings("error:The loss scaler", "error:jax code")


@pytest.fixture
def train(torch):
    def run(factors, fused=False, keeps_scale=False):
        """Each step's float16 gradient is its factor times the scale."""
        weight = torch.zeros(2, requires_grad=True)
        optimizer, scaler = torch.optim.Adam([weight], 1e-9, fused=fused), torch.amp.GradScaler("cpu", 2.0**15)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale((weight.half().float() * factor).sum()).backward()  # overflows
            scaler.step(optimizer)
            scaler.update(2.0**15 if keeps_scale else None)

    return run


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_skips_every_step(train, fused):
    expected = rf"skipped every traced step \(3\).*down to 8192.*cast, backward.*line {marked('overflows')}"
    with pytest.warns(UserWarning, match=expected), diffcheck.trace():
        train([1e6] * 3, fused)
    with pytest.warns(UserWarning, match="skipped the last 5 steps"), diffcheck.trace():
        train([1] + [1e6] * 5, fused)
    with diffcheck.trace() as block:
        train([100] * 8 + [1e6], fused)
    assert [each.step for each in block.records if each.event == "origin"] == [0, 1, 2, 3, 4, 5, 8]


def test_a_scale_that_never_falls(train):
    error = caught(lambda: train([100] * 12, keeps_scale=True))
    assert (error.origin.line, "has skipped 10 steps in a row" in str(error)) == (marked("overflows"), True)
    with diffcheck.trace():
        train([100, 1] * 12, keeps_scale=True)


def test_jax_beside_code_that_is_checked(jax, tmp_path):
    def run(program):
        with diffcheck.trace(3, log=tmp_path / "run") as block:
            block.watch(np.ones(2)) + 1
            kept = program()
        return kept, compare_logs(tmp_path / "run", tmp_path / "run").is_decided

    x, log = jax.numpy.array([-1.0, 1.0]), jax.numpy.log
    earlier = log(x)
    assert run(lambda: earlier)[1]
    assert run(lambda: diffcheck.traced(jax.numpy.exp)(x + 1))[1]
    with pytest.warns(UserWarning, match="has made a NaN or Inf.*1 NaN.*diffcheck.traced"):
        assert not run(lambda: log(diffcheck.traced(jax.numpy.negative)(x)))[1]
    for program in (lambda: x + 1, lambda: float(jax.jit(lambda x: log(x)[0])(x))):
        with pytest.warns(UserWarning, match="jax code ran in this block, and none of it was checked"):
            assert not run(program)[1]


def test_an_output_that_a_filter_lets_pass_is_not_told_again(jax):
    with diffcheck.trace(skip_ops="log"):
        kept = diffcheck.traced(lambda x: jax.numpy.log(x - 1))(np.zeros(1))
    assert math.isnan(kept[0])


def test_state_that_a_jax_function_stores(jax):
    @diffcheck.traced
    def step(state, x):
        state["left"] = jax.numpy.sqrt(state["left"] - x)  # stores
        return x

    state = {"left": jax.numpy.full(2, 5.0)}
    step(state, 1.0), step(state, 1.0)
    with pytest.raises(diffcheck.NonFiniteError) as raised:
        step(state, 1.5)
    assert (raised.value.origin.line, raised.value.reached.name) == (marked("stores"), "state.left")
    assert raised.value.origin.inputs[0].max == -0.5


def test_a_reference_that_a_jax_function_writes_to(jax):
    @diffcheck.traced
    def step(total, x):
        total[...] += 1 / x
        return x

    total = jax.new_ref(jax.numpy.zeros(2))
    step(total, np.ones(2))
    with pytest.raises(diffcheck.NonFiniteError, match="pass all state as arguments"):
        step(total, jax.numpy.arange(2.0))
    assert total[...].tolist() == [math.inf, 2]

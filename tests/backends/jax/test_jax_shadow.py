"""Any primitive runs in float64, inside loops and branches too."""

import numpy as np
import pytest

from diffcheck.core.case import Case
from diffcheck.core.slot import OUTPUT, Slot
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.expectation import Expectation
from diffcheck.running.registry import find_backend
from diffcheck.running.subject import Callee
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import FORMATS

jax = pytest.importorskip("jax")
jnp = jax.numpy
X = np.array([[0.5, -1.25, 2.0], [1.5, 0.25, -0.5]])
FUNCTIONS = {
    "scan": lambda x: jax.lax.scan(lambda carry, row: (carry * 0.3 + row,) * 2, x[0], x)[1],
    "cond": lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x / 3, lambda: x),
    "solve": lambda x: jnp.linalg.solve(x @ x.T, x),
    "scatter": lambda x: jnp.zeros((4, 3), x.dtype).at[jnp.array([1, 1])].add(x / 3),
    "convolution": lambda x: jnp.convolve(x[0], x[1] / 3),
    "fft": lambda x: jnp.fft.irfft(jnp.fft.rfft(x, 4) ** 2),
    "checkpoint": jax.checkpoint(lambda x: jax.nn.gelu(x, approximate=False)),
    "reductions": lambda x: jnp.stack([x.max(0), x.min(0), x.prod(0), jnp.cumsum(x / 3, 0)[1], -jnp.abs(x).max(0)]),
    "pooling": lambda x: jax.lax.reduce_window(x / 3, 0.0, jax.lax.add, (1, 2), (1, 1), "VALID"),
    "large": lambda x: jnp.tanh(jnp.tile(x, (1, 9000)) / 3).mean(1),
    "empty": lambda x: x[:0].sum(0) + x[1] / 3,
}


def expectation_of(function, dtype="float32"):
    op = Op("custom", Domain(()), None, shadow=find_backend("jax").shadow(Callee(function), []))
    case = Case.of("custom", dtype, {"x": FORMATS[dtype].round(X)}, {})
    return Expectation(op, case.with_upstream([FORMATS[dtype].round(np.ones(evaluate(op, case)[OUTPUT].shape))]))


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_truth_in_float32_is_what_float64_gives(name):
    expectation = expectation_of(function := FUNCTIONS[name])
    expectation.allowance.refine(1)
    with jax.enable_x64(True):
        right = {OUTPUT: jax.jit(function)(X), Slot.gradient("x"): jax.jit(jax.grad(lambda x: function(x).sum()))(X)}
    for slot, values in right.items():
        assert expectation.truth[slot] == pytest.approx(np.asarray(values), rel=1e-12, abs=1e-12)
        assert (expectation.allowance.bounds[slot] < 1e-3).all()


def test_bits_and_random_keys_are_those_of_the_real_dtype():
    def function(x):
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), jnp.int32) >> 23
        return x * bits + jax.random.uniform(jax.random.key(0), x.shape)

    assert expectation_of(function).truth[OUTPUT] == pytest.approx(np.asarray(function(jnp.asarray(X))), rel=1e-6)

import math

import numpy as np
import pytest
import trace_cupy
from trace_helpers import marked

import diffcheck


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request, monkeypatch):
    return request.param, (np if request.param == "cpu" else trace_cupy.install(monkeypatch)).asarray


def origin_of(run, **options):
    with pytest.raises(diffcheck.NonFiniteError) as raised, diffcheck.trace(**options) as block:
        run(block)
    return raised.value.origin


def test_a_catalogue_op_forward(device):
    name, array = device

    def run(block):
        y, _ = block.op("divide", array(np.ones(4)), array(np.array([0.0, 0, 0, 1])))  # forward
        diffcheck.check_numerics(block.op("softmax", y)[0], op="softmax")

    origin = origin_of(run)
    assert (origin.op, origin.role, origin.line, origin.device) == ("divide", "forward", marked("forward"), name)
    assert (origin.inf, origin.inputs[1].zeros) == (3, 3)


def test_a_catalogue_op_backward_shows_its_forward_line(device):
    _, array = device

    def run(block):
        y, vjp = block.op("pow", array(np.zeros(2)), array(np.array(0.5)))  # backward
        vjp(y + 1)

    origin = origin_of(run)
    assert (origin.op, origin.role, origin.line, origin.name) == (
        "pow",
        "backward",
        marked("backward"),
        "gradient of a",
    )


def test_a_catalogue_loss():
    origin = origin_of(lambda block: block.op("cross_entropy", np.ones((1, 2)), np.array([-100])))
    assert (origin.op, origin.role) == ("cross_entropy", "loss")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda block: block.op("divid", np.ones(1), np.ones(1)), "Did you mean divide"),
        (lambda block: block.op("divide", np.ones(1), 2), "takes the arrays"),
        (lambda block: block.op("softmax", np.ones(1), dim=0), "Unknown option of softmax"),
        (lambda block: block.op("reshape", np.ones(1)), "no default for shape"),
        (lambda block: block.watch([1.0]), "takes a NumPy array"),
        (lambda block: diffcheck.check_numerics([1.0]), "one array or number"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises(diffcheck.UsageError, match=message):
        call(diffcheck.trace())


def written(x):
    x = x.copy()
    x[0] = math.nan
    return x


def divided_in_place(x):
    x = x + 0
    x[:2] /= 0
    return x


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: np.log(x)[[0, 1]].reshape(1, 2).T.mean(), "log"),
        (lambda x: (x * 1e5).astype(np.float16) - 1, "cast"),
        (lambda x: np.concatenate([np.sqrt(x - 1), x]).dot(np.ones(6)), "sqrt"),
        (lambda x: np.where(x > 5, np.log(x), 1 / x), "divide"),
        (lambda x: (x * 0 + 1e308).sum(), "sum"),
        (lambda x: np.var(x * 1e200), "var"),
        (lambda x: written(x) * 2, "index_put"),
        (divided_in_place, "divide"),
    ],
)
def test_plain_numpy_on_a_watched_array(function, op):
    assert origin_of(lambda block: function(block.watch(np.arange(3.0)))).op == op


def test_healthy_numpy_is_unchanged():
    def function(x):
        buffer = np.empty_like(x)
        buffer[:] = np.where(x > 0, np.log(x), 0)
        scores = np.where(np.tri(3, dtype=bool), buffer @ x.T, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        assert f"{weights[0, 0]:.1f} {weights}" and len(np.argsort(x)[0].tolist()) == 3
        return np.einsum("ij,jk->ik", weights / weights.sum(-1)[:, None], np.linalg.inv(x)), scores

    x = np.random.default_rng(0).normal(size=(3, 3))
    with diffcheck.trace() as block:
        results = function(block.watch(x))
    assert [each.tobytes() for each in results] == [each.tobytes() for each in function(x)]
    assert block.counts["matmul", "forward", "float64"] == 1

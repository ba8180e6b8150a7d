import math
from functools import partial

import numpy as np
import pytest
from trace_helpers import marked

import diffcheck

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jnp, lax = jax.numpy, jax.lax

X = np.array([0.0, 1.0, 4.0], np.float32)


def caught(function, *args, **options):
    with pytest.raises(diffcheck.NonFiniteError) as raised:
        diffcheck.traced(function, **options)(*args)
    return raised.value


def log(x):
    return jnp.log(x)  # log


def root(x):
    return jnp.sqrt(x)  # root


def with_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return g


def with_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: jax.vjp(f, x), lambda vjp, upstream: vjp(upstream))
    return g


def in_scan(f, x, reverse=False):
    total, rows = lax.scan(lambda carry, row: (carry + f(row), carry), x[1], x, reverse=reverse)
    return total + rows


WRAPPERS = {
    "eager": lambda f: f,
    "jit": lambda f: jax.jit(jax.jit(f)),
    "scan": lambda f: partial(in_scan, f),
    "reverse scan": lambda f: partial(in_scan, f, reverse=True),
    "fori": lambda f: lambda x: lax.fori_loop(0, 2, lambda i, y: y + f(x * i), x),
    "cond": lambda f: lambda x: lax.cond(x[1] > 0, f, jnp.exp, x),
    "switch": lambda f: lambda x: lax.switch(x[2].astype(int), [jnp.sin, jnp.exp, f], x),
    "remat": jax.checkpoint,
    "vmap": jax.vmap,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "remat in scan": lambda f: partial(in_scan, jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_forward_fault(name):
    origin = caught(lambda x: WRAPPERS[name](log)(x) * 0, X).origin
    assert (origin.op, origin.role, origin.file, origin.line) == ("log", "forward", __file__, marked("log"))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_backward_fault_shows_its_forward_line(name):
    origin = caught(jax.jit(jax.grad(lambda x: WRAPPERS[name](root)(x).sum())), X).origin
    assert (origin.op, origin.role, origin.gradient_of, origin.line) == ("divide", "backward", "sqrt", marked("root"))


@pytest.mark.parametrize("name", ["jit", "scan", "remat"])
def test_a_forward_fault_under_grad_stays_forward(name):
    origin = caught(jax.grad(lambda x: (WRAPPERS[name](log)(x) ** 2).sum()), X + np.float32([-1, 0, 0])).origin
    assert (origin.op, origin.role) == ("log", "forward")


def test_a_loss_that_only_its_own_derivative_reads_is_still_forward():
    assert caught(jax.grad(lambda x: root(log(x).sum() ** 2)), X).origin.role == "forward"
    assert caught(jax.grad(lambda x: root(-x.sum())), X).origin.role == "forward"
    assert caught(jax.grad(lambda x: root(x[0])), X).origin.gradient_of == "sqrt"


def test_float8():
    assert caught(lambda x: (x * 1000).astype(jnp.float8_e4m3fn), jnp.asarray(X)).origin.nan == 2


@pytest.mark.parametrize("batched", [False, True])
def test_while(batched):
    def count_down(x):
        return lax.while_loop(lambda s: s[0] > 0.5, lambda s: (s[0] - 1, s[1] + log(s[0] - 1)), (x, 0.0))[1]

    function, healthy, faulty = (
        (jax.vmap(count_down), [1.25, 3.25], [1.25, 3.0]) if batched else (count_down, 3.25, 3.0)
    )
    assert diffcheck.traced(function, level=1)(jnp.array(healthy)).tolist() == function(jnp.array(healthy)).tolist()
    origin = caught(function, jnp.array(faulty)).origin
    assert (origin.line, origin.inf, origin.nan) == (marked("log"), 1, int(batched))


def test_a_fault_in_a_custom_rule_and_in_a_library_function():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (g / x,))
    origin = caught(jax.grad(lambda x: f(x).sum()), X).origin  # custom
    assert (origin.op, origin.role, origin.line) == ("divide", "backward", marked("custom"))
    origin = caught(jax.grad(lambda x: jnp.linalg.norm(x * 0)), X).origin  # norm
    assert (origin.role, origin.gradient_of, origin.line) == ("backward", "norm", marked("norm"))


def test_a_fault_in_a_custom_jvp_shows_the_call_and_the_rule():
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (primals[0], tangents[0] * (1 / primals[0])))  # jvp rule
    origin = caught(jax.grad(lambda x: f(x).sum()), X).origin  # jvp call
    assert (origin.role, origin.line, origin.rule) == (
        "backward",
        marked("jvp call"),
        f"{__file__}:{marked('jvp rule')}",
    )


def training_step(optimizer, labels=(0, 1)):
    def loss(params):
        with jax.named_scope("head"):
            logits = jnp.ones((2, 3)) * X @ params["w"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.array(labels)).mean()  # loss

    def step(params, state):
        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradients, state, params)  # update
        return optax.apply_updates(params, updates), state, value

    params = {"w": jnp.arange(9.0).reshape(3, 3) / 9}
    return step, params, optimizer.init(params)


@pytest.mark.slow
def test_roles():
    origin = caught(*training_step(optax.adam(0.1, eps=0.0))).origin
    assert (origin.op, origin.role, origin.line, origin.nan) == ("divide", "optimizer", marked("update"), 3)
    origin = caught(*training_step(optax.sgd(0.1), labels=(0, 7))).origin
    assert (origin.role, origin.line) == ("loss", marked("loss"))
    assert caught(lambda x: x - 1 / jax.grad(lambda x: (x * x).sum())(x), X).origin.role == "optimizer"


@pytest.mark.slow
def test_a_nan_in_an_argument_is_named():
    step, params, state = training_step(optax.sgd(0.1))
    error = caught(jax.jit(step), {"w": params["w"].at[1, 1].set(math.nan)}, state)
    assert (error.origin.op, error.origin.name, error.origin.module) == ("input", "params.w", "head")
    assert error.reached.name == "0.w"


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 1])
def test_radam_is_healthy_and_unchanged(level):
    step, *start = training_step(optax.radam(0.1))
    plain, traced, ends = jax.jit(step), diffcheck.traced(jax.jit(step), level=level), []
    for function in (plain, traced):
        params, state = start
        for _ in range(7):
            params, state, _ = function(params, state)
        ends.append(params["w"].tobytes())
    assert ends[0] == ends[1]
    assert traced.findings == 0
    assert (
        {(each.op, each.role) for each in traced.records if each.event == "origin"} == {("sqrt", "optimizer")}
        if level
        else not traced.records
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.var(x) + jnp.median(x),
        lambda x: jax.nn.softmax(x, where=x > 0),
        lambda x: jnp.where(x > 0, x, -jnp.inf),
        lambda x: jax.nn.log_softmax(jnp.where(x > 0, x, -jnp.inf)),
        lambda x: jax.random.normal(jax.random.key(0), (3,)) + jax.nn.softplus(x),
        lambda x: (jax.random.key(0), x.astype(int), None, "text", 1.5, jnp.full(4, 3e38)),
    ],
)
@pytest.mark.parametrize("immediate", [False, True])
def test_healthy_code_raises_nothing(function, immediate):
    traced = diffcheck.traced(function, immediate=immediate)
    assert repr(traced(X)) == repr(function(X))


def test_a_discarded_nan_raises_only_when_immediate():
    def function(x):
        return jnp.where(x > 0, log(x), 0)

    assert diffcheck.traced(function)(X)[0] == 0
    assert caught(function, X, immediate=True).origin.line == marked("log")


def test_a_returned_mask_is_replayed_once_and_hides_nothing():
    calls = []

    def function(x):
        calls.append(1)
        return jnp.where(x != 0, jnp.sqrt(x), -jnp.inf)

    traced = diffcheck.traced(function)
    for _ in range(3):
        traced(X)
    assert len(calls) == 3 + 1
    with pytest.raises(diffcheck.NonFiniteError, match="born in sqrt.*at step 3"):
        traced(-X)


def test_keywords_static_arguments_and_methods():
    class Model:
        @diffcheck.traced(level=0)
        @partial(jax.jit, static_argnames=("self", "mode", "size"))
        def apply(self, tree, *, mode, size, shift=0.0):
            return {"y": {"log": log, "root": root}[mode](tree["x"][:size] + shift)}

    assert Model().apply({"x": X}, mode="log", size=2, shift=1.0)["y"].shape == (2,)
    with pytest.raises(diffcheck.NonFiniteError) as raised:
        Model().apply({"x": X}, mode="log", size=2)
    assert (raised.value.origin.shape, raised.value.origin.step, raised.value.reached.name) == ((2,), 1, "y")


def test_donated_inputs_are_kept_for_the_replay():
    step = diffcheck.traced(jax.jit(lambda x: x - 1 + 0 * log(x), donate_argnums=0))
    x = jnp.array([2.0])
    with pytest.raises(diffcheck.NonFiniteError, match="born in log.*at step 2"):
        for _ in range(3):
            x = step(x)


def test_a_function_that_branches_on_values():
    error = caught(lambda x: log(x - 1) if x[1] > 0 else x, jnp.asarray(X))
    assert (error.origin.op, error.origin.line) == ("log", marked("log"))
    assert "first guess" in str(error)


def test_a_side_effect_is_not_repeated():
    seen = []
    caught(lambda x: (jax.debug.callback(seen.append, x), log(x))[1], X)
    assert len(seen) == 1


def test_a_value_that_the_replay_does_not_give_is_still_reported():
    factors = iter([math.inf, 1.0])
    assert "finite when replayed" in str(caught(lambda x: jnp.exp(x) * next(factors), X))


def test_traced_inside_grad_warns_that_it_misses_the_backward_pass():
    with pytest.warns(UserWarning, match=r"Write traced\(grad"):
        jax.grad(diffcheck.traced(root))(1.0)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [jax.jit, jax.vmap])
def test_under_a_transformation(outer):
    function = outer(lambda x: diffcheck.traced(lambda y: log(y * x))(x))
    with diffcheck.trace():
        function(X + 1)
    with pytest.raises(diffcheck.NonFiniteError) as raised, diffcheck.trace():
        function(X[:2])
    assert (raised.value.origin.op, raised.value.origin.line) == ("log", marked("log"))


def test_filters_steps_and_counts():
    assert diffcheck.traced(log, skip_ops="log")(X)[0] == -math.inf
    assert diffcheck.traced(jax.grad(lambda x: root(x).sum()), skip_roles="backward")(X)[0] == math.inf
    late = diffcheck.traced(log, steps="1:")
    late(X)
    with pytest.raises(diffcheck.NonFiniteError, match="at step 1"):
        late(X)
    counted = diffcheck.traced(partial(in_scan, root), level=1)
    counted(X.astype(jnp.bfloat16))
    assert counted.counts["sqrt", "forward", "bfloat16"] == 3


def test_a_block_lends_its_settings():
    with diffcheck.trace(level=1) as block:
        diffcheck.traced(lambda x: log(x) * 2)(X)
    assert [(each.event, each.op) for each in block.records] == [
        ("origin", "log"),
        ("echo", "multiply"),
        ("reached", "output"),
    ]


def test_check_numerics_inside_a_traced_function_finds_the_origin():
    def function(x):
        return jnp.nan_to_num(diffcheck.check_numerics(log(x) + 1, op="add", name="hidden"))

    for variant in (function, jax.jit(function), jax.grad(lambda x: function(x).sum())):
        error = caught(variant, jnp.asarray(X))
        assert (error.origin.line, error.reached.op, error.reached.name) == (marked("log"), "add", "hidden")

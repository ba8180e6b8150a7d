"""jax's part of a repro script."""

from diffcheck.core.case import Case
from diffcheck.findings.script import Dialect
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Trajectory, rate_name
from diffcheck.running.steps import StepSubject
from diffcheck.running.subject import Subject

from .subject import is_eager, matmul_precision, needs_x64

_RUNS = {
    "reverse": "return {jit}(both_passes)(list(inputs.values()), upstream)",
    "batched": """args, pulls = jax.tree.map(lambda x: jnp.stack([jnp.flip(x), x]), (list(inputs.values()), upstream))
    return jax.tree.map(lambda x: x[1], {jit}(jax.vmap(both_passes))(args, pulls))""",
    "forward": """def moved(floats, tangents):
        both = jax.jvp(lambda floats: both_passes((inputs | floats).values(), [])[0], [floats], [tangents])
        return both[1] if judges_tangents else both[0]

    return {jit}(moved)({{name: inputs[name] for name in tangents}}, tangents), {{}}""",
    "second": """def moved(floats, upstream, tangents):
        if not judges_tangents:
            return both_passes((inputs | floats).values(), upstream)
        return jax.vjp(lambda g, floats: both_passes((inputs | floats).values(), g)[1], upstream, floats)[1](tangents)

    return {jit}(moved)({{name: inputs[name] for name in tangents}}, upstream, tangents)""",
}
_STEPS = """
def run():
    params = [array(each, dtype) for each in start]
    transformation = subject({params}**hyperparameters{schedule})

    {jit}def advance(params, gradients, state):
        updates, state = transformation.update(gradients, state, params)
        return optax.apply_updates(params, updates), updates, state

    state, history = transformation.init(params), []{load}
    for step in range(steps):{events}
        params, updates, state = advance(params, [array(each, dtype)[step] for each in gradients], state)
        updates = [each.astype(dtype) for each in updates]
        history.append({{"parameter": [wide(each) for each in params], "update": [wide(each) for each in updates]}})
    return history
"""
_LOAD = """
    ours = {}  # the state's names, by optax's

    def drawn(path, leaf):
        if getattr(path[-1], "name", None) == "count":
            return jnp.asarray(steps_before, leaf.dtype)
        name = ours.get(getattr(path[-2], "name", None)) if hasattr(path[-1], "idx") else None
        values = states[path[-1].idx].get(name) if name else None
        return leaf if values is None else array(values, dtype).reshape(leaf.shape)

    state = jax.tree_util.tree_map_with_path(drawn, state)"""
_RESTORE = """
        state = jax.device_get(state) if step + 1 == {} else state"""

_SCHEDULE = " | {{{0!r}: lambda count: hyperparameters[{0!r}] * jnp.where(count + 1 < {1}, 1.0, 0.5)}}"


class JaxDialect(Dialect):
    imports = ("import jax", "import jax.numpy as jnp", "import numpy as np")

    def arrays(self, subject: Subject, case: Case) -> str:
        precision = matmul_precision(subject)
        return f"""
jax.config.update('jax_enable_x64', {needs_x64(case)})
jax.config.update('jax_default_device', jax.devices({subject.device!r})[0])
{f"jax.config.update('jax_default_matmul_precision', {precision!r})" if precision else ""}

def array(values, dtype):
    return jnp.asarray(np.array(values).astype(jnp.dtype(dtype)))


def wide(values):
    return np.asarray(values).astype(np.float64)
"""

    def passes(self, subject: Subject, case: Case, interleaved: bool) -> str:
        run = _RUNS["batched" if subject.route.is_batched else subject.route.derivative]
        return f"""
def both_passes(args, upstream):
    named = dict(zip(inputs, args))

    def forward(floats):
        outputs = subject(*(named | floats).values(), **options)
        return list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]

    floats = {{name: named[name] for name in {list(case.differentiable)}}}
    if not upstream:
        return forward(floats), {{}}
    outputs, vjp = jax.vjp(forward, floats)
    none = (np.zeros(y.shape, jax.dtypes.float0) for y in outputs)
    return outputs, vjp([g if g.dtype == y.dtype else zero for g, y, zero in zip(upstream, outputs, none)])[0]


def run({"interleaved=False" if interleaved else ""}):
    {run.format(jit="" if is_eager(subject) else "jax.jit")}
"""

    def steps(self, optimizer: Optimizer, subject: StepSubject, run: Trajectory) -> str:
        names = {theirs: name for name, theirs in optimizer.state.items() if theirs}
        return "\nimport optax\n\n" + _STEPS.format(
            params="params, " if subject.callee.takes_params else "",
            schedule=_SCHEDULE.format(rate_name(run), run.halve_lr_before) if run.halve_lr_before else "",
            jit="" if is_eager(subject) else "@jax.jit\n    ",
            load=_LOAD.format(names) if run.steps_before else "",
            events=_RESTORE.format(run.restore_before) if run.restore_before else "",
        )

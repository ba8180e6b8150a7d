"""Writes an optimizer's failure as a script that needs only NumPy, the framework and the user's own module."""

from typing import Any

from diffcheck.case import Case
from diffcheck.frameworks.step_subject import factory_keywords
from diffcheck.frameworks.subject import CHANGED, Subject
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Trajectory
from diffcheck.oracle.steps import StepMismatch
from diffcheck.oracle.verdict import Kind, Mismatch
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import place

from .repro import assembled, binding_source, catching_exit, literal, user_source, values_source
from .repro_templates import jax_settings, torch_settings

# Each defines run(), which returns for each step the parameters and the updates, as float64.
_TORCH = '''
def array(values):
    return torch.tensor(np.array(values)).to({device!r}, torch.{dtype})


def wide(tensor):
    return tensor.detach().double().cpu().numpy().copy()


def view(values, strides, offset):
    """The values at these strides, in a buffer that is NaN elsewhere."""
    places = np.tensordot(strides, np.indices(values.shape), 1).astype(int) + offset
    buffer = values.new_full([int(places.max(initial=0)) + values.numel() + 65], np.nan)
    buffer[torch.as_tensor(places)] = values
    buffers.append((buffer, places))
    return buffer.as_strided(values.shape, strides, offset)


def construct(params):{construct}


def run():
    params = [torch.nn.Parameter(view(array(each), *at)) for each, at in zip(start, layouts)]
    optimizer, history, kept = construct(params), [], {{}}{load}
    for step in range(steps):{events}
        for number, param in enumerate(params):
            values = array(gradients[number])[step]
            gradient = view(values, *gradient_layouts[number][step % len(gradient_layouts[number])])
            if number in kept and kept[number].stride() == gradient.stride():  # the same memory at each step
                kept[number].untyped_storage().copy_(gradient.untyped_storage())
            else:
                kept[number] = gradient
            param.grad = None if (number, step) in missing else kept[number]
        optimizer.step()
        assert all(param.dtype == torch.{dtype} for param in params)
        for number in range(len(params)):
            changed.append(not np.array_equal(wide(kept[number]), wide(array(gradients[number])[step])))
        history.append({{"parameter": [wide(param) for param in params]}})
    return history


buffers, changed = [], []
'''
_TORCH_PLAIN = """
    return subject(list(params), **hyperparameters)"""
_TORCH_GROUPED = """
    defaults = subject(list(params), **hyperparameters).defaults
    own = {k: v for k, v in hyperparameters.items() if k in ("lr", "weight_decay") and defaults.get(k) == v}
    groups = [{"params": [param], **own} for param in params]
    return subject(groups, **hyperparameters | {name: value * 3 for name, value in own.items()})"""
_TORCH_LOAD = """
    def tensor(param, values):
        return torch.empty_like(param).copy_(array(values)) if np.shape(values) == param.shape else array(values)

    state = {}
    for number, (param, each) in enumerate(zip(params, states)):
        state[number] = {name: tensor(param, values) for name, values in each.items()}
        state[number]["step"] = torch.tensor(float(steps_before))
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})"""
_TORCH_RESTORE = """
        if step + 1 == {}:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), construct(params)
            optimizer.load_state_dict(saved)"""
_TORCH_HALVE = """
        if step + 1 == {}:
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] / 2"""
_JAX = """
def array(values):
    return jnp.asarray(np.array(values).astype(jnp.{dtype}))


def wide(values):
    return np.asarray(values).astype(np.float64)


def run():
    params = [array(each) for each in start]
    transformation = subject({params}**hyperparameters)

    {jit}def advance(params, gradients, state):
        updates, state = transformation.update(gradients, state, params)
        return optax.apply_updates(params, updates), updates, state

    state, history = transformation.init(params), []{load}
    for step in range(steps):{events}
        params, updates, state = advance(params, [array(each)[step] for each in gradients], state)
        updates = [each.astype(jnp.{dtype}) for each in updates]
        history.append({{"parameter": [wide(each) for each in params], "update": [wide(each) for each in updates]}})
    return history
"""
_JAX_LOAD = """

    def drawn(path, leaf):
        if getattr(path[-1], "name", None) == "count":
            return jnp.asarray(steps_before, leaf.dtype)
        values = states[path[-1].idx].get(getattr(path[-2], "name", None)) if hasattr(path[-1], "idx") else None
        return leaf if values is None else array(values).reshape(leaf.shape)

    state = jax.tree_util.tree_map_with_path(drawn, state)"""
_JAX_RESTORE = """
        state = jax.device_get(state) if step + 1 == {} else state"""
_NATIVE = """
def run():
    fmt = FORMATS[{dtype!r}]
    tracks = tuple(
        Track(
            fmt.round(start[number]),
            fmt.round(gradients[number]),
            np.array([(number, step) in missing for step in range(steps)]),
            {{name: fmt.round(values) for name, values in states[number].items()}},
        )
        for number in range(len(start))
    )
    case = Trajectory({name!r}, fmt.name, tracks, hyperparameters, None, steps_before, {restore}, {halve}).case
    results = own_step_subject(OPTIMIZERS[case.op], {backend!r}, {device!r}).run(case).results
    slots, numbers = ("parameter", "update"), range(len(start))
    return [{{s: [results[f"{{s}} {{n}}"][t].astype(float) for n in numbers] for s in slots}} for t in range(steps)]
"""
_NATIVE_IMPORTS = (  # the native backend is diffcheck itself
    "from diffcheck.frameworks.backends import own_step_subject",
    "from diffcheck.optim import OPTIMIZERS",
    "from diffcheck.optim.trajectory import Track, Trajectory",
    "from diffcheck.strategies.formats import FORMATS",
)


def _strides(array: Array, layout: str) -> tuple[Any, int]:
    placed = place(array, layout)
    return placed.strides, placed.offset


def _data(optimizer: Optimizer, subject: Subject, run: Trajectory) -> list[str]:
    def listed(arrays: list[Array]) -> str:
        return "[\n" + "".join(f"    {values_source(array)},\n" for array in arrays) + "]"

    names = optimizer.state if subject.backend == "jax" else {name: name for name in optimizer.state}
    states = (
        "{" + ", ".join(f"{names[name]!r}: {values_source(array)}" for name, array in track.state.items()) + "}"
        for track in run.tracks
    )
    missing = [(number, int(step)) for number, track in enumerate(run.tracks) for step in track.missing.nonzero()[0]]
    lines = [
        f"hyperparameters = {factory_keywords(subject.callee, run)!r}",
        f"start = {listed([track.param for track in run.tracks])}",
        f"gradients = {listed([track.gradients for track in run.tracks])}  # by tensor, then step",
        f"steps, missing = {run.steps}, {missing}",
    ]
    if run.steps_before or subject.backend not in ("torch", "jax"):
        lines.append(f"steps_before, states = {run.steps_before}, [{', '.join(states)}]")
    if subject.backend == "torch":
        by_step = [
            [_strides(t.gradients[step, ...], t.gradient_layout) for step in range(run.steps)] for t in run.tracks
        ]
        lines.append(f"layouts = {[_strides(track.param, track.layout) for track in run.tracks]}  # strides, offset")
        lines.append(f"gradient_layouts = {[each if len(set(each)) > 1 else each[:1] for each in by_step]}")
    return lines


def _program(optimizer: Optimizer, subject: Subject, run: Trajectory) -> list[str]:
    callee, backend = subject.callee, subject.backend
    if backend not in ("torch", "jax"):
        settings = {"restore": run.restore_before, "halve": run.halve_lr_before, "device": subject.device}
        body = _NATIVE.format(name=optimizer.name, dtype=run.dtype, backend=backend, **settings)
        return ["import numpy as np", *_NATIVE_IMPORTS, "", body]
    if backend == "torch":
        imports = ["import numpy as np", "import torch", *torch_settings(subject).splitlines()]
        events = "".join(
            text.format(step)
            for text, step in ((_TORCH_RESTORE, run.restore_before), (_TORCH_HALVE, run.halve_lr_before))
            if step
        )
        body = _TORCH.format(
            device=subject.device,
            dtype=run.dtype,
            construct=_TORCH_GROUPED if run.grouped else _TORCH_PLAIN,
            load=_TORCH_LOAD * bool(run.steps_before),
            events=events,
        )
    else:
        imports = ["import jax", "import jax.numpy as jnp", "import numpy as np", "import optax"]
        body = (
            jax_settings(subject, run.dtype)
            + "\n"
            + _JAX.format(
                dtype=run.dtype,
                params="params, " * callee.takes_params,
                jit="" if getattr(subject, "is_eager", False) else "@jax.jit\n    ",
                load=_JAX_LOAD * bool(run.steps_before),
                events=_JAX_RESTORE.format(run.restore_before) * bool(run.restore_before),
            )
        )
    own = (
        ["", *user_source(callee.function, "subject")] if callee.origin else binding_source(optimizer.bindings[backend])
    )
    return [*imports, *(line for line in own if line not in imports), "", body]


def _verdict(mismatch: Mismatch) -> list[str]:
    if isinstance(mismatch, StepMismatch):
        tensor, step, *element = mismatch.index
        value = f"[{mismatch.slot!r}][{tensor}][{tuple(element)}]"
        # Each step is judged from the parameter that the one before left.
        moved = f" + (history[{step - 1}]{value} - {literal(mismatch.before)})" * (
            mismatch.slot == "parameter" and step > 0
        )
        return [
            *["run()"] * (mismatch.kind is Kind.UNREPEATABLE),
            "history = run()",
            f"got = float(history[{step}]{value})",
            f"expected = float({literal(mismatch.expected)}{moved})",
            f"allowed = {literal(float(f'{mismatch.allowed:.3g}'))}",
            'print(f"got {got}, expected {expected}, allowed error {allowed}")',
            "sys.exit(0 if got == expected or abs(got - expected) <= allowed else 1)",
        ]
    if mismatch.kind is Kind.SIDE_EFFECT:
        outside = "any(not np.isnan(np.delete(wide(buffer), places.ravel())).all() for buffer, places in buffers)"
        return [
            "run()",
            f"got = 'changed' if {'any(changed)' if mismatch.detail == CHANGED else outside} else 'unchanged'",
            'print(f"got {got}, expected unchanged")',
            "sys.exit(int(got != 'unchanged'))",
        ]
    return [
        "run()",
        "for after, before in zip(run()[-1]['parameter'], start):",
        "    assert after.shape == np.shape(before)",
        'print("got no error, expected no error")',
    ]


def step_repro_script(optimizer: Optimizer, subject: Subject, case: Case, mismatch: Mismatch, headline: str) -> str:
    run = Trajectory.of(case)
    verdict = catching_exit(_verdict(mismatch), mismatch)
    return assembled(headline, [*_program(optimizer, subject, run), "", *_data(optimizer, subject, run), "", *verdict])

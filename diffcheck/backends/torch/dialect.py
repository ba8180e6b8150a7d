"""torch's part of a repro script."""

import sys

from diffcheck.core.case import Case
from diffcheck.core.pattern import Calling
from diffcheck.findings.script import Dialect
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Trajectory
from diffcheck.running.steps import StepSubject
from diffcheck.running.subject import Subject
from diffcheck.strategies.formats import Array, Shape
from diffcheck.strategies.layouts import place

_FORWARD = """

def run(interleaved=False):
    with torch.autograd.forward_ad.dual_level():
        inputs.update({name: torch.autograd.forward_ad.make_dual(inputs[name], v) for name, v in tangents.items()})
        duals = [torch.autograd.forward_ad.unpack_dual(y) for y in passes()[0]]
        return [y if not judges_tangents else y * 0 if tangent is None else tangent for y, tangent in duals], {}
"""
_SECOND = """

def run(interleaved=False):
    both = [*(g.requires_grad_() for g in upstream), *(inputs[name].requires_grad_() for name in tangents)]
    outputs, gradients = passes()
    if not judges_tangents:
        return outputs, gradients
    product = sum((g * tangents[name]).sum() for name, g in gradients.items() if g is not None)
    found = torch.autograd.grad(product + 0 * both[0].sum(), both, materialize_grads=True)
    return found[: len(upstream)], dict(zip(tangents, found[len(upstream) :]))
"""
_ATTENTION = """

def run(**settings):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{kernel}):
        return passes(**settings)
"""
_TWICE = """
    first = torch.autograd.grad(ys, list(leaves.values()), gs, allow_unused=True, retain_graph=True)
    try:
        return outputs, dict(zip(leaves, torch.autograd.grad(ys, list(leaves.values()), gs, allow_unused=True)))
    except Exception:  # to refuse is as good as to repeat
        return outputs, dict(zip(leaves, first))"""
_GPU_SETTINGS = """
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {}
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

"""
_STEPS = """
def build(params, **instead):
    built = subject(list(params), **hyperparameters | instead)
    return list(built) if isinstance(built, tuple) else [built]  # the optimizer, and any schedulers


def construct(params):{construct}


def run():
    params = [torch.nn.Parameter(view(array(each, dtype), *at)) for each, at in zip(start, layouts)]
    parts, history, kept = construct(params), [], {{}}{load}
    for step in range(steps):{events}
        for number, param in enumerate(params):
            values = array(gradients[number], dtype)[step]
            gradient = view(values, *gradient_layouts[number][step % len(gradient_layouts[number])])
            if number in kept and kept[number].stride() == gradient.stride():  # the same memory at each step
                kept[number].untyped_storage().copy_(gradient.untyped_storage())
            else:
                kept[number] = gradient
            param.grad = None if (number, step) in missing else kept[number]
        for part in parts:
            part.step()
        assert all(param.dtype == getattr(torch, dtype) for param in params)
        for number in range(len(params)):
            changed.append(not np.array_equal(wide(kept[number]), wide(array(gradients[number], dtype)[step])))
        history.append({{"parameter": [wide(param) for param in params]}})
    return history


changed = []
"""
_PLAIN = """
    return build(params)"""
_GROUPED = """
    defaults = build(params)[0].defaults
    own = {k: v for k, v in hyperparameters.items() if k in ("lr", "weight_decay") and defaults.get(k) == v}
    groups = [{"params": [param], **own} for param in params]
    return build(groups, **{name: value * 3 for name, value in own.items()})"""
_LOAD = """
    def tensor(param, values):
        values = array(values, dtype)
        return torch.empty_like(param).copy_(values) if values.shape == param.shape else values

    state = {}
    for number, (param, each) in enumerate(zip(params, states)):
        state[number] = {name: tensor(param, values) for name, values in each.items()}
        state[number]["step"] = torch.tensor(float(steps_before))
    parts[0].load_state_dict(parts[0].state_dict() | {"state": state})"""
_RESTORE = """
        if step + 1 {}:
            saved, parts = [part.state_dict() for part in parts], construct(params)
            with contextlib.suppress(NotImplementedError):
                saved = copy.deepcopy(saved)
            for part, state in zip(parts, saved):
                part.load_state_dict(state)"""
_HALVE = """
        if step + 1 == {}:
            for group in parts[0].param_groups:
                group["lr"] = group["lr"] / 2"""


def _strides(array: Array, layout: str) -> tuple[Shape, int]:
    placed = place(array, layout)
    return placed.strides, placed.offset


def _provider(device: str) -> str:
    """A line that imports the package that has added the device to torch, if one has."""
    module = getattr(sys.modules.get("torch"), device.partition(":")[0], None)
    home = str(getattr(module, "__module__", getattr(module, "__name__", "torch")))
    return "" if home.partition(".")[0] in ("torch", "__main__") else f"import {home}\n\n"


class TorchDialect(Dialect):
    imports = ("import numpy as np", "import torch")
    full = "values.new_full([length], fill)"
    unfilled = "values.new_empty([length + 2**31])[2**31 :]"
    refill = "{}.detach().copy_({})"
    as_strided = (  # not every device has DLPack, which gives a storage that starts after the guard
        "torch.from_dlpack(buffer[64:]).as_strided(values.shape, strides, offset) if buffer.is_cpu or buffer.is_cuda "
        "else buffer.as_strided(values.shape, strides, 64 + offset)"
    )

    def arrays(self, subject: Subject, case: Case) -> str:
        return f"""{_GPU_SETTINGS.format(subject.tf32) if subject.device == "cuda" else _provider(subject.device)}
def array(values, dtype):
    return torch.tensor(np.array(values)).to(getattr(torch, dtype)).to({subject.device!r})


def wide(tensor):
    return tensor.detach().to_dense().cpu().double().numpy().copy()
"""

    def passes(self, subject: Subject, case: Case, interleaved: bool) -> str:
        route, written = subject.route, sorted(subject.callee.in_place & set(case.inputs))
        options = "*options.values()" if subject.callee.positional_options else "**options"
        call = f"outputs = subject(*inputs.values(), {options})"
        if written:
            call = f"""args = {{name: x.clone() if name in {written} else x for name, x in inputs.items()}}
    outputs = subject(*args.values(), {options})
    outputs = [args[name] for name in {written}] if outputs is None else outputs"""
        calling, leaves = case.pattern.calling, case.asked
        if calling in (Calling.NO_GRAD, Calling.INFERENCE):
            call, leaves = f"with torch.{calling}():\n    {call}".replace("\n    ", "\n        "), case.differentiable
        is_used = " and g.any()" if calling is Calling.UNUSED else ""
        if interleaved:
            call += f"""
    if interleaved:
        kept = {sorted(subject.callee.structured)}
        subject(*(x.flip([] if name in kept else list(range(x.ndim))) for name, x in inputs.items()), {options})"""
        wrapper = {"forward": _FORWARD, "second": _SECOND}.get(route.derivative, "")
        wrapper = _ATTENTION.format(kernel=route.kernel) if route.kernel else wrapper
        compiled = "\nsubject = torch.compile(subject, dynamic=False)\n\n" if route.is_compiled else ""
        keeps_graph = ", create_graph=True" if route.derivative == "second" else ""
        backward = f"""
    gradients = torch.autograd.grad(ys, list(leaves.values()), gs, allow_unused=True{keeps_graph})
    return outputs, dict(zip(leaves, gradients))"""
        return f"""{compiled}
def {"passes" if wrapper else "run"}({"interleaved=False" if interleaved else ""}):
    leaves = {{name: inputs[name].requires_grad_() for name in {list(leaves)}}}
    {call}
    outputs = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
    pairs = [(y, g) for y, g in zip(outputs, upstream) if y.requires_grad{is_used}]
    if not pairs:
        return outputs, dict.fromkeys(leaves)
    ys, gs = zip(*pairs){_TWICE if calling is Calling.TWICE else backward}
{wrapper}"""

    def steps(self, optimizer: Optimizer, subject: StepSubject, run: Trajectory) -> str:
        restores = "> 1" if run.restores_always else run.restore_before and f"== {run.restore_before}"
        events = ((_RESTORE, restores), (_HALVE, run.halve_lr_before))
        by_step = [
            [_strides(t.gradients[step, ...], t.gradient_layout) for step in range(run.steps)] for t in run.tracks
        ]
        program = _STEPS.format(
            construct=_GROUPED if run.grouped else _PLAIN,
            load=_LOAD if run.steps_before else "",
            events="".join(text.format(step) for text, step in events if step),
        )
        return f"""{program}layouts = {[_strides(track.param, track.layout) for track in run.tracks]}  # strides, offset
gradient_layouts = {[each if len(set(each)) > 1 else each[:1] for each in by_step]}"""

"""The parts of a repro script that differ between backends."""

from collections.abc import Callable
from dataclasses import dataclass

from diffcheck.case import Case
from diffcheck.frameworks.paths import FORWARD, SECOND
from diffcheck.frameworks.subject import Subject

GUARDED_VIEW = '''

buffers = []


def view(values, strides, offset):
    """The values at these strides, inside a padded buffer."""
    places = np.tensordot(strides, np.indices(values.shape), 1).astype(int) + offset + 64
    buffer = {full}
    buffer[array(places, "int64")] = values
    buffers.append((buffer, places))
    return {as_strided}


def memory(index, outside):
    buffer, places = buffers[index]
    return (np.delete(wide(buffer), places.ravel()) if outside else wide(buffer)[places]).tobytes()
'''
_LENGTH = "int(places.max(initial=0)) + 65"
_FILL = "np.nan if 'float' in str(values.dtype) else 0"

_TORCH_FORWARD = """

def run(interleaved=False):
    with torch.autograd.forward_ad.dual_level():
        inputs.update({name: torch.autograd.forward_ad.make_dual(inputs[name], v) for name, v in tangents.items()})
        duals = [torch.autograd.forward_ad.unpack_dual(y) for y in passes()[0]]
        return [y if not judges_tangents else y * 0 if tangent is None else tangent for y, tangent in duals], {}
"""
_TORCH_SECOND = """

def run(interleaved=False):
    both = [*(g.requires_grad_() for g in upstream), *(inputs[name].requires_grad_() for name in tangents)]
    outputs, gradients = passes()
    if not judges_tangents:
        return outputs, gradients
    product = sum((g * tangents[name]).sum() for name, g in gradients.items() if g is not None)
    found = torch.autograd.grad(product + 0 * both[0].sum(), both, materialize_grads=True)
    return found[: len(upstream)], dict(zip(tangents, found[len(upstream) :]))
"""
_TORCH_ATTENTION = """

def run(**settings):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{kernel}):
        return passes(**settings)
"""
_JAX_RUNS = {
    "vmap": """args, pulls = jax.tree.map(lambda x: jnp.stack([jnp.flip(x), x]), (list(inputs.values()), upstream))
    return jax.tree.map(lambda x: x[1], {jit}(jax.vmap(both_passes))(args, pulls))""",
    FORWARD: """def moved(floats, tangents):
        both = jax.jvp(lambda floats: both_passes((inputs | floats).values(), [])[0], [floats], [tangents])
        return both[1] if judges_tangents else both[0]

    return {jit}(moved)({{name: inputs[name] for name in tangents}}, tangents), {{}}""",
    SECOND: """def moved(floats, upstream, tangents):
        if not judges_tangents:
            return both_passes((inputs | floats).values(), upstream)
        return jax.vjp(lambda g, floats: both_passes((inputs | floats).values(), g)[1], upstream, floats)[1](tangents)

    return {jit}(moved)({{name: inputs[name] for name in tangents}}, upstream, tangents)""",
}


def _torch_path(subject: Subject) -> str:
    """For a path that wraps the two passes, its `run`."""
    if subject.path.startswith("sdpa-"):
        from diffcheck.frameworks.torch_subject import ATTENTION_KERNELS

        return _TORCH_ATTENTION.format(kernel=ATTENTION_KERNELS[subject.path].name)
    return {FORWARD: _TORCH_FORWARD, SECOND: _TORCH_SECOND}.get(subject.path, "")


def torch_settings(subject: Subject) -> str:
    return (
        (subject.device != "cpu")
        * f"""
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {subject.tf32}
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

"""
    )


def _torch(subject: Subject, case: Case, interleaved: bool) -> str:
    written = sorted(subject.callee.in_place & set(case.inputs))
    options = "*options.values()" if subject.callee.positional_options else "**options"
    args = f"(x.clone() if name in {written} else x for name, x in inputs.items())" if written else "inputs.values()"
    call = f"args = dict(zip(inputs, {args}))\n    outputs = subject(*args.values(), {options})"
    call += f"\n    outputs = [args[name] for name in {written}] if outputs is None else outputs"
    other = (
        f"\n    if interleaved:\n        subject(*(x.flip(list(range(x.ndim))) for x in inputs.values()), {options})"
    )
    call = call if written else f"outputs = subject(*inputs.values(), {options})"
    wrapper = _torch_path(subject)
    compiled = "\nsubject = torch.compile(subject, dynamic=False)\n\n" * (subject.path == "compile")
    leaves = list(case.differentiable if case.upstream else ())
    keeps_graph = ", create_graph=True" * (subject.path == SECOND)
    return f"""{torch_settings(subject)}{compiled}
def array(values, dtype):
    return torch.tensor(np.array(values)).to({subject.device!r}, getattr(torch, dtype))


def wide(tensor):
    return tensor.detach().to_dense().double().cpu().numpy()


def {"passes" if wrapper else "run"}({"interleaved=False" if interleaved else ""}):
    leaves = {{name: inputs[name].requires_grad_() for name in {leaves}}}
    {call}{other if interleaved else ""}
    outputs = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
    pairs = [(y, g) for y, g in zip(outputs, upstream) if y.requires_grad]
    if not pairs:
        return outputs, dict.fromkeys(leaves)
    ys, gs = zip(*pairs)
    gradients = torch.autograd.grad(ys, list(leaves.values()), gs, allow_unused=True{keeps_graph})
    return outputs, dict(zip(leaves, gradients))
{wrapper}"""


def jax_settings(subject: Subject, dtype: str) -> str:
    from diffcheck.frameworks.jax_subject import matmul_precision

    settings = [f"jax.config.update('jax_enable_x64', {dtype == 'float64'})"]
    settings.append(f"jax.config.update('jax_default_device', jax.devices({subject.device!r})[0])")
    if precision := matmul_precision(subject):
        settings.append(f"jax.config.update('jax_default_matmul_precision', {precision!r})")
    return "\n" + "\n".join(settings) + "\n"


def _jax(subject: Subject, case: Case, interleaved: bool) -> str:
    run = _JAX_RUNS.get(subject.path, "return {jit}(both_passes)(list(inputs.values()), upstream)")
    return (
        jax_settings(subject, case.dtype)
        + f"""

def array(values, dtype):
    return jnp.asarray(np.array(values).astype(jnp.dtype(dtype)))


def wide(values):
    return np.asarray(values).astype(np.float64)


def both_passes(args, upstream):
    named = dict(zip(inputs, args))

    def forward(floats):
        outputs = subject(*(named | floats).values(), **options)
        return list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]

    floats = {{name: named[name] for name in {list(case.differentiable)}}}
    if not upstream:
        return forward(floats), {{}}
    outputs, vjp = jax.vjp(forward, floats)
    return outputs, vjp(upstream)[0]


def run({"interleaved=False" if interleaved else ""}):
    {run.format(jit="" if getattr(subject, "is_eager", False) else "jax.jit")}
"""
    )


def _native(subject: Subject, case: Case, interleaved: bool) -> str:
    other = "\n    if interleaved:\n        subject(*(xp.array(xp.flip(x)) for x in inputs.values()), **options)"
    backward = "lambda *upstream: backward(*upstream, *saved, **options)" if subject.callee.backward else "None"
    written = sorted(subject.callee.in_place & set(case.inputs))
    saved = f"[x.copy() if name in {written} else x for name, x in inputs.items()]" if written else "inputs.values()"
    in_place = f"\n    result = [inputs[name] for name in {written}] if result is None else result" if written else ""
    return f"""
def array(values, dtype):
    return xp.asarray(np.array(values).astype(getattr(ml_dtypes, dtype, dtype)))


def wide(values):
    return np.asarray(values{".get()" if subject.backend == "cupy" else ""}).astype(np.float64)


def listed(values):
    return list(values) if isinstance(values, (tuple, list)) else [values]


def run({"interleaved=False" if interleaved else ""}):
    saved = {saved}
    result = subject(*inputs.values(), **options){in_place}{other if interleaved else ""}
    outputs, vjp = result if callable(listed(result)[-1]) else (result, {backward})
    floats = {list(case.differentiable)}
    gradients = listed(vjp(*upstream)) if upstream and vjp else [None] * len(floats)
    return listed(outputs), dict(zip(inputs if len(gradients) == len(inputs) else floats, gradients))
"""


@dataclass(frozen=True)
class Dialect:
    imports: tuple[str, ...]
    helpers: Callable[[Subject, Case, bool], str]  # defines array, wide and run
    full: str = f"xp.full({_LENGTH}, {_FILL}, values.dtype)"
    as_strided: str = (
        "xp.lib.stride_tricks.as_strided(buffer[64 + offset :], values.shape, [s * values.itemsize for s in strides])"
    )


DIALECTS = {
    "torch": Dialect(
        ("import numpy as np", "import torch"),
        _torch,
        f"values.new_full([{_LENGTH}], {_FILL})",
        "torch.from_dlpack(buffer[64:]).as_strided(values.shape, strides, offset)",
    ),
    "jax": Dialect(("import jax", "import jax.numpy as jnp", "import numpy as np"), _jax),
    "numpy": Dialect(("import ml_dtypes", "import numpy as np", "import numpy as xp"), _native),
    "cupy": Dialect(("import cupy as xp", "import ml_dtypes", "import numpy as np"), _native),
}

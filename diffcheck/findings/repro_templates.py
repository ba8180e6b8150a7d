"""The parts of a repro script that differ between backends."""

from collections.abc import Callable
from dataclasses import dataclass

from diffcheck.case import Case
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
    return f"""
def array(values, dtype):
    return torch.tensor(np.array(values)).to({subject.device!r}, getattr(torch, dtype))


def wide(tensor):
    return tensor.detach().to_dense().double().cpu().numpy()


def run({"interleaved=False" if interleaved else ""}):
    leaves = {{name: x.requires_grad_({bool(case.upstream)}) for name, x in inputs.items() if name in {list(case.differentiable)}}}
    {call}{other if interleaved else ""}
    outputs = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
    pairs = [(y, g) for y, g in zip(outputs, upstream) if y.requires_grad]
    if not pairs:
        return outputs, dict.fromkeys(leaves)
    ys, gs = zip(*pairs)
    return outputs, dict(zip(leaves, torch.autograd.grad(ys, list(leaves.values()), gs, allow_unused=True)))
"""


def jax_settings(subject: Subject, dtype: str) -> str:
    settings = [f"jax.config.update('jax_enable_x64', {dtype == 'float64'})"]
    settings.append(f"jax.config.update('jax_default_device', jax.devices({subject.device!r})[0])")
    if subject.device != "cpu" and subject.callee.origin is None:
        settings.append("jax.config.update('jax_default_matmul_precision', 'highest')")
    return "\n" + "\n".join(settings) + "\n"


def _jax(subject: Subject, case: Case, interleaved: bool) -> str:
    both_passes = "both_passes" if getattr(subject, "is_eager", False) else "jax.jit(both_passes)"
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
    return {both_passes}(list(inputs.values()), upstream)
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

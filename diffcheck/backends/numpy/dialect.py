"""NumPy's part of a repro script."""

from diffcheck.core.backend import Backend
from diffcheck.core.case import Case
from diffcheck.core.pattern import Calling
from diffcheck.findings.script import Dialect
from diffcheck.ops.declaration import Op
from diffcheck.optim.declaration import Optimizer
from diffcheck.running.subject import Subject


class NumpyDialect(Dialect):
    imports = ("import ml_dtypes", "import numpy as np", "import numpy as xp")
    full = "xp.full(length, fill, values.dtype)"
    as_strided = (
        "xp.lib.stride_tricks.as_strided(buffer[64 + offset :], values.shape, [s * values.itemsize for s in strides])"
    )
    unfilled = "xp.empty(length + 2**31, values.dtype)[2**31 :]"
    on_host = "values"

    def arrays(self, subject: Subject, case: Case) -> str:
        return f"""
def array(values, dtype):
    return xp.asarray(np.array(values).astype(getattr(ml_dtypes, dtype, dtype)))


def wide(values):
    return np.asarray({self.on_host}).astype(np.float64)
"""

    def passes(self, subject: Subject, case: Case, interleaved: bool) -> str:
        other = "\n    if interleaved:\n        subject(*(xp.array(xp.flip(x)) for x in inputs.values()), **options)"
        backward = "lambda *upstream: backward(*upstream, *saved, **options)" if subject.callee.backward else "None"
        written = sorted(subject.callee.in_place & set(case.inputs))
        saved = (
            f"[x.copy() if name in {written} else x for name, x in inputs.items()]" if written else "inputs.values()"
        )
        in_place = (
            f"\n    result = [inputs[name] for name in {written}] if result is None else result" if written else ""
        )
        twice = "vjp(*upstream)\n    " if case.pattern.calling is Calling.TWICE else ""
        total = " + ".join(f"gradients[{name!r}]" for name in case.twins)
        summed = f"\n    if upstream:\n        gradients[{case.twins[0]!r}] = {total}" if case.twins else ""
        return f"""
def listed(values):
    return list(values) if isinstance(values, (tuple, list)) else [values]


def run({"interleaved=False" if interleaved else ""}):
    saved = {saved}
    result = subject(*inputs.values(), **options){in_place}{other if interleaved else ""}
    outputs, vjp = result if callable(listed(result)[-1]) else (result, {backward})
    floats = {list(case.differentiable)}
    {twice}gradients = listed(vjp(*upstream)) if upstream and vjp else [None] * len(floats)
    gradients = dict(zip(inputs if len(gradients) == len(inputs) else floats, gradients)){summed}
    return listed(outputs), gradients
"""

    def own_subject(self, declared: Op | Optimizer, backend: Backend) -> list[str]:
        assert isinstance(declared, Op)
        module = declared.reference.__module__
        declaring = [] if module.startswith("diffcheck.") else [f"importlib.import_module({module!r})"]
        return [
            "import diffcheck",
            "",
            *declaring,
            f"subject = functools.partial(diffcheck.trace().op, {declared.name!r})",
        ]

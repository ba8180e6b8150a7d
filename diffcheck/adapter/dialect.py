"""A plug-in's part of a repro script: copies of the very functions that ran."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from diffcheck.core.backend import Backend
from diffcheck.core.case import Case
from diffcheck.findings.script import Dialect
from diffcheck.ops.declaration import Op
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import Trajectory
from diffcheck.running.steps import StepSubject
from diffcheck.running.subject import Subject

from .passes import both_passes, stepping
from .source import copied
from .validation import unnamed_options

if TYPE_CHECKING:
    from diffcheck.plugin import Plugin

_ARRAYS = """
def array(values, dtype):
    return np.array(values).astype(dtype)


def wide(values):
    return np.asarray(values).astype(np.float64)
"""
_OUTPUT = """
    def output(y):
        assert isinstance(y, (type(plugin.from_numpy(np.zeros(1, "float32"))), np.generic)), type(y)
        return np.array(plugin.to_numpy(y))
"""
_PASSES = """
def run(interleaved=False):
    decoy = {{name: x if name in {structured} else np.flip(x) for name, x in inputs.items()}} if interleaved else None
    function, asked = functools.partial(subject, **options), {asked} if upstream else []
    outputs, gradients = both_passes(plugin, function, inputs, upstream, asked, {written}, decoy)
    return outputs, gradients or dict.fromkeys(inputs)
"""
_STEPS = """
def run():
    factory = functools.partial(subject, **hyperparameters)
    advance, history = stepping(plugin, factory, [array(x, dtype) for x in start]), []
    for number in range(steps):
        after = advance([array(each, dtype)[number] for each in gradients])
        assert all(x.dtype.name == dtype for x in after)
        history.append({"parameter": [wide(x) for x in after]})
    return history

"""


def _joined(statements: list[str]) -> str:
    """The imports first, and each statement once."""
    unique = [each for each in dict.fromkeys(statements) if each not in PluggedDialect.imports]
    imports = [each for each in unique if each.startswith(("import ", "from "))]
    return "\n\n\n".join(filter(None, ["\n".join(imports), *(each for each in unique if each not in imports)]))


class PluggedDialect(Dialect):
    """The script holds NumPy's arrays, and makes the framework's for each call."""

    imports = ("import numpy as np",)
    full = "np.full(length, fill, values.dtype)"
    unfilled = "np.empty(length, values.dtype)"
    as_strided = (
        "np.lib.stride_tricks.as_strided(buffer[64 + offset :], values.shape, [s * values.itemsize for s in strides])"
    )

    def __init__(self, plugin: "type[Plugin]", given: Collection[str]) -> None:
        """`given` are the functions that it defines."""
        self._plugin, self._given = plugin, given

    def _plugin_source(self, *names: str) -> str:
        """A class called `plugin`, with these functions beside the two for arrays."""
        sources = [copied(getattr(self._plugin, name), name) for name in ("from_numpy", "to_numpy", *names)]
        body = "\n\n".join("    " + each[-1].replace("\n", "\n    ") for each in sources)
        return _joined([*(statement for each in sources for statement in each[:-1]), f"class plugin:\n{body}"])

    def arrays(self, subject: Subject, case: Case) -> str:
        is_plain = all(each.array.dtype.type.__module__ == "numpy" for each in case.values.values())
        return _ARRAYS if is_plain else f"import ml_dtypes  # teaches NumPy bfloat16\n\n{_ARRAYS}"  # it loads slowly

    def passes(self, subject: Subject, case: Case, interleaved: bool) -> str:
        callee, asked = subject.callee, list(case.asked if "vjp" in self._given else ())
        run = _PASSES.format(structured=sorted(callee.structured), asked=asked, written=sorted(callee.in_place))
        forks = "after_fork" in self._given
        plugin = self._plugin_source(*(["vjp"] if asked else []), *(["after_fork"] if forks else []))
        plugin += f"\n{_OUTPUT}" + (
            "\n\nplugin.after_fork()  # as in the process that found the fault\n" if forks else ""
        )
        return f"\n{plugin}\n\n{copied(both_passes, 'both_passes')[-1]}\n\n{run}"

    def steps(self, optimizer: Optimizer, subject: StepSubject, run: Trajectory) -> str:
        return f"\n{self._plugin_source('parameter', 'step')}\n\n\n{copied(stepping, 'stepping')[-1]}\n\n{_STEPS}"

    def own_subject(self, declared: Op | Optimizer, backend: Backend) -> list[str]:
        binding = backend.binding(declared)
        assert binding is not None
        if backend.modules_of(binding):
            return super().own_subject(declared, backend)
        lacks_options = isinstance(declared, Op) and unnamed_options(binding, declared)
        return [_joined(copied(binding, "subject", "at_their_defaults" if lacks_options else None)), ""]

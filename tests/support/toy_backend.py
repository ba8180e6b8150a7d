"""A backend from outside the package, for the framework in `toy`."""

from typing import ClassVar

import numpy as np

from diffcheck.core.backend import Backend
from diffcheck.core.case import Outcome
from diffcheck.findings.script import Dialect
from diffcheck.running.registry import register
from diffcheck.running.subject import Subject, by_slot, read_all


class ToySubject(Subject):
    backend, has_layouts = "toy", False

    def _run(self, case, interleaved):
        import toy

        inputs = {name: toy.Node(array) for name, array in case.inputs.items()}
        output, gradients = self.callee.on(case, inputs), None
        if case.upstream:
            output.backward(*case.upstream)
            gradients = [inputs[name].gradient for name in case.differentiable]
        return Outcome(read_all(by_slot(case, ([output.values], gradients)), np.asarray))


class ToyDialect(Dialect):
    imports = ("import numpy as np", "import toy")

    def arrays(self, subject, case):
        return "array = lambda values, dtype: np.array(values, dtype)\nwide = lambda x: np.asarray(x, float)"

    def passes(self, subject, case, interleaved):
        return """
def run(interleaved=False):
    nodes = {name: toy.Node(x) for name, x in inputs.items()}
    output = subject(*nodes.values(), **options)
    if upstream:
        output.backward(*upstream)
    return [output.values], {name: each.gradient for name, each in nodes.items()}
"""


class ToyBackend(Backend):
    name, packages = "toy", ("toy",)
    modules: ClassVar = {"toy": "toy"}

    def subject(self, callee, device, route):
        return ToySubject(callee, device, route)

    def dialect(self):
        return ToyDialect()

    def binding(self, declared):
        return _BINDINGS.get(declared.name)


_BINDINGS = {
    "sin": lambda toy, x: toy.sin(x),
    "cos": lambda toy, x: toy.cos(x),
}
register(ToyBackend())

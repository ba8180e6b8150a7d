"""Reverse-mode differentiation over the catalogue's ops."""

from collections.abc import Callable, Sequence
from typing import Any

from diffcheck.native.namespace import Tensor
from diffcheck.ops.declaration import Rule
from diffcheck.strategies.formats import is_float


class Tape:
    def __init__(self, run: Callable[..., Rule]) -> None:
        """`run` gives an op's output, and a function from its gradient to a list of those of the inputs."""
        self._run = run
        self._entries: list[tuple[Tensor, Sequence[Tensor], Callable[[Tensor], Sequence[Tensor]]]] = []

    def __call__(self, name: str, *arrays: Tensor, **options: Any) -> Tensor:
        output, vjp = self._run(name, *arrays, **options)
        return self.record(output, [each for each in arrays if is_float(each)], vjp)

    def record(self, output: Tensor, inputs: Sequence[Tensor], vjp: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
        self._entries.append((output, inputs, vjp))  # this keeps the arrays alive, and so their ids distinct
        return output

    def gradients(self, root: Tensor, upstream: Tensor, wanted: Sequence[Tensor]) -> list[Tensor]:
        """An array that several ops read gets the sum of what each sends back."""
        totals = {id(root): upstream}
        for output, inputs, vjp in reversed(self._entries):
            if id(output) in totals:
                for key, gradient in zip(map(id, inputs), vjp(totals[id(output)]), strict=True):
                    totals[key] = self._run("add", totals[key], gradient)[0] if key in totals else gradient
        return [totals[id(each)] for each in wanted]

"""NumPy's arrays in an example call."""

from typing import Any

import numpy as np

from diffcheck.running.arrays import Arrays, Seen
from diffcheck.strategies.layouts import layout_of


class NumpyArrays(Arrays):
    complex_source = "x[..., 0] + 1j * x[..., 1]"
    pairs_source = "xp.stack([x.real, x.imag], -1)"
    device = "cpu"

    @property
    def xp(self) -> Any:
        return np

    def _on_host(self, array: Any) -> Any:
        return array

    def owns(self, value: Any) -> bool:
        return isinstance(value, self.xp.ndarray)

    def read(self, array: Any) -> Seen:
        values = np.array(self._on_host(self.result(array)), order="C")
        if array.dtype.kind == "c":
            return Seen(values, device=self.device, is_complex=True)
        return Seen(values, layout_of(values, tuple(each // array.itemsize for each in array.strides)), self.device)

    def rule_source(self, *, has_backward: bool) -> list[str]:
        given = "result = result, lambda *upstream: their_backward(*upstream, *args, **kwargs)"
        return [
            *([given] if has_backward else []),
            "if not (isinstance(result, tuple) and callable(result[-1])):",
            "    return flat(result) or [None]",
            "return flat(result[0]), lambda *upstream: flat(result[1](*upstream))",
        ]

    def complex(self, pairs: Any) -> Any:
        return pairs[..., 0] + 1j * pairs[..., 1]

    def result(self, leaf: Any) -> Any:
        leaf = leaf if hasattr(leaf, "dtype") else self.xp.asarray(leaf)
        return self.xp.stack([leaf.real, leaf.imag], -1) if getattr(leaf.dtype, "kind", "") == "c" else leaf

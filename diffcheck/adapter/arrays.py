"""A plug-in's arrays in an example call."""

from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

from diffcheck.running.arrays import Arrays, Seen

if TYPE_CHECKING:
    from diffcheck.plugin import Plugin

_NO_COMPLEX = "a plug-in's arrays can't be complex"


class PluggedArrays(Arrays):
    complex_source = pairs_source = "x"

    def __init__(self, plugin: "type[Plugin]") -> None:
        self._plugin = plugin

    def owns(self, value: Any) -> bool:
        # A framework such as autograd works on NumPy's arrays, which stay NumPy's.
        return isinstance(value, self._plugin.array_type) and not isinstance(value, np.ndarray | np.generic)

    def read(self, array: Any) -> Seen | None:
        values = np.array(self._plugin.to_numpy(array), order="C")
        return None if values.dtype.kind == "c" else Seen(values)

    def complex(self, pairs: Any) -> Any:
        raise NotImplementedError(_NO_COMPLEX)

    def result(self, leaf: Any) -> Any:
        if not isinstance(leaf, Number) or isinstance(leaf, self._plugin.array_type):
            return leaf
        return self._plugin.from_numpy(np.array(leaf, np.float32 if isinstance(leaf, float) else None))

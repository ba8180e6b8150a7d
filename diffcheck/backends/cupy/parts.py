"""Where CuPy differs from NumPy."""

import numpy as np

from diffcheck.backends.numpy.arrays import NumpyArrays
from diffcheck.backends.numpy.dialect import NumpyDialect
from diffcheck.backends.numpy.steps import NumpySteps
from diffcheck.backends.numpy.subject import NumpySubject
from diffcheck.native.namespace import Tensor
from diffcheck.running.gpu_errors import context
from diffcheck.strategies.formats import Array
from diffcheck.strategies.layouts import GUARD, Placed
from diffcheck.tracing.hooks import Hooks

from .simulator import Gpu


class CupySubject(NumpySubject):
    backend = "cupy"

    def _upload(self, array: Array) -> Tensor:
        return Gpu().xp.asarray(array)

    def _view(self, flat: Tensor, placed: Placed) -> Tensor:
        strides = tuple(stride * placed.buffer.itemsize for stride in placed.strides)
        as_strided = Gpu().xp.lib.stride_tricks.as_strided
        return as_strided(flat[GUARD + placed.offset :], placed.shape, strides)

    def _download(self, array: Tensor) -> Array:
        return np.asarray(array.get())

    def _overlap(self, a: Tensor, b: Tensor) -> bool:
        return bool(Gpu().xp.may_share_memory(a, b) and Gpu().xp.shares_memory(a, b))

    def close(self) -> None:
        super().close()
        if not context.is_lost:  # other workers share the card
            Gpu().xp.get_default_memory_pool().free_all_blocks()


class CupyArrays(NumpyArrays):
    device = "cuda"

    @property
    def xp(self) -> Tensor:
        return Gpu().xp

    def _on_host(self, array: Tensor) -> Array:
        return np.asarray(array.get())


class CupySteps(NumpySteps):
    backend = "cupy"


class CupyDialect(NumpyDialect):
    imports = ("import cupy as xp", "import ml_dtypes", "import numpy as np")
    on_host = "values.get()"


class CupyHooks(Hooks):
    package = "cupy"

    def to_host(self, array: Tensor) -> Array:
        return np.array(array.get())

    def device_of(self, array: Tensor) -> str:
        return f"cuda:{array.device.id}"

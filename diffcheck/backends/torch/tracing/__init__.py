"""The tracer's hooks into torch."""

from typing import Any

from diffcheck.native.namespace import Tensor
from diffcheck.strategies.formats import Array
from diffcheck.tracing.hooks import Hooks, Watcher
from diffcheck.tracing.tracer import Tracer


class TorchHooks(Hooks):
    package = "torch"

    def to_host(self, array: Tensor) -> Array:
        from diffcheck.backends.torch.subject import to_numpy

        return to_numpy(array)

    def from_host(self, array: Array, beside: Tensor) -> Tensor:
        import torch

        return torch.from_numpy(array).to(beside.device)

    def device_of(self, array: Tensor) -> str:
        return str(array.device)

    def extremes(self, array: Tensor) -> Any:
        return array.aminmax()

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def check(self, array: Tensor, op: str, name: str | None) -> bool:
        from .check import check_tensor

        check_tensor(array, op, name)
        return True

    def watcher(self, tracer: Tracer) -> Watcher:
        from .training import TorchWatcher

        return TorchWatcher(tracer)

"""Keeps a reference on the CPU, although it names a GPU or holds tensors there."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from .dispatch import mapped, without_dispatch_modes


class OnTheHost(TorchFunctionMode):
    def __init__(self, away: str = "cuda") -> None:
        super().__init__()
        self._away = away

    def _fetched(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != self._away:
            return tensor
        with without_dispatch_modes():
            return tensor.detach().cpu()

    def _here(self, value: Any) -> Any:
        if isinstance(value, torch.device | str) and str(value).partition(":")[0] == self._away:
            return torch.device("cpu")
        return mapped(self._fetched, value) if type(value) in (list, tuple) or torch.is_tensor(value) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tuple(map(self._here, args)), {name: self._here(x) for name, x in (kwargs or {}).items()}
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.autograd.grad:  # given tensors, it would run the backward without this mode
            with self:
                return func(*(mapped(get_gradient_edge, each) for each in args), **kwargs)
        if not torch.is_autocast_enabled("cuda"):
            return func(*args, **kwargs)
        with torch.autocast("cpu", torch.get_autocast_dtype("cuda")):
            return func(*args, **kwargs)


@contextmanager
def on_the_host(arrays: Collection[torch.Tensor]) -> Iterator[None]:
    """If these are all there. Each mode costs time, so it is entered only if it is needed."""
    has_gpu: bool = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    defaults_elsewhere = torch.get_default_device().type != "cpu"
    with ExitStack() as modes:
        if (has_gpu or defaults_elsewhere) and all(each.is_cpu for each in arrays):
            modes.enter_context(torch.device("cpu") if defaults_elsewhere else nullcontext())
            modes.enter_context(OnTheHost() if has_gpu else nullcontext())
        yield

"""torch's private means of seeing each ATen op, for the shadow executor and the tracer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class Dispatch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class ExactTransforms(Dispatch):  # type: ignore[no-untyped-call]
    """Computes each FFT in float64, and rounds its result."""

    def __init__(self) -> None:
        super().__init__(self._widened)
        self.met_one = False

    def _widened(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        aten, result = torch.ops.aten, func(*args, **kwargs)
        if func not in (aten._fft_c2c.default, aten._fft_c2r.default, aten._fft_r2c.default):
            return result
        self.met_one = True
        return result.copy_(func(args[0].to(torch.promote_types(args[0].dtype, torch.float64)), *args[1:], **kwargs))


def without_function_modes() -> AbstractContextManager[Any]:
    """A backward pass leaves them on inside a dispatch mode, where they would see every step of ours."""
    return torch._C.DisableTorchFunction()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def mapped(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(change, each) for each in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def decomposition_of(func: Any) -> Callable[..., Any] | None:
    return decomposition_table.get(func)


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """With the defaults of those that weren't passed."""
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in declared}


@cache
def written_arguments(func: Any) -> list[tuple[int, Any]]:
    """Those that its schema says it writes to, each with its position."""
    return [
        (at, each) for at, each in enumerate(func._schema.arguments) if each.alias_info and each.alias_info.is_write
    ]

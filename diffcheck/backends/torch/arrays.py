"""torch's tensors in an example call."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from diffcheck.running.arrays import Arrays, Owner, Seen
from diffcheck.strategies.formats import STORED, format_name
from diffcheck.strategies.layouts import CONTIGUOUS, layout_of

from .dispatch import Dispatch, tensors_in
from .host import on_the_host
from .modules import ModuleOwner
from .subject import to_numpy

# A failed TORCH_CHECK is a plain RuntimeError. So are these, which are no refusal.
_FAULTS = re.compile("INTERNAL ASSERT|CUDA error|returned an invalid gradient|incorrect number of gradients|inplace op")


class TorchArrays(Arrays):
    marks_gradients = True
    no_backward = (
        "derivative for .* is not implemented|must implement either the backward|no autograd formula"
        "|Tensor that requires grad|don't support automatic differentiation|tensors that require gradient"
        "|leaf Variable that requires grad"
    )
    complex_source = "torch.complex(x[..., 0], x[..., 1])"
    pairs_source = "torch.stack([x.real, x.imag], -1)"
    fetched_source = "x.cpu()"

    def owns(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def read(self, array: torch.Tensor) -> Seen | None:
        real = array.dtype.to_real() if array.is_complex() else array.dtype
        if format_name(real) not in STORED or array.layout is not torch.strided or array.is_nested or array.is_meta:
            return None
        tensor = self.result(array.detach())
        values = to_numpy(tensor.contiguous())
        layout = CONTIGUOUS if tensor.is_contiguous() else layout_of(values, tensor.stride())
        return Seen(values, layout, array.device.type, array.requires_grad, array.is_complex())

    def complex(self, pairs: torch.Tensor) -> torch.Tensor:
        *others, last = pairs.stride()
        if last == 1 and not any(each % 2 for each in (*others, pairs.storage_offset())):
            return torch.view_as_complex(pairs)
        return torch.complex(pairs[..., 0], pairs[..., 1])

    def result(self, leaf: Any) -> Any:
        leaf = leaf if hasattr(leaf, "dtype") else torch.tensor(leaf, device="cpu")
        return torch.stack([leaf.real, leaf.imag], -1) if self.owns(leaf) and leaf.is_complex() else leaf

    def owner(self, function: Any) -> Owner | None:
        module = getattr(function, "__self__", function)
        return ModuleOwner(module, function) if isinstance(module, torch.nn.Module) else None

    def has_parameters(self, function: Any) -> bool:
        module = getattr(function, "__self__", function)
        return isinstance(module, torch.nn.Module) and any(each.requires_grad for each in module.parameters())

    @contextmanager
    def writable(self, arrays: Mapping[str, Any], names: Collection[str]) -> Iterator[Mapping[str, Any]]:
        copies = {name: arrays[name].clone() for name in names}
        yield {**arrays, **copies}
        with torch.no_grad():
            for name, copy in copies.items():
                arrays[name].copy_(copy)

    @contextmanager
    def fetched(self, arrays: Mapping[str, Any], names: Collection[str]) -> Iterator[Mapping[str, Any]]:
        copies = {name: arrays[name].cpu() for name in names if not arrays[name].is_cpu}
        yield {**arrays, **copies}
        for name, copy in copies.items():
            if not torch.equal(copy, arrays[name].cpu()):
                arrays[name].detach().copy_(copy.detach())

    def staying_with(self, arrays: Collection[Any]) -> AbstractContextManager[Any]:
        return on_the_host(arrays)

    def checking_shapes(self) -> AbstractContextManager[Any]:
        # The CPU's flash attention takes keys and values of different lengths, and corrupts the heap.
        return sdpa_kernel(SDPBackend.MATH)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            yield

    def footprint(self, make: Callable[[], tuple[Any, Any]]) -> int | None:
        given, steps = 0, [0]

        def counted(func: Any, args: Any, kwargs: Any) -> Any:
            result = func(*args, **kwargs)
            steps.extend(each.numel() for each in tensors_in([result]))
            return result

        try:
            with torch.device("meta"):
                module, inputs = make()
                given = sum(each.numel() for each in tensors_in([list(inputs), list(module.state_dict().values())]))
                with suppress(NotImplementedError), Dispatch(counted):  # not every op has a version without memory
                    module(*inputs)
        except Exception as error:
            return given + max(steps) if given and "meta" in str(error).lower() else None
        return given + max(steps)

    def is_refusal(self, error: BaseException) -> bool:
        is_check = type(error).__name__ == "RuntimeError" and not _FAULTS.search(str(error))
        return is_check or super().is_refusal(error)

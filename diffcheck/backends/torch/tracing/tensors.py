"""What the tracer remembers of torch tensors. It goes by storage, which views share, and keeps none alive."""

from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils.weak import WeakIdKeyDictionary

from diffcheck.tracing.call import Taint

from .internals import has_storage, sparse_values

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MEASURED = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.complex128})
_SPARSE = frozenset({torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc})
_FINITE: Taint = {}


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """A dense tensor with the same values, if they can be had."""
    if type(tensor) not in _PLAIN and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None  # a wrapper, such as a fake or distributed tensor
    if tensor.layout is not torch.strided:
        return sparse_values(tensor) if tensor.layout in _SPARSE else None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or not has_storage(tensor):
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None  # reading a value would break the CUDA graph
    return tensor if tensor.dtype in _MEASURED or not (tensor.is_floating_point() or tensor.is_complex()) else None


def measurable(tensor: torch.Tensor) -> torch.Tensor | None:
    """Likewise, if it can hold a NaN."""
    return readable(tensor) if tensor.dtype in _MEASURED else None


def unwrapped(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Likewise for a tensor of the user's, which torch.func may have wrapped, or which may not exist yet."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return None
    dense = measurable(torch.func.debug_unwrap(tensor))
    return None if dense is None else dense.detach()


class Memory:
    def __init__(self) -> None:
        self._taints: WeakKeyDictionary[torch.UntypedStorage, Taint] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
        self._leaf_storages: WeakSet[torch.UntypedStorage] = WeakSet()
        self._modules = WeakIdKeyDictionary()
        self.leaves = WeakIdKeyDictionary()  # parameters, and whatever got a gradient

    def taint(self, tensor: torch.Tensor) -> Taint | None:
        """None for memory that no traced op has filled."""
        return self._taints.get(tensor.untyped_storage())

    def set_taint(self, tensor: torch.Tensor, taint: Taint, *, in_place: bool) -> None:
        storage = tensor.untyped_storage()
        if not in_place or tensor.nbytes >= storage.nbytes():
            self._taints[storage] = taint or _FINITE
        elif taint:  # the rest of the storage is as it was
            self._taints[storage] = {**self._taints.get(storage, {}), **taint}

    def name(self, tensor: torch.Tensor) -> str | None:
        dense = measurable(tensor)
        return None if dense is None else self._names.get(dense.untyped_storage())

    def set_name(self, tensor: torch.Tensor | None, name: str) -> None:
        if (dense := unwrapped(tensor)) is not None:
            self._names[dense.untyped_storage()] = name

    def meet_leaf(self, leaf: torch.Tensor) -> None:
        self.leaves[leaf] = None
        if (dense := unwrapped(leaf)) is not None:
            self._leaf_storages.add(dense.untyped_storage())

    def is_part_of_leaf(self, tensor: torch.Tensor) -> bool:
        return (dense := measurable(tensor)) is not None and dense.untyped_storage() in self._leaf_storages

    def module_name(self, module: torch.nn.Module) -> str | None:
        name: str | None = self._modules.get(module)  # type: ignore[no-untyped-call]
        return name

    def _meet_model(self, root: torch.nn.Module) -> None:
        """Names the modules, parameters and buffers below the outermost module that is running."""
        for name, module in root.named_modules():
            self._modules[module] = name or type(module).__name__
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            self.set_name(tensor, name)
        self.leaves.update((each, None) for each in root.parameters())

    def meet_module(self, module: torch.nn.Module, root: torch.nn.Module) -> str:
        if root not in self._modules:
            self._meet_model(root)
        return str(self._modules.setdefault(module, type(module).__name__))  # type: ignore[no-untyped-call]

    def meet_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        for position, parameter in enumerate(parameters):
            self.leaves[parameter] = None
            self.set_name(parameter, name := self.name(parameter) or f"parameter {position}")
            for key, state in optimizer.state.get(parameter, {}).items():
                if isinstance(state, torch.Tensor):
                    self.set_name(state, f"{name}.{key}")

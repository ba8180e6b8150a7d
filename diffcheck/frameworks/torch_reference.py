"""A user's torch function as a reference: autograd in float64, with rounding simulated in each ATen op.

torch's private dispatch mode and decomposition table are used here and nowhere else.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from diffcheck.native.namespace import Tensor
from diffcheck.native.rounding import Rounder
from diffcheck.native.simulator import active_rounder, contracted, elementwise, opaque
from diffcheck.ops.declaration import Rule, as_tuple

from .torch_modes import plain_modes

_EXACT = frozenset(
    """_to_copy _unsafe_view abs amax amin arange cat ceil clamp clamp_max clamp_min clone constant_pad_nd
    convert_element_type copy copysign cummax cummin diagonal_backward embedding empty empty_like
    empty_strided eye fill flip floor full full_like gather hardtanh hardtanh_backward index index_select
    masked_fill max max_pool2d_with_indices maximum min minimum neg new_empty new_empty_strided new_full
    new_ones new_zeros ones ones_like relu repeat roll round scalar_tensor scatter select_backward sgn sign
    slice_backward sort stack threshold_backward topk tril triu trunc where zero zeros zeros_like""".split()
)
# Sums of products of their floating-point arguments.
_CONTRACTIONS = frozenset(
    """addmm addmv baddbmm bmm convolution cumsum dot embedding_dense_backward index_add index_put
    _index_put_impl mean mm mv scatter_add sum""".split()
)
_UFUNC_NAMES = {"sub": "subtract", "rsub": "subtract", "mul": "multiply", "div": "divide", "pow": "power"}
_ELEMENTARY = frozenset(
    """acos add asin atan atan2 cos cosh div erf erfc exp exp2 expm1 hypot log log10 log1p log2 mul pow
    reciprocal rsqrt rsub sigmoid sin sinh sqrt sub tan tanh""".split()
)
_SIMULATED = "The allowance simulates rounding in each ATen op of the reference, forward and backward."


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _variance(x: torch.Tensor, dims: list[int], correction: float = 1, output_dtype: Any = None) -> torch.Tensor:
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims)
    return squares / (x.numel() / max(squares.numel(), 1) - correction)


class _Float64Rounding(TorchDispatchMode):
    def __init__(self, rounder: Rounder | None, notes: list[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rounder, self._notes = rounder, notes
        self._decomposing: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rounder = dict(kwargs or {}), self._rounder
        if (dtype := kwargs.get("dtype")) is not None and dtype.is_floating_point:
            kwargs["dtype"] = torch.float64  # the usual x.float() must not narrow the truth
        args = tree_map_only(torch.Tensor, lambda each: each.double() if _is_float(each) else each, args)
        name = func.overloadpacket.__name__.removesuffix("_")
        if rounder is not None:
            rounder.largest = max([rounder.largest, *(each.numel() for each in args if isinstance(each, torch.Tensor))])
        if rounder is None or func.is_view or name in _EXACT:
            result = func(*args, **kwargs)
            if rounder is not None and name in ("amax", "max") and _is_float(top := tree_leaves(result)[0]):
                rounder.saw_maximum(top.detach().numpy())
            return result
        if name in _CONTRACTIONS:
            return self._contraction(rounder, func, args, kwargs)
        if func is torch.ops.prims.var.default:  # the one step of the norms' decompositions that hides a cancellation
            with self:
                return _variance(*args, **kwargs)
        if name not in _ELEMENTARY and func in decomposition_table and func not in self._decomposing:
            self._decomposing.add(func)
            try:
                with self:
                    return decomposition_table[func](*args, **kwargs)
            finally:
                self._decomposing.remove(func)
        operands = tuple(each.detach().numpy().copy() for each in tree_leaves(args) if _is_float(each))
        result = func(*args, **kwargs)
        for values in (each.detach().numpy() for each in tree_leaves(result) if _is_float(each)):
            if name in _ELEMENTARY or torch.Tag.pointwise in func.tags:
                values[...] = elementwise(rounder, _UFUNC_NAMES.get(name, name), values, operands)
            else:
                values[...] = opaque(rounder, values, max((max(each.shape, default=1) for each in operands), default=1))
                note = f"The steps of {name} are hidden, so its error is taken relative to its largest element."
                self._notes += [note] * (note not in self._notes)
        return result

    @staticmethod
    def _contraction(rounder: Rounder, func: Any, args: Any, kwargs: Any) -> Any:
        def contract(*arrays: Any) -> Any:
            tensors = (torch.tensor(new) if _is_float(old) else old for new, old in zip(arrays, args, strict=True))
            return func(*tensors, **kwargs).numpy()

        arrays = tuple(each.detach().numpy().copy() if _is_float(each) else each for each in args)
        result = func(*args, **kwargs)
        if _is_float(result):
            name = func.overloadpacket.__name__
            terms = args[0].numel() // max(result.numel(), 1) if name == "mean" else None
            result.detach().numpy()[...] = contracted(rounder, contract, arrays, terms, name.endswith(("mm", "tion")))
        return result


@contextmanager
def _in_float64(notes: list[str]) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64Rounding(active_rounder(), notes):
            yield
    finally:
        torch.set_default_dtype(default)


def adapt(function: Callable[..., Any], differentiable: Collection[int], notes: list[str]) -> Callable[..., Rule]:
    notes.append(_SIMULATED)

    @plain_modes()
    def reference(*args: Tensor, **options: Any) -> Rule:
        tensors = [torch.tensor(np.asarray(arg)) for arg in args]
        leaves = [tensors[position].requires_grad_() for position in differentiable]
        with _in_float64(notes):
            outputs = as_tuple(function(*tensors, **options))

        @plain_modes()
        def vjp(*upstream: Tensor) -> list[Tensor]:
            pairs = [
                (y, torch.tensor(np.asarray(g))) for y, g in zip(outputs, upstream, strict=True) if y.requires_grad
            ]
            with _in_float64(notes):
                gradients = torch.autograd.grad(
                    [y for y, _ in pairs], leaves, [g for _, g in pairs], materialize_grads=True
                )
            return [gradient.detach().numpy() for gradient in gradients]

        return [y.detach().numpy() for y in outputs], vjp if any(y.requires_grad for y in outputs) else None

    return reference

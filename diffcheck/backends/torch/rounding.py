"""One sample of rounding errors for an ATen op on float64 tensors. Fused ops are taken apart into their steps."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from diffcheck.native.rounding import Rounder
from diffcheck.native.shadowing import complex_step, note_hidden, unknown_step
from diffcheck.native.simulator import contracted, elementwise
from diffcheck.strategies.formats import Array

from .dispatch import Dispatch, decomposition_of, named_arguments, tensors_in, written_arguments

# They choose, move or make up elements.
_EXACT = frozenset(
    """_to_copy _unsafe_view complex abs amax amin arange cat ceil clamp clamp_max clamp_min clone constant_pad_nd
    convert_element_type copy copysign cummax cummin diagonal_backward embedding empty empty_like
    empty_strided eye fill flip floor full full_like gather hardtanh hardtanh_backward index index_select
    masked_fill max max_pool2d_with_indices max_pool3d_with_indices
    maximum min minimum neg new_empty new_empty_strided new_full
    new_ones new_zeros ones ones_like relu repeat roll round scalar_tensor scatter select_backward sgn sign
    slice_backward sort stack threshold_backward topk tril triu trunc where zero zeros zeros_like""".split()
)
# Sums of products of their floating-point arguments.
_CONTRACTIONS = frozenset(
    """addmm addmv baddbmm bmm convolution cumsum dot embedding_dense_backward index_add index_put
    _index_put_impl mean mm mv scatter_add sum convolution_backward max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward""".split()
)
_PRODUCTS = ("bmm", "dot", "mm", "mv")
_AVERAGES = frozenset(
    f"{name}{rank}d{way}" for name in ("avg_pool", "_adaptive_avg_pool") for rank in (2, 3) for way in ("", "_backward")
)
_STEPS_OF_A_CONVOLUTION, _TERMS_PER_ELEMENT = 12, 12
_UFUNC_NAMES = {"sub": "subtract", "rsub": "subtract", "mul": "multiply", "div": "divide", "pow": "power"}
_ELEMENTARY = frozenset(
    """acos add asin atan atan2 cos cosh div erf erfc exp exp2 expm1 hypot log log10 log1p log2 mul pow
    reciprocal rsqrt rsub sigmoid sin sinh sqrt sub tan tanh""".split()
)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _variance(x: torch.Tensor, dims: list[int], correction: float = 1, output_dtype: Any = None) -> torch.Tensor:
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims)
    return squares / (x.numel() / max(squares.numel(), 1) - correction)


def _floats(values: Any) -> list[Array]:
    """Views, through which the rounder writes."""
    return [each.detach().numpy() for each in tensors_in([values]) if _is_float(each)]


def name_of(func: Any) -> str:
    return str(func.overloadpacket.__name__.removesuffix("_"))


def is_exact(func: Any) -> bool:
    return bool(func.is_view) or name_of(func) in _EXACT


def is_contraction(func: Any) -> bool:
    return name_of(func) in _CONTRACTIONS or name_of(func) in _AVERAGES


def _steps_of(func: Any) -> Callable[..., Any] | None:
    """For a fused op: the same in steps that each round."""
    if is_exact(func) or is_contraction(func) or name_of(func) in _ELEMENTARY:
        return None
    # The variance is the one step of the norms' decompositions that hides a cancellation.
    return _variance if func is torch.ops.prims.var.default else decomposition_of(func)


class Steps:
    """Takes fused ops apart. An op that meets itself among its steps stays whole."""

    def __init__(self) -> None:
        self._running: set[Any] = set()

    def has(self, func: Any) -> bool:
        return func not in self._running and _steps_of(func) is not None

    def run(self, handle: Callable[..., Any], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        steps = _steps_of(func)
        assert steps is not None
        self._running.add(func)
        try:
            with Dispatch(handle):
                return steps(*args, **kwargs)
        finally:
            self._running.remove(func)


def _terms(func: Any, args: Any, kwargs: Any, results: int) -> int | None:
    """How many each result sums, where the shapes tell."""
    if (name := name_of(func)) in _PRODUCTS:
        return int(args[0].shape[-1])
    if name not in ("mean", "sum") and name not in _AVERAGES:
        return None
    window = named_arguments(func, args, kwargs).get("kernel_size", ())
    return int(max(args[0].numel() // max(results, 1), math.prod(window)))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate([each.ravel() for each in parts])


class Rounding:
    def __init__(self, rounder: Rounder, notes: list[str]) -> None:
        self._rounder, self._notes = rounder, notes
        self._steps = Steps()

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rounder, name = self._rounder, name_of(func)
        rounder.largest = max([rounder.largest, *(each.numel() for each in args if isinstance(each, torch.Tensor))])
        rounder.saw_step(name)
        if is_exact(func):
            result = func(*args, **kwargs)
            for top in _floats(result) if name in ("amax", "max") else ():
                rounder.saw_maximum(top)
            return result
        if name.startswith("_fft") or any(each.is_complex() for each in tensors_in(args)):
            return self._complex(func, args, kwargs)
        if is_contraction(func):
            return self._contraction(func, args, kwargs)
        if self._steps.has(func):
            return self._steps.run(self, func, args, kwargs)
        operands = tuple(each.copy() for each in _floats(args))
        result = func(*args, **kwargs)
        for values in _floats(result):
            if name in _ELEMENTARY or torch.Tag.pointwise in func.tags:
                values[...] = elementwise(rounder, _UFUNC_NAMES.get(name, name), values, operands)
            else:
                values[...] = unknown_step(rounder, name, values, operands, self._notes)
        return result

    def _complex(self, func: Any, args: Any, kwargs: Any) -> Any:
        result, longest = func(*args, **kwargs), max(max(each.shape, default=1) for each in tensors_in(args))
        terms = None if torch.Tag.pointwise in func.tags else longest
        if terms is not None:
            note_hidden(name_of(func), self._notes)
        for each in (each for each in tensors_in([result]) if each.is_complex() or each.is_floating_point()):
            noisy = torch.from_numpy(complex_step(self._rounder, each.numpy(force=True), terms))
            each.copy_(noisy if each.is_complex() else noisy.real)
        return result

    def _contraction(self, func: Any, args: Any, kwargs: Any) -> Any:
        writes = bool(written_arguments(func))

        def contract(*arrays: Any) -> Any:
            pairs, take = zip(arrays, args, strict=True), np.array if writes else np.asarray
            tensors = (torch.from_numpy(take(new)) if _is_float(old) else old for new, old in pairs)
            return _joined(_floats(func(*tensors, **kwargs)))

        arrays = tuple(np.array(x.detach().numpy(), copy=writes) if _is_float(x) else x for x in args)
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        if parts := _floats(result):
            terms, exact = _terms(func, args, kwargs, parts[0].size), None if writes else _joined(parts)
            if name == "convolution":  # in float64 it has no fast kernel, so it costs far more than its size says
                self._rounder.steps += _STEPS_OF_A_CONVOLUTION
                self._rounder.elements += max(parts[0].size, args[0].numel()) * args[1][0].numel() // _TERMS_PER_ELEMENT
            is_matmul = name.endswith(("mm", "tion", "tion_backward"))
            noisy, start = contracted(self._rounder, contract, arrays, terms, is_matmul, exact).ravel(), 0
            for part in parts:
                part[...] = noisy[start : (start := start + part.size)].reshape(part.shape)
        return result

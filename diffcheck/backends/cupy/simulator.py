"""The rounding simulator on CuPy, whose arrays can't be subclassed as NumPy's are: they are wrapped."""

import importlib
import math
import operator
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from diffcheck.native.namespace import SPECIAL_FUNCTIONS, Namespace, Tensor
from diffcheck.native.processors import Processor
from diffcheck.native.rounding import Rounder
from diffcheck.native.simulator import (
    active_rounder,
    contracted,
    elementwise,
    multiplied_along,
    scatter_add,
    summed_along,
)
from diffcheck.strategies.formats import Array

_POWERS = {2: "square", 0.5: "sqrt", -1: "reciprocal"}  # as NumPy's ** takes them
_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"}
_EXACT_OPERATORS = ("floordiv", "mod", "and", "or")
_SCANS = {"sum": summed_along, "cumsum": summed_along, "prod": multiplied_along, "cumprod": multiplied_along}


class Wrapped:
    """A CuPy array. Only what derives from a case's floating-point arrays is rounded."""

    __array_ufunc__ = None

    def __init__(self, array: Tensor, is_simulated: bool) -> None:
        self.array, self.is_simulated = array, is_simulated and array.dtype.kind == "f"

    def __getattr__(self, name: str) -> Any:
        if name == "sum":
            return partial(_call, name, lambda array, *args, **kwargs: array.sum(*args, **kwargs), self)
        found = getattr(self.array, name)
        if callable(found):
            return lambda *args, **kwargs: Wrapped(found(*args, **kwargs), self.is_simulated)
        return Wrapped(found, self.is_simulated) if name in ("T", "mT") else found

    def __getitem__(self, key: Any) -> "Wrapped":
        return Wrapped(self.array[unwrapped(key)], self.is_simulated)

    def __len__(self) -> int:
        return len(self.array)

    def __bool__(self) -> bool:
        return bool(self.array)


def unwrapped(value: Any) -> Any:
    if isinstance(value, Wrapped):
        return value.array
    return type(value)(map(unwrapped, value)) if type(value) in (list, tuple) else value


def _is_simulated(value: Any) -> bool:
    return any(map(_is_simulated, value)) if type(value) in (list, tuple) else getattr(value, "is_simulated", False)


def _rounded(rounder: Rounder, name: str, function: Callable[..., Any], operands: tuple[Any, ...], kwargs: Any) -> Any:
    if name in _SCANS:
        along = kwargs.get("axis", *operands[1:2] or [0]) if name.startswith("cum") else None
        return _SCANS[name](rounder, lambda values: function(values, *operands[1:], **kwargs), operands[0], along)
    if name == "mean":
        total = summed_along(rounder, lambda values: rounder.xp.sum(values, *operands[1:], **kwargs), operands[0], None)
        count = operands[0].size // total.size if total.size else math.nan
        return elementwise(rounder, "divide", total / count, (total, count))
    if name in ("matmul", "einsum"):
        return contracted(rounder, function, operands, operands[0].shape[-1] if name == "matmul" else None)
    exact = function(*operands, **kwargs)
    if name == "power" and isinstance(operands[1], int | float):
        name = _POWERS.get(operands[1], name)
    ufunc = getattr(np, name, None)
    if (isinstance(ufunc, np.ufunc) or name in SPECIAL_FUNCTIONS) and exact.dtype.kind == "f":
        return elementwise(rounder, getattr(ufunc, "__name__", name), exact, operands)
    return exact


def _call(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`name` is NumPy's for what `function` does."""
    rounder, is_simulated = active_rounder(), _is_simulated(args)
    if is_simulated and rounder is not None:
        result = _rounded(rounder, name, function, unwrapped(args), kwargs)
    else:
        result = function(*unwrapped(args), **kwargs)
    return [Wrapped(each, is_simulated) for each in result] if name == "split" else Wrapped(result, is_simulated)


def _define(method: str, name: str, *, reflected: bool = True) -> None:
    function = getattr(operator, f"__{method}__")
    setattr(Wrapped, f"__{method}__", lambda *operands: _call(name, function, *operands))
    if reflected:
        setattr(Wrapped, f"__r{method}__", lambda right, left: _call(name, function, left, right))


for _method, _name in (*_ARITHMETIC.items(), ("matmul", "matmul"), *((each, "") for each in _EXACT_OPERATORS)):
    _define(_method, _name)
for _method in ("neg", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    _define(_method, "", reflected=False)


class WrappedModule:
    """CuPy's functions, or its special ones, for wrapped arrays."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.add = SimpleNamespace(at=self._add_at)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        return partial(_call, name, found) if callable(found) else found

    def _add_at(self, target: Wrapped, index: Any, values: Any) -> None:
        if _is_simulated((target, values)) and (rounder := active_rounder()) is not None:
            scatter_add(rounder, *unwrapped((target, index, values)))
            target.is_simulated = True
        else:
            self._module.add.at(*unwrapped((target, index, values)))


class Gpu(Processor):
    def __init__(self) -> None:
        import cupy

        self.xp, self._special = cupy, importlib.import_module("cupyx.scipy.special")

    def upload(self, array: Array) -> Tensor:
        return self.xp.asarray(array)

    def upload_as(self, array: Array, dtype: np.dtype[Any]) -> Tensor:
        """It crosses the bus in its narrow type. bfloat16, which is new to CuPy, goes as the upper half of float32."""
        if array.dtype.name == "bfloat16":
            bits = self.upload(array.view(np.uint16)).astype(np.uint32) << 16
            return bits.view(np.float32).astype(dtype, copy=False)
        return self.upload(array if array.dtype.kind == "f" and array.itemsize > 1 else array.astype(dtype)).astype(
            dtype
        )

    def download(self, array: Tensor) -> Array:
        return np.asarray(unwrapped(array).get())

    def namespace(self, **settings: Any) -> Namespace:
        return Namespace(self.xp, self._special, **settings)

    def simulated(self, array: Tensor) -> Tensor:
        return Wrapped(array, is_simulated=True)

    def simulating_namespace(self, rounder: Rounder, exact: Callable[[Tensor], Tensor | None]) -> Namespace:
        return Namespace(
            *map(WrappedModule, (self.xp, self._special)),
            exact=lambda x: x if (found := exact(x)) is None else Wrapped(found, is_simulated=False),
            inexact=lambda x: Wrapped(x.array * rounder.accumulator_jitter(x.shape), is_simulated=False),
            recomputes=rounder.precision.saved_logsumexp,
        )

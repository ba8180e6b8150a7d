"""An ndarray whose every inexact operation goes through a `Rounder`. Plain NumPy code runs on it unchanged."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np

from diffcheck.strategies.formats import Array

from .rounding import HEADROOM, Rounder

_rounder: ContextVar[Rounder] = ContextVar("rounder")

_EXACT = frozenset(
    """absolute ceil clip conjugate copysign fabs floor fmax fmin fmod floor_divide heaviside maximum minimum
    negative positive remainder rint sign trunc""".split()
)
_PLAIN = frozenset({"add", "subtract", "sqrt", "hypot"})
_PRODUCTS = frozenset({"multiply", "divide", "square", "reciprocal"})
_RELATIVE = frozenset({"exp", "exp2", "power", "float_power"})
_CONTRACTIONS = frozenset({np.dot, np.vdot, np.inner, np.tensordot, np.einsum, np.convolve, np.correlate})
# These reach their arithmetic through ufuncs, which are simulated one by one.
_THROUGH_UFUNCS = frozenset({np.sum, np.mean, np.var, np.std, np.prod, np.cumsum, np.cumprod, np.max, np.min, np.clip})
_OPAQUE_MODULES = ("numpy.linalg", "numpy.fft")


@contextmanager
def rounding_with(rounder: Rounder) -> Iterator[None]:
    token = _rounder.set(rounder)
    try:
        yield
    finally:
        _rounder.reset(token)


def active_rounder() -> Rounder | None:
    return _rounder.get(None)


@contextmanager
def computing_in(name: str) -> Iterator[None]:
    """For the part of an algorithm that is meant to run in a narrower format."""
    rounder = active_rounder()
    with nullcontext() if rounder is None else rounding_with(rounder.narrowed(name)):
        yield


def _plain(value: Any) -> Any:
    if isinstance(value, Simulated):
        return value.view(np.ndarray)
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _is_inexact(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


def simulated(value: Any) -> Any:
    if _is_inexact(value):
        return np.asarray(value).view(Simulated)
    return type(value)(map(simulated, value)) if type(value) in (list, tuple) else value


def contracted(
    rounder: Rounder, contract: Any, operands: tuple[Any, ...], terms: Any = None, is_matmul: bool = True
) -> Array:
    """A sum of products, such as a matmul. Whatever in `operands` is not a float array is passed on as it is."""

    def run(change: Any) -> Array:
        return np.asarray(contract(*(change(each) if _is_inexact(each) else each for each in operands)))

    magnitude = np.abs(run(np.abs))
    has_inf = np.isinf(magnitude).any() and any(np.isinf(each).any() for each in operands if _is_inexact(each))
    if terms is None:
        terms = operands[0].shape[-1] if contract is np.matmul else np.abs(run(np.ones_like))
    return rounder.summed(run(rounder.matmul_operand if is_matmul else np.asarray), magnitude, terms, has_inf)


def elementwise(rounder: Rounder, name: str, exact: Array, operands: tuple[Any, ...]) -> Array:
    """The result of the NumPy ufunc called `name`."""
    if name in _PLAIN:
        return rounder.rounded(exact, operands)
    if name in _PRODUCTS:
        return rounder.rounded(exact, operands, headroom=HEADROOM)
    return exact if name in _EXACT else rounder.transcendental(exact, operands, absolute=name not in _RELATIVE)


def _reduction(rounder: Rounder, ufunc: np.ufunc, method: str, values: Array, kwargs: dict[str, Any]) -> Any:
    reduce = getattr(ufunc, method)
    exact = np.asarray(reduce(values, **kwargs))
    if ufunc.__name__ in _EXACT or not _is_inexact(exact) or not values.size:
        return exact
    if method == "reduce":
        terms: Any = values.size // exact.size
    else:
        terms = np.add.accumulate(np.ones(values.shape), axis=kwargs.get("axis", 0))
    if ufunc is np.add:
        magnitude = reduce(np.abs(values), **kwargs)
        infinite = np.isinf(magnitude).any() and np.isinf(reduce(np.where(np.isinf(values), np.inf, 0), **kwargs))
        return rounder.summed(exact, magnitude, terms, infinite)
    # A product's relative errors add up as a sum's absolute ones do.
    drifted = exact * (1 + rounder.summed(np.zeros(exact.shape), np.ones(exact.shape), terms, False))
    nonzero = getattr(np.logical_and, method)(values, **kwargs | {"dtype": bool})
    return rounder.rounded(np.asarray(drifted), (nonzero,), headroom=HEADROOM)


def _scatter_add(rounder: Rounder, target: Array, index: Any, values: Any) -> None:
    magnitude, terms = np.abs(target), np.zeros(target.shape)
    np.add.at(target, index, values)
    np.add.at(magnitude, index, np.abs(values))
    np.add.at(terms, index, 1.0)
    target[...] = np.where(terms > 0, rounder.summed(target, magnitude, terms, bool(np.isinf(values).any())), target)


class Simulated(np.ndarray[Any, Any]):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        rounder = _rounder.get()
        operands = tuple([each.view(np.ndarray) if type(each) is Simulated else each for each in inputs])
        if method == "__call__" and not kwargs and ufunc.signature is None and ufunc.nout == 1:  # nearly every call
            exact = np.asarray(ufunc(*operands))
            return (
                np.asarray(elementwise(rounder, ufunc.__name__, exact, operands)).view(Simulated)
                if exact.dtype.kind == "f"
                else exact
            )
        out = kwargs.pop("out", (None,))[0]
        if method == "at":
            return _scatter_add(rounder, *operands) if ufunc is np.add else ufunc.at(*operands)
        if method in ("reduce", "accumulate"):
            result = _reduction(rounder, ufunc, method, operands[0], kwargs)
        elif ufunc.signature is not None:
            result = contracted(rounder, ufunc, operands)
        else:
            if out is not None and "where" in kwargs:
                kwargs["out"] = np.array(_plain(out))
            result = getattr(ufunc, method)(*operands, **kwargs)
            if _is_inexact(result):
                result = elementwise(rounder, ufunc.__name__, np.asarray(result), operands)
        if out is None:
            return simulated(result)
        out[...] = result
        return simulated(out)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _THROUGH_UFUNCS:
            return simulated(super().__array_function__(function, types, args, kwargs))
        operands, options = tuple(map(_plain, args)), {name: _plain(value) for name, value in kwargs.items()}
        if function in _CONTRACTIONS:
            return simulated(contracted(_rounder.get(), lambda *each: function(*each, **options), operands))
        result = function(*operands, **options)
        if function.__module__.startswith(_OPAQUE_MODULES) and _is_inexact(result):
            result = opaque(_rounder.get(), np.asarray(result), math.prod(np.shape(operands[0])[-1:]))
        return simulated(result)

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return item if type(item) is Simulated else simulated(item)  # one element would leave the simulation


def opaque(rounder: Rounder, exact: Array, terms: int) -> Array:
    """The result of a routine whose steps can't be seen: accurate relative to its largest element, at best."""
    largest = np.abs(exact).max(initial=0, where=np.isfinite(exact))
    return rounder.summed(exact, np.full(exact.shape, largest), terms, False)

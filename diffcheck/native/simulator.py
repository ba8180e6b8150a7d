"""An ndarray whose every inexact operation goes through a `Rounder`. Plain NumPy code runs on it unchanged."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from diffcheck.strategies.formats import FORMATS, Array, format_of

from .namespace import Tensor
from .rounding import HEADROOM, Jump, Rounder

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
_REDUCING: dict[Any, np.ufunc] = {np.sum: np.add, np.max: np.maximum}
_NUMPYS = (np.ndarray, np.generic)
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


def computing_in(name: str) -> AbstractContextManager[None]:
    """For the part of an algorithm that is meant to run in a narrower format."""
    if (rounder := active_rounder()) is None:
        return nullcontext()
    return rounder.working_in(max(rounder.format, FORMATS[name], key=lambda each: each.roundoff))


def _plain(value: Any) -> Any:
    if isinstance(value, Simulated):
        return value.view(np.ndarray)
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _is_inexact(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and getattr(dtype, "kind", "") == "f" and hasattr(value, "shape")


def simulated(value: Any) -> Any:
    if isinstance(value, _NUMPYS) and value.dtype.kind == "f":
        return np.asarray(value).view(Simulated)
    return type(value)(map(simulated, value)) if type(value) in (list, tuple) else value


def _has_inf(xp: Any, sizes: Tensor) -> bool:
    return bool(sizes.size and not sizes.ravel()[sizes.argmax()] < math.inf and xp.isinf(sizes).any())


def contracted(
    rounder: Rounder,
    contract: Any,
    operands: tuple[Any, ...],
    terms: Any = None,
    is_matmul: bool = True,
    exact: Tensor | None = None,
) -> Tensor:
    """A sum of products, such as a matmul. Whatever in `operands` is not a float array is passed on as it is.

    A caller that knows the number of `terms`, or has the `exact` result, spares a run for each.
    """
    xp, rounder.steps = rounder.xp, rounder.steps + 3  # it runs several times
    floats = [place for place, each in enumerate(operands) if _is_inexact(each)]
    rounder.largest = max([rounder.largest, *(operands[place].size for place in floats)])

    def run(change: Any) -> Tensor:
        return xp.asarray(contract(*[change(x) if place in floats else x for place, x in enumerate(operands)]))

    magnitude = run(xp.abs) if contract is np.matmul else xp.abs(run(xp.abs))  # others may have a negative factor
    has_inf = _has_inf(xp, magnitude) and any(xp.isinf(operands[place]).any() for place in floats)
    if terms is None:
        terms = operands[0].shape[-1] if contract is np.matmul else xp.abs(run(xp.ones_like))
    if is_matmul and rounder.precision.tf32:
        exact = run(rounder.matmul_operand)
    return rounder.summed(xp.asarray(contract(*operands)) if exact is None else exact, magnitude, terms, has_inf)


def elementwise(rounder: Rounder, name: str, exact: Tensor, operands: tuple[Any, ...]) -> Tensor:
    """The result of the NumPy ufunc called `name`."""
    if name in _PLAIN:
        return rounder.rounded(exact, operands)
    if name in _PRODUCTS:
        return rounder.rounded(exact, operands, headroom=HEADROOM)
    rounder.saw_step(name)
    if name in ("exp", "exp2"):
        rounder.saw_exponentials()
    return exact if name in _EXACT else rounder.transcendental(exact, operands, absolute=name not in _RELATIVE)


def _terms(xp: Any, values: Tensor, exact: Tensor, along: int | None) -> Any:
    return values.size // exact.size if along is None else xp.cumsum(xp.ones_like(values), along)


def summed_along(rounder: Rounder, reduce: Callable[[Tensor], Tensor], values: Tensor, along: int | None) -> Tensor:
    """`reduce` sums: whole rows, or cumulatively `along` an axis."""
    xp = rounder.xp
    exact = xp.asarray(reduce(values))
    if not values.size:
        return exact
    magnitude = xp.asarray(reduce(xp.abs(values)))
    infinite = _has_inf(xp, magnitude) and xp.isinf(reduce(xp.where(xp.isinf(values), math.inf, 0)))
    return rounder.summed(exact, magnitude, _terms(xp, values, exact, along), infinite)


def multiplied_along(rounder: Rounder, reduce: Callable[[Tensor], Tensor], values: Tensor, along: int | None) -> Tensor:
    """Likewise for a product, whose relative errors add up as a sum's absolute ones do."""
    xp = rounder.xp
    exact = xp.asarray(reduce(values))
    if not values.size:
        return exact
    drift = rounder.summed(xp.zeros_like(exact), xp.ones_like(exact), _terms(xp, values, exact, along), False)
    nonzero = reduce(xp.where(values == 0, 0.0, 1.0)) != 0
    return rounder.rounded(xp.asarray(exact * (1 + drift)), (nonzero,), headroom=HEADROOM)


def _running_sum(rounder: Rounder, values: Array, axis: int | tuple[int, ...] | None) -> Array:
    axes = np.lib.array_utils.normalize_axis_tuple(range(values.ndim) if axis is None else axis, values.ndim)
    terms = np.moveaxis(values, axes, range(len(axes))).reshape(math.prod(values.shape[each] for each in axes), -1)
    return np.asarray(np.add.accumulate(rounder.stored(terms[rounder.order(len(terms))]))[-1], np.float64)


def _reduction(rounder: Rounder, ufunc: np.ufunc, method: str, values: Array, kwargs: dict[str, Any]) -> Any:
    reduce = partial(getattr(ufunc, method), **kwargs)
    if ufunc.__name__ in _EXACT or ufunc.__name__.startswith("logical") or not _is_inexact(values):
        result = np.asarray(reduce(values))
        if ufunc is np.maximum:
            rounder.saw_maximum(result)
        return result
    axis = kwargs.get("axis", 0)
    # A sum along a row is one vector loop, which kernels do widen.
    if rounder.precision.running_sums and (ufunc, method) == (np.add, "reduce") and axis != -1 and values.size:
        return _running_sum(rounder, values, axis).reshape(np.shape(reduce(values)))
    along = None if method == "reduce" else axis
    return (summed_along if ufunc is np.add else multiplied_along)(rounder, reduce, values, along)


def scatter_add(rounder: Rounder, target: Tensor, index: Any, values: Any) -> None:
    xp = rounder.xp
    if rounder.precision.running_sums:
        places, totals = np.arange(target.size).reshape(target.shape)[index], rounder.stored(target).reshape(-1)
        order, added = rounder.order(places.size), rounder.stored(np.broadcast_to(values, places.shape))
        np.add.at(totals, places.reshape(-1)[order], added.reshape(-1)[order])
        target[...] = totals.reshape(target.shape)
        return
    magnitude, terms = xp.abs(target), xp.zeros_like(target)
    xp.add.at(target, index, values)
    xp.add.at(magnitude, index, xp.abs(values))
    xp.add.at(terms, index, 1.0)
    target[...] = xp.where(terms > 0, rounder.summed(target, magnitude, terms, bool(xp.isinf(values).any())), target)


class Simulated(np.ndarray[Any, Any]):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        rounder = _rounder.get()
        operands = tuple([each.view(np.ndarray) if type(each) is Simulated else each for each in inputs])
        if method == "__call__" and not kwargs and ufunc.signature is None and ufunc.nout == 1:  # nearly every call
            exact = np.asarray(ufunc(*operands))
            rounder.largest = max(rounder.largest, exact.size)
            return (
                np.asarray(elementwise(rounder, ufunc.__name__, exact, operands)).view(Simulated)
                if exact.dtype.kind == "f"
                else exact
            )
        out = kwargs.pop("out", (None,))[0]
        rounder.largest = max(rounder.largest, *(getattr(each, "size", 0) for each in operands))
        if method == "at":
            return scatter_add(rounder, *operands) if ufunc is np.add else ufunc.at(*operands)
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
        if function in _REDUCING and len(args) == 2 and type(args[0]) is Simulated and kwargs.keys() <= {"keepdims"}:
            # The usual call, without NumPy's four layers of wrappers.
            return self.__array_ufunc__(_REDUCING[function], "reduce", self, axis=args[1], **kwargs)
        if function in _THROUGH_UFUNCS:
            return simulated(super().__array_function__(function, types, args, kwargs))
        operands, options = tuple(map(_plain, args)), {name: _plain(value) for name, value in kwargs.items()}
        if function in _CONTRACTIONS:
            return simulated(contracted(_rounder.get(), lambda *each: function(*each, **options), operands))
        result = function(*operands, **options)
        if (rounder := active_rounder()) is not None:
            rounder.largest = max(rounder.largest, getattr(result, "size", 0))
            rounder.saw_step(function.__name__)
        if function.__module__.startswith(_OPAQUE_MODULES) and _is_inexact(result):
            result = opaque(_rounder.get(), np.asarray(result), math.prod(np.shape(operands[0])[-1:]))
        return simulated(result)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        is_quantising = self.dtype.kind == "f" and not format_of(np.dtype(dtype)).is_computed
        if is_quantising and (rounder := active_rounder()) is not None:
            rounder.jumps.add(Jump.QUANTISES)
        return super().astype(dtype, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return item if type(item) is Simulated else simulated(item)  # one element would leave the simulation


def opaque(rounder: Rounder, exact: Array, terms: int) -> Tensor:
    """The result of a routine whose steps can't be seen: accurate relative to its largest element, at best."""
    largest, rounder.is_opaque = np.abs(exact).max(initial=0, where=np.isfinite(exact)), True
    return rounder.summed(exact, np.full(exact.shape, largest), terms, False)

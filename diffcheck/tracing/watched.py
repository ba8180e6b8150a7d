"""Traces plain NumPy code, through the arrays that it is given."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .call import Call, Rerun, Script, calling_site
from .names import ALLOCATES, FILLS, op_name
from .native import observe, operands_of, owner_of
from .repro import arguments
from .tracer import active

_ASKS_ONLY = frozenset("array2string array_repr array_str isfinite isinf isnan ndim shape size".split())
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_WRITES_TO_FIRST = frozenset("__setitem__ at copyto fill_diagonal place put put_along_axis putmask".split())


def _plain(value: Any) -> Any:
    if isinstance(value, Watched):
        return value.view(np.ndarray)
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _watched(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.floating | np.complexfloating):
        return np.asarray(value).view(Watched)
    return type(value)(map(_watched, value)) if type(value) in (list, tuple) else value


def _flat(values: Sequence[Any]) -> list[Any]:
    return [each for value in values for each in (_flat(value) if type(value) in (list, tuple) else [value])]


def _numpy_rerun(function: Callable[..., Any], spelling: str, args: Sequence[Any], options: dict[str, Any]) -> Rerun:
    def filled(arrays: Sequence[Any]) -> list[Any]:
        given = iter(arrays)
        return [next(given) if isinstance(each, np.ndarray) else each for each in args]

    return Rerun(
        Script(),
        lambda arrays: np.asarray(function(*filled(arrays), **options)),
        lambda names: f"{spelling}({arguments(filled(names), options)})",
    )


def _run_numpy(op: str, spelling: str, function: Any, args: Any, kwargs: dict[str, Any], is_pointwise: bool) -> Any:
    args, kwargs = _plain(args), {name: _plain(value) for name, value in kwargs.items()}
    tracer = active.tracer
    if tracer is None or not tracer.watches or op in _ASKS_ONLY:
        return function(*args, **kwargs)
    site, options = calling_site("forward"), {name: value for name, value in kwargs.items() if name != "out"}
    written = _flat([kwargs.get("out", ())]) + list(args[:1] if function.__name__ in _WRITES_TO_FIRST else ())
    inputs = _flat([*args[op in FILLS :], *options.values()])
    operands = operands_of(tracer, [each for each in inputs if is_pointwise or type(each) not in (int, bool)], site)
    for operand in operands:
        if any(np.may_share_memory(operand.array, each) for each in written if each is not None):
            operand.array = np.array(operand.array)
    result = _watched(function(*args, **kwargs))
    is_simple = sum(isinstance(each, np.ndarray) for each in args) == sum(not each.is_constant for each in operands)
    rerun = _numpy_rerun(function, spelling, args, options) if is_simple and isinstance(result, np.ndarray) else None
    for each in _plain(_flat([written if result is None else result])):
        if isinstance(each, np.ndarray) and op not in ALLOCATES:
            observe(tracer, Call(op, site, operands, is_pointwise, rerun), each)
    return result


class Watched(np.ndarray[Any, Any]):
    """An array whose ufuncs and NumPy functions the tracer sees. Their results are watched too."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name, is_call = ufunc.__name__, method == "__call__"
        op = _REDUCTIONS.get(name, name) if method == "reduce" else name
        spelling, is_pointwise = f"np.{name}" if is_call else f"np.{name}.{method}", is_call and ufunc.signature is None
        return _watched(_run_numpy(op_name(op), spelling, getattr(ufunc, method), inputs, kwargs, is_pointwise))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        op, spelling = op_name(function.__name__), f"np{function.__module__.removeprefix('numpy')}.{function.__name__}"
        return _watched(_run_numpy(op, spelling, function, args, kwargs, op == "where"))

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        if isinstance(item, np.ndarray) and owner_of(item) is owner_of(self):
            return item
        return _watched(_run_numpy("index", "np.ndarray.__getitem__", np.ndarray.__getitem__, (self, key), {}, False))

    def __setitem__(self, key: Any, value: Any) -> None:
        _run_numpy("index_put", "", np.ndarray.__setitem__, (self, key, value), {}, False)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return _watched(
            _run_numpy("cast", "np.ndarray.astype", np.ndarray.astype, (self, np.dtype(dtype), *args), kwargs, True)
        )

    def copy(self, order: Any = "C") -> Any:
        return np.copy(self, order)

    def dot(self, other: Any, out: Any = None) -> Any:
        return np.dot(self, other, out)

    def __repr__(self) -> str:
        return repr(_plain(self))

    def __str__(self) -> str:
        return str(_plain(self))

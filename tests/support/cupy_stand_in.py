"""A NumPy-backed module that refuses what CuPy 14 refuses, so that the CuPy path runs without a GPU."""

import operator
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.special

# Only names that CuPy is known to have. Check CuPy's reference before adding one.
FUNCTIONS = """abs all any arange arcsinh arctan arctan2 arctanh argmax argsort broadcast_to clip concatenate copysign
cos cumprod cumsum diagonal einsum exp expand_dims expm1 eye flip floor frexp full_like hypot isfinite isinf ldexp log
log1p logical_not max maximum mean min minimum moveaxis not_equal ones ones_like pad prod repeat rint roll sign sin
split sqrt square squeeze stack sum take take_along_axis tanh tile transpose tril triu where zeros_like
may_share_memory shares_memory""".split()
METHODS = ("any", "argmax", "argmin", "astype", "copy", "ravel", "reshape", "sum", "swapaxes", "view")
SPECIAL = ("digamma", "erf", "erfc", "expit", "ndtr")
_TAKE_SEQUENCES = (np.concatenate, np.stack)
_MISSING_KEYWORDS = {"where", "initial", "stable"}


class DeviceArray:
    __array_ufunc__ = None  # NumPy's operators and ufuncs don't take it

    def __init__(self, values):
        self._values = np.asarray(values)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getattr__(self, name):
        if name in ("shape", "ndim", "size", "dtype", "strides", "itemsize"):
            return getattr(self._values, name)
        if name in ("T", "mT"):
            return DeviceArray(getattr(self._values, name))
        if name in METHODS:
            return lambda *args, **kwargs: DeviceArray(getattr(self._values, name)(*args, **kwargs))
        raise AttributeError(name)

    def get(self):
        return self._values.copy()

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self._values)

    def __getitem__(self, key):
        return DeviceArray(self._values[tuple(map(_host, key)) if isinstance(key, tuple) else _host(key)])

    def __setitem__(self, key, values):
        self._values[_host(key)] = _host(values)


def _host(value):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    return value._values if isinstance(value, DeviceArray) else value


def _on_device(function):
    def call(*args, **kwargs):
        if _MISSING_KEYWORDS & set(kwargs):
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument")
        if function in _TAKE_SEQUENCES:
            args = ([_host(each) for each in args[0]], *args[1:])
        elif any(isinstance(each, list) for each in (args if isinstance(function, np.ufunc) else args[:1])):
            raise TypeError("Unsupported type <class 'list'>")
        result = function(*map(_host, args), **kwargs)
        return list(map(DeviceArray, result)) if function in (np.split, np.frexp) else DeviceArray(result)

    return call


def _reflected(function):
    return _on_device(lambda left, right: function(right, left))


for _name in "add sub mul truediv floordiv pow mod matmul and or lshift".split():
    setattr(DeviceArray, f"__{_name}__", _on_device(getattr(operator, f"__{_name}__")))
    setattr(DeviceArray, f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")))
for _name in "neg invert lt le gt ge eq ne".split():
    setattr(DeviceArray, f"__{_name}__", _on_device(getattr(operator, _name)))


def _add_at(target, ids, values):
    if target.dtype.name == "bfloat16":
        raise TypeError("cupy.add.at does not support bfloat16")
    np.add.at(_host(target), tuple(map(_host, ids)) if isinstance(ids, tuple) else _host(ids), _host(values))


def _as_strided(array, shape, strides):
    return DeviceArray(np.ndarray(shape, array.dtype, array._values.view(np.uint8), 0, strides))


def modules():
    """What to put into `sys.modules`."""
    cupy, special = ModuleType("cupy"), ModuleType("cupyx.scipy.special")
    vars(cupy).update({name: _on_device(getattr(np, name)) for name in FUNCTIONS})
    vars(special).update({name: _on_device(getattr(scipy.special, name)) for name in SPECIAL})
    cupy.__version__, cupy.ndarray = "stand-in", DeviceArray
    cupy.asarray = lambda values: values if isinstance(values, DeviceArray) else DeviceArray(np.array(values))
    cupy.get_default_memory_pool = lambda: SimpleNamespace(free_all_blocks=lambda: None)
    cupy.add = SimpleNamespace(at=_add_at)
    cupy.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))
    return {"cupy": cupy, "cupyx.scipy.special": special}

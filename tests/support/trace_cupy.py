"""The stand-in for CuPy, with the further names of CuPy's that the tracer and the soak use."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import cupy_stand_in
import numpy as np
from cupy_stand_in import DeviceArray


def install(monkeypatch):
    modules = cupy_stand_in.modules()
    cupy = modules["cupy"]
    for name in "amax count_nonzero isfinite isnan min".split():
        setattr(cupy, name, cupy_stand_in._on_device(getattr(np, name)))
    cupy.__spec__ = ModuleSpec("cupy", None)
    cupy.ndarray, cupy.float64 = DeviceArray, np.float64
    cupy.asarray = lambda values, dtype=None: DeviceArray(np.array(getattr(values, "_values", values), dtype))
    cupy.cuda = SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=lambda: 1))
    monkeypatch.setattr(DeviceArray, "device", SimpleNamespace(id=0), raising=False)
    monkeypatch.setattr(DeviceArray, "__float__", lambda self: float(self._values), raising=False)
    monkeypatch.setattr(DeviceArray, "__int__", lambda self: int(self._values), raising=False)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return cupy

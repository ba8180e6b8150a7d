"""Runs a user's torch function in shadow.

The function sees tensors of their real dtypes. Behind each storage stands a float64 copy, on which every ATen op really
runs, forward and backward; the real tensors only get its results, rounded. So any op works, without being listed.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from diffcheck.core.case import Case
from diffcheck.core.slot import Role
from diffcheck.core.verdict import note_once
from diffcheck.native.choices import chosen
from diffcheck.native.namespace import Tensor
from diffcheck.native.rounding import Jump
from diffcheck.native.shadowing import (
    Floor,
    floor_of,
    is_quantised,
    note_hidden,
    require_room,
    step_format,
    truths_device,
)
from diffcheck.native.simulator import active_rounder, opaque
from diffcheck.ops.declaration import Rule, as_tuple
from diffcheck.running.subject import Callee
from diffcheck.strategies.formats import Array, Format, format_of

from .dispatch import Dispatch, mapped, named_arguments, tensors_in, without_function_modes, written_arguments
from .host import on_the_host
from .modes import plain_modes, without_mkldnn
from .rounding import Rounding, is_exact, name_of

_SIMULATED = "The allowance simulates rounding in each ATen op of the reference, forward and backward."
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_LEAVING = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__, torch.Tensor.data_ptr)
_CHOOSING = frozenset({"argmax", "argmin", "kthvalue", "max", "median", "min", "sort", "topk"})
# Fused optimizers and the loss scaler take these in float32 alone. CUDA's kernels would misread a wider count of steps.
_IN_FLOAT32 = ("state_steps", "grad_scale", "found_inf", "inv_scale", "lr")
_real_dtypes: dict[tuple[Any, ...], list[torch.dtype]] = {}  # of an op's results, by all that can decide them


class _Copy(NamedTuple):
    storage: torch.UntypedStorage
    dtype: torch.dtype  # of the real numbers that it stands for
    floor: Floor


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _real_format(dtype: torch.dtype) -> Format:
    return format_of(dtype.to_real() if dtype.is_complex else dtype)


@contextmanager
def _defaulting_to(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _kind_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, not value.ndim, value.is_cpu
    if isinstance(value, list | tuple):
        return frozenset(map(_kind_of, value))
    return value if isinstance(value, torch.dtype | bool) else type(value)


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if func is torch.ops.aten.native_batch_norm.default:  # its schema doesn't admit to the running statistics
        return list(tensors_in(args[3:5]))
    return list(
        tensors_in(args[at] if at < len(args) else kwargs.get(each.name) for at, each in written_arguments(func))
    )


def ignores_values(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return bool(name.startswith("new_") or name.endswith("_like"))


def _result_dtypes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.dtype]:
    """The op runs for real once, to tell. One that refuses its operands is taken to promote them."""
    key = (func, torch.get_default_dtype(), *map(_kind_of, args), *kwargs, *map(_kind_of, kwargs.values()))
    if key not in _real_dtypes:
        try:
            _real_dtypes[key] = [each.dtype for each in tensors_in([func(*mapped(torch.clone, args), **kwargs)])]
        except RuntimeError:
            given = [each.dtype for each in tensors_in(args) if format_of(each.dtype).is_computed]
            return [kwargs.get("dtype") or reduce(torch.promote_types, given or [torch.get_default_dtype()])]
    return _real_dtypes[key]


def kept_narrow(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> set[int]:
    """The ids of the operands that can't be widened."""
    if not name_of(func).startswith(("_fused_", "_amp_")):
        return set()
    return set(map(id, tensors_in(map(named_arguments(func, args, kwargs).get, _IN_FLOAT32))))


def widened_call(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], wide: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def widened(value: Any) -> Any:
        return _widest(value) if isinstance(value, torch.dtype) else mapped(wide, value)

    return tuple(map(widened, args)), {name: widened(value) for name, value in kwargs.items()}


def _follow_choices(case: Case, func: Any, args: Any, kwargs: Any, result: Any, fmt: Format) -> None:
    *values, indices = as_tuple(result)
    given, scores = named_arguments(func, args, kwargs), args[0]
    if "dim" not in given or not scores.ndim:  # it returns no indices, or has nothing to choose from
        return
    scores, axis = (scores.flatten(), 0) if given["dim"] is None else (scores, given["dim"] % scores.ndim)
    shape = (*scores.shape[:axis], -1, *scores.shape[axis + 1 :])
    own = indices.reshape(shape if indices.numel() else indices.shape).numpy()
    found = torch.from_numpy(
        chosen(case.choices, scores.numpy(force=True), own, axis, fmt, in_order=given.get("sorted", True))
    )
    indices.copy_(found.reshape(indices.shape))
    for each in values if indices.numel() else ():
        each.copy_(scores.gather(axis, found).reshape(each.shape))


class _WholeConstants(TorchFunctionMode):
    """`torch.tensor(0.999, dtype=x.dtype)` is 1 in bfloat16 before any op sees it. So it is made wide, and cast."""

    has_left = False  # numbers went to NumPy or to compiled code, whose steps no mode sees

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        self.has_left |= func in _LEAVING and args[0].is_floating_point()
        if func not in _FROM_DATA or not result.is_floating_point() or any(result is each for each in args):
            return result
        if result.grad_fn is not None:  # it was made from a tensor, by ops that have been seen
            return result
        whole = func(*args, **kwargs | {"dtype": torch.float64}).detach()
        return whole.to(result.dtype).requires_grad_(result.requires_grad)


class ShadowRun:
    """One forward pass, and its backward."""

    def __init__(self, case: Case, notes: list[str], narrow: set[str] | None = None) -> None:
        """Given `narrow`, an op that has no float64 version runs on the real tensors, and is listed there."""
        self._case, self._rounder, self._narrow = case, active_rounder(), narrow
        self._rounding = None if self._rounder is None else Rounding(self._rounder, notes)
        self._constants, self._notes = _WholeConstants(), notes
        self._copies = WeakKeyDictionary[torch.UntypedStorage, _Copy]()

    @contextmanager
    def shadowing(self, default: torch.dtype) -> Iterator[None]:
        with _defaulting_to(default), without_mkldnn(), self._constants, Dispatch(self._dispatch):
            yield

    def real(self, wide: torch.Tensor, dtype: torch.dtype, floor: Floor) -> torch.Tensor:
        if not _is_inexact(wide.dtype):
            return wide
        dtype = dtype if _is_inexact(dtype) and dtype.is_complex == wide.is_complex() else wide.dtype
        if wide.is_cpu:
            require_room(wide.numel() * wide.itemsize)
        real = wide.to(dtype, copy=True)
        if real.layout is torch.strided:
            if is_quantised(_real_format(dtype)):
                wide = real.double()
            elif wide.stride() != real.stride() or wide.storage_offset():
                wide = torch.empty_like(real, dtype=wide.dtype).copy_(wide)
            self._copies[real.untyped_storage()] = _Copy(wide.untyped_storage(), dtype.to_real(), floor)
        return real

    def read(self, real: torch.Tensor) -> Array:
        values: Array = self.wide(real.detach()).to_dense().numpy(force=True).copy()
        if not self._constants.has_left or self._rounder is None or not real.is_floating_point():
            return values
        note_hidden("code outside torch", self._notes)
        return np.asarray(opaque(self._rounder, values, max(max(x.shape, default=1) for x in self._case.args)))

    def _copy_of(self, real: torch.Tensor) -> _Copy | None:
        copy = self._copies.get(real.untyped_storage()) if real.layout is torch.strided else None
        return copy if copy is not None and copy.dtype == real.dtype.to_real() else None  # or it is seen as bits

    def _floor(self, real: torch.Tensor) -> Floor:
        return copy.floor if (copy := self._copy_of(real)) else None

    def wide(self, real: torch.Tensor) -> torch.Tensor:
        if real.is_conj():  # torch conjugates and negates views by a flag, which a storage doesn't have
            return self.wide(real.conj()).conj()
        if real.is_neg():
            return -self.wide(torch.ops.aten._neg_view(real))
        if (copy := self._copy_of(real)) is None or not real.numel() or is_quantised(_real_format(real.dtype)):
            return real.to(_widest(real.dtype))
        wide = real.new_empty(0, dtype=_widest(real.dtype))
        wide.set_(copy.storage, real.storage_offset(), real.shape, real.stride())
        if torch.equal(stored := wide.to(real.dtype), real):
            return wide
        # Something outside ATen, such as NumPy or a compiled kernel, may have written to the real tensor.
        is_same = (stored == real) | (stored.isnan() & real.isnan())
        return wide if is_same.all() else torch.where(is_same, wide, real.to(wide.dtype))

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        with without_function_modes():
            if self._narrow is None:
                return self._widely(func, args, kwargs)
            if func.namespace == "aten":  # a custom kernel might misread float64
                with suppress(RuntimeError):
                    return self._widely(func, args, kwargs)
            result = func(*args, **kwargs)
            self._narrow.add(name_of(func))
            return result

    def _widely(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands, written = list(tensors_in([*args, *kwargs.values()])), written_by(func, args, kwargs)
        dtypes = [each.dtype for each in written] if written_arguments(func) else _result_dtypes(func, args, kwargs)
        dtypes = dtypes or [torch.float64]  # it gives a Python number
        narrow = kept_narrow(func, args, kwargs)
        wide = {id(each): each if id(each) in narrow else self.wide(each) for each in operands}
        floor = None if ignores_values(func) else floor_of(map(self._floor, operands))
        fmt = step_format(self._case, floor, _real_format(dtypes[0]))

        is_cast = func is torch.ops.aten._to_copy.default and operands[0].is_floating_point()
        if is_cast and self._rounder is not None and not _real_format(dtypes[0]).is_computed:
            self._rounder.jumps.add(Jump.QUANTISES)

        call = widened_call(args, kwargs, lambda each: wide[id(each)])
        with _defaulting_to(torch.float64):
            result = func(*call[0], **call[1]) if self._rounding is None else self._rounded(func, call, fmt, operands)
        if self._case.choices and func.overloadpacket.__name__ in _CHOOSING:
            _follow_choices(
                self._case, func, *call, result, step_format(self._case, floor, _real_format(operands[0].dtype))
            )
        for real in written:
            self._write_back(real, wide[id(real)], floor)
        reals = {id(wide[id(each)]): each for each in written}
        kinds = itertools.chain(dtypes, itertools.repeat(dtypes[0]))
        return mapped(lambda x: reals[id(x)] if id(x) in reals else self.real(x, next(kinds), floor), result)

    def _rounded(self, func: Any, call: tuple[Any, Any], fmt: Format, operands: list[torch.Tensor]) -> Any:
        assert self._rounder is not None and self._rounding is not None
        sources = (
            step_format(self._case, self._floor(x), _real_format(x.dtype)) for x in operands if x.is_floating_point()
        )
        narrows = is_exact(func) and any(each.roundoff < fmt.roundoff for each in sources)
        with self._rounder.working_in(fmt):
            result = self._rounding(func, *call)
            for values in (each.numpy() for each in tensors_in([result]) if narrows and each.is_floating_point()):
                values[...] = self._rounder.rounded(values, (values,))
        return result

    def _write_back(self, real: torch.Tensor, wide: torch.Tensor, floor: Floor) -> None:
        copy = self._copy_of(real) if real.shape == wide.shape else None  # out= may have resized it
        (real if real.shape == wide.shape else real.resize_(wide.shape)).copy_(wide)
        if copy is not None:
            self._copies[real.untyped_storage()] = copy._replace(floor=floor_of([copy.floor, floor]))
        elif real.is_floating_point() and real.layout is torch.strided:  # made outside, as by torch.tensor
            storage = real.new_empty(0).set_(real.untyped_storage()).to(torch.float64, copy=True).untyped_storage()
            self._copies[real.untyped_storage()] = _Copy(storage, real.dtype, floor)
            self.wide(real).copy_(wide)


class TorchShadow:
    def __init__(self, callee: Callee, notes: list[str]) -> None:
        self._callee, self._notes = callee, notes
        notes.append(_SIMULATED)

    def __call__(self, case: Case, inputs: Mapping[str, Tensor]) -> Rule:
        try:
            outputs, vjp = self._rule(case, inputs, real_dtypes=True)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:
            return self._in_float64(case, inputs)

        def gradients(*upstream: Tensor) -> Any:
            try:
                return vjp(*upstream)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception:
                return self._in_float64(case, inputs)[1](*upstream)

        return outputs, vjp and gradients

    def _in_float64(self, case: Case, inputs: Mapping[str, Tensor]) -> Rule:
        """For a reference that refuses its real dtypes, as `Tensor.numpy` does bfloat16."""
        rule = self._rule(case, inputs, real_dtypes=False)
        note_once(self._notes, f"The reference raises in {case.dtype}, so there it was given float64 tensors.")
        return rule

    @plain_modes()
    def _rule(self, case: Case, inputs: Mapping[str, Tensor], *, real_dtypes: bool) -> Rule:
        run = ShadowRun(case, self._notes)
        default = torch.get_default_dtype() if real_dtypes and case.dtype != "float64" else torch.float64

        device = "cpu" if case.choices else truths_device()

        def real(array: Tensor, fmt: Format, dtype: torch.dtype | None = None) -> torch.Tensor:
            dtype = dtype or (getattr(torch, fmt.name) if real_dtypes else torch.float64)
            return run.real(torch.from_numpy(np.array(array, order="C")).to(device), dtype, floor_of([fmt]))

        def read(tensors: Iterable[torch.Tensor]) -> list[Array]:
            return list(map(run.read, tensors))

        tensors = {name: real(array, case.input(name).format) for name, array in inputs.items()}
        leaves = [tensors[name].requires_grad_() for name in case.differentiable]
        # A GPU's fused attention has no float64 version.
        with run.shadowing(default), nullcontext() if device == "cpu" else sdpa_kernel(SDPBackend.MATH):
            outputs = as_tuple(self._callee.on(case, tensors))
        for state, new in zip(case.state(inputs).values(), read(case.state(tensors).values()), strict=True):
            state[...] = new

        @plain_modes()
        def vjp(*upstream: Tensor) -> list[Array]:
            formats = (value.format for slot, value in case.values.items() if slot.role is Role.UPSTREAM)
            pairs = [
                (y, real(g, fmt, y.dtype))
                for y, g, fmt in zip(outputs, upstream, formats, strict=True)
                if y.requires_grad
            ]
            # Given tensors, `grad` would itself go through the function mode, and so run the backward without it.
            ends, starts = [get_gradient_edge(y) for y, _ in pairs], list(map(get_gradient_edge, leaves))
            with self._callee.going_back(case, tensors), on_the_host(tensors.values()), run.shadowing(default):
                gradients = torch.autograd.grad(ends, starts, [g for _, g in pairs], allow_unused=True)
            return read(torch.zeros_like(x) if g is None else g for g, x in zip(gradients, leaves, strict=True))

        return read(outputs), vjp if any(y.requires_grad for y in outputs) else None

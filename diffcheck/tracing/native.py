"""Traces native code: the catalogue's ops on NumPy or CuPy."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from diffcheck.core.slot import Slot
from diffcheck.errors import UsageError, require_known
from diffcheck.native.namespace import Tensor
from diffcheck.ops import Op, find_op
from diffcheck.ops.kernel import native_kernel
from diffcheck.running.registry import find_backend
from diffcheck.strategies.domain import Axis, option_value
from diffcheck.strategies.formats import FORMATS, format_name

from .call import Call, Operand, Rerun, Script, Site, Sources, Taint, calling_site
from .hooks import hooks_of
from .measure import is_inexact
from .names import FROM_OUTSIDE
from .repro import arguments
from .tracer import Tracer, active

_SCRIPT = Script(f"{Script().imports}\nimport diffcheck")
_taints: dict[int, Taint] = {}  # by the id of the array that owns the memory, for as long as that lives
_names: dict[int, str] = {}
_sources: dict[int, tuple[weakref.ref[Tracer], Sources]] = {}  # each tracer numbers its own records


def owner_of(array: Tensor) -> Tensor:
    while hasattr(base := getattr(array, "base", None), "dtype"):
        array = base
    return array


def _remember(table: dict[int, Any], array: Tensor, value: object) -> None:
    if id(owner := owner_of(array)) not in table:
        weakref.finalize(owner, table.pop, id(owner), None)
    table[id(owner)] = value


def known_taint(array: Tensor) -> Taint | None:
    return _taints.get(id(owner_of(array)))


def set_name(array: Tensor, name: str) -> None:
    _remember(_names, array, name)


def _sources_of(tracer: Tracer, array: Tensor) -> Sources:
    owner, sources = _sources.get(id(owner_of(array)), (None, ()))
    return sources if owner and owner() is tracer else ()


def operands_of(tracer: Tracer, values: Sequence[Any], site: Site) -> list[Operand]:
    """To be taken before the op runs, which may overwrite them."""
    operands = []
    for value in values:
        if isinstance(value, int | float):
            operands.append(Operand(np.asarray(float(value)), is_constant=True))
        elif hasattr(value, "dtype") and (is_inexact(value) or value.dtype.kind in "biu"):
            tracer.note_read(known := known_taint(value))
            name = _names.get(id(owner_of(value)))
            taint = tracer.taint_of(value, known or {}, Call(FROM_OUTSIDE, site), name)
            operands.append(Operand(value, name, taint, sources=_sources_of(tracer, value)))
    return operands


def observe(tracer: Tracer, call: Call, result: Tensor, name: str | None = None) -> None:
    tracer.counts[call.op, call.site.role, format_name(result.dtype)] += 1
    if is_inexact(result):
        taint, sources = tracer.observe(call, result, name or _names.get(id(owner_of(result))))
        if sources:
            _remember(_sources, result, (weakref.ref(tracer), sources))
        if result.size < owner_of(result).size:  # the rest of the memory is as it was
            taint = {**(known_taint(result) or {}), **taint}
        if taint or known_taint(result):
            _remember(_taints, result, taint)
        tracer.note_unread(taint)


def _as_array(result: Tensor) -> Tensor:
    return np.asarray(result) if isinstance(result, np.generic) else result  # a scalar can't be referred to weakly


def with_defaults(op: Op, arrays: Sequence[Tensor], options: dict[str, Any]) -> dict[str, Any]:
    first = next(array for array, each in zip(arrays, op.domain.inputs, strict=True) if each.is_float)
    declared, fmt = op.domain.options, FORMATS[require_known("dtype", format_name(first.dtype), FORMATS)]
    defaults = {name: option_value(each[0], fmt) for name, each in declared.items() if isinstance(each, Sequence)}
    defaults |= {name: -1 for name, each in declared.items() if isinstance(each, Axis)}
    options = defaults | {require_known(f"option of {op.name}", name, declared): each for name, each in options.items()}
    if missing := [name for name in declared if name not in options]:
        raise UsageError(f"{op.name} has no default for {', '.join(missing)}. Give it by keyword.")
    return options


def catalogue_op(name: str, *arrays: Tensor, **options: Any) -> tuple[Any, Callable[..., list[Tensor]]]:
    """The output of a catalogue op, and a function from its upstream gradient to those of the floating-point inputs."""
    op = find_op(name)
    if len(arrays) != len(op.domain.inputs) or not all(hasattr(each, "dtype") for each in arrays):
        raise UsageError(f"{name} takes the arrays {', '.join(map(str, op.domain.inputs))}. Give them by position.")
    arrays = tuple(np.asarray(each) if isinstance(each, np.ndarray | np.generic) else each for each in arrays)
    kernel = native_kernel(op, find_backend(hooks_of(arrays[0]).package).processor().namespace())
    options = with_defaults(op, arrays, options)
    site = calling_site("loss" if op.reference.__module__.endswith((".losses", ".cross_entropy")) else "forward")
    count = len(arrays)

    def traced(run: Callable[[], list[Tensor]], inputs: Sequence[Tensor], site: Site) -> list[Tensor]:
        with np.errstate(all="ignore"):
            results = [_as_array(each) for each in run()]
        if (tracer := active.tracer) is not None and tracer.watches:
            operands = operands_of(tracer, inputs, site)
            for position, result in enumerate(results):
                gradient = op.domain.differentiable[position] if site.gradient_of else None
                rerun = Rerun(_SCRIPT, partial(again, position), partial(source, position))
                observe(
                    tracer, Call(name, site, operands, rerun=rerun), result, gradient and str(Slot.gradient(gradient))
                )
        return results

    def again(position: int, values: Sequence[Tensor]) -> Tensor:
        outputs, vjp = kernel(*values[:count], **options)
        return (vjp(*values[count:]) if values[count:] else outputs)[position]

    def source(position: int, names: Sequence[str]) -> str:
        call = f"diffcheck.trace().op({arguments([name, *names[:count]], options)})"
        return f"{call}[1]({', '.join(names[count:])})[{position}]" if names[count:] else f"{call}[0]"

    def backward(*upstream: Tensor) -> list[Tensor]:
        return traced(lambda: vjp(*upstream), [*arrays, *upstream], site._replace(role="backward", gradient_of=name))

    with np.errstate(all="ignore"):
        outputs, vjp = kernel(*arrays, **options)
    outputs = traced(lambda: outputs, arrays, site)
    return outputs[0] if len(outputs) == 1 else tuple(outputs), backward

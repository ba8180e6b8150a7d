"""Adds a user's real arrays to the check of a catalogue op or a Spec."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from diffcheck.checking.prepare import Prepared, Request, prepare
from diffcheck.checking.signature import described, expected_call
from diffcheck.checking.spec import Spec
from diffcheck.core.case import Case, Value
from diffcheck.core.slot import Slot
from diffcheck.errors import UsageError
from diffcheck.ops import find_op
from diffcheck.running.arrays import Seen
from diffcheck.search.calls.examples import ExampleSource
from diffcheck.search.calls.slicing import dimension_sizes
from diffcheck.search.calls.source import CallSource
from diffcheck.search.calls.stored import validated
from diffcheck.search.explore import Search
from diffcheck.strategies.domain import Axis, Domain, FromShape, SizeOf, is_batch, option_value
from diffcheck.strategies.formats import FORMATS
from diffcheck.strategies.spec import BATCH

from .call import Arguments, backend_of, device_of, loaded_arrays, read


def _split(request: Request, name: str, domain: Domain, arguments: Arguments) -> tuple[list[Seen], dict[str, object]]:
    """Into the op's arrays and its options."""
    (args, kwargs), signature, backend = arguments, described(request.fn).signature, backend_of(arguments)
    count, options = len(domain.inputs), dict(kwargs)
    if signature is not None and all(
        x.kind is not inspect.Parameter.VAR_POSITIONAL for x in signature.parameters.values()
    ):
        names = list(signature.parameters)
        named = dict(zip(names, args, strict=False)) | options
        args, options = tuple(named.pop(each, None) for each in names[:count]) + args[len(names) :], named
    arrays = loaded_arrays()[backend] if backend else None
    seen = [x for each in args if arrays and arrays.owns(each) and (x := read(arrays, each)) and not x.is_complex]
    if len(seen) != count or len(args) != count:
        raise UsageError(f"inputs= doesn't fit {name}. {expected_call(name, domain)}")
    return seen, options


def _case(name: str, domain: Domain, seen: Sequence[Seen], options: dict[str, object]) -> Case:
    values = {}
    for each, x in zip(domain.inputs, seen, strict=True):
        is_ids = each.kind == "ids" and x.array.dtype.kind in "iu"
        values[Slot.input(each.name)] = Value.of(x.array.astype(np.int64) if is_ids else x.array, x.layout)
    dtypes = (
        x.array.dtype.name for each, x in zip(domain.inputs, seen, strict=True) if each.is_float and not each.dtype
    )
    return Case(name, next((each for each in dtypes if each in FORMATS), "float32"), values, options)


def with_examples(request: Request, calls: Sequence[Arguments]) -> Prepared:
    declared = request.like if isinstance(request.like, Spec) else find_op(request.like)
    split = [_split(request, declared.name, declared.domain, each) for each in calls]
    cases = [_case(declared.name, declared.domain, *each) for each in split]
    holder, limits = backend_of(calls[0]), request.limits
    request = replace(
        request,
        dtypes=request.dtypes or list(dict.fromkeys(each.dtype for each in cases)),
        device=request.device or device_of(split[0][0]) if holder and holder.native_on != "cpu" else request.device,
        framework=request.framework or (holder.name if holder and holder.native_on != "cpu" else None),
        limits=replace(limits, sizes={}) if limits.sizes == "example" else limits,
    )
    prepared = prepare(request)
    examples = [_valid(prepared, each) for each in cases]
    if limits.sizes == "example":
        prepared.search.oracle.subject.close()
        prepared = prepare(replace(request, limits=replace(limits, **_shapes_of(declared.domain, examples))))
    source, oracle = prepared.search
    assert isinstance(source, CallSource)
    started = ExampleSource(source.op, source.subject, source.gradients, examples=examples, is_inferred=False)
    return replace(prepared, search=Search(started, oracle))


def _valid(prepared: Prepared, case: Case) -> Case:
    source = prepared.search.source
    assert isinstance(source, CallSource)
    domain, fixed = source.op.domain, {}
    for name, option in domain.options.items():
        if isinstance(option, Axis):
            fixed[name] = -1 if option.fixed is None else option.fixed
        elif not isinstance(option, SizeOf | FromShape):
            fixed[name] = option_value(option[0], case.format)
    signature = described(source.subject.callee.function).signature
    defaults = {
        name: x.default for name, x in (signature.parameters if signature else {}).items() if x.default is not x.empty
    }
    options = fixed | {name: value for name, value in defaults.items() if name in fixed} | dict(case.options)
    try:
        return validated(source.op, replace(case, options=options))
    except (ValueError, TypeError, IndexError) as error:
        raise UsageError(
            f"inputs= is no valid call of {case.op}: {str(error).rstrip('.')}. {expected_call(case.op, domain)} "
            "For any other call, give like= a reference function."
        ) from None


def _shapes_of(domain: Domain, examples: Sequence[Case]) -> dict[str, Any]:
    """As limits. The batch axes of a spec share one list of sizes."""
    sizes: dict[str, list[int]] = {}
    for each in examples:
        for label, size in dimension_sizes(domain, each).items():
            sizes.setdefault(BATCH if is_batch(label) else label, []).append(size)
    return {"sizes": sizes, "ranks": [each.args[0].ndim for each in examples], "broadcast": False}

"""One forward and backward pass of the model, on each backend."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from diffcheck.core.backend import Backend
from diffcheck.errors import UsageError
from diffcheck.native.namespace import Tensor
from diffcheck.native.processors import Processor
from diffcheck.ops import find_op
from diffcheck.running.registry import find_backend
from diffcheck.strategies.formats import Array
from diffcheck.tracing.api import Trace
from diffcheck.tracing.error import NonFiniteError
from diffcheck.tracing.hooks import all_hooks
from diffcheck.tracing.native import catalogue_op, with_defaults
from diffcheck.tracing.record import Record
from diffcheck.tracing.settings import Settings
from diffcheck.tracing.tracer import Tracer

from .model import EMBEDDING, LOSS, Tensors, forward, losses, with_gradients
from .tape import Tape

Pass: TypeAlias = Callable[[Mapping[str, Array], Array, Array], Tensors]  # from parameters, ids and targets

_OFFSET = "offset"  # zeros that are added to the logits, and so have their gradient


def _native_pass(on: Processor, params: Mapping[str, Array], ids: Array, targets: Array) -> Tensors:
    xp, tape = on.xp, Tape(catalogue_op)
    placed = {name: xp.asarray(each) for name, each in params.items()}
    logits, _ = forward(tape, placed, xp.asarray(ids))
    results = losses(xp, tape, logits, xp.asarray(targets))
    of_logits, *of_params = tape.gradients(results[LOSS], xp.ones_like(results[LOSS]), [logits, *placed.values()])
    results = with_gradients(results, of_logits, dict(zip(params, of_params, strict=True)))
    return {slot: on.download(each) for slot, each in results.items()}


def _framework_pass(backend: Backend, device: str) -> Pass:
    def ops(name: str, *arrays: Tensor, **options: Any) -> Tensor:
        if (function := backend.own_function(op := find_op(name))) is None:
            raise UsageError(f"{name} has no {backend.name} binding. Choose another backend.")
        return function(*arrays, **with_defaults(op, arrays, options))

    def loss(xp: Any, params: Mapping[str, Tensor], ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensors]:
        results = losses(xp, ops, forward(ops, params, ids)[0] + params[_OFFSET], targets)
        return results[LOSS], results

    both_passes = backend.differentiated(loss, device)

    def run(params: Mapping[str, Array], ids: Array, targets: Array) -> Tensors:
        offset = np.zeros((len(ids), len(params[EMBEDDING])), np.float32)
        results, gradients = both_passes({**params, _OFFSET: offset}, ids, targets)
        return with_gradients(dict(results), gradients.pop(_OFFSET), gradients)

    return run


def make_pass(name: str, device: str) -> Pass:
    backend = find_backend(name)
    return partial(_native_pass, backend.processor()) if backend.native_on else _framework_pass(backend, device)


def find_origin(backend: str, run: Pass, *inputs: Any) -> Record | None:
    """Runs the pass again under the tracer."""
    tracer, watched = Tracer(Settings()), [find_backend(backend)]
    block = Trace(tracer, watched)
    staged = next((hooks.traced(run, tracer, joins_block=True) for hooks in all_hooks(watched)), None)
    try:
        with block:
            (staged or run)(*inputs)
    except NonFiniteError as error:
        return error.origin
    return next(iter(block.records), None)  # of a result that the loss doesn't depend on

"""One forward and backward pass of the model, on each backend."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from diffcheck.frameworks.backends import bound
from diffcheck.native.namespace import Tensor
from diffcheck.ops import find_op
from diffcheck.strategies.formats import Array
from diffcheck.tracing.api import NonFiniteError, Trace, traced
from diffcheck.tracing.measure import to_host
from diffcheck.tracing.native import catalogue_op, with_defaults
from diffcheck.tracing.record import Record
from diffcheck.tracing.settings import Settings
from diffcheck.tracing.tracer import Tracer

from .model import EMBEDDING, LOSS, Ops, Tensors, forward, losses, with_gradients
from .tape import Tape

Pass: TypeAlias = Callable[[Mapping[str, Array], Array, Array], Tensors]  # from parameters, ids and targets

_WORTH_THREADS = 2**20


def _bindings(backend: str) -> Ops:
    def call(name: str, *arrays: Tensor, **options: Any) -> Tensor:
        op = find_op(name)
        return bound(op.bindings[backend], backend)(*arrays, **with_defaults(op, arrays, options))

    return call


def _native_pass(backend: str, params: Mapping[str, Array], ids: Array, targets: Array) -> Tensors:
    xp, tape = importlib.import_module(backend), Tape(catalogue_op)
    placed = {name: xp.asarray(each) for name, each in params.items()}
    logits, _ = forward(tape, placed, xp.asarray(ids))
    results = losses(xp, tape, logits, xp.asarray(targets))
    of_logits, *of_params = tape.gradients(results[LOSS], xp.ones_like(results[LOSS]), [logits, *placed.values()])
    results = with_gradients(results, of_logits, dict(zip(params, of_params, strict=True)))
    return results if xp is np else {name: to_host(each) for name, each in results.items()}


def _torch_pass(device: str, params: Mapping[str, Array], ids: Array, targets: Array) -> Tensors:
    import torch

    from diffcheck.frameworks.torch_modes import gpu_precision

    ops, place = _bindings("torch"), partial(torch.as_tensor, device=device)
    leaves = {name: place(each).requires_grad_() for name, each in params.items()}
    with gpu_precision(device, tf32=False), ExitStack() as undo:
        if params[EMBEDDING].size < _WORTH_THREADS:  # on a busy machine, threads wait far longer than they work
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        logits, _ = forward(ops, leaves, place(ids))
        results = losses(torch, ops, logits, place(targets))
        of_logits, *of_params = torch.autograd.grad(results[LOSS], [logits, *leaves.values()])
    results = with_gradients(results, of_logits, dict(zip(params, of_params, strict=True)))
    return {name: each.numpy(force=True) for name, each in results.items()}


def _jax_pass(device: str) -> Pass:
    import jax

    ops = _bindings("jax")

    def loss_of(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensors]:
        results = losses(jax.numpy, ops, logits, targets)
        return results[LOSS], results

    @jax.jit
    def both_passes(params: Mapping[str, Tensor], ids: Tensor, targets: Tensor) -> Tensors:
        logits, vjp = jax.vjp(lambda given: forward(ops, given, ids)[0], params)
        of_logits, results = jax.grad(loss_of, has_aux=True)(logits, targets)
        return with_gradients(results, of_logits, *vjp(of_logits))

    def run(*inputs: Any) -> Tensors:
        # jax's own float32 matmul is TF32 on a GPU unless asked otherwise.
        with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
            return dict(both_passes(*inputs))

    return run


def make_pass(backend: str, device: str) -> Pass:
    if backend == "jax":
        return _jax_pass(device)
    return partial(_torch_pass, device) if backend == "torch" else partial(_native_pass, backend)


def find_origin(backend: str, run: Pass, *inputs: Any) -> Record | None:
    """Runs the pass again under the tracer."""
    block = Trace(Tracer(Settings()), sees_torch=backend == "torch")
    try:
        with block:
            (traced(run) if backend == "jax" else run)(*inputs)
    except NonFiniteError as error:
        return error.origin
    return next(iter(block.records), None)  # of a result that the loss doesn't depend on

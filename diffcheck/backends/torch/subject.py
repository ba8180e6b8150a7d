"""Runs a case on torch."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from diffcheck.core.case import Case, Outcome, Unsupported
from diffcheck.core.pattern import Calling
from diffcheck.core.slot import Slot
from diffcheck.ops.declaration import as_tuple
from diffcheck.running.aliasing import shared_memory
from diffcheck.running.flat_call import FlatCall
from diffcheck.running.gpu_errors import context
from diffcheck.running.subject import Buffers, Callee, Passes, Subject, by_slot, fits_upstream, read_all, split
from diffcheck.strategies.formats import Array, format_of
from diffcheck.strategies.layouts import GUARD

from .dispatch import Dispatch, ExactTransforms
from .memory import overlap, spoil_free_memory
from .modes import gpu_precision, plain_modes, survives_a_fork, without_mkldnn

# Over many shapes, torch's cached plan for a oneDNN call outlives the kernel that it was made for. On a CPU with AMX it
# may then meet another kernel, which writes past the plan's scratch memory. A thread reads this at its first such call.
os.environ.setdefault("LRU_CACHE_CAPACITY", "1")

_NOT_IN_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
forward_ad: Any = torch.autograd.forward_ad
_NEEDS_BACKWARD = re.compile(r"(in|not )compatible with \.grad\(\)")
_REENTRANT = "a reentrant checkpoint gives no gradient to torch.autograd.grad. Pass use_reentrant=False to checkpoint."
_WITHOUT_GRADIENTS: dict[Calling, Any] = {Calling.NO_GRAD: torch.no_grad, Calling.INFERENCE: torch.inference_mode}
_KEPT_PROGRAMS = 64
_WORTH_THREADS = 2**20  # elements
_compiled: set[str] = set()  # the signatures in torch's cache, which the whole process shares


def to_torch(array: Array, device: str = "cpu") -> torch.Tensor:
    """On the CPU, it shares the array's memory."""
    if (name := format_of(array.dtype).name) in _NOT_IN_NUMPY:
        tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    else:
        tensor = torch.from_numpy(array)
    return tensor if device == "cpu" else tensor.to(device)


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).detach().cpu()
    if (fmt := format_of(tensor.dtype)).name in _NOT_IN_NUMPY:
        return np.array(tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy()).view(fmt.dtype)
    return np.array(tensor.numpy(force=True))


def differentiated(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    def run(params: Mapping[Any, Array], *arrays: Array) -> tuple[Any, Any]:
        leaves = {name: to_torch(each, device).requires_grad_() for name, each in params.items()}
        with gpu_precision(device, tf32=False), ExitStack() as undo:
            if max(each.size for each in params.values()) < _WORTH_THREADS:  # they would wait longer than they work
                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            loss, results = function(torch, leaves, *(torch.as_tensor(each, device=device) for each in arrays))
            gradients = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
        return read_all(results, partial(torch.Tensor.numpy, force=True)), read_all(
            gradients, partial(torch.Tensor.numpy, force=True)
        )

    return run


def _gradients(
    outputs: Sequence[Any], leaves: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor | None], **graph: bool
) -> Sequence[torch.Tensor | None]:
    pairs = [
        (y, g) for y, g in zip(outputs, upstream, strict=True) if y is not None and g is not None and y.requires_grad
    ]
    if not pairs:
        return [None] * len(leaves)
    ys, gs = zip(*pairs, strict=True)
    try:
        return torch.autograd.grad(ys, leaves, gs, allow_unused=True, **graph)
    except RuntimeError as error:
        if _NEEDS_BACKWARD.search(str(error)):  # no fault of the function: it trains, with backward()
            raise Unsupported(_REENTRANT) from error
        raise


def _backward(
    case: Case, outputs: Sequence[Any], leaves: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    if case.pattern.calling is Calling.UNUSED:
        return _gradients(
            outputs, leaves, [g if x.any() else None for g, x in zip(upstream, case.upstream, strict=True)]
        )
    if case.pattern.calling is not Calling.TWICE:
        return _gradients(outputs, leaves, upstream)
    first = [None if x is None else x.clone() for x in _gradients(outputs, leaves, upstream, retain_graph=True)]
    with suppress(Exception):  # to refuse is as good as to repeat
        return _gradients(outputs, leaves, upstream)
    return first


def _or_zeros(tangents: Sequence[torch.Tensor | None], like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.zeros_like(x) if tangent is None else tangent for tangent, x in zip(tangents, like, strict=True)]


class TorchSubject(Subject):
    backend = "torch"
    refusals = (
        *("not implemented", "does not support it", "Double backward is unsupported", "Expected more than 1 "),
        *("Low precision dtypes not supported", "Attempted to wrap RNN, GRU"),
        *("not currently implemented for the", "doesn't support float64", "Could not run 'aten::"),  # other devices
        *("No available kernel", "No viable backend", "No kernel found", "Double backwards is not supported for CuDNN"),
    )

    @property
    def survives_a_fork(self) -> bool:
        return survives_a_fork()

    @property
    def callings(self) -> Collection[Calling]:
        if self.route.has_tangents:
            return ()
        return (Calling.FROZEN, Calling.NO_GRAD, Calling.TWICE, Calling.POISONED) if self.compiles else tuple(Calling)

    @plain_modes()
    def _run(self, case: Case, interleaved: bool) -> Outcome:
        buffers = Buffers(case, self.callee)
        # The storage starts after the guard, so that only the "offset" layout has a storage offset.
        flat = {name: to_torch(placed.buffer[GUARD:], self.device) for name, placed in buffers.placed.items()}
        views = (flat[slot].as_strided(p.shape, p.strides, p.offset) for slot, p in buffers.placed.items())
        inputs, upstream = split(case, views)
        self._hold(case, inputs)
        if self.is_users:
            spoil_free_memory([*inputs.values(), *upstream])
        with gpu_precision(self.device, tf32=self.tf32), self._on_route(), self._with_safe_convolutions(case):
            if case.pattern.calling is Calling.SAME_MEMORY:
                self._run_decoy_in(flat, case, inputs, upstream)
            passes, shared = self._passes(case, inputs, upstream, interleaved)
            results = read_all(by_slot(case, *passes) | case.state(inputs), to_numpy)
        if self.device != "cpu":
            for name, placed in buffers.placed.items():
                placed.buffer[GUARD:] = to_numpy(flat[name])
        return Outcome(results, buffers.side_effects(), shared=shared)

    def _run_decoy_in(
        self,
        flat: Mapping[Slot, torch.Tensor],
        case: Case,
        inputs: dict[str, torch.Tensor],
        upstream: list[torch.Tensor],
    ) -> None:
        """Each write raises the tensor's version, by which a sound cache can tell."""
        own, decoy = {slot: each.clone() for slot, each in flat.items()}, case.with_inputs(self.callee.decoy(case))
        for slot, placed in Buffers(decoy, self.callee).placed.items():
            flat[slot].copy_(to_torch(placed.buffer[GUARD:]))
        self._passes(case, inputs, upstream, interleaved=False)
        for slot, each in own.items():
            flat[slot].copy_(each)

    def run_with_exact_transforms(self, case: Case) -> Outcome | None:
        if self.compiles:
            return None
        with ExactTransforms() as mode:
            outcome = self.run(case)
        return outcome if mode.met_one else None

    def may_convolve(self, case: Case) -> bool:
        def watched(func: Any, args: Any, kwargs: Any) -> Any:
            if "convolution" in str(func):
                raise Unsupported("it could kill the process")
            return func(*args, **kwargs)

        with suppress(Exception), Dispatch(watched):
            if not self.compiles:
                self.run(case.contiguous())
                return False
        return True

    def close(self) -> None:
        super().close()
        if self.device == "cuda" and not context.is_lost:  # other workers share the card
            torch.cuda.empty_cache()

    def _with_safe_convolutions(self, case: Case) -> AbstractContextManager[Any]:
        """In half types, oneDNN's return arbitrary values or corrupt the heap at some small sizes. For an op of the
        catalogue those sizes are known; for an example call, they are not."""
        may_convolve = isinstance(self.callee.function, FlatCall) and sum(x.ndim > 2 for x in case.args) > 1
        return without_mkldnn() if may_convolve and case.arithmetic.is_half and self.device == "cpu" else nullcontext()

    def _on_route(self) -> AbstractContextManager[Any]:
        if self.route.kernel:
            return sdpa_kernel(getattr(SDPBackend, self.route.kernel))
        if self.route.is_compiled:  # past its limit of 8 signatures, torch would run the function eagerly
            config: Any = torch.compiler.config
            return cast(AbstractContextManager[Any], config.patch(recompile_limit=4 * _KEPT_PROGRAMS))
        return forward_ad.dual_level() if self.route.derivative == "forward" else nullcontext()

    def _tangents(self, case: Case) -> dict[str, torch.Tensor]:
        return {name: to_torch(tangent, self.device) for name, tangent in case.tangents.items()}

    def _passes(
        self, case: Case, inputs: dict[str, torch.Tensor], upstream: list[torch.Tensor], interleaved: bool
    ) -> tuple[list[Passes], dict[Slot, str]]:
        """The outputs and gradients and, on the paths that take tangents, theirs; and what memory outputs share."""
        if self.route.derivative == "forward":
            duals = {name: forward_ad.make_dual(inputs[name], each) for name, each in self._tangents(case).items()}
            outputs = self._forward(case, inputs | duals)
            unpacked = [forward_ad.unpack_dual(output) for output in outputs]
            values = [each.primal for each in unpacked]
            return [(values, None), (_or_zeros([each.tangent for each in unpacked], values), None)], {}
        returned = outputs = self._forward(case, inputs)
        later: Sequence[torch.Tensor] = ()
        if interleaved:
            returned = tuple(each.detach().clone() for each in outputs)
            decoy = {name: to_torch(array, self.device) for name, array in self.callee.decoy(case).items()}
            later = self._forward(case, decoy)
            self._hold(case, decoy)
        kept = {name: x for name, x in inputs.items() if name not in self.callee.in_place}
        shared = shared_memory(outputs, kept, later, overlap)
        if not fits_upstream(case, (output.shape for output in outputs)):
            return [(returned, None)], shared
        leaves = [inputs[name] for name in case.asked]
        if self.route.derivative == "reverse":
            with self.callee.going_back(case, inputs):
                return [(returned, _backward(case, outputs, leaves, upstream))], shared
        # The gradients times the tangents are linear in the upstream gradient, with the outputs' tangents as slope.
        both = [*(each.requires_grad_() for each in upstream), *leaves]
        gradients = _gradients(outputs, leaves, upstream, create_graph=True)
        tangents = _or_zeros(_gradients(gradients, both, list(self._tangents(case).values())), both)
        return [(returned, gradients), (tangents[: len(upstream)], tangents[len(upstream) :])], shared

    def _function(self, case: Case) -> Callee:
        if not self.route.is_compiled:
            return self.callee
        signature = repr((case.op, self.callee.origin, case.signature, case.pattern))
        if signature not in _compiled and len(_compiled) >= _KEPT_PROGRAMS:
            torch.compiler.reset()
            _compiled.clear()
        _compiled.add(signature)
        # The framework's own op must compile whole; a user's may break the graph, as it would in their model.
        settings: dict[str, Any] = {"fullgraph": not self.is_users, "options": {"compile_threads": 1}}
        function = self.callee.function

        def call(*args: Any, **options: Any) -> Any:
            return function(*args, **options)

        return replace(self.callee, function=torch.compile(call, dynamic=False, **settings))

    def _forward(self, case: Case, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        mode = _WITHOUT_GRADIENTS.get(case.pattern.calling)
        for name in case.asked if mode is None else case.differentiable:
            inputs[name].requires_grad_()
        # Autograd forbids writing to a leaf.
        args = {name: leaf.clone() if name in self.callee.in_place else leaf for name, leaf in inputs.items()}
        with nullcontext() if mode is None else mode():
            outputs = as_tuple(self._function(case).on(case, args))
        for output in outputs:
            if not isinstance(output, torch.Tensor):
                raise TypeError(f"the function returned {type(output).__name__}, not a torch.Tensor")
        return outputs

"""Shows each ATen op to the tracer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch

from diffcheck.backends.torch.dispatch import tensors_in
from diffcheck.strategies.formats import format_name
from diffcheck.tracing.call import Call, Operand, Rerun, Script, Site, Sources, Taint
from diffcheck.tracing.names import FILLS, FROM_OUTSIDE
from diffcheck.tracing.repro import arguments
from diffcheck.tracing.tracer import Tracer

from .internals import OpFacts
from .tensors import Memory, measurable, readable

Arguments: TypeAlias = tuple[Sequence[Any], dict[str, Any]]
_SCRIPT = Script(
    "import numpy as np\nimport safetensors.torch\nimport torch",
    "arrays = safetensors.torch.load_file(path, device={device!r})",
    "torch.isfinite(result).all()",
)

_ASKS_ONLY = frozenset("isinf isnan item local_scalar_dense".split())  # a value that is only looked at stays a result
_TAME = frozenset("add clone concat multiply relu sigmoid stack tanh zeros".split())  # add and multiply by a fraction
_WORTH_SPARING = 2**15  # elements


def is_finite(tensor: torch.Tensor) -> bool:
    """One pass over the tensor. A sum that overflows sends a finite tensor the slow way, to no harm."""
    if tensor.dtype is torch.float16 and tensor.numel():
        return all(math.isfinite(each) for each in torch.aminmax(tensor))
    return math.isfinite(abs(tensor.sum().item()))


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], torch.Tensor)


def each_of_lists(given: Arguments, result: Any) -> Iterator[tuple[Arguments, Any]]:
    """A foreach or fused call as one call for each of its tensors."""
    args, kwargs = given
    for index in range(count := len(args[0])):
        cut = [
            each[index : index + 1] if isinstance(each, list | tuple) and len(each) == count else each for each in args
        ]
        yield (cut, kwargs), result[index] if _is_list_of_tensors(result) else None


def _written(facts: OpFacts, given: Arguments) -> list[torch.Tensor]:
    args, kwargs = given
    return list(tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in facts.written))


def spelt(value: Any) -> str | None:
    """A dtype, a layout, a memory format or a device."""
    if type(value).__module__ != "torch":
        return None
    return f"torch.{value!r}" if isinstance(value, torch.device) else str(value)


def _rerun(func: Any, facts: OpFacts, given: Arguments, inputs: list[torch.Tensor], output: int) -> Rerun:
    def filled(values: Sequence[Any]) -> Arguments:
        by_id = dict(zip(map(id, inputs), values, strict=True))

        def fill(value: Any) -> Any:
            return [fill(each) for each in value] if isinstance(value, list | tuple) else by_id.get(id(value), value)

        return fill(given[0]), {name: fill(value) for name, value in given[1].items()}

    def run(values: Sequence[torch.Tensor]) -> torch.Tensor:
        if facts.trusts_shapes and len({each.shape for each in values if each.ndim}) > 1:
            raise ValueError("its tensors differ in shape")
        args, kwargs = call = filled(values)
        with torch.no_grad():
            result = func(*args, **kwargs)
        return (_written(facts, call) or list(tensors_in([result])))[output]

    def source(names: Sequence[str]) -> str:
        call = f"torch.ops.{func}({arguments(*filled(names), spelt)})"
        if written := _written(facts, given):
            return f"({call}, {names[[id(each) for each in inputs].index(id(written[output]))]})[1]"
        return call if facts.returns_one else f"{call}[{output}]"

    # Backward kernels trust autograd with their shapes, and an index out of range ends a CUDA process.
    is_safe = facts.is_pointwise or ("backward" not in facts.name and all(each.is_floating_point() for each in inputs))
    return Rerun(_SCRIPT, run, source, is_safe)


class OpObserver:
    def __init__(self, tracer: Tracer, memory: Memory) -> None:
        self._tracer, self._memory = tracer, memory
        self._sources: WeakKeyDictionary[torch.UntypedStorage, Sources] = WeakKeyDictionary()

    def sources_of(self, tensor: torch.Tensor) -> Sources:
        return self._sources.get(tensor.untyped_storage(), ())

    def reading(self, op: str, site: Site, tensor: torch.Tensor) -> Call:
        """A check of the tensor, such as that of a loss."""
        return Call(op, site, [Operand(None, sources=self.sources_of(tensor))])

    def _observe(self, call: Call, result: torch.Tensor, name: str | None = None) -> Taint:
        taint, sources = self._tracer.observe(call, result, name)
        if sources:
            self._sources[result.untyped_storage()] = sources
        return taint

    def taint_of(self, tensor: torch.Tensor, site: Site) -> Taint:
        known = self._memory.taint(tensor) or {}
        taint = self._tracer.taint_of(tensor.detach(), known, Call(FROM_OUTSIDE, site), self._memory.name(tensor))
        if not taint.keys() <= known.keys():
            self._memory.set_taint(tensor, taint, in_place=True)
        return taint

    def run(self, func: Any, facts: OpFacts, given: Arguments, site: Site) -> Any:
        before = self._before_writing(facts, given, site) if facts.written else {}
        result = func(*given[0], **given[1])
        if self._tracer.unread and facts.name not in _ASKS_ONLY and facts.name not in FILLS:
            for tensor in tensors_in((*given[0], *given[1].values())):
                if (dense := measurable(tensor)) is not None:
                    self._tracer.note_read(self._memory.taint(dense))
        for part, returned in each_of_lists(given, result) if facts.takes_lists else ((given, result),):
            outputs = _written(facts, part) if facts.written else list(tensors_in([returned]))
            for position, output in enumerate(outputs[:1] if facts.has_scratch else outputs):
                if (dense := measurable(output)) is None or (not facts.written and _is_alias(dense, part)):
                    continue
                taint: Taint = {}
                if self._tracer.sees_finite_results or not (self._stays_finite(facts, part, dense) or is_finite(dense)):
                    call = self._call(func, facts, part, site, before, position)
                    taint = self._observe(call, dense.detach(), self._memory.name(dense))
                    if not position:  # further results are often unused
                        self._tracer.note_unread(taint)
                elif not self._tracer.has_checked:
                    self._tracer.wants(Call(facts.name, site), self._memory.name(dense))  # finite is a verdict too
                self._memory.set_taint(dense, taint, in_place=bool(facts.written))
                if taint and site.role == "loss" and not dense.ndim:
                    self._tracer.arrive("the loss", Call("loss", site), dense.detach(), None, taint)
        return result

    def _stays_finite(self, facts: OpFacts, given: Arguments, output: torch.Tensor) -> bool:
        """Whether the op can't spoil finite operands, and had only such. It spares Adam three passes in eight."""
        args, kwargs = given
        if output.numel() < _WORTH_SPARING or facts.name not in _TAME or "alpha" in kwargs or "out" in kwargs:
            return False
        if facts.name in ("add", "multiply") and not (len(args) == 2 and type(args[1]) is float and abs(args[1]) <= 1):
            return False
        operands = map(measurable, tensors_in(args))
        return all(each is not None and self._memory.taint(each) == {} for each in operands)

    def observe_whole(self, op: str, site: Site, results: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        """A piece of the backward pass whose steps weren't seen."""
        for result in results:
            self._tracer.counts[op, site.role, format_name(result.dtype)] += 1
            operands = [Operand(x, taint=self.taint_of(x, site), sources=self.sources_of(x)) for x in inputs]
            self._memory.set_taint(result, self._observe(Call(op, site, operands), result), in_place=False)

    def _before_writing(self, facts: OpFacts, given: Arguments, site: Site) -> dict[int, Operand]:
        """What the op is about to overwrite. Only a repro is worth a copy of it."""
        operands = {}
        for tensor in _written(facts, given):
            if (dense := measurable(tensor)) is not None:
                is_suspect = facts.reads_written and self._memory.taint(dense) != {}
                copy = None
                if self._tracer.settings.repro:
                    copy = dense.detach().clone() if facts.reads_written else torch.zeros_like(dense)
                operands[id(tensor)] = Operand(copy, taint=self.taint_of(dense, site) if is_suspect else {})
        return operands

    def _call(
        self, func: Any, facts: OpFacts, given: Arguments, site: Site, before: dict[int, Operand], output: int
    ) -> Call:
        operands, inputs, values = [], [], [*given[0], *given[1].values()]
        for value in (each for group in values for each in (group if isinstance(group, list | tuple) else [group])):
            if isinstance(value, torch.Tensor) and (dense := readable(value)) is not None:
                operand = before.get(id(value)) or Operand(dense.detach())
                # Of its tensor arguments, a fill takes only the shape.
                if facts.name not in FILLS or facts.written:
                    operand.sources = self.sources_of(dense)
                    if id(value) not in before:
                        operand.taint = self.taint_of(dense, site)
                operand.name = self._memory.name(dense)
                operands.append(operand)
                inputs.append(value)
            elif type(value) in (int, float) and (facts.is_pointwise or not math.isfinite(value)):
                operands.append(Operand(np.asarray(float(value)), is_constant=True))
        is_dense = all(each.layout is torch.strided and readable(each) is not None for each in tensors_in(values))
        can_rerun = self._tracer.settings.repro and is_dense and str(func).startswith("aten.")
        rerun = _rerun(func, facts, given, inputs, output) if can_rerun else None
        return Call(facts.name, site, operands, facts.is_pointwise, rerun)


def _is_alias(output: torch.Tensor, given: Arguments) -> bool:
    first = given[0][0] if given[0] else None
    return (
        isinstance(first, torch.Tensor)
        and (dense := measurable(first)) is not None
        and dense.untyped_storage() is output.untyped_storage()
    )

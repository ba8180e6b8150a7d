"""Puts one real call before the oracle. An op is held to itself in shadow, and a custom backward to its own forward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from diffcheck.backends.torch.arrays import TorchArrays
from diffcheck.backends.torch.rounding import is_contraction
from diffcheck.backends.torch.subject import TorchSubject, to_numpy
from diffcheck.checking.spec import shadowed
from diffcheck.core.case import Case, Outcome, Value
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import Assessment, Kind, Status, Verdict
from diffcheck.errors import Refused
from diffcheck.native.precision import Precision
from diffcheck.native.rounding import Jump
from diffcheck.ops.declaration import Op
from diffcheck.oracle.accuracy import BIAS, EXCESS, Pooled, Shortfall
from diffcheck.oracle.allowance import evaluate, widen
from diffcheck.oracle.expectation import Expectation
from diffcheck.oracle.judge import summary
from diffcheck.oracle.measurement import Measurement
from diffcheck.oracle.parts import WHOLE, Part
from diffcheck.running.flat_call import FlatCall, Hole
from diffcheck.running.registry import find_backend
from diffcheck.running.subject import Callee
from diffcheck.search.accuracy.verdict import assessed
from diffcheck.search.calls.oracle import CallOracle
from diffcheck.strategies.domain import Domain
from diffcheck.strategies.formats import FORMATS, Array, format_of
from diffcheck.strategies.realistic import STEPWISE
from diffcheck.strategies.spec import Input

from .calls import RealCall

_CLEARLY = 2.0  # times a statistic's bound: one case has no margin for chance
_LEAST = {BIAS: 64, EXCESS: 4}  # elements
_ROUGHLY, _NUDGE = 0.05, 16  # relative; roundoffs


@dataclass(eq=False)
class _Recorded(TorchSubject):
    """What the real call gave stands for its case: a second call need not give the same."""

    known: tuple[Case, Outcome] | None = None

    def run(self, case: Case, *, interleaved: bool = False) -> Outcome:
        if self.known is not None and case is self.known[0]:
            return self.known[1]
        return super().run(case, interleaved=interleaved)

    def _with_safe_convolutions(self, case: Case) -> Any:
        return torch.enable_grad()


def _precision(call: RealCall) -> Precision:
    backends: Any = torch.backends
    switch = backends.cudnn.conv if "conv" in str(call.func) else backends.cuda.matmul
    return Precision(tf32=any(each.is_cuda for each in call.tensors) and switch.fp32_precision == "tf32")


class CallTrial:
    def __init__(self, name: str, call: RealCall, real: Sequence[torch.Tensor | None] | None = None) -> None:
        """`real` has the results in question and, for a custom backward, then a gradient for each tensor."""
        self.call, arrays, values = call, TorchArrays(), {}
        for label, tensor in zip(call.names, call.tensors, strict=True):
            if (seen := arrays.read(tensor)) is None or seen.is_complex:
                raise Refused(f"no case can hold a tensor of {tensor.dtype}")
            values[Slot.input(label)] = Value.of(seen.array, seen.layout, needs_gradient=tensor.requires_grad)
        outputs = call.run() if real is None else [x for x in real[: len(call.upstream) or 1] if x is not None]
        formats = [format_of(each.dtype) for each in outputs]
        upstream = zip(Slot.numbered(Role.UPSTREAM, len(call.upstream)), call.upstream, strict=True)
        values |= {slot: Value.of(to_numpy(each)) for slot, each in upstream}
        dtype = next((each.name for each in formats if each.is_computed), "float32")
        self.case = Case(name, dtype, values, {})

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            return call.with_tensors(tensors).run()

        holes, uses = tuple(map(Hole, call.names)), {"custom": call.func} if isinstance(call.func, type) else {}
        flat = FlatCall(function, arrays, tuple(call.names), holes, {}, construction=call.source(), uses=uses)
        self._callee = Callee(flat, name, in_place=frozenset({str(Role.UPSTREAM)}), structured=frozenset(call.names))
        device = next((each.device.type for each in call.tensors if not each.is_cpu), "cpu")
        self._subject = _Recorded(self._callee, device, tf32=_precision(call).tf32)
        self._formats = {dtype: formats}
        if real is not None:
            slots = [*Slot.numbered(Role.OUTPUT, len(outputs)), *map(Slot.gradient, call.names)]
            asked = [each for each in slots if not each.is_gradient or each.name in self.case.asked]
            results = {
                at: None if x is None else to_numpy(x) for at, x in zip(slots, real, strict=False) if at in asked
            }
            self._subject.known = self.case, Outcome(results)

    @cached_property
    def _op(self) -> Op:
        case = self.case

        def declared(name: str, array: Array) -> Input:
            dims = tuple((f"{name}.shape[{axis}]",) for axis in range(array.ndim))
            fmt = case.input(name).format
            own = "" if fmt.name == case.dtype else fmt.name
            return Input(name, dims, "real" if fmt.roundoff else "whole", is_fixed=name not in case.asked, dtype=own)

        domain = Domain(tuple(declared(*each) for each in case.inputs.items()), {})
        op, _ = shadowed(case.op, domain, self._callee, find_backend("torch"), lambda _, error: Refused(summary(error)))
        op = replace(op, output_formats=self._formats)
        return op if not case.upstream else replace(op, knows="outputs" if self._runs_in_float64(op) else "shapes")

    def _outputs(self) -> list[Array]:
        results = self._subject.run(self.case).results
        return [widen(x) for slot, x in results.items() if x is not None and slot.role is Role.OUTPUT]

    def _runs_in_float64(self, op: Op) -> bool:
        """A compiled kernel may refuse that, or misread it."""
        try:
            wide = evaluate(op, self.case.with_upstream().converted(FORMATS["float64"])).values()
        except Refused:
            return False
        pairs = zip(wide, self._outputs(), strict=True)
        return all(np.nanmedian(np.abs(x - y)) <= _ROUGHLY * np.nanmean(np.abs(y)) for x, y in pairs if y.size)

    @cached_property
    def oracle(self) -> CallOracle:
        return CallOracle(self._op, self._subject, _precision(self.call), strict=True)

    def is_repeatable(self) -> bool:
        pairs = zip(self.call.run(), self._outputs(), strict=True)
        return all(
            np.allclose(widen(to_numpy(x)), y, _ROUGHLY, _ROUGHLY * np.abs(y).mean(), equal_nan=True) for x, y in pairs
        )

    def has_no_derivative_by_design(self) -> bool:
        """Its forward is the identity or a step function, which nobody writes a backward for to get its derivative."""
        outputs, forward = self._outputs(), self.case.with_upstream()
        if all(any(np.array_equal(y, widen(x)) for x in forward.args) for y in outputs):
            return True
        if self._op.knows == "shapes":
            return False
        wide = forward.converted(FORMATS["float64"])
        moved = wide.with_inputs(
            {name: wide.inputs[name] * (1 + _NUDGE * self.case.format.roundoff) for name in self.case.asked}
        )
        is_flat = all(map(np.array_equal, *(evaluate(self._op, each).values() for each in (wide, moved))))
        return is_flat or Jump.QUANTISES in Expectation(self._op, forward).witness.jumps

    def _shortfalls(self, measurement: Measurement) -> Mapping[Slot, list[Shortfall]]:
        """The bias of each result. A sum in a half type must also be accurate in its worst row."""
        found: dict[Slot, list[Shortfall]] = {}
        for slot in (each for each in measurement.readings if each.is_gradient == bool(self.case.upstream)):
            pooled = Pooled([measurement], slot)
            contrast = pooled.beside(STEPWISE)
            found[slot] = [x for x in contrast.statistics(Part(WHOLE, np.True_)) if x.focus.statistic == BIAS]
            if (
                self.call.result is not None
                and is_contraction(self.call.func)
                and contrast.met_half
                and pooled.truth.ndim > 1
            ):
                sizes = np.nansum(np.abs(pooled.signal), -1, keepdims=True)
                errors = np.nan_to_num(np.nansum(np.abs(pooled.errors), -1, keepdims=True) / sizes)
                row = contrast.statistics(Part("in its worst row", errors == errors.max()))
                found[slot] += [each for each in row if each.focus.statistic == EXCESS]
        return found

    def assessment(self, *, quick: bool = False) -> Assessment:
        found = self.oracle.assess(self.case, quick=quick)
        if found.verdict.status is Status.UNDECIDED and self._op.knows == "outputs":  # it may round inside
            found = replace(self.oracle, declared=replace(self._op, knows="shapes")).assess(self.case, quick=quick)
        if self.case.upstream and not all(x.slot.is_gradient or x.kind is Kind.CRASH for x in found.errors):
            return Assessment(self.case, Verdict(Status.UNDECIDED))  # the ops of its forward are judged on their own
        if found.errors or not self.case.arithmetic.is_half or (measurement := self.oracle.measure(self.case)) is None:
            return found
        shortfalls = [each for own in self._shortfalls(measurement).values() for each in own]
        clear = (x for x in shortfalls if x.excess > _CLEARLY and x.count >= _LEAST[x.focus.statistic])
        if (shortfall := next(clear, None)) is not None:
            return assessed(measurement, shortfall, None)
        is_confirmed = not self.case.upstream or any(each.count >= _LEAST[BIAS] for each in shortfalls)
        return found if is_confirmed else Assessment(self.case, Verdict(Status.UNDECIDED))

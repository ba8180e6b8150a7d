"""One call that a user gave, with all that a first few runs of both functions show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

from diffcheck.checking.interpreter import WRONG_IN_BFLOAT16, is_interpreted
from diffcheck.checking.limits import as_list
from diffcheck.checking.prepare import (
    FORWARD_REFERENCE,
    Request,
    equipped,
    probe,
)
from diffcheck.core.case import Outcome
from diffcheck.native.precision import Precision
from diffcheck.running.flat_call import TRAINING, FlatCall
from diffcheck.running.registry import require_available
from diffcheck.running.subject import Subject
from diffcheck.strategies.formats import format_of, is_float
from diffcheck.strategies.spec import Input

from .call import Arguments
from .gradients import Gradients, gradients_to_check
from .pairing import listed
from .sides import Side, Sides


class Example:
    def __init__(self, request: Request, arguments: Arguments, smaller: "Example | None" = None) -> None:
        """What the same call at `smaller` sizes has shown is taken over, to spare runs."""
        self.request = request
        self.sides: Sides = Sides(request, arguments, smaller.sides.reference_backend if smaller else None)
        modes, self.not_tested = (smaller.modes, list[str]()) if smaller else self.sides.modes()
        self.modes: list[bool] = modes
        self.sides.set_state(smaller.sides.state if smaller else self.sides.written(self.modes))
        self.notes, self.problems = list(self.sides.paired.notes), list[str]()
        self.refusals = Counter[str]()  # of the subject, while its sizes were probed
        self.precision = Precision.named(as_list(request.precision, str))
        self.side, self.subject = self._subject()
        self._avoid_interpreted_bfloat16()
        self.reference = self.sides.reference.on_cpu()
        self.case = self.sides.example

    def runner(
        self,
        side: Side,
        path: str | None = None,
        in_place: frozenset[str] = frozenset(),
        structured: Sequence[str] = (),
    ) -> Subject:
        device = side.backend.native_on or self.sides.device
        route = require_available(side.backend.name, device, path).route(path)
        subject = side.backend.subject(side.callee(in_place, structured), device, route)
        return equipped(subject, self.precision, self.request.timeout)

    def _subject(self) -> tuple[Side, Subject]:
        """In the first framework in which it runs."""
        candidates = self.sides.subjects()
        for side in candidates if len(candidates) > 1 else ():
            with self.runner(side) as subject:
                if isinstance(probe(subject, self.sides.example), Outcome):
                    return side, subject
        return candidates[0], self.runner(candidates[0])

    def _avoid_interpreted_bfloat16(self) -> None:
        seen = self.sides.call.seen
        narrow = [name for name, each in seen.items() if each.array.dtype.name == "bfloat16"]
        if narrow and is_interpreted(self.subject, self.sides.example):
            seen |= {name: seen[name]._replace(array=seen[name].array.astype("float32")) for name in narrow}
            self.problems.append(f"{WRONG_IN_BFLOAT16} The example was checked in float32 instead.")

    def name_outputs(self) -> None:
        """Once both functions have run. Outputs are compared in order, so their keys must be the same."""
        ours, theirs = (each.places for each in (self.side.call, cast(FlatCall, self.reference.callee.function)))
        our_keys, their_keys = ([each.lstrip(".") for each in places if "." in each] for places in (ours, theirs))
        if their_keys and theirs[1:]:
            self.notes.append(f"The outputs are, from 0 on: {listed(each.lstrip('.') for each in theirs)}.")
        if len(our_keys) == len(their_keys) and our_keys != their_keys:
            self.problems.append(f"the function returns {listed(our_keys)}, but the reference {listed(their_keys)}")

    def _is_parameter(self, name: str) -> bool:
        """In jax, parameters are arguments: the floating-point leaves of a pytree that stands beside other arrays."""
        call, paired = self.sides.call, self.sides.paired
        is_leaf = name in call.nested and is_float(call.seen[name].array) and bool(call.seen.keys() - call.nested)
        return name in paired.theirs.values() or (is_leaf and self.side.call.arrays.passes_parameters)

    def plain_inputs(self) -> dict[str, Input]:
        """With neither dimensions nor structure."""
        inputs = {}
        for name, seen in self.sides.call.seen.items():
            stored = seen.array.dtype.name
            inputs[name] = Input(
                name,
                (),
                "real" if is_float(seen.array) else "whole",
                dtype="" if stored == self.case.dtype and not seen.is_complex else stored,
                layout=seen.layout,
                is_parameter=self._is_parameter(name),
                is_state=name in self.sides.state,
            )
        return inputs

    def gradients(self, inputs: Mapping[str, Input], forward: Outcome) -> Gradients:
        seen, paired = self.sides.call.seen, self.sides.paired
        if self.request.limits.forward_only:
            return Gradients()
        floating = [
            name for name in inputs if format_of(seen[name].array.dtype).is_computed and name not in paired.buffers
        ]
        asked = [name for name in floating if seen[name].wants_gradient and name not in paired.parameters]
        marked = [name for name in floating if seen[name].wants_gradient]

        def is_implied(each: Input) -> bool:
            is_frozen = each.name in paired.parameters and self.side.call.arrays.marks_gradients
            return not (asked or is_frozen or each.is_state or any(trait.is_discrete for trait in each.traits))

        candidates = [name for name in floating if name in marked or is_implied(inputs[name])]
        sides = ((self.subject, self.side.call.arrays), (self.reference, self.sides.reference.call.arrays))
        found = gradients_to_check(sides, self.case, forward, candidates, asked)
        self.notes += [f"{found.why_none}, so only the forward pass was checked."] if found.why_none else []
        self.notes += [FORWARD_REFERENCE] if not found.has_reference else []
        if found.names and (others := [name for name in floating if name not in found.names]):
            self.not_tested.append(f"the gradients of {listed(others)}")
        return found

    @property
    def options(self) -> dict[str, Sequence[Any]]:
        return {name: self.modes if name == TRAINING else [value] for name, value in self.case.options.items()}

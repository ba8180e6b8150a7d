"""The subject and the reference of an example, as functions of one flat list of arrays, and what a first run shows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from diffcheck.checking.libraries import backends_seen_by
from diffcheck.checking.prepare import Request
from diffcheck.checking.signature import described, origin_of
from diffcheck.core.backend import Backend, Described
from diffcheck.core.case import Case, Outcome, Value
from diffcheck.core.slot import Slot
from diffcheck.errors import UsageError
from diffcheck.oracle.allowance import widen
from diffcheck.oracle.judge import Trial, summary, summary_with_place
from diffcheck.running.arrays import Arrays
from diffcheck.running.flat_call import TRAINING, FlatCall
from diffcheck.running.registry import find_backend
from diffcheck.running.subject import CHANGED, Callee, Subject
from diffcheck.strategies.formats import format_of, is_float

from .bench import are_same
from .call import Arguments, Call, backend_of, device_of, loaded_arrays, taken_apart
from .pairing import Paired, paired


class Built(NamedTuple):
    """A subject, with the lines that make it again in a repro."""

    function: Any
    origin: str
    construction: Sequence[str]


@dataclass
class Side:
    backend: Backend
    call: FlatCall
    origin: str

    def callee(self, in_place: Iterable[str] = (), structured: Iterable[str] = ()) -> Callee:
        return Callee(self.call, self.origin, in_place=frozenset(in_place), structured=frozenset(structured))

    def on_cpu(self) -> Subject:
        return self.backend.subject(self.callee(), "cpu", self.backend.route())


def _fitting(fn: Any, role: str, arguments: Arguments) -> Described:
    if not callable(fn):
        raise UsageError(f"The {role} is a {type(fn).__name__}, which can't be called. Give a function or a module.")
    found, (args, kwargs) = described(fn), arguments
    if isinstance(found.function, type):
        raise UsageError(f"The {role} is the class {fn.__name__}. Give an instance of it, or a function.")
    if kwargs and not found.takes_keywords:
        raise UsageError(f"{origin_of(found.function)} takes no keywords. Give inputs= as a tuple.")
    try:
        if found.signature is not None:
            found.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"The {role} {origin_of(found.function)}{found.signature} doesn't take the example: {error}. Both "
            "functions are called with the same arguments; wrap one in a lambda if theirs differ."
        ) from None
    return found


def _arrays(backend: Backend) -> Arrays:
    if (arrays := backend.arrays()) is None:
        raise UsageError(f"{backend.name} can't be checked from an example call. Give like= an op's name or a Spec.")
    return arrays


class Sides:
    """Those of one call."""

    def __init__(self, request: Request, arguments: Arguments, reference_backend: Backend | None = None) -> None:
        built = request.fn if isinstance(request.fn, Built) else None
        fn = built.function if built else request.fn
        self._ours, self._theirs = _fitting(fn, "function", arguments), _fitting(request.like, "reference", arguments)
        self._request, self._built = request, built
        owning = (each for each, arrays in loaded_arrays().items() if arrays.owner(fn) is not None)
        if (holder := backend_of(arguments) or next(owning, None)) is None:
            raise UsageError("The example has no array. Give inputs= the tensors that you would pass to the function.")
        self._holder = holder
        self.call = self.taken_apart(arguments)
        self._owners = [
            next(filter(None, (each.owner(x.function) for each in loaded_arrays().values())), None)
            for x in (self._ours, self._theirs)
        ]
        self.paired: Paired = paired(self.call, _arrays(holder), *self._owners)
        modes = [each.is_training for each in self._owners if each is not None and each.is_training is not None]
        self.call.options |= {TRAINING: modes[-1]} if modes else {}
        if not self.call.seen:
            raise UsageError("The example has no dense array of a dtype that diffcheck knows. Pass it in float32, say.")
        self.state: set[str] = set()  # the inputs that the reference updates
        self.updated: frozenset[str] = frozenset()  # those of them that need a gradient
        self.reference_backend = reference_backend or self._find_reference()

    def taken_apart(self, arguments: Arguments) -> Call:
        return taken_apart(arguments, _arrays(self._holder), self._theirs.signature or self._ours.signature)

    @property
    def device(self) -> str:
        return self._request.device or device_of(self.call.seen.values())

    @property
    def _on_host(self) -> frozenset[str]:
        """The arguments that the example keeps on the CPU beside others on a GPU, as lengths often are."""
        seen, own = self.call.seen, {*self.paired.ours.values(), *self.paired.theirs.values()}
        is_mixed = device_of(seen.values()) != "cpu" and self._built is None  # a problem's inputs are all moved
        return frozenset(name for name, x in seen.items() if is_mixed and x.device == "cpu" and name not in own)

    @property
    def has_dropout(self) -> bool:
        return any(each.has_dropout for each in self._owners if each is not None)

    @property
    def main(self) -> str:
        """The input whose dtype is the one under test: the first that has one."""
        floats = (
            name for name, x in self.call.seen.items() if format_of(x.array.dtype).is_computed and not x.is_complex
        )
        return next(floats, "")

    @property
    def example(self) -> Case:
        """The call as a forward case, in which nothing needs a gradient yet."""
        seen = self.call.seen
        values = {
            Slot.input(name): replace(Value.of(x.array, x.layout), is_state=name in self.state)
            for name, x in seen.items()
        }
        formats = [values[Slot.input(name)].format for name in (self.main, *seen) if name]
        dtype = next((each.name for each in formats if each.is_computed), "float32")
        name = re.sub(
            r"\W", "", origin_of(self._theirs.function).rpartition(":")[2].removesuffix(".apply").rpartition(".")[2]
        )
        return Case("reference" if name == "lambda" else name, dtype, values, dict(self.call.options))

    def _side(self, backend: Backend, index: int, **more: Any) -> Side:
        call, function = self.call, (self._ours, self._theirs)[index].function
        flat = FlatCall(
            function,
            _arrays(backend),
            tuple(call.seen),
            call.args,
            call.kwargs,
            frozenset(name for name, each in call.seen.items() if each.is_complex),
            self._owners[index],
            dict((self.paired.ours, self.paired.theirs)[index]),
            self.main,
            self.updated,
            self._on_host,
            is_reference=bool(index),
            **more,
        )
        return Side(backend, flat, self._built.origin if self._built and not index else origin_of(function))

    @property
    def reference(self) -> Side:
        return self._side(self.reference_backend, 1)

    def subjects(self) -> list[Side]:
        """In each framework that it may be written in. NumPy's arrays could be meant for any."""
        request, holder = self._request, self._holder
        if request.framework is not None:
            candidates = [find_backend(request.framework)]
        else:
            others = [each for each in loaded_arrays() if holder.native_on == "cpu" and not each.native_on]
            others += [
                x for x in backends_seen_by(self._ours.function)[:1] if x.is_plugin and x not in (holder, *others)
            ]
            candidates = [holder, *([] if request.backward else others)]
        if request.backward is not None and not candidates[0].native_on:
            raise UsageError(
                f"backward= is for NumPy and CuPy. In {candidates[0].name}, attach the rule to the function itself."
            )
        construction = self._built.construction if self._built else ()
        return [self._side(each, 0, backward=request.backward, construction=construction) for each in candidates]

    def _find_reference(self) -> Backend:
        # NumPy before the other frameworks: without jit jax would run a NumPy function too, but can't trace it.
        candidates = [each for each in dict.fromkeys([self._holder, *reversed(loaded_arrays())]) if each.has_shadow]
        errors = []
        for backend in candidates:
            if isinstance(outcome := Trial(self._side(backend, 1).on_cpu(), self.example).first, Outcome):
                return backend
            errors.append(outcome)
        raise UsageError(
            f"The reference {origin_of(self._theirs.function)} crashes on the example: "
            f"{summary_with_place(errors[0])}. "
            "Mend it, or the example. It must run on the CPU too, and be written in torch, jax or NumPy."
        ) from errors[0]

    def modes(self) -> tuple[list[bool], list[str]]:
        """In which the reference runs and repeats itself, the example's first; and why it doesn't in the other."""
        example, subject = self.example, self.reference.on_cpu()
        if problem := _unrepeatable(subject, example):
            raise UsageError(
                f"The reference {subject.callee.origin} {problem}. Draw the random numbers outside, and pass them "
                "in as an argument; set a rate of dropout to 0."
            )
        if TRAINING not in example.options:
            return [], []
        own = example.options[TRAINING]
        problem = _unrepeatable(subject, replace(example, options={**example.options, TRAINING: not own}))
        return (
            ([own], [f"{'eval' if own else 'train'} mode, in which the reference {problem}"])
            if problem
            else ([own, not own], [])
        )

    def written(self, modes: Sequence[bool]) -> set[str]:
        """The inputs that the reference updates. The example alone may hide a write, as it may that of relu_."""
        example, subject = self.example, self.reference.on_cpu()
        floats = {
            name: x for name, x in example.inputs.items() if is_float(x) and name not in self.paired.theirs.values()
        }
        other = example.with_inputs(
            {name: format_of(x.dtype).round(0.1 - 1.3 * widen(x)) for name, x in floats.items()}
        )
        written = set[str]()
        for case in (example, other):
            for options in [{**example.options, TRAINING: mode} for mode in modes] or [dict(example.options)]:
                if isinstance(outcome := Trial(subject, replace(case, options=options)).first, Outcome):
                    written |= {slot.name for slot, done in outcome.side_effects.items() if done == CHANGED}
        return written

    def set_state(self, names: set[str]) -> None:
        self.state = names
        self.paired.drop(self.call, self.paired.derived - self.state)
        arguments = self.state - self.paired.buffers
        self.updated = frozenset(name for name in arguments if self.call.seen[name].wants_gradient)


def _unrepeatable(reference: Subject, case: Case) -> str:
    first = Trial(reference, case).first
    if isinstance(first, Exception):
        return f"raises {summary(first)}"
    if all(are_same(first, reference.run(case)) for _ in range(2)):
        return ""
    return "draws random numbers, or keeps state between calls: two runs on the example differ"

"""An op that isn't in the catalogue: a shape spec, with or without a reference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from diffcheck.core.backend import Backend
from diffcheck.core.case import Case, Outcome
from diffcheck.core.slot import Role, Slot
from diffcheck.errors import Refused, UsageError, exit_as_error, require_known
from diffcheck.native.namespace import Tensor
from diffcheck.ops.declaration import Op, Rule, make_domain
from diffcheck.oracle.allowance import widen
from diffcheck.oracle.judge import Trial
from diffcheck.running.registry import backends, find_backend
from diffcheck.running.subject import Callee, Subject
from diffcheck.search.calls.generate import ordinary_case
from diffcheck.strategies.domain import LARGEST_SIZE, Domain, Option, SizeOf
from diffcheck.strategies.formats import FORMATS, Shape, format_of
from diffcheck.strategies.spec import BATCH

from .growth import OF_A_SPEC, affordable
from .signature import fit


def _shadowing() -> list[str]:
    return [name for name, each in backends().items() if each.has_shadow]


@dataclass(frozen=True)
class Spec:
    """Pass it as `like`. Without a `reference`, the backward is checked against the function's own forward."""

    inputs: str
    reference: Callable[..., Any] | None = None
    _: KW_ONLY
    options: Mapping[str, Option] = field(default_factory=dict)  # the values of each, the default first
    framework: str | None = None  # of the reference; by default whichever runs it
    name: str = "custom"

    def __post_init__(self) -> None:
        self.domain  # noqa: B018  # a malformed spec is reported where it is written
        if self.framework is not None:
            require_known("framework", self.framework, _shadowing())

    @property
    def domain(self) -> Domain:
        return make_domain(self.inputs, self.options)


@dataclass(frozen=True)
class Referenced:
    op: Op
    notes: list[str]  # how the allowance is computed; they grow as the reference runs
    backend: Backend
    callee: Callee
    not_tested: list[str]


def _never_called(*args: Any, **options: Any) -> Rule:
    raise AssertionError("an op that has a shadow runs that")


def _with_output_formats(op: Op, subject: Subject, dtypes: Sequence[str]) -> Op:
    """Where inputs have dtypes of their own, or it quantises, only a real call can tell the outputs'."""
    formats = {}
    for dtype in dtypes if op.domain.is_mixed or op.jumps else ():
        if isinstance(outcome := Trial(subject, ordinary_case(op, dtype, gradients=False)).first, Outcome):
            returned = (format_of(each.dtype) for each in outcome.results.values() if each is not None)
            formats[dtype] = [FORMATS[dtype] if x.is_computed and not op.domain.is_mixed else x for x in returned]
    return replace(op, output_formats=formats)


def with_plain_shapes(op: Op, plain: Subject) -> Op:
    """`plain` runs its reference without a shadow, which tells the outputs' shapes sooner."""

    def shapes(case: Case) -> dict[Slot, Shape] | None:
        if plain.compiles and not op.is_slow_on(case):  # the shadow has that program already
            return None
        outcome = Trial(plain, case.contiguous()).first
        results = outcome.results.items() if isinstance(outcome, Outcome) else ()
        return {slot: x.shape for slot, x in results if x is not None and slot.role is Role.OUTPUT} or None

    return replace(op, shapes=shapes)


def _leading(domain: Domain) -> tuple[str, ...]:
    """The dimensions that count rows: first wherever they stand, free to be 1, and indexed by nothing."""
    firsts = {each.dims[0][-1] for each in domain.inputs if each.dims}
    tied = {x for each in domain.inputs for x in (each.bound, *(factor for dim in each.dims[1:] for factor in dim))}
    tied |= {option.dim for option in domain.options.values() if isinstance(option, SizeOf)}
    free = (dim for dim in domain.dims if dim != BATCH and domain.allowed(dim) == range(1, LARGEST_SIZE))
    return tuple(dim for dim in free if dim in firsts - tied)


def shadowed(
    name: str, domain: Domain, callee: Callee, backend: Backend, refusal: Callable[[Case, Exception], UsageError]
) -> tuple[Op, list[str]]:
    """The op that a user's reference defines, and the notes that grow as it runs."""
    notes: list[str] = []
    shadow = backend.shadow(callee, notes)

    def reference(case: Case, inputs: Mapping[str, Tensor]) -> Rule:
        @contextmanager
        def blamed() -> Iterator[None]:
            try:
                with exit_as_error():
                    yield
            except Exception as error:
                raise refusal(case, error) from error

        with blamed():
            outputs, vjp = shadow(case, inputs)
        return outputs, vjp and blamed()(vjp)

    return Op(name, replace(domain, may_be_empty=_leading(domain)), _never_called, shadow=reference), notes


def _following_its_inputs(reference: Callee, backend: Backend) -> Callee:
    """Given arrays on the CPU, it runs there, although it was written for a GPU."""
    if (arrays := backend.arrays()) is None:
        return reference

    def function(*args: Any, **options: Any) -> Any:
        with arrays.staying_with(list(filter(arrays.owns, args))):
            return reference.function(*args, **options)

    return replace(reference, function=function)


def _in_framework(spec: Spec, domain: Domain, callee: Callee, backend: Backend, dtypes: Sequence[str]) -> Referenced:
    def refusal(case: Case, error: Exception) -> UsageError:
        shapes = ", ".join(str(list(arg.shape)) for arg in case.args)
        return Refused(
            f"The reference {callee.origin} fails in {backend.name} on shapes {shapes}: {error!r}. "
            "It must take all that the spec allows; narrow the spec, or state Limits."
        )

    callee = _following_its_inputs(callee, backend)
    op, notes = shadowed(spec.name, domain, callee, backend, refusal)
    case, plain = ordinary_case(op, dtypes[0], gradients=False), backend.subject(callee, "cpu", backend.route())
    assert op.shadow is not None
    _, vjp = op.shadow(case, {name: widen(array) for name, array in case.inputs.items()})
    op, not_tested = affordable(replace(op, knows="outputs") if vjp is None else op, dtypes[0], OF_A_SPEC)
    op = with_plain_shapes(op, plain)
    return Referenced(_with_output_formats(op, plain, dtypes), notes, backend, callee, not_tested)


def with_reference(spec: Spec, domain: Domain, preferred: str | None, dtypes: Sequence[str]) -> Referenced:
    callee = fit(spec.reference, spec.name, spec.domain, "reference").callee
    loaded = [each for each in map(find_backend, _shadowing()) if each.is_loaded]
    # A framework that differentiates the reference is worth more than NumPy, which may run it too.
    loaded.sort(key=lambda each: (each.native_on is not None, each.name != preferred))
    errors = []
    for backend in [find_backend(spec.framework)] if spec.framework else loaded:
        try:
            return _in_framework(spec, domain, callee, backend, dtypes)
        except UsageError as error:
            errors.append(str(error))
    raise UsageError("\n".join(errors))


def without_reference(spec: Spec, domain: Domain, subject: Subject, dtypes: Sequence[str]) -> Op:
    """An op whose reference is the subject itself, and tells only the shapes of the outputs."""

    def shapes(case: Case, inputs: Mapping[str, Tensor]) -> Rule:
        try:
            outputs = subject.run(case.with_upstream().contiguous()).results.values()
        except Exception:  # judging the case will report it
            return [], None
        return [np.zeros(each.shape) for each in outputs if each is not None], None

    return _with_output_formats(Op(spec.name, domain, _never_called, knows="shapes", shadow=shapes), subject, dtypes)
